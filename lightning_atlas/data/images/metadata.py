"""The patient of each image, from the tables that lie in the images' folder or just below it."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from lightning_atlas.data.files import reading
from lightning_atlas.data.names import folded, is_key, is_subject
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.storage import open_text

_TABLE = "[!.]*.[cCtT][sS][vV]"
_HEAD_CHARACTERS = 2**16
_SOURCE_ID = re.compile(
    "(lesion|case|study|exam|series|scan|slide|specimen|video|clip|scene|seq|sequence|track) id"
)
"""Other ids, such as `species_id`, are mostly classes."""


def listed_owners(folder: Path, names: pd.Series, group_by: str | None) -> pd.DataFrame:
    """A row for each image, with the columns of subjects, of sources and of `group_by`."""
    owners = pd.DataFrame(index=names.index)
    for path in sorted([*folder.glob(_TABLE), *folder.glob(f"[!.]*/{_TABLE}")]):
        # Any table may lie there, so only one whose head names an owner has to be readable.
        if not _naming_owners(_words_of_head(path), group_by):
            continue
        table = read_table(path, as_text=True).dropna(axis=1, how="all")
        if wanted := _naming_owners(table, group_by):
            is_beside = names.str.startswith(f"{path.parent.name}/") & (path.parent != folder)
            keys, entries = _matched(table, names[is_beside] if is_beside.any() else names)
            rows = table[wanted].set_axis(entries)
            rows = rows.loc[~rows.index.duplicated(), ~rows.columns.duplicated()]
            owners = owners.combine_first(rows.reindex(keys).set_axis(keys.index))
    # If no table lists any image, a column of subjects stays empty, so that this is refused.
    listing = owners.dropna(axis=1, how="all")
    unlisted = [] if any(map(is_key, listing)) else list(filter(is_subject, owners))
    return owners[[*listing, *unlisted]]


def _naming_owners(names: Iterable[str], group_by: str | None) -> list[str]:
    asked = group_by and folded(group_by)
    return [n for n in names if is_key(n) or folded(n) == asked or _SOURCE_ID.fullmatch(folded(n))]


def _words_of_head(path: Path) -> list[str]:
    with reading(path), open_text(path, errors="backslashreplace") as file:
        head = file.read(_HEAD_CHARACTERS)
    return [*re.split(r"[,;|\t\r\n\"]", head), *re.split(r"\W", head)]


def _matched(table: pd.DataFrame, names: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The shortest distinct ends of the names, and those of the column that has most of them.

    Row numbers may match too, so file names win a tie.
    """
    depths = range(names.str.count("/").max() + 1)
    depth = next((depth for depth in depths if _ends(names, depth).is_unique), None)
    columns = [own.fillna("").astype(str).str.replace("\\", "/") for _, own in table.items()]
    columns.sort(key=lambda own: bool(own.str.isdigit().all()))
    keys, *columns = (own if depth is None else _ends(own, depth) for own in (names, *columns))
    return keys, max(columns, key=lambda own: keys.isin(own).sum())


def _ends(paths: pd.Series, folders: int) -> pd.Series:
    """Without the suffix, and with only so many folders."""
    stems = paths.str.replace(r"\.[A-Za-z]+$", "", regex=True)
    return stems.str.split("/").str[-1 - folders :].str.join("/")
