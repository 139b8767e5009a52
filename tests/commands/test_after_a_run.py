"""Commands that follow a run: none misnames a refit, scores nothing or replaces a file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_atlas.cli import main
from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.runs.observed import stage_of
from lightning_atlas.runs.record_files import load_record
from lightning_atlas.storage import run_folder_of

pytestmark = pytest.mark.usefixtures("unsaved_figures", "strong_penalties")
FIT = ["fit", "--config=sequence.yaml", "--data.label_columns=[state]", "--data.window=8"]
FIT += ["--data.batch_size=32", "--trainer.max_steps=2", "--trainer.limit_val_batches=1"]
FIT += ["--trainer.callbacks=[{class_path: LinearProbe}, {class_path: FeatureMonitor}]"]
FIT += ["--trainer.callbacks.LinearProbe.protocols=[converged]", "--model.encoder.widths=[16]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for turn, name in enumerate(("own.csv", "turned.csv")):
        states = np.arange(1200) // 30 % 3
        table = np.column_stack([3 * np.eye(3)[states] + rng.normal(size=(1200, 3)), states])
        table[:, 3] = (states + turn) % 3
        np.savetxt(folder / name, table, "%g", ",", header="a,b,c,state", comments="")
    flags = [f"--data.path={folder / 'own.csv'}", f"--trainer.default_root_dir={folder}"]
    assert main([*FIT, *flags, "--trainer.limit_test_batches=1", "--run_name=run"]) == 0
    return folder


def after(folder, command, *flags):
    return main([command, f"--ckpt_path={folder}/run/checkpoints/last.ckpt", *flags])


def test_a_link_to_a_checkpoint_leads_to_its_run(folder, tmp_path):
    (link := tmp_path / "best.ckpt").symlink_to(folder / "run/checkpoints/last.ckpt")
    flags = [f"--data.path={folder}/turned.csv", "--run_name=linked"]
    assert main(["test", f"--ckpt_path={link}", *flags]) == 0
    metrics = load_record(folder / "linked").metrics
    assert metrics["test/probe/accuracy"] < 0.2 < metrics["test/refitted/probe/accuracy"]


def test_a_run_whose_checkpoint_is_a_link_keeps_its_own_folder(folder, tmp_path):
    copy = shutil.copytree(folder / "run", tmp_path / "copy", copy_function=os.symlink)
    assert run_folder_of(copy / "checkpoints/last.ckpt") == copy


def test_a_checkpoint_may_lie_below_files_that_cannot_be_read(tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError

    (tmp_path / "config.yaml").touch()
    (loop := tmp_path / "loop.ckpt").symlink_to(loop)
    assert run_folder_of(loop) == tmp_path.parent
    monkeypatch.setattr(Path, "read_bytes", refuse)
    assert run_folder_of(tmp_path / "mine/last.ckpt") == tmp_path


def test_neighbours_from_other_data_are_named_as_a_refit(folder):
    assert after(folder, "test", f"--data.path={folder}/turned.csv", "--run_name=other") == 0
    metrics = load_record(folder / "other").metrics
    assert metrics["test/probe/accuracy"] < 0.2 < metrics["test/refitted/knn/accuracy"]
    assert "test/knn/accuracy" not in metrics
    assert "test/knn/accuracy" in load_record(folder / "run").metrics


def test_neighbours_from_the_probes_own_rows_are_no_refit(folder):
    assert after(folder, "test", "--data.lag=12", "--run_name=lag") == 0
    assert {"test/probe/accuracy", "test/knn/accuracy"} <= set(load_record(folder / "lag").metrics)


def test_a_fit_with_no_step_left_for_other_data_is_refused(folder, capsys):
    assert after(folder, "fit", f"--data.path={folder}/turned.csv", "--run_name=idle") == 2
    assert "no step left" in capsys.readouterr().err
    assert not (folder / "idle" / "checkpoints").exists()


def test_a_smaller_sample_for_the_probe_is_the_same_data(folder):
    assert after(folder, "test", "--data.max_probe_windows=100", "--run_name=few") == 0
    record = load_record(folder / "few")
    assert record.trained_on is None
    assert record.scores()["probe/accuracy"].baseline is not None


def test_a_test_of_no_batches_is_refused(folder):
    assert after(folder, "test", "--trainer.limit_test_batches=0") == 2


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "report.html"])
def test_a_users_own_file_is_kept(folder, name):
    own = folder / Path(name).stem / name
    own.parent.mkdir()
    own.write_text("checkpoint_every_seconds: 60")
    assert after(folder, "test", f"--run_name={own.parent.name}") == 2
    assert own.read_text() == "checkpoint_every_seconds: 60"


def test_labels_that_are_added_after_pretraining_make_no_other_data(folder):
    table = pd.read_csv(folder / "own.csv")
    table.assign(state=table["state"].map("s{}".format)).to_csv(folder / "text.csv", index=False)
    flags = [f"--data.path={folder}/text.csv", f"--trainer.default_root_dir={folder}"]
    assert main([*FIT, *flags, "--data.label_columns=[]", "--run_name=bare"]) == 0
    test = ["test", f"--ckpt_path={folder}/bare/checkpoints/last.ckpt", FIT[2]]
    assert main([*test, "--run_name=labelled"]) == 0
    record = load_record(folder / "labelled")
    assert (record.trained_on, record.warnings) == (None, [])
    assert record.metrics["test/probe/accuracy"] > 0.6
    assert not any("refitted" in name for name in record.metrics)
    assert main([*test, "--data.split_by=time", "--data.val_fraction=0.2", "--run_name=cut"]) == 0
    assert "val_fraction" in load_record(folder / "cut").trained_on


def test_a_mistyped_checkpoint_is_named(folder, capsys):
    assert main(["test", f"--ckpt_path={folder}/rnu/checkpoints/last.ckpt"]) == 2
    assert "There is no checkpoint" in capsys.readouterr().err


def test_images_that_are_sorted_into_classes_after_pretraining_are_no_other_data(tmp_path):
    def stage():
        (data := ImageFolderDataModule(tmp_path, 8, 4, num_workers=0)).setup("fit")
        return stage_of({}, data)

    for n, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{n}.png")
    bare = stage()
    for n in range(60):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        (tmp_path / f"{n}.png").rename(tmp_path / "ab"[n % 2] / f"{n}.png")
    assert bare.other_data(stage()) is None
