"""The record of the training data for a module that carries none, while it keeps its weights."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from lightning_atlas.data.history.record import Entry
from lightning_atlas.evaluation.digests import digest_of


class Weights(NamedTuple):
    digest: str
    history: list[Entry]
    """Empty unless a fit of this module ended with them, or a Trainer loaded them."""


_known: WeakKeyDictionary[nn.Module, Weights] = WeakKeyDictionary()


def recall(module: nn.Module) -> Weights:
    # Buffers may differ between processes. Lazy and sharded weights have types of their own.
    plain = (own for own in module.parameters() if type(own) is nn.Parameter and not own.is_meta)
    digest, known = digest_of(plain), _known.get(module)
    return known if known and known.digest == digest else Weights(digest, [])


def remember(module: nn.Module, weights: Weights) -> None:
    _known[module] = weights
