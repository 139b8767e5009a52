"""Reading all the recordings of a data set, which must agree in channels, units and rate."""

import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded, listed
from lightning_atlas.data.recordings.formats.breaks import require_same_rate
from lightning_atlas.data.recordings.formats.columns import Channels, Columns
from lightning_atlas.data.recordings.formats.content import FileContent, content_of
from lightning_atlas.data.recordings.formats.files import tables_of_path
from lightning_atlas.data.recordings.formats.labels import require_no_twin
from lightning_atlas.data.recordings.formats.objects import add_label, table_of_object
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table, share_unusable_channels
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory

_BYTES_A_ROW = 64
_ROWS_TO_COMPARE, _FEWEST_ROWS_TO_COMPARE = 2000, 20
_Sample = tuple[pd.DataFrame, pd.DataFrame]
"""The labels and the features of the same rows."""


def read_recordings(
    raw: Any,
    options: ReadOptions,
    labels: Mapping[str, Any] | None = None,
    trained: Channels | None = None,
    need_labels: bool = True,
) -> Iterator[FileContent]:
    """The content of each file or Python object, read when it is asked for.

    Args:
        raw: A file, folder or pattern, an array, a DataFrame or an MNE object, or a list of those.
        labels: By name, the labels of a Python object, or a list of them for a list.
        trained: The features of a trained model, which every recording must have.
        need_labels: False reads no labels, and asks for no column but the features.
    """
    channels, of_events, constants = trained, set(), []
    like_labels: list[str] = []
    samples: list[_Sample] = []
    rate: tuple[float | None, str] = None, ""
    lacking: dict[str, InputError] = {}
    units: dict[str, tuple[str, str]] = {}
    for file, table in _tables(raw, options, labels or {}, trained):
        require_memory(_BYTES_A_ROW * len(table.frame), f"Reading {table.source}", "Shorten it.")
        columns = Columns(table, options, trained, need_labels)
        content = content_of(file, table, columns, options, channels)
        require_same_rate(rate, (content.rate, table.source), 0.01)
        _require_same_units(units, table, [*columns.features, *content.labels])
        channels, rate = content.channels, rate if rate[0] else (content.rate, table.source)
        like_labels = like_labels or _if_odd(columns.like_labels, channels)
        constants.append(columns.constants)
        of_events |= {name for name in content.labels if not columns.labels.get(name)}
        for name in (name for name in columns.labels if need_labels and name not in content.labels):
            lacking.setdefault(name, table.no_column(name, "label_columns"))
        stated = set(map(folded, [*as_list(options.feature_columns), *table.typed_channels]))
        guessed = [name for name in channels.names if folded(name) not in stated]
        if guessed and not content.labels.empty:
            content.pieces = _sampled(content.pieces, content, guessed, samples)
        yield content  # Reading its values may find a plainer fault than such a column.
        if like_labels and not lacking:
            break
    for name in lacking.keys() - of_events:  # A file without events has no labels.
        raise lacking[name]
    if samples:
        require_no_twin(*(pd.concat(own, ignore_index=True) for own in zip(*samples, strict=True)))
    by_file = pd.DataFrame(constants).dropna(axis=1).nunique()
    # A label hardly changes within a pair, so it would pass for a learned slow feature.
    if names := like_labels or _if_odd(list(by_file.index[by_file > 1]), channels):
        raise InputError(
            "These columns hold a few whole numbers, or one value in each file or stretch, as a "
            f"label does: {listed(names)}. Name labels in label_columns, a subject's id in "
            "group_by, or the signals in feature_columns ('*' takes all)."
        )


def _if_odd(names: list[str], channels: Channels | None) -> list[str]:
    """Most features cannot be labels. Spike counts, for one, are all few whole numbers."""
    return names if channels and 2 * len(names) <= len(channels.names) else []


def _require_same_units(first: dict[str, tuple[str, str]], table: Table, names: list[str]) -> None:
    """`first` gathers the first unit that each column was given, and by which file."""
    for name in names:
        if unit := re.sub("[µμ]", "u", table.units.get(name, "").strip("[]() -")):
            other, source = first.setdefault(folded(name), (unit, table.source))
            if other != unit:
                raise InputError(
                    f"The column {name!r} is in {other} in {source}, and in {unit} in "
                    f"{table.source}. Convert one of them, and spell the unit alike."
                )


def _sampled(
    pieces: Iterator[np.ndarray], content: FileContent, names: list[str], samples: list[_Sample]
) -> Iterator[np.ndarray]:
    """The same pieces. Once all are read, a few of their rows have joined `samples`."""
    rows, found, start = _some_rows(content.labels, _ROWS_TO_COMPARE // (len(samples) + 1)), [], 0
    for piece in pieces:
        found.append(piece[rows[(rows >= start) & (rows < start + len(piece))] - start])
        start += len(piece)
        yield piece
    features = pd.DataFrame(np.concatenate(found), None, content.channels.names)
    samples.append((content.labels.iloc[rows], features[names]))


def _some_rows(labels: pd.DataFrame, count: int) -> np.ndarray:
    """Labelled rows from all over a file, and the first of each class."""
    labelled = np.flatnonzero(labels.notna().to_numpy().any(axis=1))
    count = min(max(count, _FEWEST_ROWS_TO_COMPARE), len(labelled))
    firsts = [own.drop_duplicates().index[:count] for _, own in labels.items()]
    return np.unique(
        np.concatenate([np.random.default_rng(0).choice(labelled, count, False), *firsts])
    )


def _tables(
    raw: Any, options: ReadOptions, labels: Mapping[str, Any], trained: Channels | None
) -> Iterator[tuple[str, Table]]:
    """Each table, with the name of its file."""
    is_list = isinstance(raw, list | tuple) and not any(map(_is_row, raw))
    items = raw if is_list else [raw]
    each = {name: list(own) if is_list else [own] for name, own in labels.items()}
    if not items or any(len(own) != len(items) for own in each.values()):
        raise InputError("Give at least one recording, and for each label one array a recording.")
    objects = {}
    for index, item in enumerate(items):
        if not isinstance(item, str | PathLike):
            objects[index] = table_of_object(item, f"recording_{index}", options, trained)
            for name, own in each.items():
                add_label(objects[index], name, own[index])
    share_unusable_channels(objects.values())
    for index, item in enumerate(items):
        if index in objects:
            yield objects[index].source, objects.pop(index)
        else:
            for file, table in tables_of_path(Path(item).expanduser(), options):
                yield f"{index}/{file}" if is_list else file, table


def _is_row(item: object) -> bool:
    return isinstance(item, int | float | np.number) or (
        isinstance(item, list | tuple) and all(map(np.isscalar, item))
    )
