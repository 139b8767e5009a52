import sys

import numpy as np
import pytest

from lightning_atlas.data.recordings.formats.files import find_recordings
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read, read_all, stretches

SIGNAL = np.random.default_rng(0).normal(size=(700, 3))
LONG_TABLE = "x\n" + "1\n" * 200
EXTRAS = [
    ("a.edf", "mne", "eeg"),
    ("a.nwb", "pynwb", "nwb"),
    ("a.h5", "h5py", "hdf5"),
    ("a.mat", "h5py", "mat"),
    ("a.parquet", "pyarrow", "parquet"),
]


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(exist_ok=True, parents=True)
        (path / name).write_text(content)
    return path


@pytest.mark.parametrize(("name", "module", "extra"), EXTRAS)
def test_a_missing_library_names_the_install_command(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'lightning-atlas\[{extra}\]'"):
        read(folder_of(tmp_path, {name: ""}) / name)


@pytest.mark.parametrize("name", [name for name, _, _ in EXTRAS] + ["a.fif", "a.vhdr", "a.set"])
@pytest.mark.parametrize("content", ["", "not what its name says " * 30], ids=["empty", "text"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read(folder_of(tmp_path, {name: content}) / name)


def test_a_folder_of_several_kinds_is_refused_until_a_pattern_chooses(tmp_path):
    files = {"a.csv": LONG_TABLE, "raw/a[1].edf": ""}
    with pytest.raises(InputError, match=r"a.csv, and raw/a\[1\].edf.*\*\*/\*.edf"):
        find_recordings(folder_of(tmp_path, files))
    assert list(find_recordings(tmp_path / "**/*.edf")) == ["raw/a[1].edf"]
    assert list(find_recordings(tmp_path / "raw/a[1]*")) == ["a[1].edf"]
    with pytest.raises(InputError, match="No recording matches"):
        find_recordings(tmp_path / "*.bdf")


def test_listings_derivatives_and_a_recordings_own_folder_are_not_searched(tmp_path):
    files = {"participants.tsv": "participant_id\n1\n", "a.edf": "", "b.ds/hz.ds/x.csv": LONG_TABLE}
    folder_of(tmp_path, files | {"derivatives/a.csv": LONG_TABLE})
    assert list(find_recordings(tmp_path)) == ["a.edf", "b.ds"]


@pytest.fixture
def with_events(tmp_path):
    def with_events(*rows, **options):
        np.save(tmp_path / "a.npy", SIGNAL)
        text = "\n".join("\t".join(map(str, row)) for row in rows)
        return read(folder_of(tmp_path, {"a_events.tsv": text}), **{"sampling_rate": 50} | options)

    return with_events


def test_events_beside_any_recording_with_a_rate(with_events):
    rows = ("onset", "duration", "value", "rt"), (1, 2, 5, 0.25)
    assert stretches(with_events(*rows)) == [("5", 50, 150)]
    assert stretches(with_events(*rows, label_columns="rt"), "rt") == [(0.25, 50, 150)]
    assert with_events(rows[0]).labels.columns.empty
    with pytest.raises(InputError, match="Set sampling_rate"):
        with_events(*rows, sampling_rate=None)
    with pytest.raises(InputError, match="that they are in seconds"):
        with_events(rows[0], (1000, 2000, 5, 0.25))


def test_events_follow_the_clock_across_a_gap(tmp_path):
    rows = [f"{(i + 100 * (i >= 30)) / 10},{x}" for i, x in enumerate(SIGNAL[:60, 0])]
    files = {
        "a.csv": "\n".join(["time_s,x", *rows]),
        "a_events.tsv": "onset\tduration\tvalue\n14\t1\t7",
    }
    assert stretches(read(folder_of(tmp_path, files))) == [("7", 40, 50)]


def test_a_bad_row_is_a_break_and_quotes_are_plain_text(with_events):
    rows = [
        (1, 0, "go", '"The'),
        (2, 0, "bad", "x"),
        (2.4, 0.2, "BAD_skip", "x"),
        (3, 0, "go", 'y"'),
    ]
    found = with_events(("onset", "duration", "trial_type", "word"), *rows)
    assert lengths(found) == [120, 570]
    assert stretches(found) == [
        ("go", 50, 100),
        ("bad", 100, 120),
        ("bad", 130, 150),
        ("go", 150, 200),
    ]


@pytest.mark.parametrize(
    ("name", "cells"), [("trial_type", ["cue"] * 14), ("value", range(14)), ("block", [1, 2] * 7)]
)
def test_a_constant_column_or_a_counter_is_not_taken_for_the_class(with_events, name, cells):
    rows = [("onset", name, "side"), *((i, cell, i % 2) for i, cell in enumerate(cells))]
    with pytest.raises(InputError, match=f"label_columns. Choose from: {name}, side"):
        with_events(*rows)
    assert set(with_events(*rows, label_columns="side").labels.side.dropna()) == {0, 1}


@pytest.mark.parametrize("span", [(4, 2), 3, (1, 2, 3), ("a", "b")])
def test_a_bad_span_is_refused(tmp_path, span):
    with pytest.raises(InputError, match="event_span must be"):
        read(tmp_path / "a.edf", event_span=span)


def test_a_label_is_required_of_every_file_unless_it_comes_from_events(tmp_path, with_events):
    with_events(("onset", "duration", "value"), (1, 2, 5))
    np.save(tmp_path / "b.npy", SIGNAL)
    found = read_all(tmp_path, sampling_rate=50, label_columns="event")
    assert [list(own.labels) for own in found] == [["event"], []]
    with pytest.raises(InputError, match="Did you mean 'event'"):
        read_all(tmp_path, sampling_rate=50, label_columns="evnt")


def test_a_linked_folder_is_searched_and_a_loop_is_not(tmp_path):
    folder_of(tmp_path, {"data/a.csv": LONG_TABLE, "elsewhere/b.csv": LONG_TABLE})
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert list(find_recordings(tmp_path / "data")) == ["a.csv", "linked/b.csv"]


def test_files_must_state_the_same_unit_for_a_column(tmp_path):
    rows = "".join(f"{a},{b}\n" for a, b, _ in SIGNAL)
    files = {"a.csv": f"x,y\n[µV],mV\n{rows}", "b.csv": f"y,x\nmV,uV\n{rows}"}
    assert len(read_all(folder_of(tmp_path, files | {"c.csv": f"x,y\n{rows}"}))) == 3
    with pytest.raises(InputError, match=r"'x' is in uV in .*a\.csv, and in mV in .*d\.csv"):
        read_all(folder_of(tmp_path, {"d.csv": f"x,y\nmV,mV\n{rows}"}))


def test_a_file_that_states_two_rates_has_only_the_users(tmp_path):
    np.savez(path := tmp_path / "a.npz", signal=SIGNAL, rate=3.5, fs=250)
    assert (read(path).rate, read(path, sampling_rate=250).rate) == (None, 250)
    np.savez(path, signal=SIGNAL, sfreq=250.0, fs=250)
    assert read(path).rate == 250
