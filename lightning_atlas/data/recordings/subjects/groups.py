"""The group of each recording, such as its subject."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from lightning_atlas.data.recordings.collection import Recordings
from lightning_atlas.data.recordings.subjects.long_tables import SUBJECT_COLUMN, SUBJECT_WORDS
from lightning_atlas.data.recordings.table import folded, listed
from lightning_atlas.errors import InputError, nearest

_ENTITIES = {"subject": "sub", "participant": "sub", "session": "ses", "acquisition": "acq"}
_SUBJECT_IN_A_NAME = (
    re.compile(r"(?<![a-z0-9])sub-[a-z0-9]+", re.IGNORECASE),
    re.compile(rf"(?<![a-z])({SUBJECT_WORDS}|mouse|rat|monkey)[-_ ]?\d+", re.IGNORECASE),
    re.compile(r"(?<![a-z0-9])[sp]\d+", re.IGNORECASE),
)


def find_groups(recordings: Recordings, group_by: str, path: Path | None) -> list[str]:
    """By a column if the recordings have one of that name, else by folder or BIDS entity."""
    groups: Sequence[str | None]
    values = [_value(values, group_by) for values in recordings.values]
    root = path.absolute().name if path else "all"
    if any(value is not None for value in values):
        groups = values
    elif group_by == "folder":
        groups = [folder or root for folder in _folders(recordings.files)]
        if len(set(groups)) == 1:  # One folder tells nothing apart, but its recordings may.
            _, subjects = likely_subjects(recordings)
            groups = subjects if all(subjects) and len(set(subjects)) > 1 else groups
    else:
        groups = [_entity(f, group_by) or _entity(root, group_by) for f in recordings.files]
    if all(group is None for group in groups):
        columns = list(recordings.tables[0].columns)
        hint = nearest(group_by, ["folder", "subject", "session", *columns])
        raise InputError(
            f"group_by is {group_by!r}, but {recordings.files[0]} has no such column, and no "
            f"'{_ENTITIES.get(group_by, group_by)}-...' in its name. "
            + (hint if hint and repr(group_by) not in hint else "Use 'folder' or a column.")
        )
    if lacking := [name for name, group in zip(recordings.names, groups, strict=True) if not group]:
        raise InputError(
            f"group_by is {group_by!r}, and these recordings have no {group_by}: "
            f"{listed(lacking, 3)}. Give them one, or remove them."
        )
    return list(map(str, groups))


def likely_subjects(recordings: Recordings) -> tuple[str, list[str | None]]:
    """What looks like each recording's subject, and the `group_by` that would keep it together."""
    for column in dict.fromkeys(name for values in recordings.values for name in values):
        if SUBJECT_COLUMN.fullmatch(folded(column)):
            return column, [_value(values, column) for values in recordings.values]
    folders = _folders(recordings.files)
    group_by = "sub" if all(_entity(file, "sub") for file in recordings.files) else "folder"
    for pattern in _SUBJECT_IN_A_NAME:
        if any(matches := [pattern.search(file) for file in recordings.files]):
            spellings: dict[str, str] = {}
            return group_by, [m and spellings.setdefault(m[0].lower(), m[0]) for m in matches]
    return group_by, [folder or None for folder in folders] if len(set(folders)) > 1 else []


def in_several(splits: Iterable[Iterable[str | None]]) -> list[str]:
    """The names that more than one split has."""
    seen: set[str] = set()
    shared: set[str] = set()
    for names in splits:
        own = set(filter(None, names))
        shared |= seen & own
        seen |= own
    return sorted(shared)


def _value(values: Mapping[str, str], column: str) -> str | None:
    return next((value for name, value in values.items() if folded(name) == folded(column)), None)


def _folders(files: Sequence[str]) -> list[str]:
    """Each file's folder at the first level where the folders differ. "" for a file at the top."""
    folders = [file.split("/")[:-1] for file in files]
    levels = zip(*folders, strict=False)
    depth = 1 + len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[:depth]) for parts in folders]


def _entity(file: str, entity: str) -> str | None:
    """`sub-01` as BIDS writes it, or else `subject01` and the like."""
    key = _ENTITIES.get(entity.lower(), entity.lower())
    words = "|".join([re.escape(key), *(word for word in _ENTITIES if _ENTITIES[word] == key)])
    patterns = rf"(?<![a-z0-9]){re.escape(key)}-[a-z0-9]+", rf"(?<![a-z])({words})[-_ ]?\d+"
    matches = (re.search(pattern, file, re.IGNORECASE) for pattern in patterns)
    return next((match[0] for match in matches if match), None)
