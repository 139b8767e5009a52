"""Reading all the recordings of a data set, which must agree in channels, units and rate."""

from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_atlas.data.names import as_unicode
from lightning_atlas.data.recordings.formats.clocks import FEWEST_ROWS
from lightning_atlas.data.recordings.formats.columns import Channels, Columns
from lightning_atlas.data.recordings.formats.content import FileContent
from lightning_atlas.data.recordings.formats.files import tables_of_path
from lightning_atlas.data.recordings.formats.leaks import Suspects, require_innocent
from lightning_atlas.data.recordings.formats.measures import Measures
from lightning_atlas.data.recordings.formats.objects import add_label, table_of_object
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table, share_unusable_channels
from lightning_atlas.data.recordings.values import Values
from lightning_atlas.data.source import Source
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory

_BYTES_A_ROW = 64


def read_recordings(
    raw: Any,
    options: ReadOptions,
    labels: Mapping[str, Any] | None = None,
    trained: Channels | None = None,
    need_labels: bool = True,
    stated: Mapping[str, Any] | None = None,
) -> Source:
    """Read them one at a time, so that only their values and labels have to fit together.

    The source's facts are the content of the `files`, their `values`, `channels`, `rate` and
    `trials`, and what they `stated`: clocks' `steps`, `units` and missing `marks`.

    Args:
        raw: A file, folder or pattern, an array, a DataFrame or an MNE object, or a list of those.
        labels: By name, the labels of a Python object, or a list of them for a list.
        trained: The features of a trained model, which every recording must have.
        need_labels: False reads no labels, and asks for no column but the features.
        stated: That of the trained model's recordings, which these must be read by.
    """
    files, values, channels, suspects, of_events = [], Values(), trained, [], set()
    measures = Measures(stated or {})
    lacking: dict[str, InputError] = {}
    for file, table in _tables(raw, options, labels or {}, trained):
        require_memory(_BYTES_A_ROW * len(table.frame), f"Reading {table.source}", "Shorten it.")
        columns = Columns(table, options, trained, need_labels)
        files.append(content := FileContent(file, table, columns, options, channels, values))
        measures.add(table, columns.features, list(content.labels))
        channels = content.channels
        of_events |= {name for name in content.labels if not columns.labels.get(name)}
        for name in (name for name in columns.labels if need_labels and name not in content.labels):
            lacking.setdefault(name, table.no_column(name, "label_columns"))
        suspects.append(Suspects(content, table, columns, options))
        if len(files) == 1 and not lacking and suspects[0].codes:
            break  # They will be refused, so read no further.
    for name in lacking.keys() - of_events:  # A file without events has no labels.
        raise lacking[name]
    joined = _joined([file.labels for file in files])
    require_innocent(suspects, values, joined)
    units = pd.DataFrame([unit for file in files for unit in file.units])
    owners = pd.DataFrame(units.pop("owners").tolist(), dtype=object)
    facts = {"files": files, "values": values, "channels": channels, "stated": measures.stated()}
    return Source(
        Path(raw).absolute().name if isinstance(raw, str | PathLike) else "Arrays",
        units.assign(key=0),
        lambda rows: torch.from_numpy(values.rows(rows)),
        labels=joined,
        owners=owners,
        positions=np.concatenate([file.positions for file in files]),
        facts=facts | {"rate": _rate(files), "trials": _trials(files)},
    )


def _rate(files: list[FileContent]) -> float | None:
    """None unless every file has one. The clock of a file with only a few rows gives none."""
    rates = [file.rate for file in files if file.rate or len(file.positions) >= FEWEST_ROWS]
    return rates[0] if rates and all(rates) else None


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


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Text stays categorical, which takes a byte for each row."""
    tables = [table.copy(deep=False) for table in tables]
    for name in dict.fromkeys(name for table in tables for name in table):
        kinds = [table[name].dtype for table in tables if name in table]
        if all(isinstance(kind, pd.CategoricalDtype) for kind in kinds):
            classes = list({text for kind in kinds for text in kind.categories})
            for table in tables:
                own = table.get(name, pd.Series(np.nan, table.index)).astype("category")
                table[name] = own.cat.set_categories(classes)
    return pd.concat(tables, ignore_index=True)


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
                yield as_unicode(f"{index}/{file}" if is_list else file), table


def _is_row(item: object) -> bool:
    return isinstance(item, int | float | np.number) or (
        isinstance(item, list | tuple) and all(map(np.isscalar, item))
    )
