"""Tables with typed columns: Parquet files and pandas DataFrames."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.clocks import has_clock_name
from lightning_atlas.data.recordings.formats.arrays import as_column
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import reading, stated_rate
from lightning_atlas.data.recordings.spill import Columns
from lightning_atlas.data.recordings.table import Kind, Table, clean_text, unnamed
from lightning_atlas.errors import InputError, optional_import


def read_parquet(path: Path, options: ReadOptions) -> dict[str, Table]:
    """One column at a time, which is how Parquet stores them."""
    arrow = optional_import("pyarrow", "parquet", f"Reading {path}")
    parquet = optional_import("pyarrow.parquet", "parquet", f"Reading {path}")
    table = Table(str(path), Columns({}))
    with reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        _require_table(schema.names, file.metadata.num_rows, table.source)
        for field in schema:
            name = _name(int(field.name) if field.name.isdecimal() else field.name)
            if arrow.types.is_nested(field.type):
                table.doubts.append(
                    f"{path}: the column {name!r} holds lists or records, and is left out. "
                    "Give each channel its own column."
                )
                continue
            column = file.read([field.name], use_threads=False)[field.name]
            table.columns[name] = _from_arrow(arrow, column, name, table.source)
        for name in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(name, str) and name in table.columns:
                table.kinds[name] = _kind_of_index(name, table.columns[name])
        attributes = (schema.metadata or {}).get(b"PANDAS_ATTRS", "{}")
        table.sampling_rate = stated_rate(json.loads(attributes))
    arrow.default_memory_pool().release_unused()
    _require_table(list(table.columns), 1, table.source)
    return {"": table}


def _from_arrow(arrow: Any, column: Any, name: str, source: str) -> np.ndarray:
    types = arrow.types
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if types.is_decimal(column.type) or types.is_null(column.type):
        column = column.cast(arrow.float64())
    if column.slice(0, 0).to_numpy().dtype != object:
        return as_column(column.to_numpy(), name, source)
    # Rows share the few distinct texts, and don't each hold a copy.
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    texts = as_column(encoded.dictionary.to_numpy(zero_copy_only=False), name, source)
    return texts[encoded.indices.to_numpy()]


def table_of_frame(frame: Any, source: str) -> Table:
    """A DataFrame with a row for each time step. An index with a name or dates is a column too."""
    table = Table(source, columns_of_frame(frame, source), sampling_rate=stated_rate(frame.attrs))
    for position, (given, name) in enumerate(zip(frame.columns, table.columns, strict=True)):
        if name == unnamed(position) and not isinstance(given, str):
            table.kinds[name] = "feature"  # As for the array that it was made from.
        else:  # A DataFrame used to be read as an array.
            table.former_names[unnamed(position)] = name
    for level, given in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        name = "index" if given is None else _name(given)
        if (given is not None or values.dtype.kind in "mM") and name not in table.columns:
            table.columns[name] = _from_pandas(values, name, source)
            table.kinds[name] = _kind_of_index(name, table.columns[name])
    return table


def columns_of_frame(frame: Any, source: str) -> dict[str, np.ndarray]:
    names = [_name(name) for name in frame.columns]
    _require_table(names, len(frame), source)
    return {name: _from_pandas(frame.iloc[:, i], name, source) for i, name in enumerate(names)}


def _from_pandas(series: Any, name: str, source: str) -> np.ndarray:
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return as_column(series.to_numpy(), name, source)
    if series.dtype.kind == "M":
        return series.to_numpy("datetime64[ns]")
    if series.dtype.kind in "biuf":
        return series.to_numpy(float, na_value=np.nan)
    return as_column(np.where(series.isna(), np.array(None), series.astype(object)), name, source)


def _name(name: Any) -> str:
    if isinstance(name, tuple):
        return " ".join(filter(None, map(str, name)))
    return unnamed(int(name)) if isinstance(name, int | np.integer) else clean_text(str(name))


def _kind_of_index(name: str, values: np.ndarray) -> Kind:
    return "time" if values.dtype.kind in "mM" or has_clock_name(name) else "other"


def _require_table(names: list[str], num_rows: int, source: str) -> None:
    if not (names and num_rows):
        raise InputError(
            f"{source} holds no recording. Give a row for each time step, and a column of numbers "
            "for each channel."
        )
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{source} has two columns named {repeated!r}. Rename one.")
