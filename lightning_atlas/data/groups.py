"""The group of each unit, such as its subject: as the user says, or as the files state."""

import re
from collections.abc import Sequence
from itertools import takewhile, zip_longest
from posixpath import basename, splitext
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.names import (
    SUBJECTS,
    composed,
    folded,
    is_key,
    is_subject,
    listed,
    plain_spelling,
    splits_named_in,
)
from lightning_atlas.data.source import Source
from lightning_atlas.errors import InputError, nearest

_SUBJECT_IN_A_NAME = rf"(?i)(?<![a-z])(sub-[a-z0-9]+|(?:{SUBJECTS})[-_ =]?\d+)"
_ENTITIES = {"subject": "sub", "participant": "sub", "session": "ses", "acquisition": "acq"}
_LABELS = "y|class(es)?|(label|target|condition|event)s?|stimulus|activity"
_LETTERS = r"[A-Z]*[^\W\d_A-Z]+|[A-Z]+"  # "annRest" has two words.
_START_OF_A_WORD = r"([^\W\d_]{3})[^\W\d_]*"  # Nothing shows where "ann" ends in "annrest".
_MOSTLY_DISTINCT = 0.9  # Among many random names, a few share a part by chance.
_MOSTLY_DISTINCT_STARTS = 2 / 3  # More do so by chance, as "maria" and "martin" do.


class Groups(NamedTuple):
    names: np.ndarray
    """Of each unit."""
    noun: str
    """"people" or "groups"."""


def find_groups(source: Source, group_by: str | None, strays: float = 0) -> Groups | None:
    """By a column, the folder, a BIDS entity or a pattern. Without `group_by`, by stated subject.

    A subject is stated by a column or a part of the name such as `sub-01` or `patient12`. At most
    the share `strays` of the names may state none, and each of those is then a group of its own.
    """
    files = source.units["file"].fillna("").astype(str)
    found = _by_path(source, files, group_by)
    inner = source.units["origin"].where(files != "", "").astype(str)
    if found.nunique() < 2 and not inner.equals(files):  # The paths within a file may tell more.
        found = _by_path(source, inner, group_by)
    found = found.fillna("").astype(str)
    if (lacking := (found == "").to_numpy()).mean() > strays:
        if not (group_by or found.name):  # Only a column has a name.
            return None
        names = listed(source.units["name"][lacking], 3)
        if not group_by:
            raise InputError(
                f"The subjects' column {found.name!r} gives these no group: {names}. "
                "Fill it in, or set group_by. To hold out data of any subject, set split_by."
            )
        hint = nearest(group_by, ["folder", "subject", "session", *map(str, source.owners)])
        raise InputError(
            f"group_by is {group_by!r}, which gives these no group: {names}. "
            + (hint if lacking.all() and hint and repr(group_by) not in hint else "")
            + " It takes a column, 'folder', a BIDS entity such as 'sub', or a pattern."
        )
    found = found.mask(lacking, source.units["name"])
    # "Ann" is "ann", "patient_01" is "patient1", and "04" and "4.0" are "4".
    plain = found.map(plain_spelling).str.removesuffix(".0")
    plain = plain.str.replace(r"(?:([a-z])[- ]?|^)0*(\d)", r"\1\2", regex=True)
    found = found.groupby(plain).transform("first")
    words = pd.Series(found.unique()).radd(f"{found.name}/")
    are_people = words.str.contains("(?i)subj|sub-|participant|patient|person|user").all()
    return Groups(found.to_numpy(object), "people" if are_people else "groups")


def suggested_group(files: Sequence[str]) -> list[str]:
    """Files whose names share a folder, a word or a number that other files don't have."""
    stems = pd.Series([splitext(file)[0] for file in dict.fromkeys(files)], dtype=object)
    patterns = {r"[^\W_]+": _MOSTLY_DISTINCT}
    forms = stems.str.replace(_LETTERS, "a", regex=True).str.replace(r"\d+", "0", regex=True)
    if forms.value_counts().max() >= max(len(stems) / 2, 3):  # Random codes have many forms.
        patterns[rf"{_LETTERS}|\d+"] = _MOSTLY_DISTINCT
        patterns[_START_OF_A_WORD] = _MOSTLY_DISTINCT_STARTS
    fields = list(filter(_is_shared_by_some, [_folders(stems), _found(stems, _SUBJECT_IN_A_NAME)]))
    for pattern, share in patterns.items():
        parts = map(pd.Series, zip_longest(*stems.str.findall(pattern)))
        fields += (field for field in parts if _is_shared_by_some(field, share))
    return stems[fields[0] == fields[0].mode()[0]].tolist() if fields else []


def suggested_columns(owners: pd.DataFrame, units: pd.DataFrame) -> list[str]:
    """The columns with one value in each file, which some of the files share.

    A single file's trials count as files. Their conditions recur, but a subject's lie together.
    """
    if is_one_file := units["origin"].nunique() == 1:
        owners = owners.loc[:, [_could_be_subjects(own) for _, own in owners.items()]]
    by_file = owners.groupby(units["name" if is_one_file else "origin"].to_numpy())
    steady = (name for name in owners if by_file[name].nunique(dropna=False).eq(1).all())
    return [str(name) for name in steady if _is_shared_by_some(by_file[name].first())]


def _could_be_subjects(column: pd.Series) -> bool:
    is_sorted = 2 < column.nunique() == (column != column.shift()).sum()
    return is_sorted and not is_key(column.name, _LABELS)


def _is_shared_by_some(field: pd.Series, distinct: float = _MOSTLY_DISTINCT) -> bool:
    return 1 < field.nunique() <= distinct * field.count()


def _by_path(source: Source, files: pd.Series, group_by: str | None) -> pd.Series:
    if group_by is None:
        return _stated(source, files)
    return _asked(source, files, composed(group_by))


def _stated(source: Source, files: pd.Series) -> pd.Series:
    in_names = _found(files, _SUBJECT_IN_A_NAME)
    if not (keys := list(filter(is_key, source.owners))):
        return in_names
    column = source.owners[max(keys, key=is_subject)]
    is_placeholder = column.nunique() <= 1 < in_names.nunique()  # Such as "anonymous".
    return in_names if is_placeholder else column


def _asked(source: Source, files: pd.Series, group_by: str) -> pd.Series:
    for name, column in source.owners.items():
        if folded(str(name)) == folded(group_by):
            return column
    if group_by == "folder":
        tops, stated = _folders(files), _stated(source, files)
        are_splits = splits_named_in({*map(basename, tops)})
        folders = _folders(files.combine(tops + "/", str.removeprefix)) if are_splits else tops
        recur = tops.groupby(folders).nunique().max() > 1  # As the folders of classes do.
        if folders.nunique() > 1 and not (stated.notna().all() and recur):
            return folders.mask(folders == "", tops).replace("", ".")
        return stated if stated.notna().all() else tops.replace("", ".")
    if group_by.isalnum():
        key = _ENTITIES.get(group_by.lower(), group_by)
        words = "|".join([*(word for word in _ENTITIES if _ENTITIES[word] == key), key])
        return _found(files, rf"(?i)(?<![a-z])({key}-[a-z0-9]+|(?:{words})[-_ =]?\d+)")
    try:
        return _found(files, group_by)
    except re.error as error:
        raise InputError(f"group_by={group_by!r} is no regular expression: {error}.") from error


def _found(files: pd.Series, pattern: str) -> pd.Series:
    """What the pattern's parentheses match in each name, or else all of it."""
    matches = map(re.compile(pattern).search, files)
    texts = [match and ("-".join(match.groups("")) or match[0]) for match in matches]
    return pd.Series(texts, dtype=object)


def _folders(files: pd.Series) -> pd.Series:
    """Each file's folder at the first level where the folders differ."""
    folders = [file.split("/")[:-1] for file in files]
    levels = zip(*folders, strict=False)
    depth = 1 + len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return pd.Series(["/".join(parts[:depth]) for parts in folders], dtype=object)
