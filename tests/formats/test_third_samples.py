"""The files in `format_3/`, read by this release. See README.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_atlas import load_run
from lightning_atlas.callbacks import FeatureMonitor, RunReport
from lightning_atlas.cli import main
from lightning_atlas.data import ImageFolderDataModule, TrajectoryDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.results import STARTING_WEIGHTS
from lightning_atlas.runs.record_files import load_record
from tests.formats.own_module import Own, labelled

SAMPLES, TABLES = (Path(__file__).with_name(f"format_{number}") for number in (3, 2))
TEST = "test --ckpt_path run/checkpoints/last.ckpt --run_name again"


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])
    for table in ("subjects.csv", "others.csv"):
        shutil.copy(TABLES / table, table)


def test_a_stored_summary_has_its_scores_and_warnings():
    record = load_record(SAMPLES / "run")
    auc = record.scores()["whitened_probe/auc"]
    assert (auc.value, auc.control) == pytest.approx((0.899, 0.837), abs=1e-3)
    assert (auc.higher_is_better, auc.difference.unit) == (True, "groups")
    assert record.measurements["LinearProbe"].control == STARTING_WEIGHTS
    assert (record.budget.steps, record.training_seed, record.trained_on) == (4, 0, None)
    assert any("Only 45 pairs" in message for message in record.warnings)


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_a_stored_run_predicts_what_it_did_and_notices_far_inputs():
    run, predicted = load_run(SAMPLES / "run"), np.load(SAMPLES / "predictions.npz")
    others = TABLES / "others.csv"
    np.testing.assert_allclose(run.transform(others), predicted["embeddings"], atol=1e-5)
    np.testing.assert_allclose(run.eigenfunctions(others), predicted["eigenfunctions"], atol=1e-4)
    with pytest.warns(AtlasWarning, match="far from the training data"):
        run.transform(np.eye(2).repeat(250, 0))


@pytest.mark.usefixtures("samples")
def test_stored_probes_and_their_controls_score_other_data_as_they_did():
    assert main([*TEST.split(), "--data.path=others.csv"]) == 0
    record = load_record(Path("again"))
    auc = record.scores()["whitened_probe/auc"]
    assert (auc.value, auc.control) == pytest.approx((0.946, 0.870), abs=1e-3)
    assert (auc.origin, record.trained_on) == ("as saved", "subjects.csv")


@pytest.mark.usefixtures("samples")
def test_a_stored_history_keeps_its_training_subject_out_of_the_test():
    before = load_record(Path("run")).data
    splits = f"--data.splits={{test: {before['train_groups']}, val: {before['val_groups']}}}"
    assert main([*TEST.split(), splits, "--trainer.callbacks=[]"]) == 0
    assert load_record(Path("again")).data["test_groups"] == before["test_groups"]


@pytest.mark.usefixtures("samples")
def test_a_stored_run_from_python_has_its_starting_weights_and_takes_its_test(make_trainer):
    monitor = FeatureMonitor(train_loader=labelled(), val_loader=labelled(), test_loader=labelled())
    trainer = make_trainer(default_root_dir="python", callbacks=[monitor, RunReport()])
    (path,) = Path("python/checkpoints").iterdir()
    trainer.test(Own(), labelled(), ckpt_path=path, verbose=False)
    record = load_record(Path("python"))
    for split in ("val", "test"):
        rank = record.scores(split)["effective_rank"]
        assert (rank.value, rank.control) == pytest.approx((2.359, 2.711), abs=1e-3)


def test_a_stored_preparation_of_trajectories_is_applied():
    data = TrajectoryDataModule(observation="vectors", frame_stack=2)
    data.load_state_dict(torch.load(SAMPLES / "pendulum-state.pt", weights_only=True))
    (stacks,) = data.raw_batches(np.float32([[1, 0, 2], [0, 1, -2]]))
    expected = [0.8316, 0.0693, 0.4923, -0.4162, 0.9267, -0.2704]
    assert stacks[1].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_stored_range_of_images_is_applied():
    data = ImageFolderDataModule("scans.npz", image_size=8)
    data.load_state_dict(torch.load(SAMPLES / "scans-state.pt", weights_only=True))
    (images,) = data.raw_batches(np.full((1, 8, 8), 1000, np.uint16))
    assert images.unique().tolist() == [round(1000 / 4095 * 255)]
