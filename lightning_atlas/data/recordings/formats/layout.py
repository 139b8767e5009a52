"""Finding what separates a text table's cells, where its names are and where its data starts."""

import csv
import re
from dataclasses import dataclass, field
from itertools import compress, count, takewhile, zip_longest
from statistics import mode

import numpy as np

from lightning_atlas.data.names import clean_text, unnamed
from lightning_atlas.data.recordings.formats.cells import is_date_or_time, is_missing, is_number
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.errors import InputError

Rows = dict[int, list[str]]
"""Cells by the number of their line."""

_THOUSANDS = r"(?<=\d)[.,\xa0](?=\d{3}[.,])"
_UNIT = re.compile(
    r"|[\[(].*[\])]|[mµμunkhMc]?(s|V|A|g|Pa|Hz|W|N|Nm|J|T|S|[lL]|m|mol|bar|Ohm|Ω)|sec|seconds|%|-"
    r"|a\.u\.|mmHg|cmH2O|[br]pm|ppm|dB|K|°[CF]?|[dD]eg ?[CF]?|rad|min|h|lu?x|psi|px|counts|.+/.+"
)


@dataclass
class Layout:
    separator: str
    comment: str | None
    usual_cells: int = 0
    fewest_cells: int = 0
    """A row may end early, but not before its numbers do."""
    most_cells: int = 0
    names: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)
    lines_above: int = 0
    sample: Rows = field(default_factory=dict)
    """The first rows of data."""

    def split(self, line: str) -> list[str]:
        line = " ".join(line.split()) if self.separator == " " else line
        cells = line.split(self.separator)
        if '"' in line:
            cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        return list(map(str.strip, cells))

    def is_comment(self, line: str) -> bool:
        """Without `comment`, a full row that starts with #N/A or #1 is data."""
        if self.comment:
            return line.lstrip().startswith(self.comment)
        if not line.startswith(("#", "%")) or is_missing((cells := self.split(line))[0]):
            return False
        return line[1:2] == " " or len(cells) < self.usual_cells


def find_layout(head: list[str], source: str, options: ReadOptions) -> Layout:
    """From the file's first lines."""
    lines = {number: line for number, line in enumerate(head, 1) if line.strip(",;| \t\r\n")}
    for number in list(lines):  # A name in quotes may go on in the next line.
        if lines.get(number - 1, "").count('"') % 2 and lines[number].count('"') % 2:
            lines[number] = f"{lines.pop(number - 1).rstrip()} {lines[number]}"
    header_rows, marks = as_list(options.header_rows), options.comment or ("#", "%")
    below = {number: line for number, line in lines.items() if number > max([0, *header_rows])}
    plain = [line for line in below.values() if not line.lstrip().startswith(marks)]
    if not (body := _well_below_any_title(plain or list(below.values()))):
        raise InputError(f"{source} is empty{' below header_rows' * bool(lines)}.")
    layout = Layout(_separator(body, options.decimal), options.comment)
    cells = list(map(layout.split, body))
    layout.usual_cells = mode(map(len, cells))
    columns = enumerate(zip_longest(*cells, fillvalue=""))
    numeric = [index for index, column in columns if 2 * sum(map(_is_value, column)) > len(cells)]
    rows = {n: layout.split(line) for n, line in below.items() if not layout.is_comment(line)}
    numbers, start = list(rows), _first_row_of_data(list(rows.values()), numeric, options)
    if start >= len(rows):
        raise InputError(f"{source} has no rows of data. Check header_rows and `comment`.")
    layout.lines_above = max([0, *header_rows, *numbers[:start]])
    layout.sample = {number: rows[number] for number in numbers[start:]}

    def uncommented(number: int) -> list[str]:
        return layout.split(lines[number].lstrip().removeprefix(options.comment or "# "))

    if options.header_rows is not None:
        if not lines.keys() >= set(header_rows):
            raise InputError(f"{source}: header_rows names a blank row. Rows count from 1.")
        header = list(map(uncommented, header_rows))
    elif start:
        header = _header({number: rows[number] for number in numbers[:start]}, layout, source)
    else:  # numpy.savetxt comments its header out.
        comments = [uncommented(n) for n in lines if n < numbers[0] and not options.comment]
        header = [row for row in comments if len(row) == layout.usual_cells][-1:]
        if not header:
            _require_ordinary_first_row(list(rows.values()), source)
    layout.names = _names(header) or list(map(unnamed, range(layout.usual_cells)))
    are_numbered = all(re.match(r'"\d+"', line) for line in body) and any(row[-1] for row in cells)
    if are_numbered and len(layout.names) == layout.usual_cells - 1:  # R gives row names no header.
        layout.names.insert(0, unnamed(0))
    width = len(layout.names)  # Rows may have more separators at their end.
    layout.most_cells = max([width, *(len(row) for row in cells if not any(row[width:]))])
    is_aligned = layout.separator == " "  # Spaces cannot mark an empty cell.
    layout.fewest_cells = width if is_aligned else max(numeric, default=0) + 1
    return layout


def _well_below_any_title(lines: list[str]) -> list[str]:
    return lines[len(lines) // 2 :][-20:]


def _is_value(cell: str) -> bool:
    return bool(is_number(cell) or is_date_or_time(cell))


def _separator(lines: list[str], decimal: str | None) -> str:
    """The one that yields the most numbers. A comma loses ties: it may be a decimal mark."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]

    def numbers_found(separator: str) -> int:
        cells = (cell for line in lines for cell in Layout(separator, None).split(line))
        return sum(bool(is_number(re.sub(_THOUSANDS, "", cell))) for cell in cells)

    marks = "\t;|" if decimal == "," and bare == lines else "\t;|,"
    found = [mark for mark in marks if 2 * sum(mark in line for line in bare) > len(lines)]
    if found:
        return max(found, key=numbers_found) if len(found) > 1 else found[0]
    return " " if all(" " in line.strip() for line in bare) and numbers_found(" ") else "\t"


def _first_row_of_data(rows: list[list[str]], numeric: list[int], options: ReadOptions) -> int:
    """The first full row of numbers is data, and so are damaged rows just above it."""
    has_header = options.header_rows is None
    if not numeric:  # All is text, so the names are the first row that is full.
        counts = [sum(map(bool, row)) for row in rows]
        return counts.index(max(counts)) + 1 if rows and has_header else 0
    marks = options.every_mark

    def is_data(row: list[str], may_be_empty: bool) -> bool:
        cells = [row[index] for index in numeric if index < len(row)]
        is_empty = all(is_missing(cell) or cell in marks for cell in cells)
        return any(map(_is_value, cells)) or (is_empty and may_be_empty)

    are_full = (len(row) > numeric[-1] and all(_is_value(row[i]) for i in numeric) for row in rows)
    start = next(compress(count(), are_full), len(rows) // 2)
    while start and is_data(rows[start - 1], start > has_header):
        start -= 1
    return start or int(has_header and len(rows) > 1 and _names_are_numbers(rows[0], rows[1]))


def _names_are_numbers(first: list[str], second: list[str]) -> bool:
    """Whether the first row is a header such as `time,400,410`, `0,1,2` or `,0,1`."""
    if first[0][:1].isalpha() and not (is_missing(first[0]) or _is_value(first[0])):
        return _is_value(second[0])
    counted = first if first[0] else first[1:]
    counts_up = any(counted == [str(i + base) for i in range(len(counted))] for base in (0, 1))
    could_be_data = first[0] and len(first) < 4 and all(c.lstrip("-").isdigit() for c in second)
    return counts_up and len(first) > 1 and not could_be_data


def _require_ordinary_first_row(rows: list[list[str]], source: str) -> None:
    """With no names, nothing shows that the first row is a time step, unless it is like others."""
    table = [
        [c.replace(",", ".").replace("−", "-") for c in row if is_number(c)] for row in rows[:100]
    ]
    values = np.array([row for row in table if len(row) == len(table[0])], float)
    if len(values) < 20 or not values.size or not np.isfinite(values).all():
        return
    if (np.abs(values[0] - values[2]) > 100 * np.ptp(values[2:], axis=0)).all():
        raise InputError(
            f"{source} has no column names, and its first row is far from all that follow. Set "
            "header_rows to the rows that are no time steps, such as [1, 2], or to [] if none."
        )


def _header(above: Rows, layout: Layout, source: str) -> list[list[str]]:
    """The rows that hold the names. Titles come before them, and units after them."""

    def count_names(row: list[str]) -> int:
        return len({cell for cell in row if cell and not _is_value(cell)})

    def is_no_row_of_units(number: int) -> bool:
        row, earlier = above[number], [above[n] for n in above if n < number]
        are_units = sum(bool(_UNIT.fullmatch(cell)) for cell in row) >= max(len(row) / 2, 2)
        return not (are_units and earlier and count_names(earlier[-1]) >= max(len(row) - 1, 2))

    numbers = list(takewhile(is_no_row_of_units, above))
    layout.units = next((row for number, row in above.items() if number > numbers[-1]), [])
    adjacent = [n for i, n in enumerate(numbers) if numbers[-1] - n == len(numbers) - 1 - i]
    last = above[adjacent[-1]]
    levels = [
        above[n] for n in adjacent if len(above[n]) == len(last) and len(set(above[n][1:])) > 1
    ]
    if len(set(_names([last]))) < len(_names([last])) and len(set(_names(levels))) == len(last):
        return levels  # DeepLabCut and pandas spread names over rows.
    fits = {n: (len(above[n]) == layout.usual_cells, count_names(above[n])) for n in adjacent}
    *rivals, best = [number for number in adjacent if fits[number] == max(fits.values())]
    if rivals:
        raise InputError(
            f"{source}: rows {rivals[-1]} and {best} both look like column names. "
            "Set header_rows to the number of the right one, or to both."
        )
    return [above[best]]


def _names(header: list[list[str]]) -> list[str]:
    """Each column's cells, joined. One number repeated, such as a rate, names nothing."""
    levels = [row for row in header if len(set(row)) > 1 or not is_number(row[0])]
    columns = zip_longest(*levels, fillvalue="")
    joined = ["_".join(filter(None, (clean_text(c.strip("'")) for c in own))) for own in columns]
    return [name or unnamed(position) for position, name in enumerate(joined)]
