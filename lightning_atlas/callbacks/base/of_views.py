"""A measurement of one view. Its data, its control and its figures are dealt with here."""

import re
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_atlas import compat
from lightning_atlas.callbacks.base.measurement import Measurement, Metrics, setting_of
from lightning_atlas.callbacks.base.outcome import Drawing, Outcome, best_of, rows_beside
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import datamodule_of, require_one_stream
from lightning_atlas.evaluation.memory import memory_of
from lightning_atlas.evaluation.splits import Loaders, Splits, Task
from lightning_atlas.evaluation.subject import Subject, first_seed, held_still
from lightning_atlas.evaluation.view import View
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.results import BASELINE, CONTROL


class ViewMeasurement(Measurement):
    """A subclass defines `assess`, which is called for the model, its control and the baseline.

    Args:
        name: Tells it from others of its class.
        loaders: Its own data, in place of the Trainer's DataModule.
        task: What the labels of those loaders are, if they have any.
        ignore_label: The label that means "unlabelled".
        at_validation: False measures only at the test.
        baseline: Whether its scores get a baseline.
    """

    data: Splits

    def __init__(
        self,
        name: str | None,
        loaders: Loaders | None = None,
        task: Task | None = None,
        ignore_label: int | None = None,
        at_validation: bool = True,
        baseline: bool = False,
    ) -> None:
        super().__init__()
        if name is not None and not re.fullmatch(r"[\w-]+", name):
            raise InputError(
                f"name cannot be {name!r}, since files are named after it. Use letters, digits, "
                "_ and -."
            )
        if name in (CONTROL, BASELINE):
            raise InputError(
                f"name cannot be {name!r}, which starts other metrics. Choose another."
            )
        self.name, self.loaders, self.task = name, loaders or {}, task
        self.ignore_label, self.at_validation, self.baseline = ignore_label, at_validation, baseline
        self._drawings: dict[str, tuple[Drawing, object]] = {}

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'name': self.name} }"  # Checkpoints hold this form.

    def _named(self, metric: str) -> str:
        return f"{self.name}/{metric}" if self.name else metric

    @abstractmethod
    def assess(self, view: View, split: Split) -> Outcome: ...

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        """Settle what depends on the model and on `data`, and refuse what cannot be measured."""

    def check(self, view: View) -> None:
        """Try the model on the data before any training, and refuse what would fail after it."""
        view.subject.prepare(view.data.example())

    def splits(self, trainer: Trainer) -> Splits:
        if not self.loaders and (earlier := compat.leftover_datamodule(trainer)) is not None:
            raise InputError(
                f"This call was given no DataModule, and {type(self).__name__} would measure the "
                f"{type(earlier).__name__} of an earlier call. Pass the DataModule to measure, or "
                "give the callback loaders of its own."
            )
        return Splits(datamodule_of(trainer), self.loaders, self.task, self.ignore_label)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._drawings = {}
        if stage == "predict":
            return
        keys = [other.state_key for other in callbacks_of(trainer, type(self))]
        if keys.count(self.state_key) > 1:
            raise InputError(
                f"Two {type(self).__name__}s would log the same metrics. Give one a `name`."
            )
        for split, loader in self.loaders.items():
            require_one_stream(loader, split)
        with first_seed():
            self.data = self.splits(trainer)
            self.data.load_training_split(stage)
            with seeded(run_seed()):  # A loader's thread draws numbers between its batches too.
                self.prepare(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if hasattr(self, "data"):  # `predict` sets up none.
            self.data.forget_rows()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.data.has_inputs and not any(map(nn.parameter.is_lazy, pl_module.parameters())):
            # A `forward` that logs can run only within a loop.
            with held_still(pl_module, trainer) as subject, suppress(MisconfigurationException):
                self.check(View(subject, self.data))

    def measure(self, subject: Subject, split: Split) -> Metrics:
        if split == "val" and not self.at_validation:
            return {}
        if not self.data.has(split):
            self.warn(f"{type(self).__name__} has no {split} scores. Pass it a {split}_loader.")
            return {}
        self.data.follow_data()
        found = self.assess(View(subject, self.data), split)
        control = baseline = Outcome()
        if found.scores or found.tables:
            control = self.control(subject, split, lambda m: self.assess(View(m, self.data), split))
            control = control if self.findings.control else Outcome()
            baseline = self._of_baseline(subject, split) if self.baseline else baseline

        for name, rows in found.tables.items():
            rivals = control.tables.get(name), baseline.tables.get(name)
            self.findings.tables[name] = rows_beside(rows, *rivals)
        self._drawings = {
            name: (drawing, control.drawings[name].values if name in control.drawings else None)
            for name, drawing in found.drawings.items()
        }
        self.findings.notes += found.notes + baseline.notes
        for message in found.warnings:
            self.warn(message)
        return found.scores | {
            f"{prefix}/{name}": rival.scores[name]
            for prefix, rival in ((CONTROL, control), (BASELINE, baseline))
            for name in found.scores
            if name in rival.scores
        }

    def baseline_data(self) -> Splits:
        """What the baseline's principal components are fitted on."""
        return self.data

    def _of_baseline(self, subject: Subject, split: Split) -> Outcome:
        def assess(candidate: Subject, part: Split) -> Outcome:
            view = View(candidate, self.data)
            return view.once((self, "outcome", part), lambda: self.assess(view, part))

        candidates = memory_of(subject.trainer).baselines(subject.trainer, self.baseline_data())
        if not candidates:
            return Outcome()
        found = [assess(candidate, split) for candidate in candidates]
        # Without validation, the choice is made on the scores, which can only favour the baseline.
        can_validate = len(found) > 1 and self.data.has("val")
        best = best_of(found, [assess(c, "val") for c in candidates] if can_validate else found)
        kinds = " or of ".join(str(candidate.module.kind) for candidate in candidates)
        choice = ", whichever does better" * (len(found) > 1) + " on validation" * can_validate
        best.notes.append(f"The baseline is the principal components of {kinds}{choice}.")
        return best

    def conclude(self, trainer: Trainer) -> None:
        """Drawing is slower than measuring, so only the last measurement is drawn."""
        super().conclude(trainer)
        drawings, self._drawings = self._drawings, {}
        if trainer.state.fn == "fit" and setting_of(trainer, "tests_afterwards"):
            drawings = {}
        with seeded(run_seed()):
            for name, (drawing, control) in drawings.items():
                make = partial(drawing.make, drawing.values, control)
                self.draw(trainer, name, make, drawing.caption)
