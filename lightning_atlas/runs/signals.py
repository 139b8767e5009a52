"""Ctrl-C and SIGTERM: a run stops at once, unless it must first reach a step that it can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_atlas import distributed

_ECHO_SECONDS = 1  # A second Ctrl-C this soon is only the launcher forwarding the first.


class Stopped(BaseException):
    """A signal has ended the run. As with KeyboardInterrupt, `except Exception` misses it."""

    def __init__(self, number: int) -> None:
        super().__init__("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)
        self.number, self.exit_status = number, 128 + number


class StopSignals(Callback):
    """Raises `Stopped` on a signal. While `held` is set, that is put off until `release`."""

    def __init__(self) -> None:
        self.held = False
        self._number = 0
        self._received_at = 0.0
        self._is_stopping = False
        self._earlier_handlers: dict[int, Any] = {}

    @contextmanager
    def handling(self) -> Iterator[None]:
        self.stop_on(signal.SIGINT)
        self.stop_on(signal.SIGTERM)
        try:
            yield
        finally:
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)

    def stop_on(self, number: int) -> None:
        """Handle this signal until `handling` ends, unless the process was told to ignore it."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN:
            self._earlier_handlers.setdefault(number, signal.signal(number, self._receive))

    def wants_stop(self, trainer: Trainer, ask_others: bool) -> bool:
        """Whether any process got a signal. With several, all must call with `ask_others` set."""
        if trainer.world_size == 1:
            return bool(self._number)
        if not ask_others:
            return False
        votes = distributed.sum_across(torch.tensor([self._number, bool(self._number)]))
        total, count = votes.tolist()
        if count and not self._number:
            agreed = (number for number in self._earlier_handlers if total == count * number)
            self._number = next(agreed, signal.SIGTERM)
        return bool(count)

    def release(self) -> None:
        """Call after saving. Stops now if a signal was put off, or else at the next signal."""
        self.held = False
        if self._number:
            self._is_stopping = True
            raise Stopped(self._number)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has just put in a SIGTERM handler that exits with 0, or hangs under DDP.
        for number in self._earlier_handlers:
            signal.signal(number, self._receive)

    on_validation_start = on_test_start = on_train_start

    def on_exception(self, trainer: Trainer, _: LightningModule, exception: BaseException) -> None:
        launcher = trainer.strategy.launcher
        if isinstance(exception, Stopped) and launcher is not None:
            launcher.kill(signal.SIGTERM)  # The processes that we started would wait for us.

    def _receive(self, number: int, _: Any) -> None:
        if not self._number:
            self._number, self._received_at = number, monotonic()
        is_repeated = monotonic() - self._received_at > _ECHO_SECONDS
        if (number == signal.SIGINT and is_repeated) or not (self.held or self._is_stopping):
            self.release()
