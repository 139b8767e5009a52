"""Which preparation applies: the data's own, a loaded one, or that of the Trainer's model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from lightning_atlas.contracts import PREPARATION_KEY, is_ours
from lightning_atlas.data.history.record import HISTORY_KEY, Entry
from lightning_atlas.data.history.remembering import RememberingDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.storage import check_format

_SCORING = ("validate", "test", "predict")


class PreparingDataModule(RememberingDataModule):
    """A preparation is what was fitted to the training split, such as its columns and scaling.

    It travels with the weights, in the last entry of their record. Outside a fit, inputs are
    prepared as the model knows them, however it was loaded.
    """

    state_format = 1
    trained: dict[str, Any]
    """The preparation, if it is not this data's own."""
    revision = 0
    """It rises whenever the splits or the inputs may have changed."""
    _loaded_by: str | None = None
    """Who last loaded a state: "user", or the name of the Trainer's call."""
    _before_borrowing: dict[str, Any] | None = None
    """What `trained` was, while it is the model's."""

    @cached_property
    @abstractmethod
    def preparation(self) -> dict[str, Any]: ...

    def settings_to_keep(self) -> dict[str, Any]:
        """Those by which later data is read too, unless it has its own. None is unset."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self._state() | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """From now on, prepare inputs as in training, and hold out nothing that was trained on."""
        self._before_borrowing = None
        if not (self._loaded_by == "user" and _preparation_in(state_dict) == self.trained):
            self._loaded_by = self._trainer_fn() if self._running_trainer() else "user"
        self.prepare_as(state_dict)
        super().load_state_dict(state_dict)

    def load_for_scoring(self, state: dict[str, Any]) -> None:
        """As a `test` loads a checkpoint's state: it binds no other model, and no later fit."""
        self.load_state_dict(state)
        self._loaded_by = "test"

    def prepare_as(self, state: dict[str, Any]) -> None:
        """Take the preparation from a `state_dict`. A kind of data refuses one that can't apply."""
        if trained := _preparation_in(state):
            check_format(state.get("format"), self.state_format, "The checkpoint's data state")
            self._use(trained)

    def state_in(self, history: Sequence[Entry] | None) -> dict[str, Any]:
        """For `prepare_as`. It is empty unless the last fit was on this class of data."""
        return history[-1].get(PREPARATION_KEY, {}).get(self._our_class, {}) if history else {}

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        self._give_back()  # A subclass's `teardown` may not have.
        if stage == "fit" and self._loaded_by in _SCORING:  # That was for other weights.
            self._loaded_by = self._loaded_history = None
            self._use({})

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        self._give_back()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._give_back()

    def _follow_model(self) -> None:
        earlier = self._weights
        super()._follow_model()
        if self._weights and self._weights is not earlier and self._weights.history:
            self.revision += 1  # The record may move the splits,
            if self._trainer_fn() == "fit" and not self.trained:
                self._forget()  # and with them the rows that are fitted.
        is_scoring = self._running_trainer() and self._trainer_fn() in _SCORING
        if is_scoring and self._loaded_by != "user":
            self._borrow(self.state_in(self._history_of_model()))

    def _borrow(self, state: dict[str, Any]) -> None:
        if not (wanted := _preparation_in(state)):
            return
        if self._before_borrowing is None:
            if wanted == self._in_use():
                return
            self._before_borrowing = self.trained
        self.prepare_as(state)  # At each loader, so that a refusal is given again.

    def _give_back(self) -> None:
        if self._before_borrowing is not None:
            self._use(self._before_borrowing)
        self._before_borrowing = None

    def _with_preparation(self, entry: Entry) -> Entry:
        return entry | {PREPARATION_KEY: {self._our_class: self._state()}}

    def _state(self) -> dict[str, Any]:
        return {"format": self.state_format, **self._with_settings(self.preparation)}

    def _with_settings(self, preparation: dict[str, Any]) -> dict[str, Any]:
        kept = self.settings_to_keep().items()
        return preparation | {name: value for name, value in kept if value is not None}

    @property
    def _our_class(self) -> str:
        return next(kind.__name__ for kind in type(self).__mro__ if is_ours(kind))

    def _in_use(self) -> dict[str, Any]:
        own = vars(self).get("preparation", {})
        return self.trained or (own and self._with_settings(own))

    def _use(self, trained: dict[str, Any]) -> None:
        if trained != self._in_use():
            self._forget()
        self.trained = trained

    def _cached(self) -> list[str]:
        """The names of all that was worked out, in subclasses too."""
        return [n for n in vars(self) if isinstance(getattr(type(self), n, None), cached_property)]

    def _forget(self) -> None:
        self.revision += 1
        for name in self._cached():
            delattr(self, name)


def require_as_trained(state: Mapping[str, Any], name: str, value: int) -> None:
    if state.get(name, value) != value:
        raise InputError(
            f"The model was trained with {name} = {state[name]}, not {value}. Use that value."
        )


def _preparation_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in ("format", HISTORY_KEY)}
