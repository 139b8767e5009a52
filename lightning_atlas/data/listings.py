"""The patient of each file, from the tables that lie in the data's folder or just below it."""

import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import pandas as pd

from lightning_atlas.data.files import reading
from lightning_atlas.data.groups import find_groups
from lightning_atlas.data.names import composed, folded, is_key, is_subject, unnamed
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.data.source import Source
from lightning_atlas.data.splits import SplitRule
from lightning_atlas.errors import InputError
from lightning_atlas.storage import open_text

_TABLE = "[!.]*.[cCtT][sSxX][vVtT]"
_HEAD_CHARACTERS = 2**16
_SOURCE_ID = re.compile(
    "(lesion|case|study|exam|series|scan|slide|specimen|video|clip|scene|seq|sequence|track)"
    "[ .-]?(instance ?u)?id|identity"
)
"""Other ids, such as `species_id`, are mostly classes."""


def add_listed_owners(source: Source, path: Path, rule: SplitRule) -> None:
    """For recordings and episodes, unless they name their own subjects or are not split by them."""
    files = source.units["file"]
    if files.nunique() < 2 or any(map(is_key, source.owners)):
        return
    if rule.group_by or (rule.split_by in (None, "group") and find_groups(source, None) is None):
        folder = next(own for own in (path, *path.parents) if "*" not in str(own))
        listed = listed_owners(folder, files.fillna(""), rule.group_by, must_list=True)
        listed = listed.loc[:, listed.notna().mean() > 0.5]  # A few numbers match by chance.
        source.owners = source.owners.combine_first(listed) if listed.size else source.owners


def listed_owners(
    folder: Path, names: pd.Series, group_by: str | None, must_list: bool = False
) -> pd.DataFrame:
    """A row for each name, with the columns of subjects, of sources and of `group_by`.

    With `must_list`, a table that lists no file is passed over.
    """
    owners = pd.DataFrame(index=names.index)
    tables = sorted([*folder.glob(_TABLE), *folder.glob(f"[!.]*/{_TABLE}")])
    stems = set(_ends(names, 0)) if tables else set()
    # One with a file's own name is that file, or its labels or caption.
    for path in (path for path in tables if composed(path.stem) not in stems):
        is_text = path.suffix.lower() == ".txt"  # It may be prose, such as a licence.
        with suppress(InputError) if is_text else nullcontext():
            head = _head(path)
            if must_list and len(head) < _HEAD_CHARACTERS and not any(s in head for s in stems):
                continue
            if (rows := _listed_in(path, head, folder, names, group_by, must_list)) is not None:
                owners = owners.combine_first(rows.dropna(axis=1, how="all") if is_text else rows)
    # If no table lists any file, a column of subjects stays empty, so that this is refused.
    listing = owners.dropna(axis=1, how="all")
    unlisted = [] if any(map(is_key, listing)) else list(filter(is_subject, owners))
    return owners[[*listing, *unlisted]]


def _listed_in(
    path: Path, head: str, folder: Path, names: pd.Series, group_by: str | None, must_list: bool
) -> pd.DataFrame | None:
    # Any table may lie there, so only one whose name or head names an owner has to be readable.
    in_name = _naming_owners([re.sub("(?i)(?<=^identity)_.*", "", path.stem)], group_by)
    words = {*re.split(r"[,;|\t\r\n\"]", head), *re.split(r"\W", head)}
    if not (in_name or _naming_owners(words, group_by)):
        return None
    table = read_table(path, as_text=True).dropna(axis=1, how="all")
    if in_name and list(table) == [unnamed(0), unnamed(1)]:  # As in identity_CelebA.txt.
        table = table.rename(columns={unnamed(1): in_name[0]})
    if not (wanted := _naming_owners(table, group_by)):
        return None
    is_beside = names.str.startswith(composed(f"{path.parent.name}/")) & (path.parent != folder)
    keys, entries = _matched(table, names[is_beside] if is_beside.any() else names)
    rows = table[wanted].set_axis(entries)
    if must_list and entries.str.isdigit().all() and not entries.is_unique:
        return None  # They are trials or scores, and name no files.
    rows = rows.loc[~rows.index.duplicated(), ~rows.columns.duplicated()]
    return rows.reindex(keys).set_axis(keys.index)


def _naming_owners(names: Iterable[str], group_by: str | None) -> list[str]:
    asked = group_by and folded(group_by)
    return [n for n in names if is_key(n) or folded(n) == asked or _SOURCE_ID.fullmatch(folded(n))]


def _head(path: Path) -> str:
    with reading(path), open_text(path, errors="backslashreplace") as file:
        return composed(file.read(_HEAD_CHARACTERS))


def _matched(table: pd.DataFrame, names: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The shortest distinct ends of the names, and those of the column that has most of them.

    Row numbers may match too, so file names win a tie.
    """
    distinct, depths = names.drop_duplicates(), range(names.str.count("/").max() + 1)
    depth = next((depth for depth in depths if _ends(distinct, depth).is_unique), None)
    columns = [own.fillna("").astype(str).str.replace("\\", "/") for _, own in table.items()]
    columns.sort(key=lambda own: bool(own.str.isdigit().all()))
    keys, *columns = (own if depth is None else _ends(own, depth) for own in (names, *columns))
    return keys, max(columns, key=lambda own: keys.isin(own).sum())


def _ends(paths: pd.Series, folders: int) -> pd.Series:
    """Without the suffix, and with only so many folders."""
    stems = paths.map(composed).str.replace(r"\.[A-Za-z]+$", "", regex=True)
    return stems.str.split("/").str[-1 - folders :].str.join("/")
