"""How long `fit` trains, in steps or in epochs, with the schedule and the validation following.

An epoch's length is known only once the data is ready, and differs between seeds. So a run that
counts epochs stores -1 as its schedule's length, and the number is filled in as training starts.
"""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer

from lightning_atlas.errors import InputError
from lightning_atlas.randomness import seeded
from lightning_atlas.recipes.command_line import Option
from lightning_atlas.recipes.walker import Setting, walk
from lightning_atlas.runs.checkpoints import is_last_step

_STEPS, _EPOCHS, _INTERVAL = "trainer.max_steps", "trainer.max_epochs", "trainer.val_check_interval"


def _is_limit(value: Any) -> bool:
    return value not in (None, -1)


def _can_follow(key: str) -> bool:
    is_schedule = key.startswith("model.") and "scheduler" in key.split(".")[1]
    return key == _INTERVAL or (is_schedule and not key.endswith(".last_epoch"))


def with_one_limit(options: list[Option]) -> list[Option]:
    """Lift a recipe's limit on steps if epochs are asked for, and the other way round.

    Both limits hold if one config sets both, or if the user does.
    """
    last = {key: option for option in options for key in option.settings}
    limits = {key: last[key] for key in (_STEPS, _EPOCHS) if key in last}
    if _STEPS in limits and limits[_STEPS].settings[_STEPS] is None:  # Other values follow it.
        raise InputError(f"{_STEPS} has no value. Give it one, or leave it out.")
    recipes = [key for key, option in limits.items() if option.is_recipe or option.is_shipped]
    has_both = sum(_is_limit(option.settings[key]) for key, option in limits.items()) == 2
    lifted = None
    if has_both and recipes and limits[_STEPS] is not limits[_EPOCHS]:
        lifted = min(recipes, key=lambda key: options.index(limits[key]))
    changes = {lifted: -1} if lifted else {}
    for key, option in last.items():
        value = option.settings[key]
        if lifted == _STEPS and value == f"${{{_STEPS}}}" and not _can_follow(key):
            raise InputError(f"{key} follows {_STEPS}, and cannot follow epochs. Give it a number.")
        # A run's own config holds what followed max_steps as plain numbers.
        is_saved = option.config and option.config.name == "config.yaml" and _can_follow(key)
        if is_saved and type(value) is int and 0 < value == option.settings.get(_STEPS):
            changes[key] = changes.get(_STEPS, last[_STEPS].settings[_STEPS])
    return [*options, *(Option(f"--{key}", str(value)) for key, value in changes.items())]


def validate_by_epochs(trainer: Namespace) -> None:
    """In place, turn a validation at the last step into one after the last epoch."""
    if trainer.val_check_interval == -1 and _is_limit(trainer.max_epochs):
        trainer.val_check_interval = 1.0
        if trainer.check_val_every_n_epoch is None:
            trainer.check_val_every_n_epoch = trainer.max_epochs


def require_budget(settings: Namespace) -> None:
    """Refuse a run that would train nothing, and a length that follows no limit."""
    filled_in = [setting.key for setting in schedule_lengths(settings)]
    values = {setting.key: setting.value for setting in walk(settings)}
    lengths = ("trainer.limit_train_batches", _INTERVAL, "model.lr_scheduler.T_max")
    for key in (_STEPS, _EPOCHS, *lengths):
        value = values.get(key)
        is_open = value == -1 and key in (_STEPS, _EPOCHS, *filled_in)
        if isinstance(value, int | float) and value <= 0 and not is_open:
            cure = f"It follows {_STEPS}, so set it too." if value == -1 else "Raise it."
            raise InputError(f"{key} must be above 0, but it is {value}. {cure}")


def schedule_lengths(settings: Namespace) -> list[Setting]:
    """The schedulers' arguments that stand for the steps of a run which epochs may end."""
    epochs, steps = settings.trainer.max_epochs, settings.trainer.max_steps
    whole_run = (-1, steps) if _is_limit(epochs) else (-1,) if _is_limit(steps) else ()
    return [
        setting
        for setting in walk(settings.model, path=("model",))
        if len(setting.path) == 5 and _can_follow(setting.key)
        if type(setting.value) is int and setting.value in whole_run
    ]


def with_following_schedule(settings: Namespace, trainer: Callable[[], Trainer]) -> Namespace:
    """The settings to build objects from. Their schedulers ask `trainer()` for their length."""

    def make_scheduler(given: dict[str, Any], names: list[Any], optimizer: Any) -> Any:
        arguments = given.get("init_args", {}) | given.get("dict_kwargs", {})
        arguments |= dict.fromkeys(names, _count_steps(trainer()))
        return resolve_name(given["class_path"])(optimizer, **arguments)

    lengths, result = schedule_lengths(settings), settings.clone()
    for owner in {setting.path[2] for setting in lengths}:
        names = [setting.path[-1] for setting in lengths if setting.path[2] == owner]
        key = f"model.init_args.{owner}"
        result[key] = partial(make_scheduler, settings[key].as_dict(), names)
    return result


def _count_steps(trainer: Trainer) -> int:
    # Not `estimated_stepping_batches`: it would start the run's loader before a checkpoint has
    # restored its position, and a resumed run would see its first batches again.
    loop = copy.copy(trainer.fit_loop)
    with seeded(0), warnings.catch_warnings(action="ignore"):  # The real loop will warn.
        loop.setup_data()
    limits = [trainer.max_steps] if _is_limit(trainer.max_steps) else []
    if trainer.max_epochs and _is_limit(trainer.max_epochs) and math.isfinite(loop.max_batches):
        each_epoch = math.ceil(loop.max_batches / trainer.accumulate_grad_batches)
        limits.append(trainer.max_epochs * each_epoch)
    if not limits:
        raise InputError(
            f"The training loader has no length, so the schedule cannot follow {_EPOCHS}. "
            f"Set trainer.limit_train_batches or {_STEPS}."
        )
    return min(limits)


class LastValidation(Callback):
    """Where epochs or accumulated batches are counted, validates the last step in any case."""

    def __init__(self, counts_epochs: bool) -> None:
        self.counts_epochs = counts_epochs
        self._usual: tuple[Any, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # From a checkpoint of a validation at an epoch's end, Lightning trains one batch too many
        # unless a validation is due there again. It does not repeat one that had ended.
        counts = trainer.fit_loop.epoch_loop.batch_progress.total
        was_validating = trainer.fit_loop.restarted_mid_epoch and counts.completed == counts.ready
        if was_validating and trainer.is_last_batch:
            self._make_validation_due(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._usual:
            trainer.val_check_batch, trainer.check_val_every_n_epoch = self._usual
            self._usual = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if (self.counts_epochs or trainer.accumulate_grad_batches > 1) and is_last_step(trainer):
            self._make_validation_due(trainer)

    def _make_validation_due(self, trainer: Trainer) -> None:
        self._usual = trainer.val_check_batch, trainer.check_val_every_n_epoch
        trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
