"""Every row holds its own number, so a test sees for itself which rows a batch has."""

import json
import warnings
from base64 import b32encode
from collections import Counter
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

import mne
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.cli import main
from lightning_atlas.contracts import GroupedData
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.groups import suggested_group
from lightning_atlas.data.sampling import PairLoader, TrainingLoader
from lightning_atlas.errors import AtlasWarning, InputError, warnings_of
from tests.data.history.test_held_out import fit, score

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
SPLITS = ("train", "val", "test")
ON_ALL = "pretrained without labels on all recordings, the test split's too"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in rows))


def recording(subject, session, length=120):
    noise = np.random.default_rng([subject, session]).normal(size=length)
    return {"n": 10_000 * subject + 1000 * session + np.arange(length), "x": noise}


def study(name="sub-{0:02}/sub-{0:02}_ses-{1}.csv", subjects=range(1, 7), sessions=(1, 2)):
    for subject in subjects:
        for session in sessions:
            columns = recording(subject, session)
            write(f"data/{name.format(subject, session)}", **columns, y=columns["n"] % 2)


def load(path="data", **options):
    defaults = {"feature_columns": ["n", "x"], "window": 3, "clip": 1e9, "batch_size": 8}
    return SequenceDataModule(path, **defaults | options)


def numbers(data, windows):
    state = data.state_dict()
    return (windows[:, 0].double() * state["scales"][0] + state["centres"][0]).round().long()


def paired_rows(data, batches):
    return torch.cat([numbers(data, torch.cat(batch, dim=2)) for batch in batches])


def owners(data, unit=10_000):
    rows = {split: paired_rows(data, data.pair_batches(split, 10**6)) for split in SPLITS}
    return {split: set((own // unit).flatten().tolist()) for split, own in rows.items()}


# Groups and splits


@pytest.mark.parametrize(
    ("name", "group_by", "first"),
    [
        ("sub-{0:02}/ses-{1}/eeg/a.csv", "folder", "sub-01"),
        ("raw/p{0}/{1}.csv", "folder", "raw/p1"),
        ("sub-{0:02}_ses-{1}.csv", "sub", "sub-01"),
        ("ses-{1}/sub-{0}_task-a.csv", "subject", "sub-1"),
        ("Subject{0}_{1}.csv", "subject", "Subject1"),
    ],
)
def test_a_group_stays_in_one_split(name, group_by, first):
    study(name)
    data = load(group_by=group_by, label_columns="y", max_probe_windows=150)
    data.setup("fit")
    found = owners(data)
    assert sorted(subject for own in found.values() for subject in own) == list(range(1, 7))
    assert isinstance(data, GroupedData)
    for split in SPLITS:
        subjects = torch.cat([numbers(data, x)[:, 0] for x, _ in data.labelled_batches(split)])
        expected = [first[:-1] + str(subject // 10_000) for subject in subjects.tolist()]
        assert data.label_groups(split) == expected
        assert set(data.budget()[f"{split}_groups"]) == set(expected)
    assert load(label_columns="y", split_by="recording").label_groups("test") == []


def test_named_splits_take_groups_files_and_wildcards():
    study()
    data = load(group_by="sub", splits={"val": ["02"], "test": ["sub-0[56]"]})
    assert owners(data) == {"train": {1, 3, 4}, "val": {2}, "test": {5, 6}}
    data = load(splits={"train": "sub-01", "val": ["sub-02_ses-1.csv"], "test": ["sub-03*ses-2*"]})
    assert owners(data, 1000) == {"train": {11, 12}, "val": {21}, "test": {32}}
    found = owners(load(group_by="folder", splits={"test": "sub-01"}))
    assert (found["test"], len(found["val"]), len(found["train"] - found["val"])) == ({1}, 1, 4)
    write("data/record-[2012.07].csv", **recording(9, 1))
    assert owners(load(splits={"test": "record-[2012.07].csv"}))["test"] == {9}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "(", "split_by": "group"}, "no regular expression"),
        ({"negatives_from": "group", "split_by": "time"}, "needs group_by"),
        ({"group_by": "fodler"}, "Did you mean 'folder'"),
        ({"group_by": "ses", "split_by": "group"}, "needs 3, and there are 2"),
        ({"group_by": "sub", "splits": {"test": [1]}}, "names '1', which data does not have"),
        ({"splits": {"train": "*", "test": "sub-01"}}, "in more than one split"),
        ({"splits": {"valid": "sub-01"}}, "Did you mean 'val'"),
        ({"splits": {"test": "*"}}, "the train split is too short"),
        (
            {"group_by": "sub", "split_by": "group", "splits": {"test": "*ses-2*"}},
            "in several splits",
        ),
        ({"recording_columns": ["who"]}, "no column 'who'"),
        ({"negatives_from": "recording", "batch_size": 200}, "fewer pairs than a global batch"),
    ],
)
def test_what_cannot_be_split_is_refused(options, message):
    study()
    with pytest.raises(InputError, match=message):
        load(**options).train_dataloader()


@pytest.mark.parametrize("name", ["sub-{0}_ses-{1}.csv", "{1}/Patient{0}.csv", "subj_{0}/{1}.csv"])
def test_subjects_that_the_names_state_stay_together_by_default(name):
    study(name)
    assert sorted(who for own in owners(load()).values() for who in own) == list(range(1, 7))
    assert load().budget()["held_out"] == "people"
    assert load(split_by="recording").budget()["held_out"] == "recordings"
    assert load(split_by="time").budget()["held_out"] == "time"


@pytest.mark.parametrize(
    ("name", "group_by"),
    [
        ("user0{0}_exp0{1}.csv", r"user\d+"),
        ("exp{0}{1}_user{0}.csv", "user"),
        ("S00{0}R0{1}.csv", r"^S(\d+)"),
        ("name{0}/{1}.csv", "folder"),
    ],
)
def test_names_that_suggest_groups_are_refused_until_an_argument_settles_it(name, group_by):
    study(name)
    with pytest.raises(InputError, match=r"suggest groups.*group_by.*split_by='recording'"):
        load().setup("fit")
    load().setup("predict")
    load(split_by="recording").setup("fit")
    found = owners(load(group_by=group_by))
    assert sorted(who for own in found.values() for who in own) == list(range(1, 7))


def test_one_folder_is_refused_without_the_advice_to_group_by_folder():
    study(subjects=[1], sessions=[1, 2, 3])
    with pytest.raises(InputError, match="Set group_by to a column or a pattern"):
        load(group_by="folder").setup("fit")


def test_two_subjects_are_refused_and_one_is_split_by_recording():
    study(subjects=[1], sessions=[1, 2, 3])
    assert load().budget()["held_out"] == "recordings"
    study(subjects=[2])
    with pytest.raises(InputError, match="needs 3, and there are 2: sub-01, sub-02"):
        load().setup("fit")


def test_exact_copies_share_a_split():
    for number in range(24):
        write(f"data/{number}.csv", **recording(number % 6, 1))
    assert sorted(who for own in owners(load()).values() for who in own) == list(range(6))


def test_the_part_of_a_recording_that_an_earlier_split_has_too_is_left_out():
    whole = recording(1, 1, 900)
    for name, rows in {"a": slice(400), "b": slice(300, 600), "c": slice(500, 900)}.items():
        write(f"data/{name}.csv", **{column: values[rows] for column, values in whole.items()})
    data = load(splits={"val": "b", "test": "c"})
    with pytest.warns(AtlasWarning, match=r"200 of the rows \(b.csv, c.csv\).* left out"):
        found = owners(data, 1)
    ends = {"train": (0, 400), "val": (400, 600), "test": (600, 900)}
    assert found == {split: set(range(11_000 + a, 11_000 + b)) for split, (a, b) in ends.items()}


@pytest.mark.parametrize("baseline", [False, True])
def test_overlapping_epochs_are_held_out_in_order_and_share_no_row(baseline):
    signal = np.stack(list(recording(0, 0, 2000).values()))
    starts = np.arange(0, 1930, 32)
    epochs = np.stack([signal[:, start : start + 64] for start in starts])
    if baseline:  # Their values then differ, and only the events show that they overlap.
        epochs[:, 1] -= epochs[:, 1].mean(1, keepdims=True)
        events = np.c_[starts, 0 * starts, 1 + 0 * starts]
        epochs = mne.EpochsArray(epochs, mne.create_info(2, 100, "eeg"), events, verbose=False)
    data = SequenceDataModule.from_arrays(epochs, window=1, clip=1e9)
    with pytest.warns(AtlasWarning, match="They are left out"):
        found = owners(data, 1)
    assert max(found["train"]) < min(found["val"]) < max(found["val"]) < min(found["test"])
    assert data.budget()["held_out"] == "epochs"


def test_a_new_session_of_a_subject_that_was_trained_on_is_doubted():
    study(sessions=[1])
    checkpoint = fit(load(group_by="sub", splits={"val": "05", "test": "06"}))
    for file in Path("data").glob("sub-01/*"):
        file.unlink()
    study(subjects=[1], sessions=[2])
    with pytest.warns(AtlasWarning, match="trained on other data of sub-01"):
        score(load(group_by="sub", splits={"val": "05", "test": "01"}), checkpoint)


# Long tables


def long_table(order):
    parts = [(who, trial) for who in (1, 2, 3, 4) for trial in (1, 2)]
    columns = {key: np.concatenate([recording(*p, 60)[key] for p in parts]) for key in ("n", "x")}
    n = columns["n"]
    columns |= {"Subject ID": n // 10_000, "trial": n // 1000 % 10, "time_s": n % 1000 / 50}
    rows = np.argsort(n % 10_000, kind="stable") if order == "by time" else slice(None)
    write("long.csv", **{name: column[rows] for name, column in columns.items()})
    return n[rows]


@pytest.mark.parametrize("order", ["by subject", "by time"])
def test_no_window_or_pair_crosses_a_subject_or_a_trial(order):
    in_file = long_table(order)
    data = load("long.csv", group_by="subject_id")
    data.setup("fit")
    rows = torch.cat([paired_rows(data, data.pair_batches(split, 10**6)) for split in SPLITS])
    assert (rows.diff() == 1).all()
    assert len(rows) == 8 * (60 - 5)
    assert sum(map(len, owners(data).values())) == 4
    ((windows, names, middles), _) = data.prediction_batches()
    assert numbers(data, windows)[:, 1].tolist() == in_file[middles].tolist()
    assert names[0] == "long.csv#Subject ID=1,trial=1"
    assert data.samples_per_second() == 50
    assert load("long.csv", feature_columns=None, time_column="n").channel_names == ["x"]


def test_a_trial_number_that_comes_again_is_another_recording():
    long_table("by subject")
    data = load("long.csv", recording_columns="trial")
    assert sum(len(data.budget()[f"{split}_recordings"]) for split in SPLITS) == 8
    assert (paired_rows(data, data.pair_batches("train", 10**6)).diff() == 1).all()


def test_recording_columns_keep_the_subjects_together():
    long_table("by subject")
    assert sum(map(len, owners(load("long.csv", recording_columns="trial")).values())) == 4


def test_files_are_held_out_before_their_trials():
    for number in range(5):
        write(f"data/{number}.csv", **recording(number, 1), trial=np.arange(120) // 30)
    assert sum(map(len, owners(load()).values())) == 5


def test_a_subject_is_held_out_even_as_a_label_and_an_earlier_feature_cuts_nothing():
    long_table("by subject")
    labelled = load("long.csv", label_columns=["Subject ID", "trial"], time_column="")
    assert labelled.budget()["held_out"] == "people"
    names = ["x", "Subject ID", "trial"]
    whole = load("long.csv", feature_columns=names, time_column="", recording_columns=[])
    released = {k: v for k, v in whole.state_dict().items() if k != "recording_columns"}
    (data := load("long.csv", feature_columns=None, time_column="")).load_state_dict(released)
    assert torch.equal(data.prediction_batches()[0][0], whole.prediction_batches()[0][0])


# Negatives


@given(lengths=st.lists(st.integers(30, 300), min_size=1, max_size=6), step=st.integers(0, 500))
def test_a_batch_comes_from_one_recording_on_any_number_of_processes(lengths, step):
    arrays = [1000 * index + np.arange(length) for index, length in enumerate(lengths)]
    options = {"window": 1, "clip": 1e9, "split_by": "time", "val_fraction": 0.2}
    data = SequenceDataModule.from_arrays(arrays, negatives_from="recording", **options)
    source, key = data.loader_source("train"), [0]
    whole = PairLoader(source, 6, key)
    shares = [PairLoader(source, 2, key, rank, 3).batch(step).anchor for rank in range(3)]
    assert torch.equal(torch.cat(shares), whole.batch(step).anchor)
    (resumed := TrainingLoader(source, 6, key)).load_state_dict(
        {"step": step, "global_batch_size": 6}
    )
    assert torch.equal(next(iter(resumed)).anchor, whole.batch(step).anchor)

    epoch = torch.stack([numbers(data, batch.anchor)[:, 0] for batch in whole])
    assert len(epoch.unique()) == epoch.numel()
    assert (epoch // 1000 == epoch[:, :1] // 1000).all()
    drawn = (epoch[:, 0] // 1000).tolist()
    assert Counter(drawn) == {index: size // 6 for index, size in enumerate(source.pools)}
    for index, count in Counter(drawn).items():  # Half an epoch has about half of each.
        assert abs(drawn[: len(drawn) // 2].count(index) - count / 2) <= 2 + count / 10


def test_every_loader_takes_negatives_from_one_group_and_callbacks_get_mixed_pairs():
    study("{1}/sub-{0}.csv", range(1, 10))
    data = load(group_by="sub", negatives_from="group", batch_size=32, val_fraction=0.2)
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        rows = torch.stack([numbers(data, batch.anchor)[:, 0] for batch in loader])
        assert (rows // 10_000 == rows[:, :1] // 10_000).all()
        assert (rows // 1000 != rows[:, :1] // 1000).any(1).all()
        assert len((rows // 10_000).unique()) > 1
    plain = load(group_by="sub", val_fraction=0.2)
    assert torch.equal(*(own.pair_batches("test", 50)[0].anchor for own in (data, plain)))


def test_a_recording_with_too_few_pairs_for_a_batch_is_left_out_with_a_warning():
    study(sessions=[1])
    write("data/short.csv", **recording(9, 1, 12))
    data = load(negatives_from="recording", splits={"val": "sub-01", "test": "sub-02"})
    with pytest.warns(AtlasWarning, match="1 of the 5 in the train loader"):
        rows = paired_rows(data, data.train_dataloader())
    assert set((rows // 10_000).flatten().tolist()) == {3, 4, 5, 6}
    assert "leaves them out" in warnings_of(data)[0]


# Pretraining on everything


@pytest.mark.parametrize("subjects", [[1], [1, 2, 3, 4]])
def test_pretraining_covers_every_row_and_is_labelled_ever_after(subjects):
    study(subjects=subjects, sessions=[1])
    data, plain = load(pretrain_on_all=True, batch_size=5), load()
    with pytest.warns(AtlasWarning, match=ON_ALL):
        checkpoint = fit(data)
    assert len(paired_rows(data, data.train_dataloader()).unique()) == 120 * len(subjects)
    for split in SPLITS:
        assert torch.equal(*(own.pair_batches(split, 50)[0].anchor for own in (data, plain)))
    for options in ({}, {"pretrain_on_all": True}, {"test_fraction": 0.5}):
        with pytest.warns(AtlasWarning, match=ON_ALL):
            tested = score(load(**options), checkpoint)
        assert tested.budget()["not_held_out"] == ON_ALL
    write("new/a.csv", **recording(9, 1))
    assert "not_held_out" not in score(load("new", pretrain_on_all=True), checkpoint).budget()


def test_pretraining_skips_what_splits_leaves_out_and_that_is_then_held_out():
    study(sessions=[1])
    named = {"train": "sub-01", "val": "sub-02", "test": "sub-03"}
    with pytest.warns(AtlasWarning, match=ON_ALL):
        checkpoint = fit(data := load(splits=named, pretrain_on_all=True))
    assert set((paired_rows(data, data.train_dataloader()) // 10_000).unique().tolist()) == {
        1,
        2,
        3,
    }
    with pytest.warns(AtlasWarning, match="the validation split's recordings too"):
        score(load(splits=named | {"test": "sub-06"}), checkpoint)


def test_the_command_line_labels_pretrained_scores_everywhere(capsys):
    study(sessions=[1])
    flags = "--data.path data --data.batch_size 8 --data.feature_columns [n,x] --run_name run"
    flags += " --data.window 40ms --data.sampling_rate 100 --data.group_by sub"
    flags += " --data.splits {test:[sub-06]} --data.pretrain_on_all true"
    flags += " --trainer.max_steps 1 --trainer.accelerator cpu --trainer.callbacks []"
    words = [word.replace(":", ": ") for word in flags.split()]
    again = (
        "--ckpt_path runs/run/checkpoints/last.ckpt --data.pretrain_on_all false --data.window 4"
    )
    for command in (
        ["fit", "--config", "sequence.yaml", *words],
        ["report", "runs/run"],
        ["test", *again.split(), "--run_name", "again"],
    ):
        with warnings.catch_warnings(action="ignore"):
            assert main(command) == 0
        assert ON_ALL in " ".join(capsys.readouterr().out.split())
    for run in map(Path, ("runs/run", "runs/again")):
        summary = json.loads((run / "summary.json").read_text())
        assert ON_ALL in summary["warnings"][0]
        assert (summary["data"]["window"], summary["data"]["sampling_rate"]) == (4, 100)
        assert ON_ALL.partition(",")[0] in (run / "report.html").read_text()


@pytest.mark.parametrize("again", ["Ann", "ann.", "\uff41nn"])
def test_a_subject_column_may_differ_in_spelling_but_not_be_empty(again):
    write("a.csv", **recording(1, 1), subject=np.repeat(["ann", "bo", "cy", again], 30))
    budget = load("a.csv", group_by="subject").budget()
    assert sorted(who for s in SPLITS for who in budget[f"{s}_groups"]) == ["ann", "bo", "cy"]
    write("a.csv", subject=[""] * 120, **recording(1, 1))
    with pytest.raises(InputError, match="gives these no group"):
        load("a.csv", group_by="subject").setup("fit")


# One folder, as `eeg.yaml` groups it


@pytest.mark.parametrize("name", ["patient{0}_{1}.csv", "sub-{0}_ses-{1}.csv"])
def test_the_files_of_one_folder_are_grouped_by_the_subjects_in_their_names(name):
    study(name)
    (data := load(group_by="folder", split_by="group")).setup("fit")
    assert sorted(who for own in owners(data).values() for who in own) == list(range(1, 7))
    assert data.budget()["val_groups"][0][:3] == name[:3]


def test_one_long_table_is_grouped_by_its_subject_column():
    long_table("by subject")
    (data := load("long.csv", group_by="folder")).setup("fit")
    assert sum(map(len, owners(data).values())) == 4


def test_a_group_by_that_finds_one_group_is_refused_unless_there_is_one_file():
    study("SC40{0}{1}E0.csv")  # As Sleep-EDF names a person's nights.
    with pytest.raises(InputError, match=r"there are 1.*Set group_by"):
        load(group_by="folder").setup("fit")
    assert sum(map(len, owners(load(group_by=r"SC4(\d\d)")).values())) == 6
    load("data/SC4011E0.csv", group_by="folder").setup("fit")


def test_epochs_too_short_for_a_pair_are_refused():
    epochs = np.random.default_rng(0).normal(size=(12, 2, 128))
    with pytest.raises(InputError, match=r"covers 256 unbroken rows.* has 128\. Lower window"):
        SequenceDataModule.from_arrays(epochs, window=128).setup("fit")


NOISE = np.random.default_rng(0).normal(size=(9, 120, 2))


@pytest.mark.parametrize("column", ["person", "user", "user_id", "subject-id", "subjects"])
def test_each_usual_name_of_a_subject_column_keeps_people_apart(column):
    write("a.csv", **{column: np.arange(40).repeat(27), "x": NOISE[..., 0].ravel()})
    budget = SequenceDataModule("a.csv", window=3).budget()
    assert (budget["held_out"], budget["feature_columns"]) == ("people", ["x"])


def test_a_signal_with_the_name_of_a_subject_stays_a_feature():
    write("a.csv", user=(10 * NOISE[..., 0]).round().ravel(), patients=np.arange(1080) * 7 % 50)
    assert SequenceDataModule("a.csv", window=3).channel_names == ["user", "patients"]


@pytest.mark.parametrize("place", ["npz", "attribute", "dataset"])
def test_a_subject_that_a_file_states_once_is_held_out_whole(place):
    for number, signal in enumerate(NOISE):
        if place == "npz":
            np.savez(f"{number}.npz", signal=signal, subject=number % 3)
            continue
        with pytest.importorskip("h5py").File(f"{number}.h5", "w") as file:
            file["signal"], file.attrs["user"] = signal, "whoever saved it"
            (file.attrs if place == "attribute" else file)["subject"] = "abc"[number % 3]
    budget = SequenceDataModule(".", window=3).budget()
    assert (budget["held_out"], len(budget["test_recordings"])) == ("people", 3)


def test_names_decide_where_all_files_state_one_subject_and_their_spelling_does_not():
    names = ["patient1_a", "patient01_b", "Patient_1_c", "patient2", "patient10"]
    for name, signal in zip(names, NOISE, strict=False):
        np.savez(name, signal=signal, subject="anonymous")
    budget = SequenceDataModule(".", window=3).budget()
    assert sorted(len(budget[f"{split}_recordings"]) for split in SPLITS) == [1, 1, 3]
    assert sum(len(budget[f"{split}_groups"]) for split in SPLITS) == 3


@pytest.mark.parametrize(
    "pattern",
    [
        "A0{number}{letter}",
        "{name}{take}",
        "P{number}{task}",
        "{name}{Task}",
        "{name}{task}",
        "{task}{name}",
        "eeg_{name}{task}",
    ],
)
def test_a_shared_part_suggests_groups_without_any_separator(pattern):
    takes = [("T", "rest", "Rest"), ("E", "task2", "Walk")]
    files = [
        pattern.format(number=number, name=name, take=take, letter=letter, task=task, Task=title)
        for number, name in enumerate(["ann", "bob", "éva", "Kim"])
        for take, (letter, task, title) in enumerate(takes)
    ]
    assert len(suggested_group([f"{file}.csv" for file in files])) in (2, 4)


def test_one_file_for_each_first_name_suggests_no_groups():
    names = ["maria", "martin", "anna", "anne", "chris", "dan", "bob", "eve"]
    assert not suggested_group([f"{name}.csv" for name in names])


@pytest.mark.parametrize("count", [4, 40, 400])
def test_random_codes_suggest_no_groups(count):
    digests = [sha256(bytes(number)).digest() for number in range(count)]
    assert not suggested_group([f"{digest.hex()[:8]}.csv" for digest in digests])
    assert not suggested_group([f"{b32encode(digest)[:11].decode()}.csv" for digest in digests])


def test_a_column_that_some_files_share_is_refused_until_an_argument_settles_it():
    for number in range(12):
        columns = recording(subject := number // 2 + 1, number % 2)
        write(f"data/{number}.csv", **columns, who=[f"P{subject}"] * 120, lab=["Oslo"] * 120)
    with pytest.raises(InputError, match=r"share their 'who'.*group_by='who'.*split_by="):
        load().setup("fit")
    found = owners(load(group_by="who"))
    assert sorted(who for own in found.values() for who in own) == list(range(1, 7))
    assert load(split_by="recording").budget()["held_out"] == "recordings"
    assert load(label_columns="who").budget()["held_out"] == "recordings"


@pytest.mark.parametrize("suffix", ["_raw.fif", ".edf"])
def test_the_patient_in_an_eeg_header_suggests_groups_unless_it_tells_nothing(suffix):
    def data_of(people, **options):
        for number, person in enumerate(people):
            signal = 1e-5 * np.random.default_rng(number).normal(size=(2, 200))
            raw = mne.io.RawArray(signal, mne.create_info(2, 100, "eeg"), verbose="error")
            raw.info["subject_info"] = {"his_id": person}
            save = raw.export if suffix == ".edf" else raw.save
            save(f"{number}{suffix}", overwrite=True, verbose="error")
        return SequenceDataModule(".", window=4, **options).budget()

    with pytest.raises(InputError, match="group_by='his_id'"):
        data_of("AABBCC")
    found = data_of("AABBCC", group_by="his_id")
    assert sorted(who for split in SPLITS for who in found[f"{split}_groups"]) == list("ABC")
    assert data_of("XXXXXX")["held_out"] == data_of("ABCDEF")["held_out"] == "recordings"


@pytest.mark.parametrize("name", ["groups", "pid", "volunteer", "subject_code"])
def test_other_usual_names_of_the_subject_keep_trials_together(name):
    trials = np.random.default_rng(0).normal(size=(60, 3, 40))
    np.savez("a.npz", X=trials, **{name: np.arange(60) // 10})
    found = SequenceDataModule("a.npz", window=8).budget()
    assert sorted(who for split in SPLITS for who in found[f"{split}_groups"]) == list("012345")


def test_the_subject_of_an_nwb_file_is_held_out():
    pynwb = pytest.importorskip("pynwb")
    for number, signal in enumerate(NOISE):
        mouse = pynwb.file.Subject(subject_id="abc"[number % 3])
        file = pynwb.NWBFile("s", str(number), datetime(2020, 1, 1, tzinfo=UTC), subject=mouse)
        file.add_acquisition(pynwb.TimeSeries(name="lfp", data=signal, unit="V", rate=10.0))
        with pynwb.NWBHDF5IO(f"{number}.nwb", "w") as writer:
            writer.write(file)
    data = SequenceDataModule(".", window=3)
    assert len({int(name[0]) % 3 for name in data.budget()["test_recordings"]}) == 1
    assert (data.budget()["held_out"], data.samples_per_second()) == ("people", 10)


def test_paths_within_a_file_state_or_suggest_groups_as_paths_of_files_do():
    for name, subject in {"stated.h5": "sub-0", "suggested.h5": "P"}.items():
        with pytest.importorskip("h5py").File(name, "w") as file:
            for number, signal in enumerate(NOISE):
                file[f"{subject}{number % 3}/run{number // 3}/eeg"] = signal
    with pytest.raises(InputError, match="names suggest groups"):
        SequenceDataModule("suggested.h5", dataset="*/eeg", window=3).budget()
    for name, group_by in {"stated.h5": None, "suggested.h5": "folder"}.items():
        budget = SequenceDataModule(name, dataset="*/eeg", window=3, group_by=group_by).budget()
        tested = budget["test_recordings"]
        assert (len(tested), len({own.split("/")[0] for own in tested})) == (3, 1)


def test_tables_in_memory_that_share_a_column_are_refused_as_files_are():
    tables = [pd.DataFrame(own).assign(who="abc"[n % 3]) for n, own in enumerate(NOISE)]
    with pytest.raises(InputError, match="share their 'who'"):
        SequenceDataModule.from_arrays(tables, window=3).budget()
    budget = SequenceDataModule.from_arrays(tables, window=3, group_by="who").budget()
    assert len({int(name[-1]) % 3 for name in budget["test_recordings"]}) == 1


@pytest.mark.parametrize("key", ["patients", "participants", "users"])
def test_the_subjects_of_trials_may_be_named_in_the_plural(key):
    trials = np.random.default_rng(0).normal(size=(24, 2, 30))
    np.savez("a.npz", X=trials, **{key: np.arange(24) % 4})
    tested = SequenceDataModule("a.npz", window=3).budget()["test_recordings"]
    assert (len(tested), len({int(name.split("#")[1]) % 4 for name in tested})) == (6, 1)


@pytest.mark.parametrize("group_by", ["^[^_]+", r"(\w+)\.h5$", "folder"])
def test_group_by_looks_at_the_files_before_the_paths_within_them(group_by):
    for number, signal in enumerate(NOISE):
        with pytest.importorskip("h5py").File(f"{'abc'[number % 3]}.h5", "a") as file:
            file[f"{('rest', 'walk', 'run')[number // 3]}_1"] = signal
    tested = SequenceDataModule(".", dataset="*", window=3, group_by=group_by).budget()
    assert len({name[0] for name in tested["test_recordings"]}) == 1
    assert len(tested["test_recordings"]) == 3


@pytest.mark.parametrize("title", ["# subject: {}", "Patient ID,{},", '"Participant";"{}"'])
def test_a_subject_that_only_a_title_names_does_not_leak(tmp_path, title):
    rng, people = np.random.default_rng(0), ["ann", "bo", "cy", "di"] * 2
    for number, person in enumerate(people):
        rows = pd.DataFrame(rng.normal(size=(200, 3)), columns=list("xyz")).to_csv(index=False)
        (tmp_path / f"{number}.csv").write_text(f"{title.format(person)}\n{rows}")
    with pytest.raises(InputError, match="group_by='subject_in_title'"):
        SequenceDataModule(tmp_path).setup("fit")
    budget = SequenceDataModule(tmp_path, group_by="subject_in_title").budget()
    assert {people[int(name[0])] for name in budget["test_recordings"]} == {*budget["test_groups"]}
    assert (len(budget["test_recordings"]), budget["feature_columns"]) == (2, list("xyz"))


@pytest.mark.parametrize("clock", ["t", "timestamps", "seconds_elapsed", "TimeUS"])
def test_an_index_column_does_not_hide_the_gaps_of_a_clock(clock):
    times = np.r_[:540, 60_000:60_540] / 100
    pd.DataFrame({clock: times, "x": NOISE[..., 0].ravel()}).to_csv("a.csv")
    assert SequenceDataModule("a.csv", window=3).source.lengths.tolist() == [540, 540]


def test_many_users_who_return_for_each_activity_are_no_feature():
    users = np.tile(np.arange(36).repeat(40), 3)
    noise = np.random.default_rng(0).normal(size=(2, len(users)))
    write("numbers.csv", user=users, x=noise[0], y=noise[1])
    with pytest.raises(InputError, match=r"as a label does: user\..*group_by"):
        SequenceDataModule("numbers.csv", window=3).setup("fit")
    write("text.csv", user=[f"u{user}" for user in users], x=noise[0])
    assert SequenceDataModule("text.csv", window=3).budget()["held_out"] == "people"
