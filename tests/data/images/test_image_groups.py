"""Patients' images and exact copies stay on one side of every split."""

import hashlib
import re
import uuid

import numpy as np
import pytest
import tifffile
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
        parts["slide"] = hashlib.md5(bytes([person])).hexdigest()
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
        ("{c}/{slide}_{k}.png", "^[^_]+", r"\w{32}"),
        ("{c}/{slide}_{Side}.png", "^[^_]+", r"\w{32}"),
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
    save(tmp_path / "mixed/train/logo.png", 99)
    with pytest.raises(InputError, match="patient0, patient1 in several"):
        splits(tmp_path / "mixed")
    assert list(map(len, splits(tmp_path / "mixed", split_by="image"))) == [7, 6, 6]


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


@pytest.mark.parametrize(
    ("pattern", "entry", "table"),
    [
        ("train/{c}/{n}.png", "{c}/{n}.png", "train/metadata.csv"),
        ("{c}/{n}.png", "{n}.png", "labels/all.csv"),
        ("{k}/{p}.png", "/mnt/data/{k}/{p}.png", "metadata.csv"),
    ],
)
def test_a_table_is_found_one_folder_down_and_whatever_its_root(tmp_path, pattern, entry, table):
    fill(tmp_path, pattern)
    parts = [{"n": n, "p": n // 3, "k": n % 3, "c": CLASSES[n // 3 % 2]} for n in range(30)]
    rows = [f"{entry.format(**own)},P{own['p']}" for own in parts]
    (tmp_path / table).parent.mkdir(exist_ok=True)
    (tmp_path / table).write_text("\n".join(["file_name,patient_id", *rows]))
    person = {pattern.format(**own): own["p"] for own in parts}
    people = [{person[name] for name in own} for own in splits(tmp_path)]
    assert list(map(len, people)) == [8, 1, 1]
    assert are_apart(people)


def test_a_table_of_patients_that_lists_no_image_is_refused_unless_names_state_them(tmp_path):
    for name, pattern in {"plain": "{c}/img_{n}.png", "named": "{c}/patient{p}_{k}.png"}.items():
        (fill(tmp_path / name, pattern) / "ages.csv").write_text("patient_id,age\nA,40\nB,50")
    with pytest.raises(InputError, match=r"'patient_id' gives these no group.*split_by"):
        splits(tmp_path / "plain")
    assert list(map(len, splits(tmp_path / "plain", split_by="image"))) == [24, 3, 3]
    (tmp_path / "plain" / "ages.csv").write_text("user,count\nA,40\nB,50")
    assert list(map(len, splits(tmp_path / "plain"))) == [24, 3, 3]
    assert ImageFolderDataModule(tmp_path / "named", 4).budget()["held_out"] == "people"


@pytest.mark.parametrize(
    ("folders", "are_splits"),
    [
        (["train_images", "test_images"], True),
        (["seg_train", "seg_test"], True),
        (["bullet_train", "test_tube", "cat"], False),
    ],
)
def test_folders_that_all_name_a_split_are_no_classes(tmp_path, folders, are_splits):
    for number in range(60):
        save(tmp_path / folders[number % len(folders)] / f"{number}.png", number)
    tested = {name.split("/")[0] for name in splits(tmp_path)[2]}
    assert tested == set(folders[1:] if are_splits else folders)
    assert bool(ImageFolderDataModule(tmp_path, 4).label_variables()) != are_splits


@pytest.mark.parametrize("bands", [2, 4])
def test_a_further_band_of_an_array_is_refused_unless_it_is_constant(tmp_path, bands):
    images = np.random.default_rng(0).integers(200, size=(30, 8, 8, bands), dtype=np.uint8)
    np.save(path := tmp_path / "a.npy", images)
    with pytest.raises(InputError, match=f"{bands} channels.*another band"):
        splits(path)
    images[..., -1] = 7
    np.save(path, images)
    read = ImageFolderDataModule(path, 8).source.read(np.arange(30)).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(read, np.broadcast_to(images[..., :-1], read.shape))


def test_images_to_predict_need_no_group(tmp_path):
    data = ImageFolderDataModule(fill(tmp_path, "new{n}.png"), 4, group_by=r"p\d")
    data.setup("predict")
    assert sum(len(images) for images, _ in data.prediction_batches()) == 30


def fill_splits(folder, pattern, parts=("train", "test")):
    for n in range(20 * len(parts)):
        save(folder / pattern.format(s=parts[n // 20], c=CLASSES[n % 2], n=n), n)
    return folder


@pytest.mark.parametrize(
    "pattern", ["mnist/{s}/{c}/{n}.png", "{s}_set/{s}_set/{c}/{n}.png", "{s}Set/{c}/{n}.png"]
)
def test_stated_splits_are_found_inside_wrappers(tmp_path, pattern):
    tested = splits(fill_splits(tmp_path, pattern))[2]
    assert len(tested) == 20
    assert all("test" in name for name in tested)
    assert ImageFolderDataModule(tmp_path, 4).label_variables()[0].classes == CLASSES


@pytest.mark.parametrize(
    "parts",
    [
        ("train2017", "val2017", "unlabeled2017"),
        ("box_train", "box_test", "query"),
        ("trainA", "testA", "trainB", "testB"),
        ("train", "test", "train_masks", "test_masks"),
    ],
)
def test_a_further_folder_does_not_turn_splits_into_classes(tmp_path, parts):
    with pytest.raises(InputError, match="beside the folders of the splits"):
        splits(fill_splits(tmp_path, "{s}/{n}.png", parts))


@pytest.mark.parametrize(
    ("pattern", "person"),
    [
        ("{c}/{name}_{Side}_{n}.png", ".nna"),
        ("{c}/{name}.{Side}.{n}.png", ".nna"),
        ("{c}/IMG_20210304_12010{p}_jpg.rf.{hash}.png", r"_12010\d"),
    ],
)
def test_the_advised_pattern_keeps_people_apart(tmp_path, pattern, person):
    fill(tmp_path, pattern)
    for n, path in enumerate(sorted(tmp_path.glob("*/?nna*"))):  # Each view twice.
        save(path.with_stem(f"{path.stem}0"), 100 + n)
    with pytest.raises(InputError, match="for example") as refusal:
        splits(tmp_path)
    found = splits(tmp_path, group_by=re.search("for example to '(.*?)'", str(refusal.value))[1])
    people = [{re.search(person, name)[0] for name in own} for own in found]
    assert list(map(len, people)) == [8, 1, 1]
    assert are_apart(people)


def test_an_id_that_a_table_repeats_suggests_groups(tmp_path):
    rows = [f"L{n // 3},{n},{n // 3 % 2}" for n in range(30)]
    table = fill(tmp_path, "{c}/{n}.png") / "metadata.csv"
    table.write_text("\n".join(["lesion_id,image_id,class_id", *rows]))
    with pytest.raises(InputError, match="for example to 'lesion_id'"):
        splits(tmp_path)
    table.write_text("\n".join(["note,image_id,class_id", *rows]))
    assert list(map(len, splits(tmp_path))) == [24, 3, 3]


def test_folders_with_one_group_each_are_no_classes(tmp_path):
    for n in range(40):
        save(tmp_path / f"10{n // 4}/{CLASSES[n % 2]}/10{n // 4}_idx{n}.png", n)
    data = ImageFolderDataModule(tmp_path, 4, group_by=r"(\d+)_idx")
    assert data.label_variables()[0].classes == CLASSES


@pytest.mark.parametrize("column", ["species_id", "fold_id", "photo_id"])
@pytest.mark.parametrize("footer", [[], ["a,ragged,row"]])
def test_a_table_of_other_ids_is_not_read(tmp_path, column, footer):
    rows = [f"{n},{n // 3 % 2}" for n in range(30)]
    table = fill(tmp_path, "{c}/{n}.png") / "train.csv"
    table.write_text("\n".join([f"image,{column}", *rows, *footer]))
    assert list(map(len, splits(tmp_path))) == [24, 3, 3]


def test_the_time_at_which_a_class_was_exported_is_no_group(tmp_path):
    for n in range(30):
        save(tmp_path / f"{CLASSES[n % 2]}/photo_{n}_2023-03-04_12-0{n % 2}-01.png", n)
    assert list(map(len, splits(tmp_path))) == [24, 3, 3]


@pytest.mark.parametrize(
    "pattern", ["{s}/{c}/{c}-{p}-{n}.png", "{s}/{c}/P{p}/{n}.png", "{s}/{c}/{p}_{n}.png"]
)
@pytest.mark.parametrize("parts", [SPLITS, ("train", "test")])
def test_stated_splits_that_share_a_suggested_group_are_refused(tmp_path, pattern, parts):
    for n in range(20 * len(parts)):
        person = n if n < 20 else n % 10
        save(tmp_path / pattern.format(s=parts[n // 20], c=CLASSES[n % 2], p=person, n=n), n)
    with pytest.raises(InputError, match=r"test/.* and train/.* share .*split_by='image'"):
        splits(tmp_path)
    assert len(splits(tmp_path, split_by="image")[2]) == 20
    earlier = ImageFolderDataModule(tmp_path, 4)
    earlier.load_state_dict({"data_history": []})  # An earlier release's checkpoint still opens.
    assert len(earlier.blocks("test")) == 20


@pytest.mark.parametrize("name", ["img_{0}.png", "{0}_{1}.png"])
def test_stated_splits_may_each_number_their_images_from_one(tmp_path, name):
    for n in range(60):
        split = SPLITS[n // 20]
        save(tmp_path / split / CLASSES[n % 2] / name.format(n % 20, split), n)
    assert list(map(len, splits(tmp_path))) == [20, 20, 20]


@pytest.mark.parametrize(
    ("file", "header", "column"),
    [
        ("identity_faces.txt", [], "identity"),
        ("list.txt", ["image lesion_id"], "lesion_id"),
        ("list.csv", ["image StudyID"], "StudyID"),
        ("list.csv", ["image StudyInstanceUID"], "StudyInstanceUID"),
    ],
)
def test_a_list_beside_the_images_suggests_groups(tmp_path, file, header, column):
    fill(tmp_path, "{c}/{n}.png")
    (tmp_path / "README.txt").write_text('Each patient, or subject, "agreed\nin 2020, 2021, 2022.')
    (tmp_path / file).write_text("\n".join([*header, *(f"{n}.png {n // 3}" for n in range(30))]))
    with pytest.raises(InputError, match=f"for example to '{column}'"):
        splits(tmp_path)
    found = splits(tmp_path, group_by=column)
    assert are_apart([{int(re.search(r"\d+", name)[0]) // 3 for name in own} for own in found])


def test_a_tiff_with_a_page_for_each_channel_is_refused(tmp_path):
    for n in range(10):
        planes = np.full((2, 4, 4), n, np.uint8)
        tifffile.imwrite(tmp_path / f"{n}.tif", planes, imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match="a page for each channel"):
        splits(tmp_path)


@pytest.mark.parametrize("file", ["person_train.txt", "person_count.csv"])
def test_a_list_of_a_class_named_person_names_no_people(tmp_path, file):
    before = splits(fill(tmp_path, "{c}/{n}.png"))
    (tmp_path / file).write_text("".join(f"{n}.png {n % 3 - 1}\n" for n in range(30)))
    assert splits(tmp_path) == before
