"""A measurement of one view. Its data, its control and its figures are dealt with here."""

import re
from abc import abstractmethod
from functools import partial

from lightning import LightningModule, Trainer
from torch import nn

from lightning_atlas import compat
from lightning_atlas.callbacks.base.measurement import (
    Measurement,
    Metrics,
    callbacks_of,
    setting_of,
)
from lightning_atlas.callbacks.base.outcome import Drawing, Outcome, rows_beside
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.splits import Loaders, Splits, Task
from lightning_atlas.evaluation.subject import Subject, first_seed, held_still
from lightning_atlas.evaluation.view import View
from lightning_atlas.randomness import run_seed, seeded


class ViewMeasurement(Measurement):
    """A subclass defines `assess`, which is called for the model and then for its control.

    Args:
        name: Tells it from others of its class.
        loaders: Its own data, in place of the Trainer's DataModule.
        task: What the labels of those loaders are, if they have any.
        ignore_label: The label that means "unlabelled".
        at_validation: False measures only at the test.
    """

    data: Splits

    def __init__(
        self,
        name: str | None,
        loaders: Loaders | None = None,
        task: Task | None = None,
        ignore_label: int | None = None,
        at_validation: bool = True,
    ) -> None:
        super().__init__()
        if name is not None and not re.fullmatch(r"[\w-]+", name):
            raise InputError(
                f"name cannot be {name!r}, since files are named after it. Use letters, digits, "
                "_ and -."
            )
        self.name, self.loaders, self.task = name, loaders or {}, task
        self.ignore_label, self.at_validation = ignore_label, at_validation
        self._drawings: dict[str, tuple[Drawing, object]] = {}

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'name': self.name} }"  # Checkpoints hold this form.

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
        with first_seed():
            self.data = self.splits(trainer)
            self.prepare(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_inputs = self.data.loaders or self.data.has_pairs or self.data.variables
        if has_inputs and not any(map(nn.parameter.is_lazy, pl_module.parameters())):
            with held_still(pl_module, trainer) as subject:
                self.check(View(subject, self.data))

    def measure(self, subject: Subject, split: Split) -> Metrics:
        if split == "val" and not self.at_validation:
            return {}
        if not self.data.has(split):
            self.warn(f"{type(self).__name__} has no {split} scores. Pass it a {split}_loader.")
            return {}
        found = self.assess(View(subject, self.data), split)
        control = Outcome()
        if found.scores or found.tables:
            control = self.control(subject, split, lambda m: self.assess(View(m, self.data), split))
            control = control if self.findings.control else Outcome()

        for name, rows in found.tables.items():
            self.findings.tables[name] = rows_beside(rows, control.tables.get(name))
        self._drawings = {
            name: (drawing, control.drawings[name].values if name in control.drawings else None)
            for name, drawing in found.drawings.items()
        }
        self.findings.notes += found.notes
        for message in found.warnings:
            self.warn(message)
        for part, count in self.data.cut_short.items():
            self.warn(
                f"{type(self).__name__} read only the first {count:,} rows of the {part} split, "
                "whose loader has no length. If it is sorted, the scores are wrong. Give it one."
            )
        shared = (name for name in found.scores if name in control.scores)
        return found.scores | {f"untrained/{name}": control.scores[name] for name in shared}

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
