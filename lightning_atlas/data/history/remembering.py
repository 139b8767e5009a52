"""Carrying the record of the training data between a DataModule, a model and a checkpoint."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from lightning import Trainer

from lightning_atlas.contracts import RemembersData, Split, merged_history
from lightning_atlas.data.base import Loader, PairDataModule
from lightning_atlas.data.history import last_fits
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
    _weights: last_fits.Weights | None = None
    """Those with which a module that carries no record came to the Trainer's present call."""
    _before_fit: tuple[int, list[Entry] | None] | None = None
    """The Trainer's step and the model's record."""

    @abstractmethod
    def _own_entry(self) -> Entry: ...

    def record_training(self) -> None:
        """Called before the first step, so that files which change during the run don't count."""
        self._is_trained_on = True
        history, trainer = self._history(), self._running_trainer()
        if trainer and isinstance(trainer.lightning_module, RemembersData):
            trainer.lightning_module.data_history = history

    def setup(self, stage: str | None = None) -> None:
        self._weights = self._before_fit = None
        if (trainer := self._running_trainer()) and trainer.state.fn == "fit":
            history = getattr(trainer.lightning_module, "data_history", None)
            self._before_fit = trainer.global_step, history

    def teardown(self, stage: str | None = None) -> None:
        """A fit that trained nothing, such as the Tuner's, leaves the model's record as it was."""
        if not (self._before_fit and (trainer := self._own_trainer())):
            return
        model, (step, history), self._before_fit = trainer.lightning_module, self._before_fit, None
        if self._weights:
            if (now := last_fits.recall(model)).digest != self._weights.digest:
                last_fits.remember(model, now._replace(history=self._history()))
        elif isinstance(model, RemembersData) and trainer.global_step == step:
            model.data_history = model.data_history if _checkpoint_of(trainer) else history

    def on_exception(self, exception: BaseException) -> None:
        RememberingDataModule.teardown(self)  # Lightning calls none, so a subclass expects none.

    def train_dataloader(self) -> PairLoader:
        self._follow_model()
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

    def _held_out_loader(self, split: Split) -> PairLoader:
        self._follow_model()
        return super()._held_out_loader(split)

    def _loader(self, kind: type[Loader], split: Split, batch_size: int) -> Loader:
        for facts in (entry["facts"] for entry in self._earlier_history() if "facts" in entry):
            require_same_counts(facts, {"seed": self.seed} | self.budget())
            warn(self, _UNRECORDED)
        return super()._loader(kind, split, batch_size)

    def _running_trainer(self) -> Trainer | None:
        trainer = self._own_trainer()
        return trainer if trainer and trainer.state.status == "running" else None

    def _follow_model(self) -> None:
        """Call it for each loader. By then a checkpoint is loaded, which in `setup` it is not."""
        if self._weights or not (trainer := self._running_trainer()):
            return
        if not isinstance(model := trainer.lightning_module, RemembersData):
            self._weights = last_fits.recall(model)
            if _checkpoint_of(trainer):
                last_fits.remember(model, self._weights._replace(history=self._history_of_model()))

    def _history(self) -> list[Entry]:
        own = [self._own_entry()] if self._is_trained_on else []
        if self._trainer_fn() in (None, "fit"):
            return _distinct([*self._earlier_history(), *own])
        return _distinct([*own, *self._earlier_history()])  # It may have been another model's fit.

    def _earlier_history(self) -> list[Entry]:
        """What the model and a loaded state say that the weights have seen."""
        of_model = self._history_of_model()
        return _distinct([*(self._loaded_history or ()), *of_model])

    def _history_of_model(self) -> list[Entry]:
        if (trainer := self._own_trainer()) is None:
            return []
        path = _checkpoint_of(trainer)
        if isinstance(model := trainer.lightning_module, RemembersData):
            if model.data_history is None:
                model.data_history = history_in(path)
            return model.data_history
        if not path:
            return self._weights.history if self._weights else []
        if self._loaded_history is None:  # Lightning passes a state only to a class of its name.
            self._loaded_history = history_in(path)
        return self._loaded_history


def _checkpoint_of(trainer: Trainer) -> str | Path | None:
    """The file of a batch size or learning rate finder is gone, and does not count."""
    path = trainer.ckpt_path
    return path if path and (Path(path).exists() or "://" in str(path)) else None


def _distinct(history: list[Entry]) -> list[Entry]:
    for entry in history:
        check_format(entry.get("format"), FORMAT, "The checkpoint's record of its training data")
    return merged_history(history)
