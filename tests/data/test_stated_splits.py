"""Every kind of data keeps the splits that its folders or files are named for."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_atlas.data import ImageFolderDataModule, SequenceDataModule, TrajectoryDataModule
from lightning_atlas.errors import InputError

SPLITS = ("train", "val", "test")


def recordings(folder, names, **options):
    for seed, name in enumerate(names):
        (path := folder / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"x": np.random.default_rng(seed).normal(size=200)}).to_csv(path, index=False)
    return SequenceDataModule(folder, window=3, **options)


def episodes(folder, names, **options):
    for seed, name in enumerate(names):
        (path := folder / f"{name}.npz").parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, observations=np.random.default_rng(seed).normal(size=(200, 2)))
    return TrajectoryDataModule(path=folder, **options)


def files(data):
    found = (data.source.units["name"][data.blocks(split)["unit"]] for split in SPLITS)
    return [sorted({name.rpartition(".")[0] for name in own}) for own in found]


@pytest.mark.parametrize("kind", [recordings, episodes])
@pytest.mark.parametrize(
    "expected",
    [
        [["train"], ["val"], ["test"]],
        [["ECG_TRAIN", "extra"], ["ECG_DEV"], ["ECG_TEST"]],
        [["train/1", "train/2"], ["valid/3"], ["test/4", "test/5"]],
        [["train"], ["eval", "val"], ["test"]],
        [["train1", "train2"], ["val"], ["test"]],
        [["train2017"], ["train2017"], ["test2017"]],
    ],
)
def test_the_named_splits_stand(tmp_path, kind, expected):
    assert files(kind(tmp_path, sorted({name for own in expected for name in own}))) == expected


@pytest.mark.parametrize(("kind", "unit"), [(recordings, "recording"), (episodes, "episode")])
def test_splits_that_share_a_subject_are_refused_until_that_is_allowed(tmp_path, kind, unit):
    names = [f"{split}/sub-{number}" for split in SPLITS for number in range(3)]
    with pytest.raises(InputError, match=f"sub-0, sub-1, sub-2 in several.*split_by='{unit}'"):
        files(kind(tmp_path, names))
    assert files(kind(tmp_path, names, split_by=unit))[2] == names[6:]


def test_the_two_sessions_of_each_subject_are_no_splits(tmp_path):
    names = [f"sub-{number}_{part}" for number in range(5) for part in ("train", "test")]
    assert recordings(tmp_path, names).budget()["held_out"] == "people"


@pytest.mark.parametrize("folders", [("train2017", "val2017"), ("train", "eval")])
def test_folders_of_images_may_carry_a_year(tmp_path, folders):
    for number in range(40):
        (path := tmp_path / folders[number % 2] / f"{number}.png").parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(path)
    data = ImageFolderDataModule(tmp_path, 4)
    assert not data.label_variables()
    assert {name.split("/")[0] for name in files(data)[1]} == {folders[1]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train", "val", "holdout"], "holdout.csv could be.*splits"),
        (
            ["train/ann_1", "train/bob_1", "train/cy_1", "test/ann_2", "test/bob_2"],
            "suggest groups",
        ),
    ],
)
def test_named_splits_that_could_leak_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        files(recordings(tmp_path, names))


@pytest.mark.parametrize("kind", [recordings, episodes])
def test_naming_the_validation_split_keeps_a_stated_test_split(tmp_path, kind):
    names = [f"{'test' if number > 5 else 'train'}/sub-{number}" for number in range(8)]
    data = kind(tmp_path, names, splits={"val": ["sub-0"]})
    assert files(data) == [names[1:6], names[:1], names[6:]]


@pytest.mark.parametrize("kind", [recordings, episodes])
def test_the_folders_of_groups_lie_below_those_of_splits(tmp_path, kind):
    names = ["train/ann/1", "train/ann/2", "train/bob/1", "train/bob/2", "test/cy/1"]
    assert kind(tmp_path, names, group_by="folder").budget()["test_groups"] == ["cy"]
    with pytest.raises(InputError, match="ann in several splits"):
        files(kind(tmp_path, [*names, "val/ann/3"], group_by="folder"))


def test_a_subject_of_episodes_is_the_same_as_an_integer_and_as_a_float(tmp_path):
    for number, subject in enumerate([1, 2, 3, 1.0, 2.0, 3.0]):
        observations = np.random.default_rng(number).normal(size=(20, 2))
        np.savez(tmp_path / f"{number}.npz", observations=observations, subject=subject)
    assert files(TrajectoryDataModule(path=tmp_path)) == [["0", "3"], ["1", "4"], ["2", "5"]]


def test_without_folders_below_the_splits_the_subjects_are_the_groups(tmp_path):
    names = ["train/sub-1", "train/sub-2", "val/sub-3", "test/sub-1"]
    with pytest.raises(InputError, match="sub-1 in several splits"):
        files(recordings(tmp_path / "a", names, group_by="folder"))
    names = ["train/1", "val/2", "test/3"]
    assert files(recordings(tmp_path / "b", names, group_by="folder")) == [[n] for n in names]


@pytest.mark.parametrize("kind", [recordings, episodes])
@pytest.mark.parametrize("form", ["DevBoard_{}", "StroopTest_{}"])
def test_the_word_that_names_the_split_is_found_among_others(tmp_path, kind, form):
    names = [form.format(split.title()) for split in SPLITS]
    assert files(kind(tmp_path, names)) == [[name] for name in names]


@pytest.mark.parametrize("name", ["StressTest", "DevPatel"])
def test_a_name_that_merely_has_such_a_word_states_no_split(tmp_path, name):
    data = recordings(tmp_path, [name, "WeightTraining", "Rest", "Walk", "Sleep"])
    assert name not in files(data)[2]


def test_names_below_the_splits_suggest_groups_whatever_words_they_have(tmp_path):
    names = [f"train/{who}WalkTest{run}" for who in ("ann", "bob", "cy") for run in (1, 2)]
    with pytest.raises(InputError, match="suggest groups"):
        files(recordings(tmp_path, [*names, "test/deeWalkTest1"]))


def test_the_folders_of_people_stay_groups_if_they_state_no_splits(tmp_path):
    people = ["ann_train", "bob_train", "cy_test", "dee_test"]
    names = [f"{who}/run{run}/x" for who in people for run in range(3)]
    data = recordings(tmp_path, names, group_by="folder")
    assert set(data.groups.names) == set(people)


@pytest.mark.parametrize(
    "expected",
    [
        [["train/ann/1", "train/bob/2"], ["val/3"], ["test/4"]],
        [[f"{s}/run/sub-{s}1", f"{s}/sit/sub-{s}2"] for s in SPLITS],
    ],
)
def test_splits_without_a_shared_person_stand_under_group_by_folder(tmp_path, expected):
    names = [name for own in expected for name in own]
    assert files(recordings(tmp_path, names, group_by="folder")) == expected


def test_splits_in_a_wrapper_are_checked_for_shared_folders(tmp_path):
    names = [f"StroopTest/{split}/{who}/1" for split in SPLITS for who in ("ann", "bob")]
    with pytest.raises(InputError, match="ann, bob in several splits"):
        files(recordings(tmp_path, names, group_by="folder"))


def test_named_subjects_overrule_stated_splits_that_share_them(tmp_path):
    names = [f"{split}/sub-{number}" for split in SPLITS for number in range(4)]
    found = files(recordings(tmp_path, names, splits={"test": "sub-2"}))
    subjects = [{name[-1] for name in own} for own in found]
    assert subjects[2] == {"2"}
    assert sum(map(len, subjects)) == 4


@pytest.mark.parametrize("first", ["", None, "rest"])
def test_the_trials_of_files_that_are_classes_are_dealt(first):
    rng, trials = np.random.default_rng(0), np.arange(200) // 20
    frames = [pd.DataFrame({"x": rng.normal(size=200), "trial": trials, "y": y}) for y in "abcd"]
    for frame in frames if first != "" else ():
        frame.loc[::20, "y"] = first
    data = SequenceDataModule.from_arrays(frames, label_columns="y", window=3)
    assert data.source.labels["y"][data.blocks("train")["stop"] - 1].nunique() == 4


def test_a_numbered_group_is_the_same_however_it_is_written():
    arrays = list(np.random.default_rng(0).normal(size=(5, 50, 2)))
    groups, splits = ["1", "01", 2, 3, 4.0], {"test": ["4.0"]}
    data = SequenceDataModule.from_arrays(arrays, groups=groups, splits=splits, window=3)
    assert data.budget()["test_groups"] == ["4.0"]
    assert len(set(data.groups.names)) == 4


def test_a_wrapper_that_has_the_word_of_a_split_suggests_no_groups(tmp_path):
    names = [f"StroopTest/{'test' if number > 3 else 'train'}/{number}" for number in range(7)]
    assert files(recordings(tmp_path, names))[2] == names[4:]
