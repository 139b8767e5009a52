"""Running a sweep's runs one after another, each in a process of its own."""

import signal
import subprocess
import sys
from codecs import iterdecode
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from threading import Thread
from typing import Any

from lightning_atlas.commands.sweep.plan import PlannedRun
from lightning_atlas.errors import InputError
from lightning_atlas.storage import occupied

_PROGRAM = (sys.executable, "-m", "lightning_atlas")
_TAIL = 16_384


class Runner:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failed: list[tuple[PlannedRun, str]] = []
        self.signal: int | None = None
        """The signal that ended the sweep early."""
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, runs: Sequence[PlannedRun]) -> None:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, self._stop))
            for place, run in enumerate(runs, 1):
                self.outcomes[self._outcome(run, f"[{place}/{len(runs)}]")] += 1

    def _outcome(self, run: PlannedRun, place: str) -> str:
        if run.next_step == "skip":
            return "finished before"
        if self.signal:
            return "left to do"
        if run.was_edited():
            self.failed.append((run, "Its config was edited meanwhile. Start the sweep again."))
            return "failed"
        with suppress(InputError), occupied(run.folder.parent / ".sweep" / run.name, cure=""):
            if run.next_step != "skip":  # The sweep that held the lock may have just ended it.
                print(f"\n{place} {run.next_step} {run.name}", flush=True)
                return self._fit(run)
        return "left to another sweep"

    def _fit(self, run: PlannedRun) -> str:
        self._process = subprocess.Popen([*_PROGRAM, *run.arguments()], stderr=subprocess.PIPE)
        tail: deque[str] = deque(maxlen=_TAIL)
        reader = Thread(target=_pass_on, args=(self._process.stderr, tail), daemon=True)
        reader.start()
        status = self._process.wait()
        reader.join(timeout=10)  # A worker that outlives a killed run keeps the pipe open.
        if status == 0 and run.next_step == "skip":
            return "finished now"
        if self.signal:
            return "left to do"
        self.failed.append((run, _cause(status, "".join(tail))))
        return "failed"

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


def _cause(status: int, output: str) -> str:
    if status < 0:
        return f"ended by signal {-status}" + ", as happens when memory runs out" * (status == -9)
    lines = [f"exit status {status}", *filter(str.strip, output.splitlines())]
    errors = [line for line in lines if line.startswith("error: ")]
    return (errors or lines)[-1] if status else "stopped early"
