import csv
import html
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_atlas.reporting.tables import (
    Table,
    as_csv,
    as_latex,
    as_markdown,
    as_plain_text,
    number,
)
from tests.reporting.stored_runs import HOSTILE

texts = st.text("ab_ \n\t\r\x1b|\\`*[]()<>&$#%^~{}!=+-@;,\"'")


def table_of(text):
    return Table("Title", ["name", "score"], [[text, "0.5 ± 0.1"]])


def one_line(text):
    return re.sub("[\n\t\r\x1b]", " ", text)


@given(texts)
@example(HOSTILE)
@example("_a_ __b__ a_b")
def test_markdown_shows_the_text_and_nothing_else(text):
    markdown = pytest.importorskip("markdown")
    parser = markdown.Markdown(extensions=["tables"])
    parser.ESCAPED_CHARS += list("<&$~@:")  # CommonMark lets any punctuation be escaped.
    cells = re.findall(r"<td.*?>(.*?)</td>", parser.convert(as_markdown([table_of(text)])))
    assert len(cells) == 2
    assert html.unescape(cells[0]) == one_line(text).strip()


def test_latex_gets_no_command_from_the_text():
    latex = as_latex([table_of(r"[a] \input{x} 5% & #1 $_^~ --k")])
    assert (
        r"{[}a] \textbackslash{}input\{x\} 5\% \& \#1 \$\_\textasciicircum{}\textasciitilde{} "
        r"-{}-k & 0.5 $\pm$ 0.1 \\"
    ) in latex


@given(texts)
@example("=1+1")
@example(" @SUM(A1)")
@example("a;-2+3")
def test_a_spreadsheet_finds_no_formula(text):
    content = as_csv([{"name": text, "score": -0.1 - 0.2}])
    (row,) = csv.DictReader(io.StringIO(content))
    assert float(row["score"]) == -0.1 - 0.2
    assert row["name"].replace("'", "") == one_line(text).replace("'", "")
    assert not any(part.strip().startswith(tuple("=+-@")) for part in row["name"].split(";"))


def test_a_terminal_gets_no_control_codes():
    assert "\x1b" not in as_plain_text([table_of("\x1b[2J")])


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0, "0.000"), (-0.12345, "-0.123"), (2e-5, "2.0e-05"), (3e12, "3.0e+12")],
)
def test_a_number_is_never_rounded_to_nothing(value, text):
    assert number(value) == text


def test_latex_sets_a_minus_sign_only_before_a_number():
    assert "top-5 $-$0.1 {[}$-$0.2, 1.0e-05]" in as_latex([table_of("top-5 -0.1 [-0.2, 1.0e-05]")])
    assert "1--3 a-{}-5" in as_latex([table_of("1–3 a--5")])
