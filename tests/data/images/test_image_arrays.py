import json

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_atlas.cli import main
from lightning_atlas.data import CIFAR10DataModule, ImageFolderDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from tests import tiny

COUNTS = {"train": 40, "val": 10, "test": 12}
PIXELS = np.random.default_rng(0).integers(256, size=(5, 9, 7, 3), dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


def medmnist(shape=(9, 7), labels=lambda count: np.arange(count, dtype=np.uint8)[:, None] % 2):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in COUNTS.items():
        arrays[f"{split}_images"] = rng.integers(256, size=(count, *shape), dtype=np.uint8)
        arrays[f"{split}_labels"] = labels(count)
    return arrays


@pytest.fixture
def opened(tmp_path):
    def opened(arrays, **options):
        np.savez_compressed(tmp_path / "images.npz", **arrays)
        data = ImageFolderDataModule(tmp_path / "images.npz", 8, 4, **options)
        data.prepare_data()
        data.setup("fit")
        return data

    return opened


def labelled(data, split):
    inputs, labels = map(torch.cat, zip(*data.labelled_batches(split), strict=True))
    return sorted(zip(inputs.flatten(1).tolist(), labels.tolist(), strict=True))


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3)])
def test_a_file_equals_its_images_unpacked_into_folders(shape, opened, tmp_path):
    arrays = medmnist(shape)
    for split in COUNTS:
        for row, image in enumerate(arrays[f"{split}_images"]):
            (folder := tmp_path / "unpacked" / split / str(row % 2)).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image).save(folder / f"{row}.png")
    data, unpacked = opened(arrays), ImageFolderDataModule(tmp_path / "unpacked", 8)
    for split in COUNTS:
        assert labelled(data, split) == labelled(unpacked, split)


def test_missing_splits_come_from_train_and_the_test_split_stays(opened):
    arrays = medmnist()
    data = opened({key: array for key, array in arrays.items() if "val" not in key})
    assert [len(labelled(data, split)) for split in COUNTS] == [36, 4, 12]
    assert labelled(data, "test") == labelled(opened(arrays), "test")
    for alone in ({"images": arrays["train_images"]}, {"x_train": arrays["train_images"]}):
        data = opened(alone)
        assert [len(data.pair_source(split)) for split in COUNTS] == [32, 4, 4]
        assert data.label_variables() == []


@pytest.mark.parametrize(
    ("row", "variables", "expected"),
    [
        ([[0, 1, 1], [0, 0, 0]], ["label_0", "label_1", "label_2"], [[0, 0, 0], [0, 1, 1]]),
        ([[0, 1], [1, 0]], ["class"], [[0], [1]]),
        ([2, 10], ["class"], [[2], [10]]),
        ([-1, 1], ["class"], [[-1], [1]]),
        ([np.nan, 1], ["class"], [[1]]),
        (["ill", "well"], ["class"], [[0], [1]]),
        ([0.5, 2.0], ["label_0"], [[0.5], [2.0]]),
    ],
)
def test_kinds_of_labels(row, variables, expected, opened):
    data = opened(medmnist(labels=lambda count: np.array(row * (count // 2))))
    assert [variable.name for variable in data.label_variables()] == variables
    assert (data.label_variables()[0].task == "regression") == (row[0] == 0.5)
    assert np.unique([label for _, label in labelled(data, "test")], axis=0).tolist() == expected


def test_nothing_is_left_out_in_silence(opened):
    with pytest.warns(AtlasWarning, match="Not read as images or labels in .*: patients"):
        opened(medmnist() | {"patients": np.arange(3)})
    with pytest.warns(AtlasWarning, match="test split .* has no labels, so labels are not used"):
        data = opened({key: array for key, array in medmnist().items() if key != "test_labels"})
    assert data.label_variables() == []


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (medmnist((8, 8, 8)), "3D volumes"),
        (medmnist((63,)), r"Give \[images, height, width\]"),
        ({"signal": np.zeros((9, 2))}, "no images in signal"),
        (medmnist() | {"val_labels": np.arange(3)}, r"val_labels .* shape \[3\], for 10 images"),
        (medmnist() | {"val_images": PIXELS * np.nan}, "NaN"),
        (medmnist() | {"val_labels": np.eye(10)}, "number of labels"),
        (medmnist() | {"x_val": PIXELS}, "mean the same"),
        ({"images": np.array([None, 1])}, "Object arrays cannot be loaded"),
        ({"images": PIXELS / 128 - 1}, "from -1 to .*Set intensity_range"),
    ],
)
def test_what_cannot_be_read_is_refused(arrays, message, opened):
    with pytest.raises(InputError, match=message):
        opened(arrays)


def test_a_cut_off_file_is_refused(opened):
    path = opened(medmnist()).path
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match="cut off"):
        ImageFolderDataModule(path).prepare_data()


def test_trained_images_are_known_under_other_keys(opened):
    arrays, trained = medmnist(), opened(medmnist())
    trained.train_dataloader()
    state = trained.state_dict()
    swapped = {"train": "test", "val": "val", "test": "train"}
    data = opened({f"{new}_images": arrays[f"{old}_images"] for old, new in swapped.items()})
    data.load_state_dict(state)
    with pytest.warns(AtlasWarning, match="trained .*on 40 of the images"):
        assert len(data.pair_source("test")) == COUNTS["test"]


def test_trained_images_are_known_in_another_type(opened):
    images = medmnist()["train_images"]
    (trained := opened({"images": images})).train_dataloader()
    data = opened({"images": images.astype(np.int64)}, test_fraction=0.5)
    data.load_state_dict(trained.state_dict())
    with pytest.warns(AtlasWarning, match="keep the splits that they had"):
        assert len(data.pair_source("test")) == 4


def test_many_whole_numbers_are_classes_up_to_a_limit(opened):
    def numbered(count, **options):
        images = np.random.default_rng(0).integers(256, size=(count, 3, 3), dtype=np.uint8)
        return opened({"images": images, "labels": np.arange(count)}, **options)

    assert numbered(100).label_variables()[0].task == "classification"
    assert (
        numbered(100, label_tasks={"class": "regression"}).label_variables()[0].task == "regression"
    )
    with pytest.raises(InputError, match="10,001 classes"):
        numbered(10_001)


def test_an_array_can_name_the_groups(opened):
    arrays = {"images": medmnist()["train_images"], "labels": np.arange(40) // 4}
    arrays["scan"] = arrays["labels"]
    with pytest.warns(AtlasWarning, match="scan"), pytest.raises(InputError, match="group_by"):
        opened(arrays)
    with pytest.warns(AtlasWarning, match="scan"):
        data = opened(arrays, group_by="scan")
    scans = [{label for _, (label,) in labelled(data, split)} for split in COUNTS]
    assert list(map(len, scans)) == [8, 1, 1]
    assert len(set.union(*scans)) == 10


@pytest.mark.filterwarnings("default::lightning_atlas.errors.AtlasWarning")
def test_the_recipe_scores_several_labels_and_predicts_on_a_part(opened, tmp_path):
    arrays = medmnist(labels=lambda count: np.arange(count)[:, None] // [1, 2, 3] % 2)
    flags = [f"--data.path={opened(arrays).path}", "--data.image_size=8", "--data.batch_size=4"]
    flags += ["--trainer.callbacks=[lightning_atlas.callbacks.LinearProbe]", "--run_name=run"]
    root = f"--trainer.default_root_dir={tmp_path}"
    assert not main(["fit", "--config=images.yaml", *flags, root, *tiny.FEW_STEPS])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert {"test/probe/auc", "test/untrained/whitened_probe/auc"} <= set(summary["metrics"])
    assert len(summary["tables"]["probe"]) == 3

    np.savez(tmp_path / "new.npz", test_images=arrays["test_images"])
    files = [f"--data.path={tmp_path}/new.npz", f"--output={tmp_path}/p.npz"]
    assert not main(["predict", f"--ckpt_path={tmp_path}/run/checkpoints/last.ckpt", *files])
    assert np.load(tmp_path / "p.npz")["names"].tolist() == [f"test_images/{i}" for i in range(12)]


# Raw images


def prepared(raw, **options):
    return torch.cat(list(ImageFolderDataModule("nowhere", 8, **options).raw_batches(raw)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: (x * np.uint16(257)).astype(">u2"),
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: list(x.transpose(0, 3, 1, 2)),
        lambda x: x.tolist(),
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], axis=3) / 255,
        lambda x: (torch.tensor(x) / 255).requires_grad_(),
    ],
)
def test_every_type_and_order_gives_the_same_pixels(convert):
    plain = [Image.fromarray(image).resize((8, 8), Image.Resampling.BICUBIC) for image in PIXELS]
    np.testing.assert_array_equal(prepared(convert(PIXELS)).permute(0, 2, 3, 1), np.stack(plain))


def test_pillow_images_and_arrays_equal_their_files(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS[0]).resize((90, 70)).save(photo := tmp_path / "a.jpg", exif=exif)
    assert torch.equal(prepared(Image.open(photo)), prepared(photo))
    (edited := Image.open(photo)).paste("black", (0, 0, 90, 70))
    assert not prepared(edited).any()
    deep = PIXELS[0, ..., 0] * np.uint16(16)
    Image.fromarray(deep).save(scan := tmp_path / "b.png", exif=exif)
    options = {"intensity_range": (0, 4095), "channels": 1, "square": "crop"}
    for raw in (np.rot90(deep, -1), Image.open(scan).copy()):
        assert torch.equal(prepared(raw, **options), prepared(scan, **options))


def test_cifar10_takes_any_image_without_its_files(tmp_path):
    (batch,) = CIFAR10DataModule(tmp_path / "none").raw_batches(PIXELS[..., 0])
    assert batch.shape == (5, 3, 32, 32)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("raw", "options", "message"),
    [
        (PIXELS[:3, ..., 0], {}, "one colour image or three grey"),
        (PIXELS[:, :3], {}, "first or last"),
        (PIXELS / 60, {}, r"outside \[0, 1\]"),
        (PIXELS * 16.0, {}, r"outside \[0, 255\]"),
        (PIXELS % 2 * 1.0, {}, "white or nearly black"),
        (PIXELS.astype(np.uint16), {}, "nearly blank"),
        (PIXELS / 255, {"intensity_range": (0, 4095)}, "nearly blank"),
        (PIXELS * np.nan, {}, "NaN"),
        ({"pixels": PIXELS}, {}, "does not hold numbers"),
        ("missing.png", {}, "Cannot open missing.png"),
    ],
)
def test_doubtful_raw_images_are_refused(raw, options, message):
    with pytest.raises(InputError, match=message):
        prepared(raw, **options)


@pytest.mark.parametrize("gap", ["", np.nan])
def test_a_gap_among_text_labels_is_no_class(opened, gap):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    data = opened({"images": images, "labels": np.array(["cat", "dog", gap] * 20)})
    assert data.label_variables()[0].classes == ("cat", "dog")
