"""Finding a text table's column names, and the row where its data starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mode

from lightning_atlas.data.recordings.layout import COMMENT_MARKS, Row, body_of, is_number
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
    header = Header(usual_width, min(usual_width, numeric[-1] + 1))

    # A comment with one cell for each column may be the header, as numpy.savetxt writes it.
    below = [r for r in below if len(r[1]) == width or not is_comment(r[1], marks, usual_width)]
    start = _first_data_row(below, numeric, marks, missing_values, header_rows is not None)
    if header_rows is not None:
        chosen = [row for row in rows if row[0] in header_rows]
        if len(chosen) < len(header_rows):
            raise InputError(f"{source}: header_rows names a blank row. Rows count from 1.")
    else:
        if start == 0 and len(below) > 1 and _names_are_numbers(below[0][1], below[1][1]):
            start = 1
        chosen = _choose_rows(below[:start], numeric, width, header, source)
    header.names = _names(chosen, width)
    _rename_repeats(header, chosen, source)
    above = [row for row in rows if row[0] < below[start][0]]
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


def _choose_rows(
    above: list[Row], numeric: list[int], width: int, header: Header, source: str
) -> list[Row]:
    """The rows above the data that hold the names."""

    def names_every_column(index: int) -> bool:
        cells = _at(above[index][1], numeric)
        return all(cells) and len(set(cells)) == len(cells) and not any(map(is_number, cells))

    def holds_units(index: int) -> bool:
        cells = _at(above[index][1], numeric)
        return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)

    def is_commented(index: int) -> bool:
        return above[index][1][0].startswith(COMMENT_MARKS)

    if not above:
        return []
    is_toa5 = above[0][1][0] == "TOA5"
    last = top = len(above) - 1
    while top and above[top - 1][0] + 1 == above[top][0] and len(above[top - 1][1]) >= width > 1:
        top -= 1  # From `top` to `last`, the rows are adjacent and as wide as the table.

    index = last
    if last and names_every_column(last - 1):
        lower = _at(above[last][1], numeric)
        if not names_every_column(last) or all(map(_SURE_UNIT.fullmatch, lower)):
            index -= 1  # The lower row holds units.
        elif top < last and not (is_toa5 or holds_units(last) or is_commented(last - 1)):
            raise InputError(
                f"{source}: rows {above[last - 1][0]} and {above[last][0]} both look like "
                "column names. Set header_rows to the number of the right one, or to both."
            )

    rivals = [i for i in range(top, index) if names_every_column(i) and not holds_units(i)]
    if is_toa5 and last:  # Campbell's loggers put the names in the second row.
        better = 1
    elif rivals and (holds_units(index) or not names_every_column(index)):
        better = rivals[-1]
    else:
        better = index
        if rivals := [i for i in rivals if not is_commented(i)]:
            header.doubts.append(
                f"{source}: the column names are taken from row {above[index][0]}, but row "
                f"{above[rivals[-1]][0]} looks like names too. Choose with header_rows."
            )
    names = _names([above[index]], width)
    if better != index and len(set(names)) == len(names):
        header.former_names = dict(zip(names, _names([above[better]], width), strict=False))
    if better == index and len(set(names)) < len(names):
        # DeepLabCut and pandas spread names over rows. A row that never varies adds nothing.
        levels = [row for row in above[top:] if len(set(_at(row[1], numeric[1:]))) > 1]
        joined = _names(levels, width)
        if len(levels) > 1 and len(set(joined)) == len(joined):
            return levels
    return [above[better]]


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
