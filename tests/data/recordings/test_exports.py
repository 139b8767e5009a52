"""Tables as instruments export them: the right columns, and a warning only where one is due."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from lightning_atlas.data.recordings.collection import Recordings, Scaling
from lightning_atlas.data.recordings.description import reasons_to_doubt
from lightning_atlas.data.recordings.files import read_recording
from lightning_atlas.data.recordings.labels import read_labels
from lightning_atlas.errors import InputError

SIGNAL = np.random.default_rng(0).normal(size=(120, 2)).round(4)
COUNT = np.arange(120)
UNEVEN = np.random.default_rng(1).exponential(size=120).cumsum()
SHUFFLED = np.random.default_rng(2).permutation(120)


def rows(first=COUNT / 10, end=""):
    return [f"{cell},{a},{b}{end}" for cell, (a, b) in zip(first, SIGNAL, strict=True)]


@pytest.fixture
def load(tmp_path):
    def load(lines, labels=(), features=None, time=None, trained=None, **options):
        (tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
        table = read_recording(tmp_path / "a.csv", **options)
        recordings = Recordings({"a": table}, labels, time, features, trained)
        recordings.fit_scaling(recordings.rows)
        targets = {name: read_labels([table], name, None) for name in labels}
        return recordings, " ".join(reasons_to_doubt(recordings, targets, 1, not features))

    return load


def signal_of(recordings):
    return np.stack([recordings.tables[0].numbers(n) for n in recordings.roles.features], 1)


def inserted(*lines):
    return ["time,a,b", *rows()[:70], *lines, *rows()[70:]]


TOA5 = ['"TOA5","site","CR300","7"', '"TIMESTAMP","a","b"', '"TS","Deg C","%"', '"","Avg","Smp"']
AB, NUMBERED = ["a", "b"], ["column_1", "column_2"]
POSES = ["scorer,net,net,net,net", "bodyparts,ear,ear,paw,paw", "coords,x,y,x,y"]
UNTIDY = [rows(end=",7")[-2], rows(end=",moved, then slept")[-1]]
EXPORTS = {
    "comments among the data": (inserted("# marker", "% gain, 2, 3"), {}, AB),
    "comments below the header": (["time,a,b", "# one", "# two", *rows()], {}, AB),
    "percent comments": (["%Raw", "%Rate = 10, nominal", *rows()], {}, NUMBERED),
    "units": (["time,a,b", "s,mmHg,l/min", *rows()], {}, AB),
    "units and kinds": (["time,a,b", "s,kPa,rpm", "x,mean,last", *rows()], {}, AB),
    "campbell": ([*TOA5, *rows()], {}, AB),
    "poses": ([*POSES, *rows(COUNT, ",1.5,2.5")], {"features": ["ear*"]}, ["ear_x", "ear_y"]),
    "events": (["time,a,b,event", "0,,,start", *inserted("7,,,blink")[1:]], {}, AB),
    "another mark": (inserted('// "odd, one'), {"comment": "//"}, AB),
    "commented names": (["!time,a,b", *rows()], {"comment": "!", "header_rows": 1}, AB),
    "chosen row": (["1,2,3", "time,a,b", "x,y,z", *rows()], {"header_rows": 2}, AB),
    "joined rows": ([",l,r", "time,a,a", *rows()], {"header_rows": [1, 2]}, ["l_a", "r_a"]),
    "numbers as names": ([",400,410", *rows()], {"header_rows": 1}, ["400", "410"]),
    "no names": (["Ann,left,2nd", *rows()], {"header_rows": []}, NUMBERED),
    "hole in the clock": (["time,a,b", *rows([*range(50), "", "?", *range(52, 120)])], {}, AB),
    "unused twins": (["time,a,b,c,c", *rows(end=",1,nan")], {"features": AB}, AB),
    "untidy notes": (["time,a,b,note", *rows(end=",ok")[:-2], *UNTIDY], {}, AB),
    "packet counter": (["sample,a,b", *rows((COUNT + 200) % 256)], {}, AB),
    "row index": ([",a,b", *rows(COUNT)], {}, AB),
}


@pytest.mark.parametrize(("lines", "options", "names"), EXPORTS.values(), ids=EXPORTS)
def test_an_export_gives_its_signal_without_a_warning(load, lines, options, names):
    recordings, doubts = load(lines, **options)
    assert (recordings.roles.features, doubts) == (names, "")
    assert np.array_equal(signal_of(recordings), SIGNAL)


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
    def doubts(steps):
        step = timedelta(days=1) if spelling in DAYS else timedelta(minutes=1)
        times = [(datetime(2024, 3, 1, 23) + int(i) * step).strftime(spelling) for i in steps]
        recordings, doubts = load(["timestamp,a,b", *rows(times)])
        assert recordings.roles.features == AB
        return doubts

    assert doubts(COUNT) == ""
    assert "row 82, column 'timestamp': time jumps" in doubts(COUNT + 5 * (COUNT >= 80))
    assert "run backwards" in doubts(COUNT[::-1])


@pytest.mark.parametrize(
    ("name", "values", "is_feature", "doubt"),
    [
        ("Zeit", UNEVEN, False, "time jumps"),
        ("time", SHUFFLED, False, "time jumps"),
        ("aika", UNEVEN, True, "may be a clock or a row index: aika"),
        ("nr", SHUFFLED, True, "may be a clock or a row index: nr"),
        ("nr", COUNT[::-1], True, "may be a clock or a row index: nr"),
        ("distance_m", COUNT / 2, False, "may be a signal: distance_m"),
        ("distance_m", COUNT, False, "may be a signal: distance_m"),
        ("speed (m/s)", UNEVEN, False, "may be a signal: speed (m/s)"),
        ("sample_temp", UNEVEN, False, "may be a signal: sample_temp"),
        ("index", SHUFFLED**2, True, "may be a clock or a row index: index"),
        ("time", COUNT // 3, False, "may be interleaved"),
        ("time", [f"{i}h x" for i in COUNT], False, "cannot be read as a time"),
    ],
)
def test_a_clock_and_a_signal_are_never_confused_in_silence(load, name, values, is_feature, doubt):
    recordings, doubts = load([f"{name},a,b", *rows(values)])
    assert (name in recordings.roles.features) == is_feature
    assert doubt in doubts


def test_naming_the_columns_settles_the_doubt(load):
    lines = ["distance_m,a,b", *rows()]
    assert load(lines, time="distance_m")[1] == load(lines, features=["*"])[1] == ""


def test_a_long_table_is_told_from_a_date_beside_a_time(load):
    long = rows(f"{i},{i // 3},{'xyz'[i % 3]}" for i in COUNT)
    assert "interleaved by 'lead'" in load(["index,time,lead,a,b", *long])[1]
    split = rows(f"2024-03-0{1 + i // 24},{i % 24}:00:00" for i in COUNT)
    assert load(["date,time,a,b", *split])[1] == ""


def test_empty_rows_are_reported_and_counted(load):
    recordings, doubts = load(inserted(",,", ",,", ",,", "", "# no time step"))
    assert "rows 72 to 74 are empty" in doubts
    assert recordings.locate(np.array([0, 69, 70, 119]))[1].tolist() == [0, 69, 73, 122]


def test_missing_values_decides_what_is_a_class(load):
    def stages(*names, **options):
        lines = [f"{row},{names[i % 2]}" for i, row in enumerate(rows())]
        recordings, doubts = load(["time,a,b,y", *lines], ["y"], **options)
        return read_labels(recordings.tables, "y", None).classes, doubts

    classes, doubts = stages("null", "walk")
    assert classes == ["null", "walk"]
    assert "missing_values" in doubts
    assert stages("null", "NA", missing_values=[]) == (["NA", "null"], "")
    for names in (("NA", "walk"), ("null", "1")):
        with pytest.raises(InputError, match=r"row 2, column 'y'.*missing_values"):
            stages(*names)
    assert stages("walk", "null", missing_values=["null"]) == (["walk"], "")
    assert "row 3, column 'y': the label is missing" in stages("walk", "")[1]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (inserted("7,-999.0,1"), {"missing_values": [-999]}, "row 72, column 'a'.* is missing"),
        (inserted("// marker"), {}, "row 72 .*set `comment`"),
        (["time,a,b", "x,y,z", *rows()], {}, "Set header_rows"),
        (["time,a,a", *rows()], {}, "two columns are named 'a'.*header_rows"),
        (["time,a,b,y", *rows(end=",up"), "12,1,2"], {}, "row 122 .*cut off"),
        (["time,a,b,y", *rows(end=",up"), "12,1,2,a,b"], {"labels": ["y"]}, "row 122 has 5"),
        (["time,a,b,y", *rows(end=",up"), "12,1,5,2,up"], {}, "row 122 has 5"),
        (inserted(), {"header_rows": 0}, "header_rows must"),
        (inserted(), {"header_rows": 500}, "below header_rows"),
        (inserted(), {"comment": ""}, "comment must"),
        (inserted(), {"missing_values": [None]}, "missing_values must"),
    ],
)
def test_a_refusal_names_its_cure(load, lines, options, message):
    with pytest.raises(InputError, match=message):
        load(lines, **options)


def test_names_that_a_checkpoint_took_from_the_row_of_units_are_still_found(load):
    trained = Scaling(["Deg C", "%"], [0, 0], [1, 1], 0)
    recordings, _ = load([*TOA5, *rows()], trained=trained)
    np.testing.assert_allclose(recordings.scaled(trained, 20), SIGNAL, atol=1e-6)
