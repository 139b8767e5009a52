"""Every use of another library's private names, but for those in `products`.

No version range protects these. Each has a test in a file named test_compat, which fails by name
when the library changes.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset

T = TypeVar("T")
Position = dict[str, Any]
"""The state of Lightning's fit loop."""

_VALIDATION_PROGRESS = "epoch_loop.val_loop.batch_progress"


# torch


def is_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm)


def weight_resets(layer: nn.Module) -> list[Callable[[], None]]:
    """The layer's own initialisers. Those of attention layers are private."""
    found = (getattr(layer, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return [reset for reset in found if callable(reset)]


def forward_hooks(layer: nn.Module) -> tuple[dict[Any, Any], ...]:
    """The layer's own tables of hooks, of those before its `forward` and those after it."""
    return layer._forward_pre_hooks, layer._forward_hooks


def before_compiling(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", function)


def plain_tensor(values: Tensor) -> Tensor:
    """Without a subclass that only carries metadata. One that is traced has its own dispatch."""
    kind = type(values)
    # torch.compile cannot follow `as_subclass`, so it is called only where it is needed.
    if not issubclass(kind, Tensor) or kind in (Tensor, nn.Parameter):
        return values
    is_traced = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return values if is_traced else values.as_subclass(Tensor)


def with_own_position(loader: DataLoader) -> DataLoader:
    """A copy whose pass leaves alone the one that its workers or its stream have under way."""
    stream = getattr(loader, "dataset", None)
    has_position = isinstance(stream, IterableDataset) and hasattr(stream, "state_dict")
    if has_position or loader.persistent_workers or hasattr(loader, "state_dict"):
        loader = copy.copy(loader)  # Not every subclass survives this.
        loader._iterator = None
    if has_position:
        with suppress(Exception):  # It holds an open file, or a value that processes share.
            arrays = (part for part in vars(stream).values() if isinstance(part, np.ndarray))
            shared = {id(array): array for array in arrays if not array.flags.writeable}
            vars(loader)["dataset"] = copy.deepcopy(stream, shared)
    return loader


def iterates_plainly(loader: DataLoader) -> bool:
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


# Lightning's Trainer


def callbacks_of(trainer: Trainer | None, kind: type[T]) -> list[T]:
    return [found for found in getattr(trainer, "callbacks", []) if isinstance(found, kind)]


def pruned_layers(pruning: Any) -> set[nn.Module]:
    return {layer for layer, _ in pruning._parameters_to_prune}


def averaging_options(trainer: Trainer) -> list[dict[str, Any]]:
    """What each `WeightAveraging` that averages buffers passes to torch's `AveragedModel`."""
    return [own._kwargs for own in callbacks_of(trainer, WeightAveraging) if own._use_buffers]


def trainer_of(module: LightningModule) -> Trainer | None:
    """`module.trainer` raises when there is none."""
    return module._trainer


def lacks_trainer(owner: object) -> bool:
    """Whether it is a module or a DataModule that has no Trainer."""
    attributes = getattr(owner, "__dict__", {})
    return any(attributes.get(name, ...) is None for name in ("_trainer", "trainer"))


def trains_in_copies(strategy: Any) -> bool:
    """Whether the strategy spawns or forks, as `ddp_spawn` and `ddp_notebook` do."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def layer_sync(trainer: Trainer) -> Any:
    """The plugin with which DDP will synchronise BatchNorm, or None."""
    return getattr(trainer.strategy, "_layer_sync", None)


def set_layer_sync(trainer: Trainer, plugin: Any) -> None:
    vars(trainer.strategy)["_layer_sync"] = plugin


def _data_source(trainer: Trainer) -> Any:
    loops: dict[Any, Any] = {
        TrainerFn.FITTING: trainer.fit_loop,
        TrainerFn.VALIDATING: trainer.validate_loop,
        TrainerFn.TESTING: trainer.test_loop,
        TrainerFn.PREDICTING: trainer.predict_loop,
    }
    return loops[trainer.state.fn]._data_source if trainer.state.fn in loops else None


def upcoming_loader(trainer: Trainer) -> Any:
    """The loader of the stage that is about to run, or None. It works before DDP starts."""
    source = _data_source(trainer)
    return source.dataloader() if source is not None and source.is_defined() else None


def leftover_datamodule(trainer: Trainer) -> Any:
    """The DataModule of an earlier call, which a Trainer keeps when it is given other loaders."""
    data, source = getattr(trainer, "datamodule", None), _data_source(trainer)
    return None if source is None or source.instance is data else data


def evaluation_loader(trainer: Trainer) -> Any:
    """As `upcoming_loader`, but in `fit` it is the validation loader if there is one."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if trainer.state.fn == TrainerFn.FITTING and source.is_defined():
        return source.dataloader()
    return upcoming_loader(trainer)


def set_logged_step(trainer: Trainer, step: int) -> None:
    """Loggers get this count, which Lightning keeps apart from `global_step`."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def end_skipped_epoch(trainer: Trainer) -> None:
    """Count as Lightning does after the last step, if `fit` resumed there and so did nothing."""
    epochs = trainer.fit_loop.epoch_progress
    current: Any = epochs.current
    if current.started > current.processed:
        epochs.increment_processed()
        epochs.increment_completed()
        set_logged_step(trainer, trainer.global_step)


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning validates after the training batch that has just ended."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


# Lightning infers where a checkpoint was saved from its counts of epochs and batches that were
# started and processed. Unless we correct them, it skips a validation that is due on resuming, and
# the counts drift with each resume.


def loop_position(trainer: Trainer, validation_is_pending: bool) -> Position:
    """The fit loop's state, with counts that say that an epoch is under way."""
    position = trainer.fit_loop.state_dict()
    for epochs in position["epoch_progress"].values():
        _count_unfinished(epochs, 1)
    return with_validation(position, validation_is_pending)


def with_validation(position: Position, is_pending: bool) -> Position:
    batches = copy.deepcopy(position[_VALIDATION_PROGRESS])
    _count_unfinished(batches["total"], int(is_pending))
    return position | {_VALIDATION_PROGRESS: batches}


def validation_is_pending(position: Position | None) -> bool:
    """Whether the step has a validation that had not ended."""
    if position is None:
        return False
    batches = position[_VALIDATION_PROGRESS]["total"]
    return batches["started"] > batches["processed"]


def stored_position(checkpoint: dict[str, Any]) -> Position | None:
    return checkpoint.get("loops", {}).get("fit_loop")


def store_position(checkpoint: dict[str, Any], position: Position) -> None:
    checkpoint["loops"]["fit_loop"] = position


def _count_unfinished(counts: dict[str, int], unfinished: int) -> None:
    done = counts["processed"]
    counts.update(ready=done + unfinished, started=done + unfinished, completed=done)


# W&B, and Lightning's WandbLogger


def wandb_settings() -> Any:
    """The settings from the environment and from files. `wandb.setup` would start a service."""
    from wandb.sdk.wandb_setup import singleton

    return singleton().settings


def wandb_credentials() -> Any:
    """The stored credentials or None, found without a prompt or a request."""
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import authenticate_session

    quiet: dict[str, Any] = {"prompt": False, "verify": False, "update_session": False}
    with suppress(AuthenticationError):
        host = wandb_settings().base_url
        return authenticate_session(host=host, source="lightning-atlas", **quiet)
    return None


def wandb_options(logger: Any) -> dict[str, Any]:
    """What the logger will pass to `wandb.init`. Change it in place."""
    return logger._wandb_init


def wandb_is_offline(logger: Any) -> bool:
    return logger._offline


def wandb_logs_model(logger: Any) -> bool:
    return bool(logger._log_model)


def wandb_has_started(logger: Any) -> bool:
    """Asking for `logger.experiment` would start the run."""
    return logger._experiment is not None


# jsonargparse. The canaries are in tests/commands/test_compat_cli.py.


def set_option_types(parser: Any, prefix: str, typehint: Any) -> None:
    """Replace the type of each option whose name starts with `prefix`."""
    for action in parser._actions:
        if action.dest.startswith(prefix):
            action._typehint = typehint


def parse_incomplete(parser: Any, words: list[str]) -> Any:
    """The settings so far, though a required argument may be missing."""
    return parser.parse_args(words, _skip_validation=True)


def rate_of_events(epochs: Any) -> float:
    """The rate at which MNE's `Epochs.events` count samples, even after resampling."""
    return float(np.ravel(epochs._raw_sfreq)[0])
