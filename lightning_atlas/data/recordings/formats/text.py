"""Reading CSV and TSV files as people save them."""

import csv
import io
import re
import warnings
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice
from math import isclose
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_atlas.data.files import reading
from lightning_atlas.data.names import is_subject, unnamed
from lightning_atlas.data.recordings.formats.cells import is_number, typed
from lightning_atlas.data.recordings.formats.layout import Layout, find_layout
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory
from lightning_atlas.storage import open_text

_HEAD_LINES = 500
_TITLE_SUBJECT = "subject_in_title"
_KEY_AND_VALUE = re.compile(r"\W*(\w[\w .-]*)[\"\s]*[:=,;\t][\W_]*(\w.*?)\W*")
_could_be_thousands = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}").fullmatch


def read_text(path: Path, options: ReadOptions) -> Iterator[Table]:
    if options.time_axis:
        raise InputError(
            f"{path} is text, whose rows must be time. Leave time_axis out, or save it as an array "
            "of [channels, time] or [trials, channels, time]."
        )
    frame = read_table(path, options=options)
    table = Table(str(path), frame, units=frame.attrs.pop("units"))
    columns = frame.select_dtypes("number").items()
    numbers = [own for own in (column.to_numpy() for _, column in columns) if np.isfinite(own[-1])]
    are_sums = len(frame) > 10 and all(isclose(n[-1], n[:-1].sum(), rel_tol=1e-4) for n in numbers)
    if are_sums and any(abs(own[-1]) > 2 * np.abs(own[:-1]).max() for own in numbers):
        raise InputError(f"{path}, row {frame.index[-1]} holds totals. Delete it.")
    if subject := frame.attrs.pop("subject"):  # Like an EEG header's, it may be a placeholder.
        frame[_TITLE_SUBJECT] = pd.Categorical([subject]).repeat(len(frame))
        table.roles[_TITLE_SUBJECT] = "other"
    if frame.index[0] > 2:
        table.notes.append(f"the data starts in row {frame.index[0]}")
    yield table


def read_table(
    path: Path, as_text: bool = False, options: ReadOptions | None = None
) -> pd.DataFrame:
    """A table with any title, row of units and comments left out. Its index numbers the lines.

    Empty cells are NaN. With `as_text`, no other cell is read as a number. `attrs["units"]` holds
    the row of units, by column, and `attrs["subject"]` what a line such as `# patient: 7` names.
    """
    options = options or ReadOptions()
    # Bytes of other encodings become escapes, so numbers stay right and labels stay distinct.
    with reading(path), open_text(path, errors="backslashreplace") as file:
        require_memory(5 * path.stat().st_size, f"Reading {path}", "Split it into several files.")
        head = list(islice(file, _HEAD_LINES + max([0, *as_list(options.header_rows)])))
        layout = find_layout(head, str(path), options)
        decimal = None if as_text else options.decimal or _decimal_mark(layout, path)
        body, lines, has_lone_quote = _rows_of_data(chain(head, file), layout, path)
    is_tsv = layout.separator == "\t"
    try:
        with body, warnings.catch_warnings(action="ignore"):  # About columns of mixed types.
            frame = pd.read_csv(
                body,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                names=range(layout.most_cells),
                dtype=object if as_text else None,
                decimal=decimal or ".",
                quoting=csv.QUOTE_NONE if is_tsv and has_lone_quote else csv.QUOTE_MINIMAL,
                float_precision="round_trip",
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=["", "nan", "NaN"],
            )
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not valid CSV. Look for a stray quote: {cause}") from error
    frame.index = pd.Index(lines[: len(frame)], name="row")
    for position in frame.select_dtypes(exclude="number"):
        column = frame[position]
        if len(frame) < len(lines):
            _require_no_swallowed_rows(column, layout, path)
        is_yes_or_no = pd.api.types.infer_dtype(column) == "boolean"  # Those are words too.
        values = typed(column.map(str, na_action="ignore") if is_yes_or_no else column, decimal)
        frame[position] = pd.Series(values, frame.index, object if as_text else None)
    names = [*layout.names, *map(unnamed, range(len(layout.names), layout.most_cells))]
    # Separators at the ends of the rows leave columns with neither a name nor a value.
    kept = [i for i, name in enumerate(names) if name != unnamed(i) or frame[i].count()]
    frame = frame.set_axis(pd.Index(names, dtype=object), axis=1).take(kept, axis=1)
    frame.attrs["units"] = dict(zip(names, layout.units, strict=False))
    stated = filter(None, map(_KEY_AND_VALUE.fullmatch, head[: layout.lines_above]))
    subjects = (own[2] for own in stated if is_subject(own[1]) and own[1].strip() not in names)
    frame.attrs["subject"] = next(subjects, None)
    return frame


def _rows_of_data(
    lines: Iterable[str], layout: Layout, path: Path
) -> tuple[io.BytesIO, array, bool]:
    """The lines without comments, their numbers, and whether one has a quote that it leaves open.

    pandas would fill a short row at its end, wherever the cell was lost, so those are refused here.
    """
    body, numbers, has_lone_quote, is_quoted, cells = io.BytesIO(), array("q"), False, False, 0
    separator, fewest, most = layout.separator, layout.fewest_cells, layout.most_cells
    for number, line in islice(enumerate(lines, 1), layout.lines_above, None):
        # In a table of one column, a blank line is a row without a value.
        if (most > 1 and not line.strip(" \r\n")) or layout.is_comment(line):
            continue
        if '"' in line and line.count('"') % 2:
            has_lone_quote, is_quoted = True, not is_quoted and separator != "\t"
        elif not is_quoted and line.strip(separator + " \r\n"):
            is_plain = separator != " " and '"' not in line
            cells = line.count(separator) + 1 if is_plain else len(layout.split(line))
            if not fewest <= cells <= most:
                raise _wrong_width(path, number, cells, layout)
        numbers.append(number)
        body.write(line.replace("\0", " ").encode())
    if cells < layout.usual_cells and not has_lone_quote:
        raise _wrong_width(path, numbers[-1], cells, layout)
    body.seek(0)
    return body, numbers, has_lone_quote


def _wrong_width(path: Path, row: int, cells: int, layout: Layout) -> InputError:
    return InputError(
        f"{path}, row {row} has {cells} cell(s), and the header has {len(layout.names)}. Correct "
        "it: the file may be cut off, or have a footer. Or set `decimal` for commas that are "
        "decimal marks, `comment` for comments, or header_rows if the names are elsewhere."
    )


def _require_no_swallowed_rows(column: pd.Series, layout: Layout, path: Path) -> None:
    for row, cell in column.dropna().astype(str).items():
        if re.search("[\r\n]", cell) and cell.count(layout.separator) >= layout.fewest_cells - 1:
            raise InputError(f"{path}, row {row}: a stray quote joins the rows below. Remove it.")


def _decimal_mark(layout: Layout, path: Path) -> str:
    """The mark that the first rows prove. 1,234 proves none, and is refused if it is used."""
    cells = (cell for row in layout.sample.values() for cell in row if "." in cell or "," in cell)
    if proofs := list(islice(filterfalse(_could_be_thousands, filter(is_number, cells)), 100)):
        return "," if 2 * sum("," in cell for cell in proofs) > len(proofs) else "."
    whole = {i for row in layout.sample.values() for i, c in enumerate(row) if c.isdigit()}
    for row, cell in ((n, own[i]) for n, own in layout.sample.items() for i in whole if own[i:]):
        if layout.separator != "," and "." in cell and is_number(cell):
            raise InputError(
                f"{path}, row {row}: {cell!r} is ambiguous, as its point may separate thousands. "
                "Remove thousands separators, or set `decimal` to '.'."
            )
    return "."
