import hashlib
import io
import pickle
import shutil
import tarfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10

from lightning_atlas.data import CIFAR10DataModule, download
from lightning_atlas.data.images import cifar10_files
from lightning_atlas.errors import InputError, StorageError
from tests.data.serving import serving

PIXELS = np.random.default_rng(0).integers(256, size=(44, 3, 32, 32), dtype=np.uint8)
LABELS = [0, 1] * 22
CLASSES = ["cat", "dog"]
NUM_TRAINING = 40


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the network. Gives its files, which are none at first, and its requests."""
    with serving(files := {}) as (address, requests):
        monkeypatch.setattr(CIFAR10, "url", address + CIFAR10.filename)
        yield files, requests


@pytest.fixture
def archive(monkeypatch):
    """A tiny archive in the official layout, with its checksums in place of the real ones."""

    def batch(rows):
        return pickle.dumps({"data": PIXELS[rows].reshape(-1, 3072), "labels": LABELS[rows]})

    files = {
        "data_batch_1": batch(slice(NUM_TRAINING)),
        "test_batch": batch(slice(NUM_TRAINING, None)),
        "batches.meta": pickle.dumps({"label_names": CLASSES}),
    }
    train, test, meta = ([name, hashlib.md5(data).hexdigest()] for name, data in files.items())
    monkeypatch.setattr(CIFAR10, "train_list", [train])
    monkeypatch.setattr(CIFAR10, "test_list", [test])
    monkeypatch.setitem(CIFAR10.meta, "md5", meta[1])
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{CIFAR10.base_folder}/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(packed.getvalue()).hexdigest())
    return packed.getvalue()


@pytest.fixture
def official(tmp_path, archive, server):
    server[0][CIFAR10.filename] = archive
    CIFAR10DataModule(tmp_path).prepare_data()
    return tmp_path


@pytest.fixture
def folders(tmp_path):
    for row, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        folder = tmp_path / "cifar10" / ("train" if row < NUM_TRAINING else "test") / CLASSES[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{row}.png")
    return tmp_path


@pytest.fixture
def decode(monkeypatch):
    spy = Mock(wraps=cifar10_files._decode)
    monkeypatch.setattr(cifar10_files, "_decode", spy)
    return spy


def rows_of(data, split):
    """Where each image of a split is in PIXELS. Its label must be that row's."""
    ((images, labels),) = data.labelled_batches(split)
    rows = [(image.numpy() == PIXELS).all(axis=(1, 2, 3)).nonzero()[0].item() for image in images]
    assert labels[:, 0].tolist() == [LABELS[row] for row in rows]
    return rows


@pytest.mark.parametrize(
    ("fixture", "subfolder", "source"),
    [
        ("official", "", "official batches"),
        ("folders", "", "class folders"),
        ("folders", "cifar10", "class folders"),
    ],
)
def test_validation_comes_out_of_the_training_images(request, fixture, subfolder, source):
    data = CIFAR10DataModule(request.getfixturevalue(fixture) / subfolder, batch_size=8)
    train, val, test = (rows_of(data, split) for split in ("train", "val", "test"))
    assert sorted(train + val) == list(range(NUM_TRAINING))
    assert sorted(LABELS[row] for row in val) == [0, 0, 1, 1]
    assert sorted(test) == [40, 41, 42, 43]
    assert data.budget()["source"] == source
    assert next(iter(data.train_dataloader())).anchor.shape == (8, 3, 32, 32)


def test_the_download_happens_once_and_predictions_follow_the_test_batch(official, server):
    ((images, names),) = CIFAR10DataModule(official).prediction_batches()
    assert len(server[1]) == 1
    assert np.array_equal(images, PIXELS[NUM_TRAINING:])
    assert names == ["test/0", "test/1", "test/2", "test/3"]


def test_a_batch_with_the_wrong_checksum_is_replaced_without_being_unpickled(official, monkeypatch):
    (official / CIFAR10.base_folder / "test_batch").write_bytes(pickle.dumps("changed"))
    unpickled, load = [], pickle.load
    monkeypatch.setattr(
        pickle, "load", lambda *a, **k: unpickled.append(load(*a, **k)) or unpickled[-1]
    )
    assert sorted(rows_of(CIFAR10DataModule(official), "test")) == [40, 41, 42, 43]
    assert unpickled
    assert "changed" not in unpickled


@pytest.mark.parametrize(
    ("served", "cause"),
    [
        ({}, "404"),
        ({CIFAR10.filename: b"other"}, "checksum"),
        ({CIFAR10.filename: None}, "timed out"),
    ],
)
def test_a_failed_download_says_where_to_put_the_archive(
    tmp_path, server, monkeypatch, served, cause
):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    server[0].update(served)
    with pytest.raises(InputError) as raised:
        CIFAR10DataModule(tmp_path).prepare_data()
    assert all(part in str(raised.value) for part in (str(tmp_path), CIFAR10.url, cause))
    assert not list(tmp_path.glob("*.gz"))


def test_files_are_decoded_once_and_again_when_one_changes(folders, decode):
    for _ in range(2):
        CIFAR10DataModule(folders).prepare_data()
    assert decode.call_count == 1
    Image.new("RGB", (32, 32)).save(folders / "cifar10/test/cat/40.png")
    ((images, names),) = CIFAR10DataModule(folders).prediction_batches()
    assert images[names.index("test/cat/40.png")].max() == 0


@pytest.mark.parametrize("damage", ["cut off", "one image zeroed"])
def test_a_damaged_cache_is_rebuilt(folders, decode, damage):
    expected = rows_of(CIFAR10DataModule(folders), "train")
    cache = folders / cifar10_files.CACHE_NAME
    data = cache.read_bytes()
    zeroed = data.replace(PIXELS[0].tobytes(), bytes(3072))
    cache.write_bytes(data[:9999] if damage == "cut off" else zeroed)
    for _ in range(2):
        assert rows_of(CIFAR10DataModule(folders), "train") == expected
    assert decode.call_count == 2


def test_a_cache_from_a_later_release_is_refused_by_name(folders):
    torch.save({"format": 99}, folders / cifar10_files.CACHE_NAME)
    with pytest.raises(InputError, match=r"cifar10-decoded\.pt has format 99"):
        CIFAR10DataModule(folders).prepare_data()


@pytest.mark.parametrize("step", ["exclusive", "save_tensors"])
def test_a_folder_that_cannot_be_written_needs_no_cache(folders, decode, monkeypatch, step):
    monkeypatch.setattr(
        f"lightning_atlas.data.cache.{step}", Mock(side_effect=StorageError("read-only"))
    )
    assert len(rows_of(CIFAR10DataModule(folders), "train")) == 36
    assert decode.call_count == 1


def test_an_empty_test_folder_is_refused(folders):
    for name in CLASSES:
        shutil.rmtree(folders / "cifar10/test" / name)
    with pytest.raises(InputError, match=r"no images in .*test"):
        CIFAR10DataModule(folders).prepare_data()
