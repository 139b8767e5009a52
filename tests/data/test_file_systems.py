"""Data as it lies on network drives, behind links, on a Mac, and beside a run's results."""

import errno
import os
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.cli import main
from lightning_atlas.data import ImageFolderDataModule, SequenceDataModule, TrajectoryDataModule
from lightning_atlas.data.files import find_files, reading
from lightning_atlas.errors import InputError
from lightning_atlas.methods import KernelContrastive
from tests.tiny import write_heartbeats, write_images


def fitted(kind, path, **options):
    data = kind(path, batch_size=8, **options)
    data.setup("fit")
    return data


def write_signals(folder, names):
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(names):
        np.save(folder / f"{name}.npy", np.random.default_rng(seed).normal(size=(200, 2)))
    return folder


@pytest.mark.parametrize("litter", ["a/@eaDir/0.png", "#recycle", "@Recycle", "wandb/media"])
def test_thumbnails_deleted_files_and_logs_are_no_data(tmp_path, litter):
    write_images(tmp_path, ("a", "wandbild"), 10)
    before = find_files(tmp_path)
    write_images(tmp_path, [litter], 1)
    assert find_files(tmp_path) == before
    assert len(before[1]) == 20


def test_the_results_of_a_command_are_no_data(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, count=20))
    small = ["--trainer.max_steps=2", "--data.batch_size=8", "--data.image_size=8"]
    assert main(["fit", "--config=images.yaml", "--data.path=.", "--run_name=one", *small]) == 0
    assert list(tmp_path.glob("runs/one/figures/*.png"))
    assert fitted(ImageFolderDataModule, ".").source.num_rows == 40


@pytest.mark.parametrize("logger", [True, False])
def test_the_results_of_a_trainer_are_no_data(tmp_path, make_trainer, logger):
    write_heartbeats(tmp_path / "ecg.csv")
    data = SequenceDataModule(tmp_path, batch_size=8, label_columns=["beat_phase"])
    trainer = make_trainer(max_steps=2, logger=logger, callbacks=[KernelPCA(), RunReport()])
    trainer.fit(KernelContrastive(), data)
    assert list(tmp_path.rglob("*.png"))
    assert [name for name in find_files(tmp_path)[1] if name.endswith((".csv", ".png"))] == [
        "ecg.csv"
    ]


def test_names_of_results_are_data_outside_a_run(tmp_path):
    write_images(tmp_path, ["figures"], 1)
    (tmp_path / "metrics.csv").touch()
    (tmp_path / "config.yaml").write_text("trainer: {max_steps: 3}")
    assert find_files(tmp_path)[1] == ["config.yaml", "figures/0.png", "metrics.csv"]


def test_a_link_to_a_lost_folder_is_refused(tmp_path):
    write_images(tmp_path, ["train/a", "train/b"], 10)
    (tmp_path / "test").symlink_to(tmp_path / "purged")
    with pytest.raises(InputError, match="test: it links to something that is missing"):
        fitted(ImageFolderDataModule, tmp_path)
    assert len(find_files(tmp_path / "tr*" / "*" / "*.png")[1]) == 20
    (tmp_path / "test").rename(tmp_path / "README")
    assert fitted(ImageFolderDataModule, tmp_path).source.num_rows == 20


def test_a_link_to_lost_events_is_refused(tmp_path):
    write_heartbeats(tmp_path / "ecg.csv")
    (tmp_path / "ecg_events.tsv").symlink_to(tmp_path / "not_fetched")
    with pytest.raises(InputError, match=r"ecg_events\.tsv: it links to something that is missing"):
        fitted(SequenceDataModule, tmp_path / "ecg.csv")


def test_a_list_of_channels_that_was_not_fetched_is_refused(tmp_path):
    mne = pytest.importorskip("mne")
    values = np.random.default_rng(0).normal(size=(2, 2000)) * 1e-5
    info = mne.create_info(["C3", "Cz"], 100, "eeg")
    mne.io.RawArray(values, info, verbose="error").save(tmp_path / "a_eeg.fif", verbose="error")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 120\n"
    (tmp_path / "a_channels.tsv").write_text(pointer)
    with pytest.raises(InputError, match=r"a_channels\.tsv"):
        fitted(SequenceDataModule, tmp_path / "a_eeg.fif")


def test_too_many_open_files_are_not_called_damage():
    too_many = OSError(errno.EMFILE, os.strerror(errno.EMFILE), "a.fif")
    with pytest.raises(InputError, match=r"a\.fif: Too many open files\.$"), reading("a.fif"):
        raise too_many


@pytest.mark.parametrize(("of_files", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_spelt(tmp_path, of_files, typed):
    def spelt(form):
        return [unicodedata.normalize(form, f"séance{number:02}") for number in range(12)]

    write_signals(tmp_path, spelt(of_files))
    table = pd.DataFrame({"file": spelt(typed), "patient_id": np.arange(12) // 3})
    table.to_csv(tmp_path / "about.csv", index=False)
    budget = fitted(SequenceDataModule, tmp_path / "*.npy").budget()
    assert (budget["held_out"], len(budget["test_recordings"])) == ("people", 3)
    named = {"test": [spelt(typed)[4]]}
    data = fitted(SequenceDataModule, tmp_path / "*.npy", splits=named, split_by="recording")
    assert data.blocks("test")["unit"].tolist() == [4]
    data = fitted(SequenceDataModule, tmp_path / "*.npy", group_by=rf"{spelt(typed)[0][:-2]}\d+")
    assert len(set(data.groups.names)) == 12


def test_images_are_split_alike_however_their_accents_are_spelt(tmp_path):
    def split(form):
        classes = [unicodedata.normalize(form, name) for name in ("café", "thé")]
        data = fitted(ImageFolderDataModule, write_images(tmp_path / form, classes, 20))
        assert all((tmp_path / form / name).exists() for name in data.prediction_batches()[0][1])
        return sorted(data.source.units["name"][data.blocks("test")["unit"]])

    assert split("NFD") == split("NFC")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
@pytest.mark.parametrize("kind", [SequenceDataModule, ImageFolderDataModule, TrajectoryDataModule])
def test_names_that_are_not_utf8_are_read(tmp_path, kind):
    for number, values in enumerate(np.random.default_rng(0).integers(256, size=(12, 64, 2))):
        path = tmp_path / os.fsdecode(b"caf\xe9%d" % number)
        if kind is ImageFolderDataModule:
            Image.fromarray(values.astype(np.uint8)).save(f"{path}.png")
        else:
            np.savez(path, observations=values + 0.5)
    data = kind(path=tmp_path, batch_size=2)
    data.setup("fit")
    assert len(data.source.units) == 12
    assert data.prediction_batches()[0][1][0].startswith("caf\\udce9")
