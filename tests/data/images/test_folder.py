import re
from itertools import product

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_atlas.contracts import LabelledData, PairData
from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.data.images import folder as folder_module
from lightning_atlas.data.images import squares
from lightning_atlas.data.sampling import PairLoader
from lightning_atlas.errors import AtlasWarning, InputError

SPLITS = ("train", "val", "test")
RGB = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def fill(folder, names):
    """Flat images of mixed sizes. An image's brightness is its place in `names`."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (5 + number % 7, 20 - number % 11), number).save(folder / name, "PNG")
    return folder


def numbered(prefix, count):
    return [f"{prefix}{number:02}.png" for number in range(count)]


def names_in(data, split):
    return set(data.source.units["name"][data.blocks(split)["unit"]])


def test_a_folder_says_once_what_it_holds(tmp_path, capsys):
    data = ImageFolderDataModule(fill(tmp_path, numbered("a/x", 20) + numbered("b/y", 20)))
    data.setup("fit")
    data.setup("test")
    assert capsys.readouterr().out.splitlines() == [
        f"{tmp_path}: 40 images",
        "  label: class (2 classes)",
        "  split by image: 32 train, 4 val, 4 test rows",
    ]


def read_image(path, size, channels=3, intensity_range=None):
    data = ImageFolderDataModule(path.parent, size, 2, channels, intensity_range)
    return data.raw_batches(path)[0][0].numpy()


def reread(image, path, channels=3, intensity_range=None, **options):
    image.save(path, **options)
    return read_image(path, 8, channels, intensity_range).transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", GREY),
        ("grey.bmp", GREY),
        ("grey.gif", GREY),
        ("16-bit.png", GREY.astype(np.uint16) * 257),
        ("16-bit.pgm", GREY.astype(np.int32) * 257),
        ("big-endian.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("float.tif", GREY.astype(np.float32) / 255),
        ("opaque.png", np.stack([GREY, np.full_like(GREY, 255)], axis=2)),
        ("colour.tif", np.stack([GREY] * 3, axis=2)),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_a_grey_picture_reads_the_same(tmp_path, name, pixels, channels):
    found = reread(Image.fromarray(pixels), tmp_path / name, channels)
    assert np.array_equal(found, np.stack([GREY] * channels, axis=2))


def test_palette_cmyk_and_one_bit_files(tmp_path):
    palette = Image.frombytes("P", (8, 8), bytes(range(64)))
    palette.putpalette(RGB.tobytes())
    assert np.array_equal(reread(palette, tmp_path / "a.png"), RGB)
    assert np.array_equal(reread(Image.fromarray(RGB).convert("CMYK"), tmp_path / "a.tif"), RGB)
    bits = reread(Image.fromarray(GREY > 99), tmp_path / "b.png", channels=1)
    assert np.array_equal(bits[..., 0], 255 * (GREY > 99))


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.where(GREY > 99, 255, 0).astype(np.uint8)
    found = reread(Image.fromarray(np.dstack([RGB, alpha])), tmp_path / "a.png")
    assert np.array_equal(found, np.where(alpha[..., None], RGB, 255))
    assert (reread(Image.new("P", (8, 8)), tmp_path / "b.png", transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown after a quarter turn clockwise.
    options = {"quality": 100} if name == "a.jpg" else {}
    found = reread(Image.fromarray(np.rot90(GREY)), tmp_path / name, 1, exif=exif, **options)
    assert np.abs(found[..., 0].astype(int) - GREY).max() <= 2


def test_deep_images_take_an_intensity_range(tmp_path):
    hounsfield = Image.fromarray(GREY.astype(np.int32) * 4 - 500)
    with pytest.raises(InputError, match=r"a\.tif has values from -.*intensity_range"):
        reread(hounsfield, tmp_path / "a.tif")
    assert np.array_equal(reread(hounsfield, tmp_path / "a.tif", 1, (-500, 520))[..., 0], GREY)
    with pytest.raises(InputError, match="NaN"):
        reread(Image.new("F", (2, 2), float("nan")), tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "webp"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_off_image_is_named_before_training(tmp_path, suffix, kept):
    path = fill(tmp_path, numbered("", 3)) / f"broken.{suffix}"
    Image.fromarray(np.tile(RGB, (2, 2, 1)).cumsum(0, np.uint8)).resize((64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"broken.{suffix}: it is empty, cut off"):
        ImageFolderDataModule(tmp_path).prepare_data()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@given(st.sampled_from(["png", "jpg", "gif"]), st.integers(20, 10_000), st.binary(min_size=1))
def test_a_damaged_image_is_read_or_refused_by_name(tmp_path_factory, suffix, place, junk):
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    Image.fromarray(RGB).save(path)
    whole = path.read_bytes()
    place %= len(whole)
    path.write_bytes(whole[:place] + junk + whole[place + len(junk) :])
    try:
        outcome = read_image(path, 4).shape
    except InputError as error:
        outcome = str(error)
    assert outcome == (3, 4, 4) or path.name in outcome


def test_stray_files_are_passed_over_and_predictions_keep_their_order(tmp_path):
    names = ["1.PNG", "a b/2.JpEg", "a b/deep/3.png", "é/4.png"]
    fill(tmp_path, [*names, ".cache/5.png", "__MACOSX/6.png"])
    for stray in (".DS_Store", "a b/._2.JpEg", "é/Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    (tmp_path / "empty").mkdir()
    (tmp_path / "é/loop").symlink_to(tmp_path)
    data = ImageFolderDataModule(tmp_path, image_size=6, use_labels=False, num_workers=3)
    data.prepare_data()
    data.measuring_batch_size = 3

    (first, first_names), (last, last_names) = data.predict_dataloader()

    assert [*first_names, *last_names] == names
    expected = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 3, 6, 6)
    assert torch.equal(torch.cat([first, last]), expected)
    assert data.label_variables() == []


def test_class_folders_give_labels_and_stratified_splits_that_ignore_the_seed(tmp_path):
    fill(tmp_path, numbered("ship/", 20) + numbered("train/", 40) + numbered("loose", 10))
    (tmp_path / "empty").mkdir()
    data, other = (ImageFolderDataModule(tmp_path, seed=seed) for seed in (0, 1))

    assert isinstance(data, LabelledData)
    assert isinstance(data, PairData)
    assert data.label_variables()[0].classes == ("ship", "train")
    assert [len(data.pair_source(split)) for split in SPLITS] == [56, 7, 7]
    assert len(set.union(*(names_in(data, split) for split in SPLITS))) == 70
    for split, counts in zip(SPLITS, ([16, 32], [2, 4], [2, 4]), strict=True):
        assert names_in(data, split) == names_in(other, split)
        ((images, labels),) = data.labelled_batches(split)
        assert labels[:, 0].bincount().tolist() == counts
        assert torch.equal(labels[:, 0], (images[:, 0, 0, 0] >= 20).long())
    ((_, labels),) = ImageFolderDataModule(tmp_path, max_probe_images=6).labelled_batches("train")
    assert labels[:, 0].bincount().tolist() == [2, 4]


def test_split_folders_are_splits_and_not_classes(tmp_path):
    tests = ["Test/a/0.png", "Test/b/0.png"]
    fill(tmp_path, numbered("train/a/", 10) + numbered("train/b/", 10) + tests)
    data = ImageFolderDataModule(tmp_path)
    assert data.label_variables()[0].classes == ("a", "b")
    assert names_in(data, "test") == set(tests)
    assert [len(data.pair_source(split)) for split in SPLITS] == [18, 2, 2]

    fill(tmp_path, ["cover.png"])
    with pytest.raises(InputError, match=r"cover\.png lies beside the folders of the splits"):
        ImageFolderDataModule(tmp_path).prepare_data()


def test_a_split_without_labels_turns_them_off_at_the_start(tmp_path):
    fill(tmp_path, numbered("train/a/", 10) + numbered("train/b/", 10) + numbered("test/", 2))
    with pytest.warns(AtlasWarning, match="test split"):
        assert ImageFolderDataModule(tmp_path).label_variables() == []


def test_processes_share_one_global_batch_and_decode_only_their_own(tmp_path, monkeypatch):
    for number in range(10):
        Image.fromarray(RGB + np.uint8(20 * number)).save(tmp_path / f"{number}.png")
    data = ImageFolderDataModule(tmp_path, image_size=8, num_workers=0)
    source, decoded, read = data.pair_source("train"), [], squares.decode
    whole = PairLoader(source, 6, [0]).batch(5)
    monkeypatch.setattr(squares, "decode", lambda *args: decoded.append(args) or read(*args))

    parts = [PairLoader(source, 2, [0], rank, 3).batch(5) for rank in range(3)]

    assert torch.equal(torch.cat([torch.stack(part) for part in parts], 1), torch.stack(whole))
    assert len(decoded) == 6
    assert not torch.equal(*whole)


def test_both_views_show_the_same_image(tmp_path):
    fill(tmp_path, numbered("", 20))
    data = ImageFolderDataModule(tmp_path, 4, 16, channels=1, colour_strength=0)
    ((anchor, positive),) = data.train_dataloader()
    assert anchor.shape == (16, 1, 4, 4)
    assert len(anchor.unique()) == 16
    assert torch.equal(anchor, positive)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "nowhere"}, "no file or folder nowhere"),
        ({}, "no images in"),
        ({"image_size": 0}, "image_size"),
        ({"channels": 4}, "channels"),
        ({"intensity_range": (9, 1)}, "intensity_range"),
        ({"val_fraction": 0.95}, "val_fraction"),
        ({"split_by": "time"}, "split_by"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        ImageFolderDataModule(**{"path": tmp_path} | options).prepare_data()


def test_a_batch_that_cannot_fit_is_refused_before_any_file_is_opened():
    with pytest.raises(InputError, match=r"GB of memory.*Lower image_size"):
        ImageFolderDataModule("nowhere", image_size=10**6)


def test_too_many_classes_are_refused_before_any_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(
        folder_module, "find_images", lambda path: (path, [f"{n}/a.png" for n in range(30_000)])
    )
    with pytest.raises(InputError, match=r"30,000 class folders.*use_labels"):
        ImageFolderDataModule(tmp_path).prepare_data()


def test_a_class_folder_named_minus_one_keeps_that_value(tmp_path):
    fill(tmp_path, numbered("-1/", 10) + numbered("0/", 10) + numbered("1/", 10))
    ((images, labels),) = ImageFolderDataModule(tmp_path).labelled_batches("train")
    assert torch.equal(labels[:, 0], images[:, 0, 0, 0].long() // 10 - 1)


def test_the_split_of_plain_names_is_pinned(tmp_path):
    data = ImageFolderDataModule(fill(tmp_path, numbered("a/", 10) + numbered("b/", 10)))
    assert names_in(data, "val") == {"a/08.png", "b/00.png"}
    assert names_in(data, "test") == {"a/01.png", "b/07.png"}


def test_image_sides_pass_over_damaged_files(tmp_path):
    (fill(tmp_path, numbered("", 2)) / "empty.png").touch()
    assert list(ImageFolderDataModule(tmp_path).image_sides(32)) == [(5, 20), (6, 19)]


def test_threads_give_large_images_in_their_order(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(7, 48, 48, 3), dtype=np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    data = ImageFolderDataModule(tmp_path, image_size=48, num_workers=3)
    data.prepare_data()

    ((images, _),) = data.predict_dataloader()

    np.testing.assert_array_equal(images.permute(0, 2, 3, 1), pictures)


def test_a_folder_that_holds_a_whole_split_is_no_class(tmp_path):
    parts = ("train/cat/", "train/dog/", "val/images/", "test/cat/", "test/dog/")
    fill(tmp_path, [name for part in parts for name in numbered(part, 4)])
    with pytest.warns(AtlasWarning, match="val split of .* has no labels"):
        assert ImageFolderDataModule(tmp_path).label_variables() == []


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("{kind}/", []),
        ("{kind}/{label}/", ["cat", "dog"]),
        ("{label}/{kind}/", ["cat", "dog"]),
        ("{split}/{kind}/", []),
        ("{split}/{kind}/{label}/", ["cat", "dog"]),
    ],
)
def test_masks_are_no_class_and_the_advised_pattern_leaves_them_out(tmp_path, layout, classes):
    parts = product(["images", "masks"], ["train", "test"], ["cat", "dog"], range(10))
    names = [
        layout.format(kind=kind, split=split, label=label) + f"{number}.png"
        for number, (kind, split, label, _) in enumerate(parts)
    ]
    with pytest.raises(InputError, match="masks") as refusal:
        ImageFolderDataModule(fill(tmp_path, names)).setup("fit")
    pattern = re.search("set path to '(.*?)'", str(refusal.value))[1]
    data = ImageFolderDataModule(pattern)
    data.setup("fit")
    assert set.union(*(names_in(data, split) for split in SPLITS)) == set(names[:40])
    assert [name for own in data.label_variables() for name in own.classes] == classes
    assert sum(map(len, data.raw_batches(pattern))) == 40


def test_a_pattern_passes_over_hidden_files_and_finds_the_table_of_patients(tmp_path):
    names = numbered("images/", 40)
    fill(tmp_path, [*names, "images/.hidden.png", "__MACOSX/images/00.png", "masks/00.png"])
    rows = (f"{name},{number // 4}" for number, name in enumerate(names))
    (tmp_path / "metadata.csv").write_text("\n".join(["file,patient_id", *rows]))
    data = ImageFolderDataModule(tmp_path / "**" / "images" / "*")
    assert data.source.num_rows == 40
    assert data.budget()["held_out"] == "people"


def test_a_pattern_follows_a_link_to_a_class(tmp_path):
    fill(tmp_path, [*numbered("data/images/cat/", 10), *numbered("store/", 10)])
    (tmp_path / "data/images/fox").symlink_to(tmp_path / "store")
    assert ImageFolderDataModule(tmp_path / "data/**/images/**/*").source.num_rows == 20


@pytest.mark.parametrize("folder", ["images_00{}", "images_00{}/images", "skin_images_part_{}"])
def test_numbered_folders_of_images_are_no_classes(tmp_path, folder):
    fill(tmp_path, [f"{folder.format(number // 20)}/{number}.png" for number in range(40)])
    with pytest.raises(InputError, match="set use_labels to false"):
        ImageFolderDataModule(tmp_path).setup()
    assert ImageFolderDataModule(tmp_path, use_labels=False).label_variables() == []
    stated = ImageFolderDataModule(tmp_path, label_tasks={"class": "classification"})
    assert len(stated.label_variables()[0].classes) == 2


@pytest.mark.parametrize("has_palette", [False, True])
def test_a_tiffs_thumbnail_is_not_its_image(tmp_path, has_palette):
    palette = {"colormap": np.tile(np.arange(256, dtype="u2") * 257, (3, 1))} if has_palette else {}
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(GREY[:2, :2], subfiletype=1)
        file.write(GREY, **palette)
    assert np.array_equal(read_image(tmp_path / "a.tif", 8, 1)[0], GREY)


def test_a_tiff_whose_image_lies_below_its_thumbnail_is_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(GREY[:2, :2], subfiletype=1, subifds=1)
        file.write(GREY)
    with pytest.raises(InputError, match="only a thumbnail"):
        read_image(tmp_path / "a.tif", 8)
