"""Names of columns, files and classes: matching them as people mean them, and listing them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

SUBJECTS = (
    "subjects?|subj|sub|participant|patient|pid|person|volunteer|individual|groups"
    "|animal|mouse|rat|monkey"
)
ALSO_SIGNALS = ("user", "person", "mouse", "pid")
"""Alone, these may also name a processor's load, a count of people, a button or a controller."""
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named_in(name: str) -> str | None:
    """As in `train_images`, `x_val` and `test2017`."""
    return next(filter(None, map(SPLIT_WORDS.get, re.findall("[a-z]+", name.lower()))), None)


def splits_named_in(names: Collection[str]) -> dict[str, str]:
    """Those of distinct siblings. `ann_test` beside `bob_test` is a part of a person's session."""
    found = {name: split for name in names if (split := split_named_in(name))}
    counts = Counter(found.values())
    return found if counts.keys() > {"train"} and min(counts.values()) == 1 else {}


@lru_cache(2**12)
def without_splits(path: str) -> str:
    """Without the parts that name a split."""
    return "/".join(part for part in path.split("/") if not split_named_in(part))


def is_key(name: object, words: str = f"{SUBJECTS}|user") -> bool:
    """Whether a column or an array is named for one of these, as `subject` and `Patient-ID` are."""
    pattern = rf"({words})[ .-]?(ids?|no|nr|num|number|index|idx|name|code)?"
    return re.fullmatch(pattern, folded(str(name))) is not None


def is_subject(name: object) -> bool:
    """Whether the name alone says so. A file's `user` may be whoever saved it."""
    return is_key(name, SUBJECTS) and folded(str(name)) not in ALSO_SIGNALS


def as_unicode(name: str) -> str:
    """A file's name with backslashes for bytes that are not UTF-8, which pandas cannot hold."""
    return name.encode(errors="backslashreplace").decode()


def composed(text: str) -> str:
    """With one spelling for each accent. A Mac's file names have another than typed text."""
    return unicodedata.normalize("NFC", text)


def clean_text(text: str) -> str:
    """`composed`, and without padding."""
    return composed(text.strip().strip("\0"))


@lru_cache(2**16)
def folded(name: str) -> str:
    """A name without the differences that people don't mean: case and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def plain_spelling(text: str) -> str:
    """A class or a subject as `folded` gives it, and without a closing full stop."""
    return folded(text).rstrip(". ")


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column that `name` means, if there is exactly one."""
    if name in columns:
        return name
    matches = [column for column in columns if folded(column) == folded(name)]
    return matches[0] if len(matches) == 1 else None


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """`fnmatch.filter` would ignore case, but only on Windows."""
    return [name for name in names if fnmatchcase(name, pattern)]


def unnamed(position: int) -> str:
    return f"column_{position}"


def natural_order(text: str) -> list[Any]:
    """A key by which "run2" sorts before "run10"."""
    parts = re.split(r"([0-9]{1,99})", text)
    return [[int(part) if odd % 2 else part for odd, part in enumerate(parts)], text]


def listed(names: Iterable[object], most: int = 12) -> str:
    """The first few distinct names, for a message."""
    distinct = list(dict.fromkeys(map(str, names)))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
