"""The patient of each image, from the tables that lie in the images' folder."""

from contextlib import suppress
from pathlib import Path

import pandas as pd

from lightning_atlas.data.names import folded, is_key
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.errors import InputError


def listed_owners(folder: Path, names: pd.Series, group_by: str | None) -> pd.DataFrame:
    """A row for each image, with the columns that name a subject or that `group_by` names."""
    owners, by_stem = pd.DataFrame(index=names.index), _stems(names).is_unique
    keys = _stems(names) if by_stem else names
    for path in sorted(folder.glob("[!.]*.[cCtT][sS][vV]")):
        with suppress(InputError):  # Any table may lie there, and it need not be about the images.
            table = read_table(path, as_text=True).dropna(axis=1, how="all")
            if wanted := [c for c in table if is_key(c) or folded(c) == folded(group_by or "")]:
                rows = table[wanted].set_axis(_image_column(table, keys, by_stem))
                rows = rows.loc[~rows.index.duplicated(), ~rows.columns.duplicated()]
                owners = owners.combine_first(rows.reindex(keys).set_axis(names.index))
    return owners.dropna(axis=1, how="all")


def _image_column(table: pd.DataFrame, keys: pd.Series, by_stem: bool) -> pd.Series:
    """The one that names most images. Row numbers may match too, so file names win a tie."""
    columns = [own.fillna("").astype(str).str.replace("\\", "/") for _, own in table.items()]
    columns.sort(key=lambda own: bool(own.str.isdigit().all()))
    return max(map(_stems, columns) if by_stem else columns, key=lambda own: keys.isin(own).sum())


def _stems(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"^.*/|\.[A-Za-z]+$", "", regex=True)
