"""The cells of a column as numbers, text or nothing."""

import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import clean_text
from lightning_atlas.errors import InputError

Column = Any
"""A Series, or the float64 array of a channel."""

is_number = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|inf(inity)?)", re.I).fullmatch
is_missing = re.compile(r"|nan|n/?a|null|#n/a|#[a-z/0]+[!?]", re.I).fullmatch
_MONTH = r"(jan|febr?|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(uary|ch|il|e|y|ust|ember|ober)?"
is_date_or_time = re.compile(
    rf"^\W*(\d+[-/.]\w+[-/.]\d+|\d{{8}}T\d|\d{{4}}-\d\d$)|\b\d+:\d\d|\b({_MONTH})\W+\d", re.I
).search


def typed(values: Any, decimal: str | None = None) -> Any:
    """A column as numbers or dates if it is those, else as a Categorical of text and numbers.

    With `decimal`, text that spells a number with that mark is a number.
    """
    if (values := with_enum_names(values)).dtype.kind in "biufmM":
        is_swapped = isinstance(values.dtype, np.dtype) and not values.dtype.isnative
        return values.astype(values.dtype.newbyteorder()) if is_swapped else values
    codes, distinct = pd.factorize(values.astype(object))
    cells = np.array([*(_cell(cell, decimal) for cell in distinct.tolist()), np.nan], object)
    words = [cell for cell in cells if isinstance(cell, str)]
    if not words or (len(words) < pd.notna(cells).sum() and all(map(is_missing, words))):
        return pd.to_numeric(cells, errors="coerce")[codes]
    merged, categories = pd.factorize(cells)
    return pd.Categorical.from_codes(merged[codes], pd.Index(categories, dtype=object))


def enum_names(values: Any) -> dict[int, str]:
    """What an HDF5 enum calls its codes, which h5py notes in the dtype. Else it is empty."""
    stated = getattr(getattr(values, "dtype", None), "metadata", None) or {}
    return {code: name for name, code in stated.get("enum", {}).items()}


def with_enum_names(values: Any) -> Any:
    if not (names := enum_names(values)):
        return values
    codes, places = np.unique(values, return_inverse=True)
    return np.array([names.get(code, code) for code in codes], object)[places].reshape(values.shape)


def _cell(cell: Any, decimal: str | None) -> float | str:
    if not isinstance(cell, str) and isinstance(cell, Real | Decimal):
        return float(cell)
    text = clean_text(cell.decode(errors="backslashreplace") if type(cell) is bytes else str(cell))
    if decimal and is_number(text) and {".": ",", ",": "."}[decimal] not in text:
        return float(text.replace(decimal, ".").replace("−", "-"))
    return np.nan if text.lower() in ("", "nan") else text


def has_text(column: Column) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def as_numbers(column: Column) -> np.ndarray:
    """float64, with NaN for each cell that is no number."""
    if has_text(column):
        numbers = [np.nan if isinstance(cell, str) else cell for cell in column.cat.categories]
        return np.array([*numbers, np.nan])[column.cat.codes]
    return column if isinstance(column, np.ndarray) else column.to_numpy(float, na_value=np.nan)


def as_text(column: Any) -> pd.Categorical:
    """The same text for 3, 3.0 and "3"."""
    codes, distinct = pd.factorize(column)
    texts = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in distinct]
    return pd.Categorical(texts).take(codes, allow_fill=True)


def cell_of_mark(mark: str | float) -> float | str:
    """The number that one of `missing_values` spells, with either decimal mark, or its text."""
    return _cell(str(mark).replace(",", "."), ".")


def holds(column: pd.Series, marks: Sequence[str | float]) -> pd.Series:
    """Which cells hold one of the marks. A file may have stored a number in single precision."""
    cells = [*map(str, marks), *map(cell_of_mark, marks)]
    return column.isin(cells + [float(np.float32(c)) for c in cells if isinstance(c, float)])


def bad_cell(place: str, cell: Any) -> InputError:
    """The refusal of a cell that should be a finite number."""
    if pd.isna(cell) or is_missing(str(cell)):
        cause, cure = "the value is missing", "Fill it in, or empty the whole row to make a break"
    elif not isinstance(cell, str):
        cause, cure = "the value is infinite", "Replace it with a number"
    else:
        cause = f"{cell[:40]!r} is not a plain number"
        cure = "Correct it, or set `decimal`, `comment`, header_rows or missing_values"
    return InputError(f"{place}: {cause}. {cure}. Or leave the column out with feature_columns.")
