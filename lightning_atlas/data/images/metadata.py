"""The patient of each image, from the tables that lie in the images' folder."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from lightning_atlas.data.files import reading
from lightning_atlas.data.names import folded, is_key
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.storage import open_text

_HEAD_CHARACTERS = 2**16


def listed_owners(folder: Path, names: pd.Series, group_by: str | None) -> pd.DataFrame:
    """A row for each image, with the columns that name a subject or that `group_by` names."""
    owners = pd.DataFrame(index=names.index)
    for path in sorted(folder.glob("[!.]*.[cCtT][sS][vV]")):
        # Any table may lie there, so only one whose head names an owner has to be readable.
        if not _naming_owners(_words_of_head(path), group_by):
            continue
        table = read_table(path, as_text=True).dropna(axis=1, how="all")
        if wanted := _naming_owners(table, group_by):
            stems = _stems(names)
            keys = stems if stems.is_unique else names
            rows = table[wanted].set_axis(_image_column(table, keys, stems.is_unique))
            rows = rows.loc[~rows.index.duplicated(), ~rows.columns.duplicated()]
            owners = owners.combine_first(rows.reindex(keys).set_axis(names.index))
    return owners.dropna(axis=1, how="all")


def _naming_owners(names: Iterable[str], group_by: str | None) -> list[str]:
    asked = group_by and folded(group_by)
    return [name for name in names if is_key(name) or folded(name) == asked]


def _words_of_head(path: Path) -> list[str]:
    with reading(path), open_text(path, errors="backslashreplace") as file:
        head = file.read(_HEAD_CHARACTERS)
    return [*re.split(r"[,;|\t\r\n\"]", head), *re.split(r"\W", head)]


def _image_column(table: pd.DataFrame, keys: pd.Series, by_stem: bool) -> pd.Series:
    """The one that names most images. Row numbers may match too, so file names win a tie."""
    columns = [own.fillna("").astype(str).str.replace("\\", "/") for _, own in table.items()]
    columns.sort(key=lambda own: bool(own.str.isdigit().all()))
    return max(map(_stems, columns) if by_stem else columns, key=lambda own: keys.isin(own).sum())


def _stems(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"^.*/|\.[A-Za-z]+$", "", regex=True)
