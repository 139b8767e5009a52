"""The names of columns: matching them as people mean them, and listing them in messages."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any


def clean_text(text: str) -> str:
    """Text without padding, and with one spelling for each accent."""
    return unicodedata.normalize("NFC", text.strip().strip("\0"))


def folded(name: str) -> str:
    """A name without the differences that people don't mean: case and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column that `name` means, if there is exactly one."""
    if name in columns:
        return name
    matches = [column for column in columns if folded(column) == folded(name)]
    return matches[0] if len(matches) == 1 else None


def unnamed(position: int) -> str:
    return f"column_{position}"


def listed(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
