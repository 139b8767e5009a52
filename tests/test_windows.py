"""What Windows does otherwise, imitated where the tests run elsewhere."""

import ntpath
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_atlas import storage
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.recordings.values import _Scratch
from lightning_atlas.errors import StorageError, as_command


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(storage, "_ON_WINDOWS", True)
    monkeypatch.setattr(storage.time, "sleep", lambda _: None)


def test_a_pattern_of_splits_keeps_its_case_and_may_have_backslashes(tmp_path, monkeypatch):
    for seed, name in enumerate(["a/S1", "a/sham", "b/V1", "b/T1"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.random.default_rng(seed).normal(size=(100, 2)))
    monkeypatch.setattr("fnmatch.os", type("Windows", (), {"path": ntpath}))
    data = SequenceDataModule(tmp_path, splits={"test": "S*", "val": "b\\V1"})
    names = data.source.units["name"]
    assert [*names[data.blocks("test")["unit"]], *names[data.blocks("val")["unit"]]] == [
        "a/S1.npy",
        "b/V1.npy",
    ]


@pytest.mark.usefixtures("on_windows")
def test_a_loaded_file_is_not_mapped_so_that_it_can_be_replaced(tmp_path):
    storage.save_tensors({"x": torch.zeros(1000)}, path := tmp_path / "last.ckpt")
    loaded = storage.load_tensors(path, mmap=True)
    with path.open("r+b") as file:
        file.write(b"\1" * path.stat().st_size)
    assert not loaded["x"].any()


@pytest.mark.usefixtures("on_windows")
def test_saving_waits_for_a_reader_and_then_says_to_close_it(tmp_path, monkeypatch):
    refusals, replace = iter(range(3)), Path.replace

    def blocked(path, target):
        if next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", blocked)
    storage.save_text("first", path := tmp_path / "a.txt")
    refusals = iter(range(10**6))
    with pytest.raises(StorageError, match="Close any program that has it open"):
        storage.save_text("second", path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize("stored", ["pathlib\nWindowsPath", "pathlib._local\nPosixPath"])
def test_a_path_of_another_system_or_python_loads(tmp_path, stored):
    torch.save({"folder": Path("data")}, tmp_path / "ours.pt")
    own = f"{type(Path()).__module__}\n{type(Path()).__name__}".encode()
    with (
        zipfile.ZipFile(tmp_path / "ours.pt") as ours,
        zipfile.ZipFile(tmp_path / "a.pt", "w") as new,
    ):
        assert own in ours.read("ours/data.pkl")
        for name in ours.namelist():
            new.writestr(name, ours.read(name).replace(own, stored.encode()))
    assert storage.load_tensors(tmp_path / "a.pt") == {"folder": Path("data")}


def test_values_are_appended_after_a_map_has_rewound_their_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    scratch = _Scratch()
    scratch.append(np.ones(4, np.uint8))
    scratch._file.seek(0)
    scratch.append(np.zeros(4, np.uint8))
    assert os.fstat(scratch._file.fileno()).st_size == 8
    assert scratch.folder.is_relative_to(tmp_path)


def test_a_printed_command_is_quoted_for_cmd(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert as_command("report", "runs\\a", "my runs") == 'lightning-atlas report runs\\a "my runs"'
