"""When a measuring callback runs, its control, and where its results go."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer

from lightning_atlas import compat, distributed, starts
from lightning_atlas.callbacks.base.ddp_spawn_metrics import fit_metrics_into_pipe
from lightning_atlas.callbacks.base.outcome import scores_beside
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import Split
from lightning_atlas.errors import AtlasWarning, InputError, warn
from lightning_atlas.evaluation.control import fault_of_control
from lightning_atlas.evaluation.digests import weights_digest
from lightning_atlas.evaluation.memory import forget, memory_of
from lightning_atlas.evaluation.subject import Subject, held_still
from lightning_atlas.plain_values import PlainArguments, without_numpy
from lightning_atlas.reporting.figures.saving import save_figure
from lightning_atlas.reporting.loggers import log_figure
from lightning_atlas.reporting.style import Figure, own_style
from lightning_atlas.results import (
    BASELINE,
    CONTROL,
    RANDOM_WEIGHTS,
    STARTING_WEIGHTS,
    Result,
    Score,
)
from lightning_atlas.runs.checkpoints import is_last_step
from lightning_atlas.runs.folder import begin_call, end_call, folders_nearby, results_folder
from lightning_atlas.runs.record import RunRecord

Metrics = Mapping[str, float | Score]
T = TypeVar("T")

_CURES = {
    RANDOM_WEIGHTS: "Give the module a method `untrained_copy()` that returns a newly made one.",
    STARTING_WEIGHTS: "For a control with random weights, test the weights in a new module, "
    "under another default_root_dir.",
}


class Measurement(Callback, PlainArguments, ABC):
    """Measures a module at every validation and on the test split. A subclass defines `measure`.

    Every process runs `measure`, and must return the same numbers.
    """

    def __init__(self) -> None:
        self.findings = Result()
        """The latest measurement's scores, tables, notes and warnings."""
        self.results: dict[Split, Result] = {}
        self.folder: Path | None = None
        """The run's folder, on the one process that writes files. None on the others."""
        self.is_last = False
        """Whether no other measurement follows this one, so that costly extras are worth it."""
        self._shown_warnings: set[str] = set()
        self._control_calls = 0

    @abstractmethod
    def measure(self, subject: Subject, split: Split) -> Metrics:
        """Metrics by name, without the `val/` or `test/` in front.

        The control's start with `untrained/`, and a baseline's with `baseline/`. Return a `Score`
        to say how a metric is read.
        """

    def control(self, subject: Subject, split: Split, measure: Callable[[Subject], T]) -> T:
        """`measure(untrained control)`. The control never changes, so it runs once a split."""
        # Each measurement makes new functions, so one is known by its code and its turn.
        self._control_calls += 1
        function = getattr(measure, "__code__", None), self._control_calls
        memory, key = memory_of(subject.trainer), (self, split, self.is_last, function)
        with memory.control_of(subject) as control:
            known = memory.store(control).passing
            if key not in known:
                known[key] = measure(control)
            if "fault" not in known:
                fault = fault_of_control(subject, control, memory.control_weights)
                known["fault"] = next(filter(None, distributed.gather_objects(fault)), None)
        self.findings.control = "" if known.get("fault") else memory.control_weights
        if known.get("fault"):
            warn(
                subject.trainer,
                f"The untrained copy of {type(subject.module).__name__} {known['fault']}. It is no "
                "control, so the `untrained/` scores are left out. "
                + _CURES[memory.control_weights],
            )
        return known[key]

    def has_control(self, subject: Subject, split: Split) -> bool:
        """Whether the control deserves its name, once it has been measured."""
        return not memory_of(subject.trainer).of_control.passing.get("fault")

    def warn(self, message: str) -> None:
        """Record a reason to distrust this measurement. The last one's are shown, each once."""
        if message not in self.findings.warnings:
            self.findings.warnings.append(message)

    def draw(
        self, trainer: Trainer, name: str, make: Callable[[], Figure | None], caption: str = ""
    ) -> None:
        """Save `make()` as `figures/<name>.png`. It runs on one process, so use no collectives.

        It is also saved in the `figure_format` of the trainer's `RunReport`.
        """
        if self.folder is None:
            return
        with own_style():
            if (figure := make()) is not None:
                path = save_figure(figure, self.folder, name, setting_of(trainer, "figure_format"))
                log_figure(trainer, path)
                self.findings.captions[name] = caption

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        begin_call(trainer)
        memory_of(trainer).start_call()
        self.findings, self.results = Result(), {}
        self.folder = None if stage == "fit" else self.folder
        _put_weight_swaps_last(trainer)
        # Compare names, since `pytorch_lightning` defines a separate LightningModule class.
        step = getattr(pl_module.validation_step, "__qualname__", None)
        if stage == "fit" and step == "LightningModule.validation_step":
            warn(
                pl_module,
                f"The callbacks measure at validation, and {type(pl_module).__name__} has no "
                "validation_step. Add an empty one, and pass a validation loader.",
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._remember_start(trainer, pl_module)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._remember_start(trainer, pl_module)  # A lazy layer has weights only by now.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if not starts.start_in(checkpoint):  # Another measurement may have done both.
            starts.save_start(pl_module, checkpoint)
            checkpoint.update(without_numpy(checkpoint))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if trainer.state.fn != "fit" and "averaging_state" in checkpoint:
            # After a fit, weight averaging would load the raw weights, as if to train on.
            checkpoint["current_model_state"] = checkpoint["state_dict"]
        starts.load_start(pl_module, checkpoint)
        memory_of(trainer).sought_start = starts.start_of(pl_module) is not None

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._measure_and_log(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measure_and_log(trainer, pl_module, "test")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.conclude(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.conclude(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.folder = results_folder(trainer) if trainer.is_global_zero else None
        self.conclude(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.folder and self._is_first(trainer):
            self._note_weights(pl_module)
            # Whoever turns checkpoints off wants no large files, but a spawned process ends here.
            saves = bool(trainer.checkpoint_callbacks) and not getattr(trainer, "fast_dev_run", 0)
            is_spawned = compat.trains_in_copies(trainer.strategy)
            starts.write_start(pl_module, self.folder, saves, is_spawned)
        end_call(trainer)
        fit_metrics_into_pipe(trainer, stage)
        if stage == "test":
            forget(trainer)

    # For the base classes

    def conclude(self, trainer: Trainer) -> None:
        """Show the last measurement's warnings. Those of a half-trained model are only noise."""
        if trainer.is_global_zero and not setting_of(trainer, "record"):  # A report shows them.
            for message in self.findings.warnings:
                if message not in self._shown_warnings:
                    self._shown_warnings.add(message)
                    warnings.warn(message, AtlasWarning, stacklevel=2)

    @contextmanager
    def measuring(self, trainer: Trainer, module: LightningModule) -> Iterator[Subject]:
        self.folder = results_folder(trainer) if trainer.is_global_zero else None
        memory = memory_of(trainer)
        if trainer.state.fn != "fit" and not memory.sought_start:
            memory.sought_start = True  # Most ways of loading weights tell no callback.
            starts.find_start(module, trainer, weights_digest(module), folders_nearby(trainer))
        with held_still(module, trainer) as subject, memory.following(subject):
            yield subject
        if trainer.state.fn == "fit" and self._is_first(trainer):
            self._note_weights(module)  # Only now, since a `forward` may constrain them.

    def _is_first(self, trainer: Trainer) -> bool:
        """Whether it does what one measurement does for all."""
        listed = (c for c in callbacks_of(trainer, object) if isinstance(c, Measurement))
        return self is next(listed, self)  # Another callback may pass its hooks on to this one.

    def _remember_start(self, trainer: Trainer, module: LightningModule) -> None:
        starts.remember_start(module, trainer)
        if (start := starts.start_of(module)) and not start.led_to:
            self._note_weights(module)

    def _note_weights(self, module: LightningModule) -> None:
        if start := starts.start_of(module):
            start.led_to.append(weights_digest(module))

    def _measure_and_log(self, trainer: Trainer, module: LightningModule, split: Split) -> None:
        ends_here = trainer.should_stop or is_last_step(trainer)
        ends_here = ends_here and not setting_of(trainer, "tests_afterwards")
        self.findings, self.is_last = Result(), trainer.state.fn != "fit" or ends_here
        self._control_calls = 0
        with self.measuring(trainer, module) as subject:
            metrics = self.measure(subject, split).items()
        scores = {name: v if isinstance(v, Score) else Score(v) for name, v in metrics}
        if not self.has_control(subject, split):
            scores = {k: score for k, score in scores.items() if not k.startswith(f"{CONTROL}/")}
        values = {name: score.value for name, score in scores.items()}
        control, baseline = _taken(scores, CONTROL), _taken(scores, BASELINE)
        self.findings.scores = scores_beside(scores, control, baseline)
        self._refuse_clashes(trainer)
        self.results[split] = self.findings
        for name, value in values.items():
            # All processes hold the same value. Reduce with max, because a mean would round it.
            module.log(f"{split}/{name}", float(value), sync_dist=True, reduce_fx="max")

    def _refuse_clashes(self, trainer: Trainer) -> None:
        for other in takewhile(lambda other: other is not self, callbacks_of(trainer, object)):
            theirs = other.findings.scores if isinstance(other, Measurement) else {}
            for name in sorted(theirs.keys() & self.findings.scores.keys()):
                if abs(theirs[name].value - self.findings.scores[name].value) > 0:
                    raise InputError(
                        f"{type(other).__name__} and {type(self).__name__} both log {name}, so "
                        "one would overwrite the other. Give one a `name`."
                    )


def _taken(scores: dict[str, Score], rival: str) -> dict[str, Score]:
    """Remove and return those scores that stand beside others as this rival's."""
    names = [name for name in scores if f"{rival}/{name}" in scores]
    return {name: scores.pop(f"{rival}/{name}") for name in names}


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


def setting_of(trainer: Trainer, name: str) -> Any:
    """An attribute of the trainer's `RunReport`, which is known by its record. None without one."""
    for callback in callbacks_of(trainer, object):
        if isinstance(getattr(callback, "record", None), RunRecord):
            return getattr(callback, name, None)
    return None
