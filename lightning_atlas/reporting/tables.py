"""Tables as plain text, CSV, Markdown and LaTeX. Each escapes the user's text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any

ABSENT = "–"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
# An underscore between letters is never emphasis, and names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.|@")
_MINUS = re.compile(r"(?<![\w.-])(?<!\{\})-(?=\d)")
# Shrinks a table that is wider than the text, if the document has loaded graphicx.
_FIT = r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would be arguments of the line break before.
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1
    """How many columns on the left hold words. The rest hold numbers."""
    notes: list[str] = field(default_factory=list)


def number(value: float, digits: int = 3) -> str:
    """Fixed decimals, or scientific notation for a very small or very large value."""
    is_readable = value == 0 or 0.5 * 10**-digits <= abs(value) < 1e6
    return f"{value:.{digits}f}" if is_readable else f"{value:.1e}"


def signed(value: float, digits: int = 3) -> str:
    return f"{'+' * (value > 0)}{number(value, digits)}"


def span(values: Iterable[int | None]) -> str:
    """The least and the greatest known value, as in "5–1,200", or just one if they are equal."""
    known = [value for value in values if value is not None]
    return "–".join(f"{end:,}" for end in sorted({min(known), max(known)})) if known else ABSENT


def cell(value: object) -> str:
    return ABSENT if value is None else number(value) if isinstance(value, float) else str(value)


def column_names(rows: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def plain_table(title: str, rows: Sequence[dict[str, Any]]) -> Table:
    columns = column_names(rows)
    return Table(title, columns, [[cell(row.get(name)) for name in columns] for row in rows])


def one_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text)


def shortened(text: str, width: int) -> str:
    """At most `width` characters, without the middle: a path's end says as much as its start."""
    start = (width - 3) // 2
    return text if len(text) <= width else f"{text[:start]}...{text[start + 3 - width :]}"


def aligned_lines(table: Table) -> list[str]:
    return ["  ".join(row).rstrip() for row in _aligned(table, one_line)]


def as_plain_text(tables: Iterable[Table]) -> str:
    blocks = []
    for table in tables:
        notes = [fill(one_line(note), 100) for note in table.notes]
        lines = [one_line(table.title), "", *aligned_lines(table), "", *notes]
        blocks.append("\n".join(lines).rstrip())
    return "\n\n".join(blocks) + "\n"


def as_markdown(tables: Iterable[Table]) -> str:
    blocks = []
    for table in tables:
        header, *rows = _aligned(table, _markdown)
        rule = [
            "-" * len(name) if column < table.text_columns else "-" * (len(name) - 1) + ":"
            for column, name in enumerate(header)
        ]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        notes = " ".join(map(_markdown, table.notes))
        blocks.append("\n".join([f"**{_markdown(table.title)}**", "", *lines, "", notes]).rstrip())
    return "\n\n".join(blocks) + "\n"


def as_latex(tables: Iterable[Table]) -> str:
    blocks = [r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit."]
    for table in tables:
        header, *rows = (f"    {' & '.join(row)} \\\\" for row in _aligned(table, _latex))
        columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
        caption = " ".join(map(_latex, [f"{table.title}.", *table.notes]))
        lines = [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{caption}}}",
            r"  \medskip",
            rf"  \sbox0{{\begin{{tabular}}{{{columns}}}",
            *(r"    \toprule", header, r"    \midrule", *rows, r"    \bottomrule"),
            r"  \end{tabular}}",
            f"  {_FIT}",
            r"  \usebox0",
            r"\end{table}",
        ]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Numbers keep all their digits. Text that a spreadsheet would run gets a `'` in front."""
    columns = column_names(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_spreadsheet, columns))
    writer.writerows([_spreadsheet(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _aligned(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [[escape(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(width) if column < table.text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def _latex(text: str) -> str:
    unjoined = re.sub(r"-(?=-)", "-\0", one_line(text))  # Two hyphens would become a dash.
    return _MINUS.sub("$-$", unjoined.translate(str.maketrans(_LATEX | {"\0": "{}"})))


def _spreadsheet(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
    return ";".join(f"'{p}" if _FORMULA.match(p) else p for p in one_line(cell).split(";"))
