"""Tables from a path or from Python objects, each with the file or the object that it is from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_atlas.data.recordings.arrays import tables_of_arrays
from lightning_atlas.data.recordings.collection import Scaling, num_unnamed
from lightning_atlas.data.recordings.files import find_recordings, memory_to_read, read_recordings
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.table import Table, listed
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory


@dataclass
class Sources:
    tables: dict[str, Table] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """By table. The epochs of one file or array share theirs."""
    groups: dict[str, str] = field(default_factory=dict)
    """By table, if the user gave them."""
    epoch_lengths: dict[str, int] = field(default_factory=dict)
    """By file, for a table that holds equally long epochs end to end."""

    def add(self, file: str, tables: Mapping[str, Table]) -> None:
        """`tables` are keyed by what follows the file's name in theirs."""
        self.tables |= {file + suffix: table for suffix, table in tables.items()}
        self.files |= {file + suffix: file for suffix in tables}


def read_path(path: Path, options: ReadOptions) -> Sources:
    files, sources = find_recordings(path), Sources()
    cure = "Use fewer recordings, fewer channels or a lower sampling rate."
    require_memory(max(map(memory_to_read, files.values())), f"Reading {path}", cure)
    for name, file in files.items():
        sources.add(name, read_recordings(file, options))
    return sources


def read_objects(
    recordings: Any, labels: Mapping[str, Any], groups: Sequence[Any] | None, options: ReadOptions
) -> Sources:
    """`groups` has one name for each of `recordings`, or one for each epoch."""
    tables = tables_of_arrays(recordings, labels, options)
    files = {name: re.sub(r"(recording_\d+).*", r"\1", name) for name in tables}
    if groups is None:
        return Sources(tables, files)
    names = [str(group) for group in np.ravel(np.asarray(groups))]
    objects = list(dict.fromkeys(files.values()))
    if len(names) == len(objects):
        by_object = dict(zip(objects, names, strict=True))
        names = [by_object[file] for file in files.values()]
    if len(names) != len(tables):
        epochs = f", or one for each of the {len(tables):,} epochs" * (len(tables) > len(objects))
        raise InputError(
            f"groups has {len(names):,} names. Give one for each of the {len(objects):,} "
            f"recordings{epochs}."
        )
    return Sources(tables, files, dict(zip(tables, names, strict=True)))


def read_raw(raw: Any, scaling: Scaling, options: ReadOptions) -> Sources:
    """New recordings for a trained model: one, or a list of them."""
    is_list = isinstance(raw, list | tuple) and not any(map(_is_row, raw))
    sources = Sources()
    for index, item in enumerate(raw if is_list else [raw]):
        name = f"recording_{index}"
        item = np.asarray(item) if isinstance(item, list | tuple) else item
        if isinstance(item, np.ndarray | Tensor) and not getattr(item.dtype, "names", None):
            if item.ndim == 3:  # One table for all, since there may be a great many windows.
                sources.epoch_lengths[name] = item.shape[2]
                item = item.swapaxes(1, 2).reshape(-1, item.shape[1])
            sources.add(name, {"": _plain_table(item, name, scaling, options)})
            continue
        if isinstance(item, str | PathLike):
            found = read_path(Path(item).expanduser(), options)
        else:
            found = read_objects(item, {}, None, options)
        prefix = f"{index}/" if is_list else ""
        sources.tables |= {prefix + name: table for name, table in found.tables.items()}
        sources.files |= {prefix + name: prefix + file for name, file in found.files.items()}
    if not sources.tables:
        raise InputError("Give at least one recording.")
    return sources


def _is_row(item: object) -> bool:
    return isinstance(item, int | float | np.number) or (
        isinstance(item, list | tuple) and all(map(np.isscalar, item))
    )


def _plain_table(array: Any, name: str, scaling: Scaling, options: ReadOptions) -> Table:
    """An array that has the columns of the training arrays, or just the features in their order."""
    features = scaling.features
    by_position = num_unnamed(features) == len(features)
    widths = {len(features), scaling.num_unnamed_columns if by_position else len(features)}
    is_transposed = options.time_axis == 1 and array.ndim == 2 and array.shape[1] not in widths
    options = replace(options, time_axis=int(is_transposed))
    shape = list(array.shape)
    if (shape[1 - is_transposed] if array.ndim == 2 else 1) not in widths:
        raise InputError(
            f"{name} has {shape[-1] if array.ndim == 2 else 1:,} channels, and the model was "
            f"trained on {len(features):,}: {listed(features)}. Give them in that order, as "
            "[time, channels] or as [trials, channels, time]."
        )
    (table,) = tables_of_arrays(array, {}, options).values()
    if by_position and len(table.columns) == scaling.num_unnamed_columns:
        return replace(table, source=name)
    columns = dict(zip(features, table.columns.values(), strict=True))
    # Stand-ins for the unnamed columns that were no features, since those are matched by count.
    others = (f"column_{index}" for index in range(scaling.num_unnamed_columns))
    columns = dict.fromkeys(others, columns[features[0]]) | columns
    return Table(name, columns, kinds=dict.fromkeys(columns, "feature"))
