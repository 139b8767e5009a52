"""Carrying the record of the training data between a DataModule, a model and a checkpoint."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from lightning_atlas.contracts import RemembersData, Split, merged_history
from lightning_atlas.data.base import Loader, PairDataModule
from lightning_atlas.data.history.record import (
    FORMAT,
    HISTORY_KEY,
    Entry,
    history_in,
    require_same_counts,
)
from lightning_atlas.data.sampling import PairLoader
from lightning_atlas.errors import warn
from lightning_atlas.storage import check_format

_UNRECORDED = (
    "The checkpoint has no record of the data that it was trained on, so only the names and "
    "counts in its run's summary could be compared. Train again to be sure that nothing leaks."
)


class RememberingDataModule(PairDataModule):
    """Adds its own entry to the record when it is trained on."""

    _loaded_history: list[Entry] | None = None
    _is_trained_on = False

    @abstractmethod
    def _own_entry(self) -> Entry: ...

    def record_training(self) -> None:
        """Called before the first step, so that files which change during the run don't count."""
        self._is_trained_on = True
        history, trainer = self._history(), self._own_trainer()
        if trainer and isinstance(trainer.lightning_module, RemembersData):
            trainer.lightning_module.data_history = history

    def train_dataloader(self) -> PairLoader:
        self._is_trained_on |= self._own_trainer() is None  # The user's own loop will train.
        return super().train_dataloader()

    def state_dict(self) -> dict[str, Any]:
        if self._trainer_fn() == "fit":
            self.record_training()
        return {HISTORY_KEY: self._history()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_history, self._is_trained_on = state_dict.get(HISTORY_KEY), False
        if self._loaded_history is None and state_dict:
            trainer = self._own_trainer()
            self._loaded_history = history_in(trainer.ckpt_path if trainer else None)

    def _loader(self, kind: type[Loader], split: Split, batch_size: int) -> Loader:
        for facts in (entry["facts"] for entry in self._earlier_history() if "facts" in entry):
            require_same_counts(facts, {"seed": self.seed} | self.budget())
            warn(self, _UNRECORDED)
        return super()._loader(kind, split, batch_size)

    def _history(self) -> list[Entry]:
        own = [self._own_entry()] if self._is_trained_on else []
        return _distinct([*self._earlier_history(), *own])

    def _history_of_model(self) -> list[Entry]:
        model = trainer.lightning_module if (trainer := self._own_trainer()) else None
        return (model.data_history or []) if isinstance(model, RemembersData) else []

    def _earlier_history(self) -> list[Entry]:
        """What the checkpoint and the model say that the weights have seen."""
        trainer, carried = self._own_trainer(), []
        path = trainer.ckpt_path if trainer else None
        if path and not (Path(path).exists() or "://" in str(path)):
            path = None  # The file of a batch size or learning rate finder is gone.
        if trainer and isinstance(model := trainer.lightning_module, RemembersData):
            if model.data_history is None:
                model.data_history = history_in(path)
            carried = model.data_history
        elif path and self._loaded_history is None:
            # Lightning passes a state only to a class of the same name.
            self._loaded_history = history_in(path)
        return _distinct([*carried, *(self._loaded_history or ())])


def _distinct(history: list[Entry]) -> list[Entry]:
    for entry in history:
        check_format(entry.get("format"), FORMAT, "The checkpoint's record of its training data")
    return merged_history(history)
