"""A measurement that defers its figures and warnings to the end of a run."""

from abc import abstractmethod
from collections.abc import Mapping

from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.measurement import (
    SPLIT_TITLES,
    Measurement,
    callbacks_of,
    require_file_name,
)


class ConcludingMeasurement(Measurement):
    """Draws and warns when training, `validate` or `test` ends, about the latest measurement.

    Drawing is slower than measuring, and warnings about a half-trained model are only noise.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        require_file_name(name)
        self.name = name
        self._doubts: dict[str, str] | None = None

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'name': self.name} }"  # Checkpoints hold this form.

    @abstractmethod
    def draw_figures(self, trainer: Trainer) -> None:
        """Draw the latest measurement. It runs on one process, so use no collectives."""

    def conclude_later(self, doubts: Mapping[str, tuple[Split, str]]) -> None:
        """Record warnings by kind, each with its split. A kind is shown once, when the run ends."""
        self._doubts = {
            kind: f"{SPLIT_TITLES[split]}: {self.name}: {message}"
            for kind, (split, message) in doubts.items()
        }
        for kind, message in self._doubts.items():
            self._record(kind, message)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._doubts = None
        for other in callbacks_of(trainer, ConcludingMeasurement):  # type: ignore[type-abstract]
            if other is not self and other.name == self.name:
                raise InputError(f"Two callbacks are named {self.name!r}. Give one another `name`.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            self._conclude(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._conclude(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._conclude(trainer)

    def _conclude(self, trainer: Trainer) -> None:
        if self.folder is None or self._doubts is None:
            return
        for kind, message in self._doubts.items():
            self._show_once(kind, message)
        self.draw_figures(trainer)
