"""Running a sweep's runs one after another, each in a process of its own."""

import os
import shlex
import signal
import subprocess
import sys
from codecs import getincrementaldecoder
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
        """Those that another sweep was running."""
        self.failed: list[tuple[PlannedRun, str]] = []
        self.signal: int | None = None
        """The signal that ended the sweep early."""
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, runs: Sequence[PlannedRun]) -> None:
        with self._stopping_on_signals():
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
        """Why the run failed, if it did."""
        command = [*_PROGRAM, *next_arguments(run)]
        errors = _ErrorOutput()
        with errors.relayed() as stderr:
            self._process = subprocess.Popen(command, stderr=stderr)
            status = self._process.wait()
        if status == 0 and next_step(run) == "skip":
            return None
        if status < 0:
            hint = ", as happens when memory runs out" if -status == 9 else ""
            return f"ended by signal {-status}{hint}"
        return (errors.cause() or f"exit status {status}") if status else "stopped early"

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def stop(number: int, _: Any) -> None:
            self.signal = number
            # The terminal sends Ctrl-C to the run as well. Either way, it gets time to save.
            if number == signal.SIGTERM and self._process is not None:
                self._process.terminate()

        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, stop))
            yield


class _ErrorOutput:
    """Passes on a run's standard error as it comes, and keeps the end of it."""

    def __init__(self) -> None:
        self._tail = ""

    def cause(self) -> str | None:
        lines = [line.strip() for line in self._tail.splitlines() if line.strip()]
        errors = [line for line in lines if line.startswith("error: ")]
        return (errors or lines)[-1] if lines else None

    @contextmanager
    def relayed(self) -> Iterator[int]:
        """The file descriptor to write to. It is a terminal if ours is, so progress bars move."""
        if sys.platform != "win32" and sys.stderr.isatty():
            import termios

            reader, writer = os.openpty()
            termios.tcsetwinsize(writer, termios.tcgetwinsize(sys.stderr))
        else:
            reader, writer = os.pipe()
        thread = Thread(target=self._relay, args=(reader,), daemon=True)
        thread.start()
        try:
            yield writer
        finally:
            os.close(writer)
            thread.join(timeout=10)  # A worker that outlives a killed run keeps it open.

    def _relay(self, reader: int) -> None:
        decoder = getincrementaldecoder(sys.stderr.encoding or "utf-8")("backslashreplace")
        with open(reader, "rb", buffering=0) as stream, suppress(OSError):  # How a terminal ends.
            while chunk := stream.read(_TAIL):
                text = decoder.decode(chunk)
                self._tail = (self._tail + text)[-_TAIL:]
                print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def _claimed(run: PlannedRun) -> Iterator[bool]:
    """Whether no other sweep has this run. The claim ends with the process, however that ends."""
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
