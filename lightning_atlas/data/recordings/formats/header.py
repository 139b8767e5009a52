"""Finding a text table's column names, and the row where its data starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mode

from lightning_atlas.data.recordings.formats.layout import COMMENT_MARKS, Row, body_of, is_number
from lightning_atlas.data.recordings.table import clean_text, is_missing, unnamed
from lightning_atlas.errors import InputError

_SURE_UNIT = re.compile(r"|[\[(].*[\])]|[mµμunk]?[sVAgm]|Hz|sec|seconds|%|°C|a\.u\.|-")
_UNIT = re.compile(
    rf"{_SURE_UNIT.pattern}|[mµμunkhMc]?(Pa|Hz|W|N|Nm|J|T|S|[lL]|m|mol|bar|Ohm|Ω)|mmHg|cmH2O|[br]pm"
    r"|ppm|dB|K|°F?|[dD]eg ?[CF]?|rad|min|h|lu?x|psi|px|counts|.*/(s|s\^?[2²]|min|h|d?[lL]|m\^?2)"
)


@dataclass
class Header:
    usual_width: int
    """The cells that most rows of data fill. Later columns are for occasional events."""
    fewest_cells: int
    """A row may end early, but not before the numbers that most rows have."""
    last_row: int = 0
    """The number of the last row above the data."""
    names: list[str] = field(default_factory=list)
    skipped_rows: list[int] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    former_names: dict[str, str] = field(default_factory=dict)


def is_comment(cells: Sequence[str], marks: tuple[str, ...], width: int) -> bool:
    """Whether a row starts with a comment mark, and isn't data that starts with #N/A or #1."""
    if not cells[0].startswith(marks) or is_missing(cells[0].strip()):
        return False
    return len(cells) < width or cells[0][1:2] == " " or not any(map(is_number, cells[1:]))


def find_header(
    rows: list[Row],
    source: str,
    header_rows: Sequence[int] | None,
    marks: tuple[str, ...],
    missing_values: Sequence[str],
) -> Header:
    """Find the names and the start of the data in the first rows that aren't blank."""
    rows = [(number, _without_empty_end(cells)) for number, cells in rows]
    below = [row for row in rows if row[0] > max(header_rows or [0])]
    body = [cells for _, cells in body_of([r for r in below if not is_comment(r[1], marks, 0)])]
    width = max(map(len, body), default=0)
    numeric = [i for i in range(width) if any(is_number(_at(cells, [i])[0]) for cells in body)]
    if not numeric:
        raise InputError(
            f"{source} has no rows of plain numbers{' below header_rows' * bool(header_rows)}. A "
            "recording is a table with one row for each time step and one column for each channel."
        )
    usual_width = mode(map(len, body))
    dense = [i for i in numeric if 2 * sum(is_number(_at(c, [i])[0]) for c in body) > len(body)]
    header = Header(usual_width, min(usual_width, (dense or numeric)[-1] + 1))

    # A comment with one cell for each column may be the header, as numpy.savetxt writes it.
    below = [r for r in below if len(r[1]) == width or not is_comment(r[1], marks, usual_width)]
    start = _first_data_row(below, numeric, marks, missing_values, header_rows is not None)
    if header_rows is not None:
        chosen = [row for row in rows if row[0] in header_rows]
        if len(chosen) < len(header_rows):
            raise InputError(f"{source}: header_rows names a blank row. Rows count from 1.")
    elif start == 0 and len(below) > 1 and _names_are_numbers(below[0][1], below[1][1]):
        start = 1
    above = [row for row in rows if row[0] < below[start][0]]
    if header_rows is None:
        chosen, header.doubts = _choose_rows(below[:start], above[-1:], numeric, width, source)
    header.names = _names(chosen, width)
    _rename_repeats(header, chosen, source)
    if above and header_rows is None:
        former = _names([above[_nearest_names(above, numeric)]], width)
        if former != header.names and len(set(former)) == len(former) >= width:
            header.former_names = dict(zip(former, header.names, strict=False))
    header.last_row = above[-1][0] if above else 0
    header.skipped_rows = [row[0] for row in above if row not in chosen]
    return header


def _first_data_row(
    rows: list[Row],
    numeric: list[int],
    marks: tuple[str, ...],
    missing_values: Sequence[str],
    is_below_header: bool,
) -> int:
    """The first full row of numbers is data, and so are damaged rows just above it."""
    counts = [
        0 if is_comment(cells, marks, 0) else sum(map(is_number, _at(cells, numeric)))
        for _, cells in rows
    ]
    start = counts.index(max(counts))
    while start > 0:
        cells = _at(rows[start - 1][1], numeric)
        is_empty = all(is_missing(cell) or cell in missing_values for cell in cells)
        if not (counts[start - 1] or (is_empty and (start > 1 or is_below_header))):
            break
        start -= 1
    return start


def _nearest_names(above: list[Row], numeric: list[int]) -> int:
    """The last row above the data, or the one before it if the last surely holds units.

    Stored checkpoints hold this row's names, so they stay valid where another row is chosen.
    """
    last = len(above) - 1
    lower = _at(above[last][1], numeric)
    holds_units = not _are_names(lower) or all(map(_SURE_UNIT.fullmatch, lower))
    return last - bool(last and holds_units and _are_names(_at(above[last - 1][1], numeric)))


def _choose_rows(
    above: list[Row], next_to_data: list[Row], numeric: list[int], width: int, source: str
) -> tuple[list[Row], list[str]]:
    """The rows above the data that hold the names, and a warning if another row could."""
    if not above:
        return [], []
    if above[0][1][0] == "TOA5" and len(above) == 4:  # Campbell's loggers.
        return [above[1]], []
    cells = [_at(row[1], numeric) for row in above]
    last = top = len(above) - 1
    while top and above[top - 1][0] + 1 == above[top][0] and len(above[top - 1][1]) >= width > 1:
        top -= 1  # From `top` to `last`, the rows are adjacent and as wide as the table.

    index = _nearest_names(above, numeric)
    rivals = [i for i in range(top, index) if _are_names(cells[i]) and not _are_units(cells[i])]
    if rivals and (_are_units(cells[rivals[-1] + 1]) or not _are_names(cells[index])):
        return [above[rivals[-1]]], []
    if _has_repeats(_names([above[index]], width)):
        # DeepLabCut and pandas spread names over rows. A row that never varies adds nothing.
        levels = [above[i] for i in range(top, last + 1) if len(set(cells[i][1:])) > 1]
        if len(levels) > 1 and not _has_repeats(_names(levels, width)):
            return levels, []
    if rivals := [i for i in rivals if not above[i][1][0].startswith(COMMENT_MARKS)]:
        doubt = (
            f"{source}: rows {above[rivals[-1]][0]} and {above[index][0]} both look like column "
            "names. Set header_rows to the number of the right one, or to both."
        )
        if rivals[-1] == last - 1 and above[last:] == next_to_data:
            raise InputError(doubt)
        return [above[index]], [f"{doubt} For now the names are those of row {above[index][0]}."]
    return [above[index]], []


def _has_repeats(names: list[str]) -> bool:
    return len(set(names)) < len(names)


def _are_names(cells: list[str]) -> bool:
    return all(cells) and not _has_repeats(cells) and not any(map(is_number, cells))


def _are_units(cells: list[str]) -> bool:
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)


def _at(cells: list[str], positions: Sequence[int]) -> list[str]:
    return [cells[position] if position < len(cells) else "" for position in positions]


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=1)]


def _names_are_numbers(first: list[str], second: list[str]) -> bool:
    """Whether the first row is a header such as `0,1,2`, `,0,1` or `time,400,410`."""
    lead = first[0]
    if lead[:1].isalpha() and not is_missing(lead) and not is_number(lead):
        return is_number(second[0])
    counted = first if lead else first[1:]
    counts_up = any(counted == [str(i + base) for i in range(len(counted))] for base in (0, 1))
    return counts_up and len(first) > 1 and not all(cell.lstrip("-").isdigit() for cell in second)


def _names(rows: list[Row], width: int) -> list[str]:
    """Each column's cells in `rows`, joined. Without rows, `width` columns are numbered."""
    # numpy.savetxt comments its header out.
    levels = [[re.sub(r"^#\s+", "", cells[0]), *cells[1:]] for _, cells in rows]
    return [
        "_".join(filter(None, (clean_text(_at(cells, [i])[0].strip("'")) for cells in levels)))
        or unnamed(i)
        for i in range(max(map(len, levels), default=width))
    ]


def _rename_repeats(header: Header, rows: list[Row], source: str) -> None:
    """Keep columns of one name apart, and refuse them only if they are used."""
    seen: set[str] = set()
    for position, name in enumerate(header.names):
        if name in seen:
            header.names[position] = f"{name} (column {position})"
            header.faults[name] = header.faults[header.names[position]] = (
                f"{source}, row {rows[-1][0] if rows else 1}: two columns are named {name[:40]!r}. "
                "Rename one, leave them out of feature_columns, or set header_rows to the rows "
                "that hold the names."
            )
        seen.add(name)
