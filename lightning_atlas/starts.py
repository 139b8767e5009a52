"""The weights that a fit started from. They are the control of every score of that fit.

Our methods and our callbacks both call these functions, so any one of them is enough.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Trainer
from torch import Tensor, nn
from torch.testing import assert_close

from lightning_atlas import distributed
from lightning_atlas.errors import InputError
from lightning_atlas.storage import check_format, load_tensors, save_tensors

_KEY, _FORMAT = "lightning_atlas_start", 1
_FILE = "untrained/start.pt"


@dataclass(eq=False)
class Start:
    weights: dict[str, Any] | None
    """The state dict, on the CPU. None where `untrained_copy` makes it again from a seed."""
    folder: str | None = None
    """Where the fit's callbacks saved their probes and bases."""
    trainer: int | None = None
    """The `id` of the Trainer that saw these weights."""
    is_from_seed: bool = False
    """Whether a checkpoint can do without the weights."""
    data: dict[str, str] = field(default_factory=dict)
    """By callback, the identity of the data that the fit ended on."""


_starts: WeakKeyDictionary[nn.Module, Start] = WeakKeyDictionary()


def start_of(module: nn.Module) -> Start | None:
    """None if no fit of this module is known."""
    return _starts.get(module)


def remember_start(module: nn.Module, trainer: Trainer) -> None:
    """Call it before each training batch. It copies the weights before the first."""
    known = _starts.get(module)
    if trainer.global_step > 0 or (known and known.trainer == id(trainer)):
        return
    state = module.state_dict()
    if not any(map(nn.parameter.is_lazy, state.values())):
        weights = {name: _copied(value) for name, value in state.items()}
        _starts[module] = Start(weights, None, id(trainer), getattr(module, "is_from_seed", False))


def save_start(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    if start := _starts.get(module):
        weights = None if start.is_from_seed else start.weights
        facts = {"folder": start.folder, "data": dict(start.data)}
        checkpoint[_KEY] = {"format": _FORMAT, "weights": weights, **facts}


def load_start(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    _starts.pop(module, None)
    if stored := checkpoint.get(_KEY):
        check_format(stored.get("format"), _FORMAT, "The checkpoint's starting weights")
        _starts[module] = Start(stored["weights"], stored["folder"], data=stored.get("data", {}))
    elif checkpoint.get("global_step") and getattr(module, "_has_default_encoder", False):
        _starts[module] = Start(None)  # One of our methods, saved before starts were.


def write_start(module: nn.Module, folder: Path) -> None:
    content: dict[str, Any] = {}
    save_start(module, content)
    save_tensors(content, folder / _FILE)


def read_start(module: nn.Module, folder: Path | None) -> None:
    """Call it on every process. The first one's `folder` counts."""
    content = load_tensors(folder / _FILE) if folder and (folder / _FILE).is_file() else {}
    load_start(module, distributed.first_value(content))


def find_start(module: nn.Module, trainer: Trainer) -> None:
    """Take it from a checkpoint that `trainer` kept of these weights. Call it on every process."""
    names, found = ("best_model_path", "last_model_path"), {}
    paths = (getattr(saver, name, "") for saver in trainer.checkpoint_callbacks for name in names)
    for path in filter(None, paths) if trainer.is_global_zero else ():
        with suppress(InputError, AssertionError, TypeError):  # It is not of these weights.
            content = load_tensors(path)
            assert_close(
                content["state_dict"], module.state_dict(), rtol=0, atol=0, check_device=False
            )
            found = {_KEY: content.get(_KEY)}
            break
    load_start(module, distributed.first_value(found))


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
