"""Recordings as a source: what the readers give, laid end to end and hashed."""

from hashlib import sha256

import numpy as np
import pandas as pd
import torch

from lightning_atlas.data.history.hashes import mixed
from lightning_atlas.data.names import folded
from lightning_atlas.data.recordings.formats import FileContent, Recordings
from lightning_atlas.data.recordings.formats.clocks import FEWEST_ROWS
from lightning_atlas.data.recordings.values import Values
from lightning_atlas.data.source import Source


def source_of(title: str, recordings: Recordings, is_hashed: bool) -> Source:
    """Its facts are the `values`, the `channels`, `rate`, `trials`, `stated` and `files`."""
    files, values, labels, stated = recordings
    units = pd.DataFrame([unit for file in files for unit in file.units])
    owners = pd.DataFrame(units.pop("owners").tolist(), dtype=object)
    # The clock of a file with only a few rows gives no rate.
    rates = [file.rate for file in files if file.rate or len(file.positions) >= FEWEST_ROWS]
    channels = files[0].channels
    source = Source(
        title,
        units.assign(key=0),
        lambda rows: torch.from_numpy(values.rows(rows)),
        labels=labels,
        owners=owners,
        positions=np.concatenate([file.positions for file in files]),
        facts={"values": values, "channels": channels, "files": files, "trials": _trials(files)},
    )
    source.facts |= {"rate": rates[0] if rates and all(rates) else None, "stated": stated}
    if is_hashed:  # In the order of the names, since files may order their columns differently.
        order = np.argsort([folded(name) for name in channels.names], kind="stable")
        source.units["key"] = _keys(values, order, source.lengths)
        source.row_hashes, source.row_changes = _row_hashes(values, order)
    return source


def _trials(files: list[FileContent]) -> np.ndarray | None:
    """Each row's trial, numbered across the files, or -1."""
    if all(file.trials is None for file in files):
        return None
    parts, first = [], 0
    for file in files:
        own = np.full(len(file.positions), -1) if file.trials is None else file.trials
        parts.append(np.where(own < 0, -1, own + first).astype(np.int32))
        first += own.max() + 1
    return np.concatenate(parts)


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
