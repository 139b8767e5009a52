"""Fill the frame cache: eight rollouts, played once, on as many cores as there are."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil
from tqdm import tqdm

from lightning_atlas import distributed
from lightning_atlas.data.episodes.rollout import DamagedRollout, Rollout, write_rollout
from lightning_atlas.errors import AtlasError, InputError, show
from lightning_atlas.limits import require_disk, require_memory
from lightning_atlas.playing.steps import BAD_INPUT, Step
from lightning_atlas.randomness import seeded
from lightning_atlas.storage import exclusive

NUM_ROLLOUTS = 8
INDEX_BYTES_PER_STEP = 300


class Job(NamedTuple):
    """One rollout."""

    settings: dict[str, Any]
    """All that it depends on, with its `emulator` and `steps`. A file with others is not used."""
    arguments: tuple[Any, ...]
    """Those of the player's `play`."""


@dataclass(frozen=True)
class Collection:
    """The rollouts in one folder of the cache."""

    folder: Path | None
    """None keeps them in memory, as for a policy that has no name to be known by."""
    jobs: Sequence[Job]
    player: ModuleType
    """It has a function `play`, and serves that when it is run as a script."""
    title: str
    """Such as "pong (probe_steps=1000)"."""
    bytes_per_step: int
    versions: dict[str, str]
    min_episode_frames: int = 1

    def rollouts(self, num_workers: int | None) -> list[Rollout]:
        """Each job's rollout, played only if the folder lacks a whole one."""
        require_room(self)
        if self.folder is None:
            if distributed.world_size() > 1:
                raise InputError(
                    "Several processes share their frames through the cache, and your own policy "
                    "or environment is cached only under a name. Set cache_name."
                )
            found = self._play(self.jobs, num_workers)
        elif len(found := self._cached()) < len(self.jobs):
            with exclusive(self.folder):
                found = self._cached()  # Another run may have held the lock.
                missing = [job for number, job in enumerate(self.jobs) if number not in found]
                for path in map(self.path, missing):
                    if path and path.exists():
                        show(f"{path} is damaged, so it is collected again.")
                found |= self._play(missing, num_workers) if missing else {}
        return [found[number] for number in range(len(self.jobs))]

    def path(self, job: Job) -> Path | None:
        return self.folder and self.folder / f"emulator{job.settings['emulator']}.rollout"

    def _cached(self) -> dict[int, Rollout]:
        found = {}
        for number, job in enumerate(self.jobs):
            with suppress(DamagedRollout):
                found[number] = Rollout(self.path(job) or b"", job.settings)
        return found

    def _play(self, jobs: Sequence[Job], num_workers: int | None) -> dict[int, Rollout]:
        count = min(_usable_cores() if num_workers is None else num_workers, len(jobs))
        total, played = sum(job.settings["steps"] for job in jobs), {}

        def counted(steps: Iterator[Step]) -> Iterator[Step]:
            for step in steps:
                progress.update()
                yield step

        def record(share: Sequence[Job], steps: Iterator[Step]) -> None:
            for job in share:
                header, least = job.settings | self.versions, self.min_episode_frames
                own = counted(islice(steps, job.settings["steps"]))
                played[job.settings["emulator"]] = write_rollout(self.path(job), header, own, least)

        pace = 0.1 if sys.stderr.isatty() else 10  # Seconds between lines of a log file.
        file = getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # Rich's fails in a notebook.
        title = f"Collecting {self.title}"
        progress = tqdm(desc=title, total=total, file=file, unit="step", mininterval=pace)
        if count == 0:
            with progress, seeded(0):  # A player seeds the global generators: restore them after.
                for job in jobs:
                    with closing(self.player.play(*job.arguments)) as steps:
                        record([job], steps)
            return played
        # The workers end first, so after an error or Ctrl-C no thread is left waiting for one.
        with progress, ThreadPoolExecutor(count) as threads, ExitStack() as workers:
            shares = [jobs[first::count] for first in range(count)]
            streams = [workers.enter_context(self._worker(share)) for share in shares]
            tasks = [threads.submit(record, *pair) for pair in zip(shares, streams, strict=True)]
            for task in as_completed(tasks):
                task.result()
        return played

    @contextmanager
    def _worker(self, jobs: Sequence[Job]) -> Iterator[Iterator[Step]]:
        """The player in another process, because an environment holds the interpreter's lock.

        multiprocessing would import torch and the user's script again in every worker.
        """
        request = pickle.dumps([job.arguments for job in jobs])
        command, pipe = [sys.executable, "-P", str(self.player.__file__)], subprocess.PIPE
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "PYTHONIOENCODING": "utf-8",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }

        def steps(process: Any) -> Iterator[Step]:
            try:
                with os.fdopen(process.stdin.fileno(), "wb", closefd=False) as requests:
                    requests.write(request)
                while True:
                    yield Step(*pickle.load(process.stdout))
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                code = process.wait()
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                if code == BAD_INPUT:
                    raise InputError(last_words) from None
                raise AtlasError(
                    f"Playing {self.title} stopped ({last_words or f'exit code {code}'}). Run "
                    "again to go on from the finished rollouts. With num_workers=0, an error in "
                    "your own code shows its traceback."
                ) from error

        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=variables) as worker,
        ):
            try:
                yield steps(worker)
            finally:
                worker.kill()


def require_room(*collections: Collection) -> None:
    """Refuse, before any is played, collections that the disk or the memory cannot hold."""
    task = f"Collecting {' and '.join(collection.title for collection in collections)}"
    disk = memory = 0
    for collection in collections:
        for job in collection.jobs:
            path, size = collection.path(job), collection.bytes_per_step * job.settings["steps"]
            memory += INDEX_BYTES_PER_STEP * job.settings["steps"] + (0 if path else size)
            disk += size if path and not path.exists() else 0
    if folder := collections[0].folder:
        require_disk(disk, folder, task, "Ask for fewer steps, or choose another data_dir.")
    require_memory(memory, task, "Ask for fewer steps.")


def shares_of(steps: int) -> list[int]:
    """The steps of each rollout."""
    return [(steps + index) // NUM_ROLLOUTS for index in range(NUM_ROLLOUTS)]


def folder_name(name: str, identity: str) -> str:
    """A name that any file system takes, and that no other `identity` shares."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return f"{readable}-{sha256(identity.encode()).hexdigest()[:16]}"


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
