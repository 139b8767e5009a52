"""Fill the frame cache: eight rollouts, played once, on as many cores as there are."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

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


@dataclass(frozen=True)
class Collection:
    """The rollouts in one folder of the cache."""

    folder: Path | None
    """None keeps them in memory, as for a policy that has no name to be known by."""
    settings: dict[str, Any]
    """All that they depend on, besides `steps`. A file with others is not used."""
    steps: int
    player: ModuleType
    """It has a function `play`, and serves that when it is run as a script."""
    arguments: Callable[[int, int], tuple[Any, ...]]
    """Those of `play`, from a rollout's number and its share of the steps."""
    title: str
    """Such as "pong (probe_steps=1000)"."""
    bytes_per_step: int
    versions: dict[str, str]
    min_episode_frames: int = 1

    def rollouts(self, num_workers: int | None) -> list[Rollout]:
        """Each rollout, played only if the folder lacks a whole one."""
        require_room(self)
        if self.folder is None:
            if distributed.world_size() > 1:
                raise InputError(
                    "Several processes share their frames through the cache, and your own policy "
                    "or environment is cached only under a name. Set cache_name."
                )
            found = self._play(range(NUM_ROLLOUTS), num_workers)
        elif len(found := self._cached()) < NUM_ROLLOUTS:
            with exclusive(self.folder):
                found = self._cached()  # Another run may have held the lock.
                missing = [number for number in range(NUM_ROLLOUTS) if number not in found]
                for path in map(self.path, missing):
                    if path and path.exists():
                        show(f"{path} is damaged, so it is collected again.")
                found |= self._play(missing, num_workers) if missing else {}
        return [found[number] for number in range(NUM_ROLLOUTS)]

    def path(self, number: int) -> Path | None:
        return self.folder and self.folder / f"emulator{number}.rollout"

    def steps_of(self, number: int) -> int:
        return (self.steps + number) // NUM_ROLLOUTS

    def _settings_of(self, number: int) -> dict[str, Any]:
        return self.settings | {"emulator": number, "steps": self.steps_of(number)}

    def _cached(self) -> dict[int, Rollout]:
        found = {}
        for number in range(NUM_ROLLOUTS):
            with suppress(DamagedRollout):
                found[number] = Rollout(self.path(number) or b"", self._settings_of(number))
        return found

    def _play(self, numbers: Sequence[int], num_workers: int | None) -> dict[int, Rollout]:
        count = min(_usable_cores() if num_workers is None else num_workers, len(numbers))
        total, played = sum(map(self.steps_of, numbers)), {}

        def counted(steps: Iterator[Step]) -> Iterator[Step]:
            for step in steps:
                progress.update()
                yield step

        def record(share: Sequence[int], steps: Iterator[Step]) -> None:
            for number in share:
                header, least = self._settings_of(number) | self.versions, self.min_episode_frames
                own = counted(islice(steps, self.steps_of(number)))
                played[number] = write_rollout(self.path(number), header, own, least)

        pace = 0.1 if sys.stderr.isatty() else 10  # Seconds between lines of a log file.
        file = getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # Rich's fails in a notebook.
        title = f"Collecting {self.title}"
        progress = tqdm(desc=title, total=total, file=file, unit="step", mininterval=pace)
        if count == 0:
            with progress, seeded(0):  # A player seeds the global generators: restore them after.
                for number in numbers:
                    arguments = self.arguments(number, self.steps_of(number))
                    with closing(self.player.play(*arguments)) as steps:
                        record([number], steps)
            return played
        # The workers end first, so after an error or Ctrl-C no thread is left waiting for one.
        with progress, ThreadPoolExecutor(count) as threads, ExitStack() as workers:
            shares = [numbers[first::count] for first in range(count)]
            streams = [workers.enter_context(self._worker(share)) for share in shares]
            tasks = [threads.submit(record, *pair) for pair in zip(shares, streams, strict=True)]
            for task in as_completed(tasks):
                task.result()
        return played

    @contextmanager
    def _worker(self, numbers: Sequence[int]) -> Iterator[Iterator[Step]]:
        """The player in another process, because an environment holds the interpreter's lock.

        multiprocessing would import torch and the user's script again in every worker.
        """
        request = pickle.dumps([self.arguments(n, self.steps_of(n)) for n in numbers])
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
        for number in range(NUM_ROLLOUTS):
            path, steps = collection.path(number), collection.steps_of(number)
            size = collection.bytes_per_step * steps
            memory += INDEX_BYTES_PER_STEP * steps + (0 if path else size)
            disk += size if path and not path.exists() else 0
    if folder := collections[0].folder:
        require_disk(disk, folder, task, "Ask for fewer steps, or choose another data_dir.")
    require_memory(memory, task, "Ask for fewer steps.")


def folder_name(name: str, identity: str) -> str:
    """A name that any file system takes, and that no other `identity` shares."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return f"{readable}-{sha256(identity.encode()).hexdigest()[:16]}"


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
