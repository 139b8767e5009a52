"""Whether a measurement is scoring the data that the weights trained on."""

from abc import abstractmethod
from typing import Any

from lightning import LightningModule, Trainer

from lightning_atlas.callbacks.base.measurement import setting_of
from lightning_atlas.callbacks.base.of_views import ViewMeasurement
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import first_seed
from lightning_atlas.evaluation.view import View
from lightning_atlas.starts import start_of


class RememberingMeasurement(ViewMeasurement):
    """Notes its data in each fit. The note goes with the weights, into checkpoints too."""

    _identity = ""

    @abstractmethod
    def identity(self, data: Splits) -> str:
        """Tells this data from other data. It is empty for data that cannot be measured."""

    def training_identity(self, trainer: Trainer) -> str | None:
        """That of the data that the module's fit ended on, if this callback took part."""
        start = start_of(trainer.lightning_module)
        return start.data.get(self._label) if start else None

    def is_other_data(self, view: View, trained_on: str | None) -> bool:
        """`trained_on` is the identity of the training data, if that is known."""
        if trained_on == self.identity(view.data):
            return False
        record = None if self.loaders else setting_of(view.subject.trainer, "record")
        if record is None or not record.training.stages:
            return bool(trained_on)
        # The record knows our own data, of which another seed only draws another sample.
        is_on_record = (
            view.data.is_ours and record.training.stages[-1].data == record.scored_on.data
        )
        return record.ended_on_other_data or (bool(trained_on) and not is_on_record)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.data.follow_data()
        with first_seed():
            self._identity = self.identity(self.data)  # While the data is sure to be set up.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        super().on_train_batch_start(trainer, pl_module)
        if start := start_of(pl_module):
            start.data[self._label] = self._identity

    @property
    def _label(self) -> str:
        return f"{type(self).__name__} {self.name}"
