"""Reading all the recordings of a data set, which must agree in channels and rate."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats import columns
from lightning_atlas.data.recordings.formats.columns import Channels
from lightning_atlas.data.recordings.formats.content import Cutter, FileContent, require_same_rate
from lightning_atlas.data.recordings.formats.files import tables_of_path
from lightning_atlas.data.recordings.formats.names import folded, listed
from lightning_atlas.data.recordings.formats.objects import table_of_object
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table, share_unusable_channels
from lightning_atlas.errors import InputError

_ROWS_TO_COMPARE, _FEWEST_ROWS_TO_COMPARE = 2000, 20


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
    first, rated, channels = "", ("", None), trained
    asked = as_list(options.label_columns) if need_labels else []
    lacking: dict[str, InputError] = {}
    of_events, samples = set(), []
    for file, table in _tables(raw, options, labels or {}, trained):
        cutter = Cutter(file, table, options, trained, not need_labels)
        first = first or table.source
        channels = channels or Channels(cutter.features, columns.count_unnamed(table.names))
        differing = set(map(folded, channels.names)) ^ set(map(folded, cutter.features))
        if odd := [name for name in channels.names + cutter.features if folded(name) in differing]:
            raise InputError(
                f"{table.source} and {first} differ in the feature columns {listed(odd)}. "
                "Name the columns that all files share in feature_columns."
            )
        content = cutter.content(channels)
        require_same_rate(rated[1], rated[0], content.rate, table.source, 0.01)
        rated = rated if rated[1] else (table.source, content.rate)
        of_events |= set(content.labels) - set(cutter.label_columns)
        for name in (name for name in asked if name not in content.labels):
            try:
                table.require(name, "label_columns")
            except InputError as error:
                lacking.setdefault(name, error)
        named = set(map(folded, as_list(options.feature_columns))) | set(map(folded, table.roles))
        if not content.labels.empty and (
            unnamed := [n for n in channels.names if folded(n) not in named]
        ):
            samples.append(_sample(cutter, content, unnamed, len(samples) + 1))
        yield content
    if not first:
        raise InputError("Give at least one recording.")
    for name in lacking.keys() - of_events:  # A file without events has no labels.
        raise lacking[name]
    if samples:
        columns.require_no_twin(
            *(pd.concat(own, ignore_index=True) for own in zip(*samples, strict=True))
        )


def _sample(
    cutter: Cutter, content: FileContent, names: list[str], number: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The labels and these features of rows throughout a file, and of each class's first."""
    count = max(_ROWS_TO_COMPARE // number, _FEWEST_ROWS_TO_COMPARE)
    labelled = content.labels.dropna(how="all")
    spread = np.random.default_rng(0).choice(labelled.index, min(count, len(labelled)), False)
    chosen = np.unique([0, *spread, *labelled.drop_duplicates().index[:count]])
    features = pd.DataFrame(cutter.numbers(cutter.rows[chosen]), columns=content.channels.names)
    return content.labels.iloc[chosen].astype(object), features[names]


def _tables(
    raw: Any, options: ReadOptions, labels: Mapping[str, Any], trained: Channels | None
) -> Iterator[tuple[str, Table]]:
    """Each table, with the name of its file."""
    is_list = isinstance(raw, list | tuple) and not any(map(_is_row, raw))
    items = raw if is_list else [raw]
    each = {name: list(own) if is_list else [own] for name, own in labels.items()}
    if any(len(own) != len(items) for own in each.values()):
        raise InputError("For a list of recordings, give each label as a list of equal length.")
    objects = {
        index: table_of_object(
            item, f"recording_{index}", options, {n: own[index] for n, own in each.items()}, trained
        )
        for index, item in enumerate(items)
        if not isinstance(item, str | PathLike)
    }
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
