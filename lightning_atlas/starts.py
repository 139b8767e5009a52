"""The weights that a fit started from. They are the control of every score of that fit.

Our methods and our callbacks both call these functions, so any one of them is enough.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Trainer
from torch import Tensor, nn
from torch.testing import assert_close

from lightning_atlas import distributed
from lightning_atlas.copies import unsaved_tensors
from lightning_atlas.errors import InputError
from lightning_atlas.storage import check_format, load_tensors, save_tensors, save_text

_KEY, _FORMAT = "lightning_atlas_start", 1
_FILE, _INDEX = "untrained/start.pt", "untrained/start.json"
"""The index is searched, since reading the weights of every fit would be slow."""


@dataclass(eq=False)
class Start:
    weights: dict[str, Any] | None
    """The state dict and the `unsaved_tensors`, on the CPU. It is empty where they were not kept.

    None where `untrained_copy` makes it again from a seed."""
    folder: str | None = None
    """Where the fit's callbacks saved their probes and bases."""
    trainer: int | None = None
    """The `id` of the Trainer that saw these weights."""
    is_from_seed: bool = False
    """Whether a checkpoint can do without the weights."""
    data: dict[str, str] = field(default_factory=dict)
    """By callback, the identity of the data that the fit ended on."""
    led_to: list[str] = field(default_factory=list)
    """Digests of the weights that the fit began with, and then validated or ended with."""


_starts: WeakKeyDictionary[nn.Module, Start] = WeakKeyDictionary()


def start_of(module: nn.Module) -> Start | None:
    """None if no fit of this module is known."""
    return _starts.get(module)


def remember_start(module: nn.Module, trainer: Trainer) -> None:
    """Call it before each training batch. It copies the weights before the first."""
    known, has_stepped = _starts.get(module), trainer.global_step > 0
    if known and (has_stepped or known.trainer == id(trainer)):
        return
    if has_stepped and trainer.ckpt_path:  # Without a checkpoint, it is the Trainer's next model.
        _starts[module] = Start({})  # The checkpoint has none, and no later step is one.
        return
    state = {**module.state_dict(), **unsaved_tensors(module)}
    if not any(map(nn.parameter.is_lazy, state.values())):
        weights = {name: _copied(value) for name, value in state.items()}
        _starts[module] = Start(weights, None, id(trainer), getattr(module, "is_from_seed", False))


def save_start(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    if start := _starts.get(module):
        weights = None if start.is_from_seed else start.weights
        if weights:  # A frozen network that is kept out of checkpoints stays out.
            now = unsaved_tensors(module)
            same = {n for n in now.keys() & weights if _is_same(now[n].to(weights[n]), weights[n])}
            weights = {name: value for name, value in weights.items() if name not in same}
        facts = {"folder": start.folder, "data": dict(start.data), "led_to": list(start.led_to)}
        checkpoint[_KEY] = {"format": _FORMAT, "weights": weights, **facts}


def start_in(checkpoint: dict[str, Any]) -> Start | None:
    if not (stored := checkpoint.get(_KEY)):
        return None
    check_format(stored.get("format"), _FORMAT, "The checkpoint's starting weights")
    facts = {name: stored[name] for name in ("data", "led_to") if name in stored}
    return Start(stored["weights"], stored["folder"], **facts)


def load_start(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    _starts.pop(module, None)
    if start := start_in(checkpoint):
        _starts[module] = start
    elif checkpoint.get("global_step") and getattr(module, "_has_default_encoder", False):
        _starts[module] = Start(None)  # One of our methods, saved before starts were.


def write_start(module: nn.Module, folder: Path, with_weights: bool, is_spawned: bool) -> None:
    """For weights that come back without it, as from `load_state_dict` or `save_weights_only`."""
    content: dict[str, Any] = {}
    save_start(module, content)
    if stored := content.get(_KEY):
        if stored["weights"] and not (with_weights or is_spawned):
            stored["weights"] = {}
        save_tensors(content, folder / _FILE)
        # Weights that it left as they were are another fit's, unless its own test must find them.
        seen = stored["led_to"]
        led_to = [digest for digest in seen if is_spawned or digest != seen[0]]
        save_text(json.dumps({"format": _FORMAT, "led_to": led_to}), folder / _INDEX)


def written_start(digest: str, places: Iterable[Path]) -> dict[str, Any]:
    """That of the fit, in or just below `places`, that led to these weights."""
    for place, pattern in product(places, (_INDEX, f"*/{_INDEX}")):
        found: dict[str, Any] = {}
        for index in sorted(place.glob(pattern), reverse=True):
            with suppress(OSError, InputError):
                if digest.encode() in index.read_bytes():
                    folder = index.parent.parent.absolute()  # It may have been moved.
                    own = load_tensors(folder / _FILE)[_KEY] | {"folder": str(folder)}
                    found = found or own
                    if own["data"] != found["data"]:  # Such as other labels. Whose probe is meant?
                        return {_KEY: found | {"folder": None, "data": {}}}
        if found:
            return {_KEY: found}
    return {}


def find_start(module: nn.Module, trainer: Trainer, digest: str, places: Iterable[Path]) -> None:
    """Go by the weights: one module may hold those of several fits. Call it on every process."""
    known, found = _starts.get(module), {}
    if trainer.is_global_zero and not (known and digest in known.led_to):
        found = written_start(digest, places)
        if not (found or known):
            found = _start_in_checkpoints(module, trainer)
    if found := distributed.first_value(found):
        load_start(module, found)


def _start_in_checkpoints(module: nn.Module, trainer: Trainer) -> dict[str, Any]:
    """For a fit that was interrupted, or weights that it saved without validating them."""
    names = "best_model_path", "last_model_path"
    paths = (getattr(saver, name, "") for saver in trainer.checkpoint_callbacks for name in names)
    for path in filter(None, paths):
        with suppress(InputError, AssertionError, TypeError):  # It is not of these weights.
            content = load_tensors(path)
            assert_close(
                content["state_dict"], module.state_dict(), rtol=0, atol=0, check_device=False
            )
            return {_KEY: content.get(_KEY)}
    return {}


def _is_same(now: Tensor, then: Tensor) -> bool:
    """`equal` is quick on a large frozen network, but takes NaN for a change."""
    return now.equal(then) or (now.shape == then.shape and now.allclose(then, 0, 0, equal_nan=True))


def _copied(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
