"""Tables as instruments export them: the right columns and breaks, or a refusal with its cure."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read, read_all

SIGNAL = np.random.default_rng(0).normal(size=(120, 2)).round(4)
COUNT = np.arange(120)
UNEVEN = np.random.default_rng(1).exponential(size=120).cumsum()
SHUFFLED = np.random.default_rng(2).permutation(120)


def rows(first=COUNT / 10, end=""):
    return [f"{cell},{a},{b}{end}" for cell, (a, b) in zip(first, SIGNAL, strict=True)]


@pytest.fixture
def load(tmp_path):
    def load(lines, **options):
        (tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
        return read(tmp_path / "a.csv", **options)

    return load


def inserted(*lines):
    return ["time,a,b", *rows()[:70], *lines, *rows()[70:]]


TOA5 = ['"TOA5","site","CR300","7"', "TIMESTAMP,RECORD,a,b", 'TS,RN,"Deg C",%', ",,Avg,Smp"]
AB, NUMBERED = ["a", "b"], ["column_1", "column_2"]
POSES = ["scorer,net,net,net,net", "bodyparts,ear,ear,paw,paw", "coords,x,y,x,y"]
EXPORTS = {
    "comments among the data": (inserted("# marker", "% gain, 2, 3"), {}, AB),
    "comments below the header": (["time,a,b", "# one", "# two", *rows()], {}, AB),
    "percent comments": (["%Raw", "%Rate = 10, nominal", *rows()], {}, NUMBERED),
    "units": (["time,a,b", "s,mmHg,l/min", *rows()], {}, AB),
    "units and kinds": (["time,a,b", "s,kPa,rpm", "x,mean,last", *rows()], {}, AB),
    "like a month": (["time,Marker 1,Marker 2", *rows()], {}, ["Marker 1", "Marker 2"]),
    "campbell": ([*TOA5, *rows(f"{i / 10},{i}" for i in COUNT)], {}, AB),
    "wrapped name": (['time,"a', '(mV)",b', *rows()], {}, ["a (mV)", "b"]),
    "poses": (
        [*POSES, *rows(COUNT, ",1.5,2.5")],
        {"feature_columns": ["ear*"]},
        ["ear_x", "ear_y"],
    ),
    "events": (["time,a,b,event", "0,,,start", *inserted("7,,,blink")[1:]], {}, AB),
    "another mark": (inserted('// "odd, one'), {"comment": "//"}, AB),
    "commented names": (["!time,a,b", *rows()], {"comment": "!", "header_rows": 1}, AB),
    "chosen row": (["1,2,3", "time,a,b", "x,y,z", *rows()], {"header_rows": 2}, AB),
    "joined rows": ([",l,r", "time,a,a", *rows()], {"header_rows": [1, 2]}, ["l_a", "r_a"]),
    "numbers as names": ([",400,410", *rows()], {"header_rows": 1}, ["400", "410"]),
    "no names": (["Ann,left,2nd", *rows()], {"header_rows": []}, NUMBERED),
    "hole in the clock": (["time,a,b", *rows([*range(50), "", "", *range(52, 120)])], {}, AB),
    "unused twins": (["time,a,b,c,c", *rows(end=",1,nan")], {"feature_columns": AB}, AB),
    "start and rate": (["9e9,9e9,9e9", "4,4,4", *rows()], {"header_rows": [1, 2]}, NUMBERED),
    "packet counter": (["sample,a,b", *rows((COUNT + 200) % 256)], {}, AB),
    "row index": ([",a,b", *rows(COUNT)], {}, AB),
}


@pytest.mark.parametrize(("lines", "options", "names"), EXPORTS.values(), ids=EXPORTS)
def test_an_export_gives_its_signal_without_a_warning(load, lines, options, names):
    found = load(lines, **options)
    assert (found.channels.names, found.warnings, lengths(found)) == (names, [], [120])
    assert np.array_equal(found.signal.T, SIGNAL)


SPELLINGS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S.%f+01:00",
    "%Y/%m/%d %H:%M:%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
    "%Y-%m-%d_%H-%M-%S",
    "%d %b %Y %H:%M:%S",
    "%d-%b-%y %H:%M:%S",
    '"%B %d, %Y %I:%M:%S %p"',
    "%a %b %d %H:%M:%S CET %Y",
    "%d/%m/%Y %H:%M",
    "%m/%d/%y %I:%M:%S %p",
    "%d.%m.%Y %H:%M:%S",
    "%H:%M:%S.%f",
    "%I:%M %p",
]
DAYS = ["%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d %B %Y", "%b %d %Y"]


@pytest.mark.parametrize("spelling", SPELLINGS + DAYS)
def test_gaps_and_reversed_rows_are_found_in_any_spelling_of_time(load, spelling):
    step = timedelta(days=1) if spelling in DAYS else timedelta(minutes=1)

    def timed(steps):
        times = [(datetime(2024, 3, 1, 23) + int(i) * step).strftime(spelling) for i in steps]
        return load(["timestamp,a,b", *rows(times)])

    found = timed(COUNT + 5 * (COUNT >= 80))
    assert (found.channels.names, lengths(found)) == (AB, [80, 40])
    assert found.rate == pytest.approx(1 / step.total_seconds())
    with pytest.raises(InputError, match="row 3, column 'timestamp': time steps back"):
        timed(COUNT[::-1])


@pytest.mark.parametrize(
    ("name", "times", "rate"),
    [
        ("Time (ms)", COUNT / 2, 2000),
        ("t_us", COUNT * 500, 2000),
        ("time", COUNT / 2, None),
        ("time", 45352 + COUNT / 86400, None),
        ("time", [f"{i // 60}:{i % 60:02}" for i in COUNT], None),
        ("time", [f"{i // 60}:{i % 60:02}.0" for i in COUNT], 1),
        ("time", [f"0 days 00:{i // 60:02}:{i % 60:02}" for i in COUNT], 1),
        ("time_s", COUNT // 3, None),
        ("time_s", COUNT / 10 + 0.09 * (COUNT % 7 == 3), 10),
        ("date", [f"01/{i % 12 + 1:02}/{2000 + i // 12}" for i in COUNT], 1 / 2.63e6),
    ],
)
def test_only_a_stated_unit_gives_a_rate(load, name, times, rate):
    found = load([f"{name},a,b", *rows(times)])
    assert (found.rate, lengths(found)) == (rate and pytest.approx(rate, rel=0.01), [120])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("Zeit", UNEVEN, "every few rows"),
        ("time", np.minimum(COUNT, 56 + COUNT / 9), "faster here"),
        ("time", SHUFFLED, "out of order"),
        ("time", np.roll(COUNT, 60), "row 62, column 'time': time steps back"),
        ("time", [*COUNT[:-1], "Total"], "row 121, column 'time': this is no time"),
        ("time", [f"{i}h x" for i in COUNT], "this is no time"),
        ("aika", UNEVEN, "aika could be a clock"),
        ("nr", SHUFFLED, "nr could be a clock"),
        ("nr", COUNT[::-1], "nr could be a clock"),
    ],
)
def test_a_doubtful_clock_is_refused_until_the_user_settles_it(load, name, values, message):
    lines = [f"{name},a,b", *rows(values)]
    with pytest.raises(InputError, match=message):
        load(lines)
    assert lengths(load(lines, time_column="", feature_columns=AB)) == [120]


def test_a_long_table_is_told_from_a_date_beside_a_time(load):
    long = ["index,time,lead,a,b", *rows(f"{i},{i // 3},{'xyz'[i % 3]}" for i in COUNT)]
    with pytest.raises(InputError, match="interleaved by 'lead'"):
        load(long)
    found = load(long, recording_columns="lead")
    assert found.units.name.tolist() == [f"a.csv#lead={lead}" for lead in "xyz"]
    assert np.array_equal(found.signal.T[40:80], SIGNAL[1::3])
    split = rows(f"2024-03-0{1 + i // 24},{i % 24}:00:00" for i in COUNT)
    assert lengths(load(["date,time,a,b", *split])) == [120]


@pytest.mark.parametrize("empty", [",,", "7,,", "NA,NA,NA"])
def test_empty_rows_are_a_break_and_are_counted(load, empty):
    found = load(inserted(empty, empty, empty, "", "# no time step"))
    assert (lengths(found), set(found.units.name)) == ([70, 50], {"a.csv"})
    assert found.positions[[0, 69, 70, 119]].tolist() == [0, 69, 73, 122]


def test_a_blank_line_is_a_break_in_a_table_of_one_column(load):
    assert lengths(load(["a", "1.5", "2", "", "4", "3", "7"])) == [2, 3]


@pytest.mark.parametrize("spacing", [[], [""]])
@pytest.mark.parametrize("divider", [[""], ["", ""], ["# next trial"]])
def test_lines_that_set_blocks_apart_are_breaks_where_no_clock_tells(load, divider, spacing):
    def blocks(names, lines, starts):
        spaced = ([*divider * (i in starts), line, *spacing] for i, line in enumerate(lines))
        return [names, *(line for own in spaced for line in own)]

    bare = [f"{a},{b}" for a, b in SIGNAL]
    found = load(blocks("a,b", bare, (30, 80)))
    assert lengths(found) == [30, 50, 40]
    assert np.array_equal(found.signal.T, SIGNAL)
    assert lengths(load(blocks("a,b", bare, (30,)))) == [120]
    assert lengths(load(blocks("a,b", bare, (30, 80)), time_column="")) == [120]
    assert lengths(load(blocks("time,a,b", rows(), (30, 80)))) == [120]


def test_missing_values_decides_what_is_a_class(load):
    def stages(*names, **options):
        lines = [f"{row},{names[i % 2]}" for i, row in enumerate(rows())]
        found = load(["time,a,b,y", *lines], label_columns="y", **options)
        return found.labels.y.dropna().unique().tolist(), " ".join(found.warnings)

    assert stages("null", "NA", missing_values=[]) == (["null", "NA"], "")
    for word in ("NA", "null"):
        with pytest.raises(InputError, match=r"row 2, column 'y'.*missing_values"):
            stages(word, "walk")
    assert stages("walk", "null", missing_values=["null"]) == stages("walk", "") == (["walk"], "")
    assert stages("NA", "1") == ([1], "")


@pytest.mark.parametrize("missing_values", [[0], {"Marker": [0]}])
def test_a_markers_missing_value_leaves_the_signal_alone(load, missing_values):
    lines = ["a,marker", *(f"{a:.1f},{i % 3}" for i, a in enumerate(SIGNAL[:, 0]))]
    found = load(lines, label_columns="marker", missing_values=missing_values)
    assert (found.signal == 0).any()
    assert (lengths(found), found.labels.marker.count()) == ([120], 80)


def test_a_missing_value_far_from_the_signal_is_missing_there_too(load):
    lines = ["time,a,b,y", *rows(end=",1"), "12,-999,1,-999"]
    with pytest.raises(InputError, match="row 122, column 'a': the value is missing"):
        load(lines, label_columns="y", missing_values=[-999])


def test_a_label_that_each_file_has_once_is_no_feature_as_a_code(tmp_path):
    for code, name in enumerate(["ill", "well"]):
        lines = ["time,a,b,y,code", *rows(end=f",{name},{code}")]
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="'code' gives away the label 'y'"):
        read_all(tmp_path, label_columns="y")


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (inserted("7,-999.0,1"), {"missing_values": [-999]}, "row 72, column 'a'.* is missing"),
        (inserted("// marker"), {}, "row 72 .*`comment`"),
        (["time,a,b", "x,y,z", *rows()], {}, "Set header_rows"),
        (["1.6e9,1.6e9,1.6e9", "4,4,4", *rows()], {}, "Set header_rows"),
        (["time,a,a", *rows()], {}, "two columns are named 'a'.*header_rows"),
        (["time,a,b,y", *rows(end=",up"), "12,1,2"], {}, "row 122 .*cut off"),
        (["time,a,b,y", *rows(end=",up"), "12,1,5,2,up"], {}, "row 122 has 5"),
        (["time_s,a,b", *rows()], {"sampling_rate": 20}, r"20 Hz \(sampling_rate\) and 10 Hz"),
        (["who,a", *["ann,1.5", "ann,2"] * 9, "Total,31.5"], {}, "row 20 holds totals"),
        (inserted(), {"header_rows": 0}, "header_rows must"),
        (inserted(), {"header_rows": 500}, "below header_rows"),
        (inserted(), {"comment": ""}, "comment must"),
        (inserted(), {"missing_values": [None]}, "missing_values must"),
        (inserted(), {"missing_values": {"c": [1]}}, r"no column 'c' \(missing_values\)"),
    ],
)
def test_a_refusal_names_its_cure(load, lines, options, message):
    with pytest.raises(InputError, match=message):
        load(lines, **options)
