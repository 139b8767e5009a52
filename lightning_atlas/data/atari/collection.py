"""Fill the frame cache: eight emulators, played once, on as many cores as there are."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from typing import Literal, NoReturn, get_args

import psutil
from tqdm import tqdm

from lightning_atlas.data.atari import emulator
from lightning_atlas.data.atari.rollout import DamagedRollout, Rollout, write_rollout
from lightning_atlas.errors import AtlasError, AtlasWarning
from lightning_atlas.limits import require_disk
from lightning_atlas.storage import exclusive

Purpose = Literal["pretrain", "probe"]
Player = Callable[[str, Sequence[int], int], Iterator[emulator.Step]]

NUM_EMULATORS = 8
_BYTES_PER_STEP = 2_200  # Enough for the games with the busiest screens.


@dataclass(frozen=True)
class _Job:
    """All that one rollout depends on."""

    game: str
    purpose: Purpose
    seed: int
    emulator: int
    steps: int

    @property
    def key(self) -> list[int]:
        return [get_args(Purpose).index(self.purpose), self.emulator, self.seed]


def collect(
    root: Path, game: str, purpose: Purpose, seed: int, steps: int, num_workers: int | None
) -> list[Rollout]:
    """The rollout of each emulator, played only if the cache under `root` lacks a whole one."""
    folder, jobs = _plan(root, game, purpose, seed, steps)
    rollouts = _whole_rollouts(jobs)
    if len(rollouts) < len(jobs):
        missing = {path: job for path, job in jobs.items() if path not in rollouts}
        size = _BYTES_PER_STEP * sum(job.steps for job in missing.values())
        cure = "Ask for fewer steps, or choose another data_dir."
        require_disk(size, folder, f"Collecting {purpose}_steps={steps}", cure)
        with exclusive(folder):
            rollouts |= _whole_rollouts(missing)  # Another run may have held the lock before us.
            missing = {path: job for path, job in missing.items() if path not in rollouts}
            if missing:
                _clear_wreckage(folder, list(missing))
                _play_all(missing, f"Collecting {game} ({purpose})", num_workers)
                rollouts |= {path: Rollout(path, asdict(job)) for path, job in missing.items()}
    return [rollouts[path] for path in jobs]


def bytes_to_collect(root: Path, game: str, purpose: Purpose, seed: int, steps: int) -> int:
    """About how much the cache under `root` must still grow."""
    _, jobs = _plan(root, game, purpose, seed, steps)
    return _BYTES_PER_STEP * sum(job.steps for path, job in jobs.items() if not path.exists())


def _plan(
    root: Path, game: str, purpose: Purpose, seed: int, steps: int
) -> tuple[Path, dict[Path, _Job]]:
    folder = root / "atari" / game / f"{purpose}-seed{seed}-steps{steps}"
    return folder, {
        folder / f"emulator{index}.rollout": _Job(
            game, purpose, seed, index, (steps + index) // NUM_EMULATORS
        )
        for index in range(NUM_EMULATORS)
    }


def _whole_rollouts(jobs: dict[Path, _Job]) -> dict[Path, Rollout]:
    rollouts = {}
    for path, job in jobs.items():
        with suppress(DamagedRollout):
            rollouts[path] = Rollout(path, asdict(job))
    return rollouts


def _clear_wreckage(folder: Path, missing: list[Path]) -> None:
    for left_by_a_killed_run in folder.glob(".emulator*.partial.rollout"):
        with suppress(OSError):
            left_by_a_killed_run.unlink()
    for path in filter(Path.exists, missing):
        warnings.warn(f"{path} is damaged, so it is collected again.", AtlasWarning, stacklevel=1)


def _play_all(jobs: dict[Path, _Job], title: str, num_workers: int | None) -> None:
    num_workers = min(_usable_cores() if num_workers is None else num_workers, len(jobs))
    total = sum(job.steps for job in jobs.values())
    idle: SimpleQueue[Player] = SimpleQueue()
    counting = Lock()

    def counted(steps: Iterator[emulator.Step]) -> Iterator[emulator.Step]:
        for step in steps:
            with counting:
                progress.update()
            yield step

    def record(path: Path, job: _Job) -> None:
        play = idle.get()
        try:
            steps = counted(play(job.game, job.key, job.steps))
            write_rollout(path, asdict(job) | {"ale_py": version("ale-py")}, steps)
        except BaseException as error:
            idle.put(partial(_fail_again, error))  # The worker may be stuck in that rollout.
            raise
        idle.put(play)

    pace = 0.1 if sys.stderr.isatty() else 10  # Seconds between lines of a log file.
    with tqdm(desc=title, total=total, unit="step", mininterval=pace) as progress:
        if num_workers == 0:
            idle.put(emulator.play)
            for path, job in jobs.items():
                record(path, job)
            return
        # The workers end first, so after an error or Ctrl-C no thread is left waiting for one.
        with ThreadPoolExecutor(num_workers) as threads, ExitStack() as workers:
            for _ in range(num_workers):
                idle.put(workers.enter_context(_worker()))
            for done in as_completed([threads.submit(record, *item) for item in jobs.items()]):
                done.result()


def _fail_again(error: BaseException, *job: object) -> NoReturn:
    raise error


@contextmanager
def _worker() -> Iterator[Player]:
    """`emulator.play` in another process, because the emulator holds the interpreter's lock.

    multiprocessing would import torch and the user's script again in every worker.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", emulator.__file__]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment) as process,
    ):

        def play(game: str, key: Sequence[int], steps: int) -> Iterator[emulator.Step]:
            assert process.stdin
            assert process.stdout
            try:
                os.write(process.stdin.fileno(), json.dumps([game, key, steps]).encode() + b"\n")
                for _ in range(steps):
                    yield emulator.receive_step(process.stdout)
            except (EOFError, OSError) as error:
                code = process.wait()
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise AtlasError(
                    f"The emulator of {game} stopped ({last_words or f'exit code {code}'}). "
                    "Run again to go on from the finished rollouts."
                ) from error

        try:
            yield play
        finally:
            process.kill()


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
