"""How long `fit` trains, in steps or in epochs, with the schedule and the validation following.

An epoch's length is known only once the data is ready, and differs between seeds. So a run that
counts epochs stores -1 as its schedule's length, and the number is filled in as training starts.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.randomness import seeded
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.recipes.sources import sources
from lightning_atlas.recipes.walker import Setting, walk

_STEPS, _EPOCHS = "trainer.max_steps", "trainer.max_epochs"
_SCHEDULER_ARGUMENT = re.compile(r"model\.\w*scheduler\w*\.(dict_kwargs\.)?(?!last_epoch)\w+")
_REHEARSED_STEPS = 1000


def _is_limit(value: Any) -> bool:
    return value not in (None, -1)


def _can_follow(key: str) -> bool:
    return key == "trainer.val_check_interval" or bool(_SCHEDULER_ARGUMENT.fullmatch(key))


def with_one_limit(line: CommandLine) -> CommandLine:
    """Lift a recipe's limit on steps if epochs are asked for, and the other way round.

    Both limits hold if one config sets both, or if the user does.
    """
    last = {key: source for source in sources(line) for key in source.settings}
    if not all(key in last and _is_limit(last[key].settings[key]) for key in (_STEPS, _EPOCHS)):
        return line
    lifted = min(_STEPS, _EPOCHS, key=lambda key: (last[key].is_users, last[key].end))
    source = last[lifted]
    if source.is_users or last[_STEPS] is last[_EPOCHS]:
        return line
    keys = [lifted]
    if lifted == _STEPS:
        for key, setter in last.items():
            if setter.settings[key] == f"${{{_STEPS}}}" and not _can_follow(key):
                raise InputError(
                    f"{key} follows {_STEPS}, and cannot follow {_EPOCHS}. Give it a number, or "
                    f"set the length of the run with --{_STEPS}."
                )
        # A run's config.yaml holds what followed max_steps as plain numbers.
        steps = source.settings[_STEPS]
        keys += [
            key for key, value in source.settings.items() if _can_follow(key) and value == steps
        ]
    flags = (f"--{key}=-1" for key in keys)
    return CommandLine((*line.words[: source.end], *flags, *line.words[source.end :]))


def validate_by_epochs(trainer: Namespace) -> None:
    """In place, turn a validation at the last step into one after the last epoch."""
    if trainer.val_check_interval == -1 and _is_limit(trainer.max_epochs):
        trainer.val_check_interval = 1.0
        if trainer.check_val_every_n_epoch is None:
            trainer.check_val_every_n_epoch = trainer.max_epochs


def schedule_lengths(settings: Namespace) -> list[Setting]:
    """The schedulers' arguments that stand for the steps of a run which epochs may end."""
    trainer = settings.trainer
    has_epochs = _is_limit(trainer.max_epochs)
    if not (has_epochs or _is_limit(trainer.max_steps)):
        return []
    whole_run = (-1, trainer.max_steps) if has_epochs else (-1,)
    return [
        setting
        for setting in walk(settings.model, path=("model",))
        if _SCHEDULER_ARGUMENT.fullmatch(setting.key) and len(setting.path) == 5
        if type(setting.value) is int and setting.value in whole_run
    ]


def with_following_schedule(settings: Namespace, trainer: Callable[[], Trainer]) -> Namespace:
    """The settings to build objects from. Their schedulers ask `trainer()` for their length."""

    def factory(scheduler: dict[str, Any], names: list[Any]) -> Callable[[Any], Any]:
        arguments = scheduler.get("init_args", {}) | scheduler.get("dict_kwargs", {})

        def make_scheduler(optimizer: Any) -> Any:
            steps = _count_steps(trainer()) if trainer().state.fn else _REHEARSED_STEPS
            kind = resolve_name(scheduler["class_path"])
            return kind(optimizer, **arguments | dict.fromkeys(names, steps))

        return make_scheduler

    lengths = schedule_lengths(settings)
    result = settings.clone() if lengths else settings
    for owner in {setting.path[2] for setting in lengths}:
        names = [setting.path[-1] for setting in lengths if setting.path[2] == owner]
        key = f"model.init_args.{owner}"
        result[key] = factory(settings[key].as_dict(), names)
    return result


def _count_steps(trainer: Trainer) -> int:
    # Not `estimated_stepping_batches`: it would start the run's loader before a checkpoint has
    # restored its position, and a resumed run would see its first batches again.
    loop = copy.copy(trainer.fit_loop)
    with seeded(0), warnings.catch_warnings(action="ignore"):  # The real loop will warn.
        loop.setup_data()
    steps = _last_step(trainer, loop.max_batches)
    if math.isinf(steps):
        raise InputError(
            f"The training loader has no length, so the schedule cannot follow {_EPOCHS}. "
            f"Set trainer.limit_train_batches or {_STEPS}."
        )
    return int(steps)


def _steps_in(epochs: int, trainer: Trainer, batches: float) -> float:
    is_known = math.isfinite(batches)
    return epochs * math.ceil(batches / trainer.accumulate_grad_batches) if is_known else math.inf


def _last_step(trainer: Trainer, batches: float) -> float:
    epochs, steps = trainer.max_epochs or -1, trainer.max_steps
    by_epochs = _steps_in(epochs, trainer, batches) if _is_limit(epochs) else math.inf
    return min(by_epochs, steps if _is_limit(steps) else math.inf)


class EndOfBudget(Callback):
    """Validates the last step, and warns of a minimum that the run cannot reach.

    Args:
        validates: Whether to validate the last step, wherever the usual interval falls.
    """

    def __init__(self, validates: bool) -> None:
        self.validates = validates
        self._usual: tuple[Any, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_training_batches
        last = _last_step(trainer, batches)
        by_epochs = _steps_in(trainer.min_epochs or 0, trainer, batches)
        for name, steps in (("min_steps", trainer.min_steps or 0), ("min_epochs", by_epochs)):
            if last < steps < math.inf and trainer.is_global_zero:
                message = (
                    f"trainer.{name} asks for {steps} steps, but the run ends after {last}: a "
                    f"minimum only delays early stopping. Raise {_STEPS} or {_EPOCHS}."
                )
                warnings.warn(message, AtlasWarning, stacklevel=2)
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
        ends_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if self.validates and (ends_epochs or trainer.global_step == trainer.max_steps):
            self._make_validation_due(trainer)

    def _make_validation_due(self, trainer: Trainer) -> None:
        self._usual = trainer.val_check_batch, trainer.check_val_every_n_epoch
        trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
