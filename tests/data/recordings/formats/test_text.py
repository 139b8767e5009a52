import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import read

HEADER = "time_s,left,right,state\n"
BODY = "0.1,0.84,-12.5,rest\n0.2,1.125,3,café\n0.3,-0.5,1185.5,rest\n0.4,7,0.25,run\n"
CLEAN = HEADER + BODY
SEMICOLONS = CLEAN.replace(",", ";")
VALUES = {
    "time_s": [0.1, 0.2, 0.3, 0.4],
    "left": [0.84, 1.125, -0.5, 7],
    "right": [-12.5, 3, 1185.5, 0.25],
    "state": ["rest", "café", "rest", "run"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "recording.csv"

    def saved(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


def plain(path, **options):
    return read_table(path, options=ReadOptions(**options)).dropna(how="all").to_dict("list")


def quoted(content, separator):
    lines = ('"' + line.replace(separator, '","') + '"' for line in content.splitlines())
    return "\n".join(lines)


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "excel unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": quoted(SEMICOLONS.replace(".", ","), ";"),
    "padded": CLEAN.replace(",", " , "),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "title": "Patient 7, lead II\n\n" + CLEAN,
    "title padded by a spreadsheet": "Export,,,\n,,,\n" + CLEAN,
    "details with numbers": "Rate,120,,\nGain,200,,\n" + CLEAN,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "units": HEADER + "s,mV,mV,\n" + BODY,
    "distinct units": HEADER + "[s],[mV],[K],\n" + BODY,
    "group names": ",ECG,,\n" + CLEAN,
    "numpy's header": "# " + CLEAN,
    "blank rows": CLEAN.replace("rest\n", "rest\n\n  \n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "typographic minus": CLEAN.replace("-", "−"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_table_as_people_save_it_has_the_same_values(saved, content):
    assert plain(saved(content)) == VALUES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4\n", {"column_0": [1.5, 3], "column_1": [2, 4]}),
        ("# made by me\n1.5,2\n3,4\n", {"column_0": [1.5, 3], "column_1": [2, 4]}),
        ("0,1\n3,4\n", {"column_0": [0, 3], "column_1": [1, 4]}),
        ("0,1\n1.5,2\n3,4\n", {"0": [1.5, 3], "1": [2, 4]}),
        (",a\n0,2.5\n1,4\n", {"column_0": [0, 1], "a": [2.5, 4]}),
        ("t,400\n1,2\n3,4\n", {"t": [1, 3], "400": [2, 4]}),
        ("rest,1\nrun,2\n", {"column_0": ["rest", "run"], "column_1": [1, 2]}),
        ("a\n1.5\n2\n\n", {"a": [1.5, 2]}),
        (b"\xb5V,b\n1,\xe9\n2,\xe8\n", {"\\xb5V": [1, 2], "b": ["\\xe9", "\\xe8"]}),
    ],
)
def test_unusual_headers_lose_no_row_and_add_none(saved, content, expected):
    assert plain(saved(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows of data"),
        (CLEAN.replace("0.84", ""), "row 2, column 'left': the value is missing"),
        ("Title\n\n" + CLEAN.replace("-0.5", "NaN"), "row 6, column 'left': the value is missing"),
        (CLEAN.replace("0.25", "#DIV/0!"), "row 5, column 'right': the value is missing"),
        (CLEAN.replace("0.1,0.84", "NA,NA"), "row 2, column 'time_s': this is no time"),
        (CLEAN.replace("0.25", "inf"), "row 5, column 'right': the value is infinite"),
        (CLEAN.replace("0.84", "about 1"), "row 2, column 'left': 'about 1' is not a plain"),
        (CLEAN.replace("0.84", "1_0"), "'1_0' is not a plain"),
        ("a,b\n1,2 mV\n5,3 mV\n", "row 2, column 'b': '2 mV' is not a plain"),
        (CLEAN.replace("1185.5", '"1,185.5"'), "row 4, column 'right'.*`decimal`"),
        (SEMICOLONS.replace(".", ",").replace(";3;", ";1.234;"), "row 3, column 'right'"),
        ("a;b\n1,234;5\n2,345;6\n987;1\n", "row 2, column 'a'.*`decimal`"),
        ("a;b\n1.234;5\n987;6\n", "row 2: '1.234' is ambiguous"),
        (CLEAN.replace(".", ","), "row 2 has 7 cell.*decimal marks"),
        ("a\n0,5\n1,25\n", "row 2 has 2 cell.*set `decimal`"),
        (CLEAN.replace("1.125,", ""), "row 3, column 'right'"),
        ("a,b,y\n0.5,2,1\n0.5,1\n0.1,2,0\n0.2,3,1\n", "row 3 has 2 cell"),
        (CLEAN.replace("café", '"café').replace("run", 'run"'), "row 3: a stray quote"),
        (CLEAN[:-10], "row 5 has 2 cell.*cut off"),
        (CLEAN + CLEAN, "row 6, column 'time_s'"),
        (CLEAN.replace("café", '"café'), "not valid CSV"),
        (CLEAN.replace("right", "left"), "two columns are named 'left'"),
        ("a,b\nc,d\n1,2\n3,4\n", "rows 1 and 2 both look like column names"),
    ],
)
def test_a_damaged_or_ambiguous_table_is_refused_with_its_place(saved, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(saved(content))
    assert "recording.csv" in str(refusal.value)


def test_decimal_settles_what_is_ambiguous(saved):
    assert plain(saved("a;b\n1,234;5\n987;6\n"), decimal=",")["a"] == [1.234, 987]
    assert plain(saved("a;b\n1.234;5\n987;6\n"), decimal=".")["a"] == [1.234, 987]
    assert plain(saved("a\n0,5\n1,25\n"), decimal=",") == {"a": [0.5, 1.25]}


def test_rows_are_counted_right_far_below_the_head(saved):
    rows = (f"{i},{'x' if i == 900 else 1}\n" for i in range(1000))
    with pytest.raises(InputError, match="row 904, column 'b'"):
        read(saved("a,b\n# note\n\n" + "".join(rows)))


def test_a_table_of_text_keeps_its_cells(saved):
    path = saved('Listing\n\nfile;who\n"a, b.png";007\nc d.png;\n')
    assert read_table(path, as_text=True).fillna("").to_dict("index") == {
        4: {"file": "a, b.png", "who": "007"},
        5: {"file": "c d.png", "who": ""},
    }


def test_a_file_too_large_for_the_memory_is_refused_unread(saved):
    with (path := saved(CLEAN)).open("r+b") as file:
        file.truncate(10**12)
    with pytest.raises(InputError, match="of memory"):
        read(path)


@settings(max_examples=60)
@given(
    values=st.integers(2, 4).flatmap(
        lambda width: st.lists(
            st.lists(st.floats(-1e9, 1e9), min_size=width, max_size=width), min_size=1, max_size=6
        )
    ),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["My data"]], [["Exported today"], []]]),
)
def test_what_the_csv_module_writes_is_read_back(
    saved, values, separator, decimal, quoting, ending, encoding, title
):
    values = [[0.5] * len(values[0]), *values]  # One row proves the decimal mark.
    names = [f"lead {i}" for i in range(len(values[0]))]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows([*title, names, *([repr(v).replace(".", decimal) for v in r] for r in values)])
    expected = dict(zip(names, np.transpose(values).tolist(), strict=True))
    assert plain(saved(file.getvalue().encode(encoding))) == expected


PIECES = [*',;\t"\n\r .-#\0', "1", "2.5", "1e999", "nan", "a", "t", "2020-01-01", "\n1,2\n", "\xff"]
edits = st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), st.sampled_from(PIECES)))


def edited(changes):
    content = CLEAN
    for position, length, piece in changes:
        content = content[:position] + piece + content[position + length :]
    return content


@settings(max_examples=150)
@given(st.binary() | st.lists(st.sampled_from(PIECES)).map("".join) | edits.map(edited))
def test_any_file_gives_finite_numbers_or_one_line_that_names_it(saved, content):
    try:
        found = read(saved(content), label_columns="state" if "state" in str(content) else None)
    except InputError as error:
        message = str(error)
    else:
        assert np.isfinite(found.signal).all()
        assert found.signal.shape[1] == len(found.labels) == found.units.length.sum()
        return
    assert "recording.csv" in message
    assert "\n" not in message
