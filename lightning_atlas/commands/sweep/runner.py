"""Running a sweep's runs one after another, each in a process of its own."""

import shlex
import signal
import subprocess
import sys
from codecs import iterdecode
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from threading import Thread
from typing import Any, Literal

from filelock import FileLock, Timeout

from lightning_atlas.commands.sweep.plan import PlannedRun
from lightning_atlas.errors import StorageError
from lightning_atlas.reporting.summary import SUMMARY_NAME

Step = Literal["skip", "resume", "start"]
_PROGRAM = (sys.executable, "-m", "lightning_atlas")
_TAIL = 16_384
_CHECKPOINT = "checkpoints/last.ckpt"


def next_step(run: PlannedRun) -> Step:
    if (run.folder / SUMMARY_NAME).is_file():
        return "skip"
    return "resume" if (run.folder / _CHECKPOINT).is_file() else "start"


def next_arguments(run: PlannedRun) -> list[str]:
    resumes = next_step(run) == "resume"
    return run.arguments() + (["--ckpt_path", str(run.folder / _CHECKPOINT)] if resumes else [])


def next_command(run: PlannedRun) -> str:
    return shlex.join(["lightning-atlas", *next_arguments(run)])


class Runner:
    def __init__(self) -> None:
        self.done: list[PlannedRun] = []
        self.skipped: list[PlannedRun] = []
        self.taken: list[PlannedRun] = []
        """The runs that another sweep was running."""
        self.failed: list[tuple[PlannedRun, str]] = []
        self.signal: int | None = None
        """The signal that ended the sweep early."""
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, runs: Sequence[PlannedRun]) -> None:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, self._stop))
            for place, run in enumerate(runs, 1):
                if self.signal is not None:
                    return
                with _claimed(run) as is_ours:
                    step = next_step(run)
                    if step == "skip" or not is_ours:
                        (self.skipped if step == "skip" else self.taken).append(run)
                        continue
                    print(f"\n[{place}/{len(runs)}] {step} {run.name}", flush=True)
                    cause = self._fit(run)
                if cause is None:
                    self.done.append(run)
                elif self.signal is None:
                    self.failed.append((run, cause))

    def _fit(self, run: PlannedRun) -> str | None:
        """Run `fit` in a new process. Returns why it failed, or None if it finished."""
        command = [*_PROGRAM, *next_arguments(run)]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE)
        tail: deque[str] = deque(maxlen=_TAIL)
        reader = Thread(target=_pass_on, args=(self._process.stderr, tail), daemon=True)
        reader.start()
        status = self._process.wait()
        reader.join(timeout=10)  # A worker that outlives a killed run keeps the pipe open.
        if status == 0 and next_step(run) == "skip":
            return None
        if status < 0:
            hint = ", as happens when memory runs out" if -status == 9 else ""
            return f"ended by signal {-status}{hint}"
        if status == 0:
            return "stopped early"
        return _last_error("".join(tail)) or f"exit status {status}"

    def _stop(self, number: int, _: Any) -> None:
        self.signal = number
        # The terminal sends Ctrl-C to the run as well. Either way, it gets time to save.
        if number == signal.SIGTERM and self._process is not None:
            self._process.terminate()


def _pass_on(stream: BufferedReader, tail: deque[str]) -> None:
    """Print a run's standard error as it comes, and keep its last characters in `tail`."""
    encoding = sys.stderr.encoding or "utf-8"
    with stream:
        for text in iterdecode(iter(stream.read1, b""), encoding, "backslashreplace"):
            tail.extend(text)
            print(text, end="", file=sys.stderr, flush=True)


def _last_error(output: str) -> str | None:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith("error: ")]
    return (errors or lines)[-1] if lines else None


@contextmanager
def _claimed(run: PlannedRun) -> Iterator[bool]:
    """Lock the run, and yield False if another sweep has it. The lock ends with the process."""
    lock = FileLock(run.folder.parent / ".sweep" / f"{run.name}.lock")
    is_ours = True
    try:
        if next_step(run) != "skip":
            (run.folder.parent / ".sweep").mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
    except Timeout:
        is_ours = False
    except NotImplementedError:
        pass  # Some clusters' file systems have no locks. Shards need none.
    except OSError as error:
        raise StorageError(
            f"Cannot write in {run.folder.parent}: {error.strerror}. "
            "Choose another folder with --trainer.default_root_dir."
        ) from error
    try:
        yield is_ours
    finally:
        lock.release()
