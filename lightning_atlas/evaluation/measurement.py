"""What all measuring callbacks share: when they run, their control, and where results go."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning import Callback, LightningModule, Trainer

from lightning_atlas import compat, distributed
from lightning_atlas.contracts import Split
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.control_check import control_fault
from lightning_atlas.evaluation.ddp_spawn_metrics import fit_metrics_into_pipe
from lightning_atlas.evaluation.frozen_model import Subject, held_still, is_yet_to_train, untrained
from lightning_atlas.evaluation.pixel_range import watching_step
from lightning_atlas.probing.jackknife import Jackknifed, difference_error
from lightning_atlas.reporting.findings import Findings, save_figure
from lightning_atlas.reporting.loggers import log_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metrics = dict[str, float]
T = TypeVar("T")

SPLIT_TITLES = {"train": "Training split", "val": "Validation split", "test": "Test split"}


class Measurement(Callback, ABC):
    """Measures a module at every validation and on the test split. A subclass defines `measure`.

    Every process runs `measure`, and must return the same numbers.
    """

    def __init__(self) -> None:
        self.findings = Findings()
        self.folder: Path | None = None
        """The run's folder, on the one process that writes files. None on the others."""
        self._result_cache = Cache()
        self._warned: set[str] = set()
        self._split_being_measured: Split | None = None
        self._logged: Metrics = {}
        self._latest_warnings: dict[str, str] = {}
        self._command_shows_warnings = False
        self._step_watch = ExitStack()

    @abstractmethod
    def measure(self, subject: Subject, split: Split) -> Metrics:
        """Metrics by name, without the `val/` or `test/` in front."""

    def _measures_the_datamodule(self) -> bool:
        """Whether the inputs are known to come from the Trainer's DataModule."""
        return False

    def control(self, subject: Subject, split: Split, measure: Callable[[Subject], Any]) -> Any:
        """`measure(untrained control)`. The control never changes, so it runs once a split."""
        if ("control", split) not in self._result_cache:
            with untrained(subject) as control:
                self._result_cache["control", split] = measure(control)
            self._result_cache["control calls", split] = subject.feed.control_calls
        return self._result_cache["control", split]

    def has_control(self, subject: Subject, split: Split) -> bool:
        """Whether the control deserves its name, once it and the model have both been measured."""
        if ("control", split) not in self._result_cache:
            return True
        calls = subject.feed.model_calls, self._result_cache["control calls", split]
        faults = distributed.gather_objects(control_fault(*calls, is_yet_to_train(subject.module)))
        if fault := faults[0] or next(filter(None, faults), None):
            self._warn_of_model(
                subject.trainer,
                f"The untrained copy of {type(subject.module).__name__} {fault}. It is no control, "
                "so the `untrained/` scores are left out. Give the module a method "
                "`untrained_copy()` that returns a newly initialised one.",
            )
        return not fault

    def warn(self, message: str) -> None:
        """Record a reason to distrust this measurement, and show it once. It names the split."""
        text = message
        if self._split_being_measured and not re.search(r"\bsplit\b", message):
            text = f"{SPLIT_TITLES[self._split_being_measured]}: {message}"
        self._record(message, text)
        self._show_once(message, text)

    def draw(self, trainer: Trainer, name: str, make: Callable[[], "Figure"]) -> None:
        """Save `make()` as `figures/<name>.png`. It runs on one process, so use no collectives.

        It is also saved in the `figure_format` of the trainer's `RunReport`.
        """
        if self.folder is not None:
            formats = (getattr(c, "figure_format", None) for c in callbacks_of(trainer, Callback))
            path = save_figure(make(), self.folder, name, next(filter(None, formats), None))
            log_figure(trainer, path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        log_dir = trainer.log_dir or trainer.default_root_dir  # A collective: call it on all ranks.
        self.folder = Path(log_dir) if trainer.is_global_zero else None
        self._result_cache.start_stage()
        self._step_watch.close()
        self._logged = {}
        _put_weight_swaps_last(trainer)
        # Compare names, since `pytorch_lightning` defines a separate LightningModule class.
        step = getattr(pl_module.validation_step, "__qualname__", None)
        if stage == "fit" and step == "LightningModule.validation_step":
            self.warn(
                f"{type(self).__name__} measures at validation, and {type(pl_module).__name__} "
                "has no validation_step. Add an empty one, and pass a validation loader."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fit_metrics_into_pipe(trainer, stage)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0:
            self._step_watch.enter_context(watching_step(pl_module, batch))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._step_watch.close()

    on_validation_batch_start = on_test_batch_start = on_train_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._step_watch.close()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._run(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run(trainer, pl_module, "test")

    def _record(self, kind: str, message: str) -> None:
        if kind not in self._latest_warnings:
            self._latest_warnings[kind] = message
            self.findings.warnings.append(message)

    def _show_once(self, kind: str, message: str) -> None:
        if self.folder is not None and not (kind in self._warned or self._command_shows_warnings):
            self._warned.add(kind)
            warnings.warn(message, AtlasWarning, stacklevel=3)

    def _warn_of_model(self, trainer: Trainer, message: str) -> None:
        """Every callback meets such a fault on every split, and only the first shows it."""
        self._record(message, message)
        if not any(message in other._warned for other in _measurements(trainer)):
            self._show_once(message, message)

    def _run(self, trainer: Trainer, module: LightningModule, split: Split) -> None:
        self._step_watch.close()
        self.findings, self._split_being_measured = Findings(), split
        earlier, self._latest_warnings = self._latest_warnings, {}
        self._command_shows_warnings = _is_under_our_command(trainer)
        with held_still(module, trainer) as subject:
            metrics = self.measure(subject, split)
            if not self.has_control(subject, split):
                metrics = _without_control(metrics)
                for rows in self.findings.tables.values():
                    rows[:] = map(_without_control, rows)
            errors = _difference_errors(metrics).items()
            self.findings.difference_errors = {f"{split}/{name}": found for name, found in errors}
            for rows in self.findings.tables.values():
                rows[:] = map(_with_errors, rows)
            leftover = compat.leftover_datamodule(trainer)
            if leftover is not None and self._measures_the_datamodule():
                self._warn_of_model(
                    trainer,
                    f"This call was given loaders, but the Trainer still holds an earlier "
                    f"{type(leftover).__name__}, which callbacks without loaders of their own "
                    "measure. To measure other data, pass a DataModule, or use a new Trainer.",
                )
            for doubt in subject.feed.doubts:
                self._warn_of_model(trainer, doubt)
        if self._command_shows_warnings and split == "test":  # Keep the last validation's too.
            for kind, message in earlier.items():
                self._record(kind, message)
        self._split_being_measured, self._logged = None, prefixed(split, metrics)
        self._refuse_clashes(trainer)
        for name, value in metrics.items():
            # All processes hold the same value. Reduce with max, because a mean would round it.
            module.log(f"{split}/{name}", float(value), sync_dist=True, reduce_fx="max")

    def _refuse_clashes(self, trainer: Trainer) -> None:
        for earlier in takewhile(lambda other: other is not self, _measurements(trainer)):
            for name in sorted(earlier._logged.keys() & self._logged.keys()):
                if abs(earlier._logged[name] - self._logged[name]) > 0:
                    raise InputError(
                        f"{type(earlier).__name__} and {type(self).__name__} both log {name}, so "
                        "one would overwrite the other. Give one a `name`."
                    )


def _measurements(trainer: Trainer) -> list[Measurement]:
    return callbacks_of(trainer, Measurement)  # type: ignore[type-abstract]


def _is_under_our_command(trainer: Any) -> bool:
    """The command line prints every recorded warning under its closing table."""
    records = (getattr(callback, "record", None) for callback in trainer.callbacks)
    return any(getattr(record, "commands", None) for record in records)


def _without_control(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if not re.search(r"(^|/)untrained[/_]", k)}


def _difference_errors(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each jackknifed score, the standard error of its difference from its control."""
    return {
        name: {"error": difference_error(v, control), "unit": v.units.kind, "count": v.units.count}
        for name, v in values.items()
        if isinstance(v, Jackknifed)
        and isinstance(control := values.get(f"untrained/{name}"), Jackknifed)
    }


def _with_errors(row: dict[str, Any]) -> dict[str, Any]:
    """A table's row in plain numbers, with a column for each standard error."""
    errors = {f"{k}_difference_error": v["error"] for k, v in _difference_errors(row).items()}
    return {k: float(v) if isinstance(v, Jackknifed) else v for k, v in row.items()} | errors


def _put_weight_swaps_last(trainer: Any) -> None:
    """Have every measurement see the weights that the validation or test steps saw.

    Weight averaging swaps its weights in when an evaluation epoch starts, and out when it ends,
    which is also when we measure. Lightning calls callbacks in the order of their list.
    """

    def brackets(callback: Any, stage: str) -> bool:
        hooks = (getattr(callback, f"on_{stage}_epoch_{edge}") for edge in ("start", "end"))
        return not any(getattr(h, "__qualname__", "").startswith("Callback.on_") for h in hooks)

    def swaps(callback: Any) -> bool:
        is_ours = isinstance(callback, Measurement)
        return not is_ours and (brackets(callback, "validation") or brackets(callback, "test"))

    callbacks = trainer.callbacks
    end = max((i + 1 for i, c in enumerate(callbacks) if isinstance(c, Measurement)), default=0)
    # A new list, since Lightning is looping over the old one.
    trainer.callbacks = sorted(callbacks[:end], key=swaps) + callbacks[end:]


def require_own_name(callback: Any, trainer: Trainer, kind: type) -> None:
    """Refuse another callback of this kind with the same `name`, before any training."""
    others: list[Any] = callbacks_of(trainer, kind)
    if any(other is not callback and other.name == callback.name for other in others):
        raise InputError(
            f"Two {kind.__name__}s would log the same metrics. Give each its own `name`."
        )


def require_file_name(name: str) -> None:
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(
            f"name cannot be {name!r}, since files are named after it. Use letters, digits, "
            "_ and -."
        )


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    return [found for found in getattr(trainer, "callbacks", []) if isinstance(found, kind)]


def prefixed(prefix: str | None, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}" if prefix else name: value for name, value in metrics.items()}
