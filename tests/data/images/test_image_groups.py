"""Patients' images and exact copies stay on one side of every split."""

import hashlib
import re
import uuid

import numpy as np
import pytest
from PIL import Image

from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.errors import AtlasWarning, InputError

SPLITS, CLASSES = ("train", "val", "test"), ("cat", "dog")
pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


def save(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


def fill(folder, pattern):
    """Three images of each of ten people, who are of two classes."""
    for n in range(30):
        person, digest = n // 3, hashlib.md5(bytes([n])).hexdigest()
        parts = {"n": n, "p": person, "k": n % 3, "c": CLASSES[person % 2], "hash": digest}
        parts |= {"name": "abcdefghij"[person] + "nna", "uuid": uuid.UUID(digest)}
        save(folder / pattern.format(**parts, Side=("Left", "Right", "Front")[n % 3]), n)
    return folder


def splits(folder, **options):
    data = ImageFolderDataModule(folder, 4, 2, num_workers=0, **options)
    data.setup("fit")
    return [data.source.units["name"][data.blocks(split)["unit"]].tolist() for split in SPLITS]


def are_apart(sets):
    return sum(map(len, sets)) == len(set.union(*sets))


@pytest.mark.parametrize(
    "pattern",
    [
        "{c}/img_{n:04}.jpg",
        "{c}/{c}.{n}.jpg",
        "{c}.{n}.jpg",
        "{c}/image ({n}).png",
        "{c}/IMG_20240101_1200{n:02}.jpg",
        "{c}/{hash}.png",
        "{c}/{uuid}.png",
        "{c}/{n}_{hash}_n.png",
        "{c}/img_{n}_224x224.png",
        "{c}/images/{n}.png",
        "n0{k}/n0{k}_{n}.png",
        "{k}/{p}.png",
    ],
)
def test_ordinary_names_just_work(tmp_path, pattern):
    assert list(map(len, splits(fill(tmp_path, pattern)))) == [24, 3, 3]


@pytest.mark.parametrize(
    ("pattern", "group_by", "person"),
    [
        ("{c}/P{p}/{k}.png", "folder", r"P\d"),
        ("train/{c}/P{p}/{k}.png", "folder", r"P\d"),
        ("user{p}/{k}.png", "folder", r"user\d"),
        ("patient{p}/{c}/{k}.png", "folder", r"patient\d"),
        ("{c}/user0{p}_exp0{k}.png", "^[^_]+", r"user\d+"),
        ("{k}/user{p}.png", r"user\d+", r"user\d"),
        ("{c}/p{p}s{k}.png", r"p\d", r"p\d"),
        ("{c}/{n}_P{p}.png", r"_(P\d)", r"P\d"),
        ("{c}/{name}_{k}.png", "^[^_]+", ".nna"),
        ("{c}/{name}{k}.png", r"^\D+", ".nna"),
        ("{c}/{name}_side{k}x.png", "^[^_]+", ".nna"),
        ("{c}/{name}{Side}.png", "^.nna", ".nna"),
        ("{p}_{k}.png", "^[^_]+", r"^\d"),
    ],
)
def test_suggested_groups_are_refused_until_they_are_settled(tmp_path, pattern, group_by, person):
    fill(tmp_path, pattern)
    with pytest.raises(InputError, match=r"group_by.*split_by='image'") as refusal:
        splits(tmp_path)
    for setting in (group_by, re.search("for example to '(.*?)'", str(refusal.value))[1]):
        people = [{re.search(person, n)[0] for n in s} for s in splits(tmp_path, group_by=setting)]
        assert list(map(len, people)) == [8, 1, 1]
        assert are_apart(people)
    assert list(map(len, splits(tmp_path, split_by="image"))) == [24, 3, 3]


def test_named_patients_are_held_out_by_default(tmp_path):
    people = [
        {name.split("/")[1] for name in s} for s in splits(fill(tmp_path, "{k}/patient{p}.png"))
    ]
    assert are_apart(people)
    data = ImageFolderDataModule(tmp_path, 4)
    assert data.budget()["held_out"] == "people"
    assert set(data.label_groups("test")) == {name.removesuffix(".png") for name in people[2]}


@pytest.mark.parametrize("entry", ["{c}/{n}.png", "{c}\\{n}.png", "{n}.png", "{n}"])
@pytest.mark.parametrize(("column", "group_by"), [("Patient ID", None), ("lesion", "lesion")])
def test_a_table_in_the_folder_states_the_patients(tmp_path, entry, column, group_by):
    fill(tmp_path, "{c}/{n}.png")
    (tmp_path / "notes.csv").write_text("")
    for name, numbers in {"a.csv": range(29, 9, -1), "b.csv": [*range(10), 0]}.items():
        rows = [f"{n % 2};{entry.format(n=n, c=CLASSES[n // 3 % 2])};P{n // 3}" for n in numbers]
        (tmp_path / name).write_text("\n".join([f"sex;image;{column}", *rows]))
    found = splits(tmp_path, group_by=group_by)
    people = [{int(re.search(r"\d+", name)[0]) // 3 for name in own} for own in found]
    assert list(map(len, people)) == [8, 1, 1]
    assert are_apart(people)


@pytest.mark.parametrize(("column", "group_by"), [("Patient ID", None), ("lesion no", "Lesion no")])
def test_a_damaged_table_is_refused_only_if_it_names_owners(tmp_path, column, group_by):
    fill(tmp_path, "{c}/{n}.png")
    rows = [f"{n}.png,P{n // 3}," + '"blurred' * (n == 5) for n in range(30)]
    (tmp_path / "metadata.csv").write_text("\n".join(["file,camera,note", *rows]))
    assert list(map(len, splits(tmp_path))) == [24, 3, 3]
    (tmp_path / "metadata.csv").write_text("\n".join([f"file,{column},note", *rows]))
    with pytest.raises(InputError, match=r"metadata\.csv .*stray quote"):
        splits(tmp_path, group_by=group_by)


def test_images_that_the_table_of_patients_lacks_are_refused(tmp_path):
    fill(tmp_path, "{c}/{n}.png")
    rows = [f"{row},{28 - row}.png,{row // 3}" for row in range(29)]
    (tmp_path / "metadata.csv").write_text("\n".join([",file,patient", *rows]))
    with pytest.raises(InputError, match=r"no group: dog/29\.png\."):
        splits(tmp_path)
    assert list(map(len, splits(tmp_path, split_by="image"))) == [24, 3, 3]


@pytest.mark.parametrize("group_by", ["folder", r"patient\d"])
def test_classes_may_lie_inside_the_folders_of_groups(tmp_path, group_by):
    data = ImageFolderDataModule(fill(tmp_path, "patient{p}/{c}/{k}.png"), group_by=group_by)
    assert data.label_variables()[0].classes == ("cat", "dog")


def test_a_pattern_that_is_no_regular_expression_is_refused(tmp_path):
    with pytest.raises(InputError, match="no regular expression"):
        splits(fill(tmp_path, "{c}/{n}.png"), group_by="*_")


def test_stated_splits_stand_unless_they_share_a_patient(tmp_path):
    for number, split in enumerate(SPLITS):
        for k in range(6):
            save(tmp_path / f"clean/{split}/p{2 * number + k // 3}_{k % 3}.png", 6 * number + k)
            save(tmp_path / f"mixed/{split}/patient{k // 3}_{k % 3}.png", 6 * number + k)
    assert list(map(len, splits(tmp_path / "clean"))) == [6, 6, 6]
    with pytest.raises(InputError, match="patient0, patient1 in several"):
        splits(tmp_path / "mixed")


def test_a_pattern_that_finds_one_group_is_refused(tmp_path):
    with pytest.raises(InputError, match="there are 1"):
        splits(fill(tmp_path, "{c}/img_{n}.png"), group_by="^[^_]+")


def test_exact_copies_share_a_split_whatever_their_format(tmp_path):
    for n in range(60):
        save(tmp_path / ("cat", "dog")[n % 2] / f"{n}.{('png', 'bmp', 'tif')[n % 3]}", n // 3)
    originals = [{int(re.search(r"\d+", name)[0]) // 3 for name in s} for s in splits(tmp_path)]
    assert list(map(len, originals)) == [16, 2, 2]
    assert are_apart(originals)
    assert len(set(ImageFolderDataModule(tmp_path).label_units("test")[1])) == 2


def test_a_folder_of_nothing_but_copies_is_refused(tmp_path):
    for n in range(20):
        save(tmp_path / f"{n}.png", 0)
    with pytest.raises(InputError, match="too few different images"):
        splits(tmp_path)


def test_a_copy_of_a_stated_test_image_is_not_trained_on(tmp_path):
    fill(tmp_path, "train/{n}.png")
    save(tmp_path / "val/new.png", 99)
    save(tmp_path / "test/copy.png", 7)
    with pytest.warns(AtlasWarning, match=r"1 of the images \(train/7.png\) are left out"):
        train, _, test = splits(tmp_path)
    assert (len(train), "train/7.png" in train, test) == (29, False, ["test/copy.png"])

    earlier = ImageFolderDataModule(tmp_path, 4)
    earlier.load_state_dict({"data_history": []})  # As an earlier release, which kept the copy.
    with pytest.warns(AtlasWarning, match="also in an earlier split"):
        earlier.pair_source("test")
