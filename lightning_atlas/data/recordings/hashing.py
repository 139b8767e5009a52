"""The hashes by which recordings, and stretches of them, are recognised again."""

from hashlib import sha256

import numpy as np

from lightning_atlas.data.history.hashes import mixed
from lightning_atlas.data.names import folded
from lightning_atlas.data.recordings.values import Values
from lightning_atlas.data.source import Source


def add_hashes(source: Source) -> None:
    """Channels count in the order of their names, since files may order them differently."""
    values, names = source.facts["values"], source.facts["channels"].names
    order = np.argsort(list(map(folded, names)), kind="stable")
    source.units["key"] = _keys(values, order, source.lengths)
    source.row_hashes, source.row_changes = _row_hashes(values, order)


def _keys(values: Values, order: np.ndarray, lengths: np.ndarray) -> list[int]:
    """Each unit's `content_key` of its channels, reading each channel only once."""
    digests = [sha256() for _ in lengths]
    for index in order:
        parts = np.split(values.channel(index), lengths.cumsum()[:-1])
        for digest, part in zip(digests, parts, strict=True):
            digest.update(part.data)
    return [int.from_bytes(digest.digest()[:8]) >> 1 for digest in digests]


def _row_hashes(values: Values, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows in float32, so that a copy in single precision has the same."""
    weights = mixed(np.arange(1, len(order) + 1, dtype=np.uint64))[order.argsort()] | np.uint64(1)
    hashes, changes, last = [], [], np.zeros((len(order), 1), np.uint32)
    for piece in values.pieces:
        with np.errstate(over="ignore"):
            bits = (piece().astype(np.float32) + np.float32(0)).view(np.uint32)  # -0 + 0 is 0.
        hashes.append(mixed(np.einsum("c,cr->r", weights, bits)))
        changes.append((np.diff(bits, prepend=last) != 0).sum(0).clip(max=255).astype(np.uint8))
        last = bits[:, -1:]
    return np.concatenate(hashes), np.concatenate(changes)
