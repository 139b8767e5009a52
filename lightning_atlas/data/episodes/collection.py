"""Fill the frame cache: eight rollouts, played once, on as many cores as there are."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import psutil
from tqdm import tqdm

from lightning_atlas import distributed
from lightning_atlas.data.episodes.rollout import DamagedRollout, Rollout, write_rollout
from lightning_atlas.errors import AtlasError, AtlasWarning, InputError
from lightning_atlas.limits import require_disk
from lightning_atlas.playing.steps import BAD_INPUT, Step, receive_step
from lightning_atlas.randomness import seeded
from lightning_atlas.storage import exclusive

NUM_ROLLOUTS = 8
_PICKLING = Lock()  # UserCode changes cloudpickle's global settings while it is pickled.


class Job(NamedTuple):
    """One rollout."""

    settings: dict[str, Any]
    """All that it depends on, with its `steps`. A file with other settings is not used."""
    arguments: tuple[Any, ...]
    """Those of the player's `play`."""


Play = Callable[[Job], Iterator[Step]]


@dataclass(frozen=True)
class Collection:
    """The rollouts in one folder of the cache."""

    folder: Path
    jobs: Sequence[Job]
    player: ModuleType
    """It has a function `play`, and serves that when it is run as a script."""
    title: str
    size_setting: str
    """As the user would write it, such as "steps=1000"."""
    bytes_per_step: int
    versions: dict[str, str]
    min_episode_frames: int = 1

    def rollouts(self, num_workers: int | None) -> list[Rollout]:
        """Each job's rollout, played only if the folder lacks a whole one."""
        jobs = self._jobs_by_path()
        rollouts = _whole_rollouts(jobs)
        if missing := {path: job for path, job in jobs.items() if path not in rollouts}:
            size = self.bytes_per_step * sum(job.settings["steps"] for job in missing.values())
            cure = "Ask for fewer steps, or choose another data_dir."
            require_disk(size, self.folder, f"Collecting {self.size_setting}", cure)
            with exclusive(self.folder):
                rollouts |= _whole_rollouts(missing)  # Another run may have held the lock.
                if missing := {path: job for path, job in missing.items() if path not in rollouts}:
                    _clear_wreckage(self.folder, list(missing))
                    self._play_all(missing, num_workers)
                    rollouts |= {path: Rollout(path, job.settings) for path, job in missing.items()}
        return [rollouts[path] for path in jobs]

    def bytes_to_collect(self) -> int:
        """About how much the folder must still grow."""
        missing = (job for path, job in self._jobs_by_path().items() if not path.exists())
        return self.bytes_per_step * sum(job.settings["steps"] for job in missing)

    def _jobs_by_path(self) -> dict[Path, Job]:
        return {self.folder / f"emulator{i}.rollout": job for i, job in enumerate(self.jobs)}

    def _play_all(self, jobs: dict[Path, Job], num_workers: int | None) -> None:
        num_workers = min(_usable_cores() if num_workers is None else num_workers, len(jobs))
        total = sum(job.settings["steps"] for job in jobs.values())
        idle: SimpleQueue[Play] = SimpleQueue()
        counting = Lock()

        def counted(steps: Iterator[Step]) -> Iterator[Step]:
            for step in steps:
                with counting:
                    progress.update()
                yield step

        def record(path: Path, job: Job) -> None:
            play = idle.get()
            try:
                header = job.settings | self.versions
                write_rollout(path, header, counted(play(job)), self.min_episode_frames)
            except BaseException as error:
                idle.put(partial(_fail_again, error))  # The worker may be stuck in that rollout.
                raise
            idle.put(play)

        pace = 0.1 if sys.stderr.isatty() else 10  # Seconds between lines of a log file.
        title = f"Collecting {self.title}"
        with tqdm(desc=title, total=total, unit="step", mininterval=pace) as progress:
            if num_workers == 0:
                idle.put(lambda job: self.player.play(*job.arguments))
                with seeded(0):  # A player seeds the global generators, and this restores them.
                    for path, job in jobs.items():
                        record(path, job)
                return
            # The workers end first, so after an error or Ctrl-C no thread is left waiting for one.
            with ThreadPoolExecutor(num_workers) as threads, ExitStack() as workers:
                for _ in range(num_workers):
                    idle.put(workers.enter_context(_worker(self.player, self.title)))
                for done in as_completed([threads.submit(record, *item) for item in jobs.items()]):
                    done.result()


def shares_of(steps: int) -> list[int]:
    """The steps of each rollout."""
    return [(steps + index) // NUM_ROLLOUTS for index in range(NUM_ROLLOUTS)]


def folder_name(name: str, identity: str) -> str:
    """A name that any file system takes, and that no other `identity` shares."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return f"{readable}-{sha256(identity.encode()).hexdigest()[:16]}"


def private_cache(owner: object) -> Path:
    """A cache that ends with `owner`, for frames whose policy or environment can't be told again.

    No fingerprint of a callable covers every weight, global and file that decides its actions.
    """
    if distributed.world_size() > 1:
        raise InputError(
            "Several processes share their frames through the cache, and your own policy or "
            "environment is cached only under a name. Set cache_name."
        )
    folder = tempfile.mkdtemp(prefix="lightning-atlas-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _whole_rollouts(jobs: dict[Path, Job]) -> dict[Path, Rollout]:
    rollouts = {}
    for path, job in jobs.items():
        with suppress(DamagedRollout):
            rollouts[path] = Rollout(path, job.settings)
    return rollouts


def _clear_wreckage(folder: Path, missing: list[Path]) -> None:
    for left_by_a_killed_run in folder.glob(".emulator*.partial.rollout"):
        with suppress(OSError):
            left_by_a_killed_run.unlink()
    for path in filter(Path.exists, missing):
        warnings.warn(f"{path} is damaged, so it is collected again.", AtlasWarning, stacklevel=1)


def _fail_again(error: BaseException, job: Job) -> NoReturn:
    raise error


@contextmanager
def _worker(player: ModuleType, title: str) -> Iterator[Play]:
    """The player in another process, because an environment holds the interpreter's lock.

    multiprocessing would import torch and the user's script again in every worker.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "PYTHONIOENCODING": "utf-8",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", str(player.__file__)]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment) as process,
    ):

        def play(job: Job) -> Iterator[Step]:
            assert process.stdin
            assert process.stdout
            with _PICKLING:
                request = pickle.dumps(job.arguments)
            try:
                with os.fdopen(process.stdin.fileno(), "wb", closefd=False) as requests:
                    requests.write(request)
                for _ in range(job.settings["steps"]):
                    yield receive_step(process.stdout)
            except (EOFError, OSError) as error:
                code = process.wait()
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                if code == BAD_INPUT:
                    raise InputError(last_words) from None
                raise AtlasError(
                    f"Playing {title} stopped ({last_words or f'exit code {code}'}). Run again "
                    "to go on from the finished rollouts. With num_workers=0, an error in your "
                    "own code shows its traceback."
                ) from error

        try:
            yield play
        finally:
            process.kill()


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
