"""The files in `format_2/`, read by this release. See README.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_atlas import load_run
from lightning_atlas.callbacks import RunReport
from lightning_atlas.cli import main
from lightning_atlas.data import SequenceDataModule, TrajectoryDataModule
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.episodes.rollout import Rollout
from lightning_atlas.data.trajectories.played import notes_of
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.methods import SpIN
from lightning_atlas.networks.encoders import MLP
from lightning_atlas.runs.record_files import load_record

SAMPLES = Path(__file__).with_name("format_2")


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_a_stored_run_scales_each_new_recording_and_notices_far_ones():
    run, predicted = load_run(SAMPLES / "run"), np.load(SAMPLES / "predictions.npz")
    others = SAMPLES / "others.csv"
    np.testing.assert_allclose(run.transform(others), predicted["embeddings"], atol=1e-5)
    np.testing.assert_allclose(run.eigenfunctions(others), predicted["eigenfunctions"], atol=1e-4)
    with pytest.warns(AtlasWarning, match="far from the training data.*roughness"):
        run.transform(np.eye(2).repeat(250, 0))  # It never moves within a window.


def test_a_stored_checkpoint_brings_its_scaling_without_ckpt_path(make_trainer):
    signal, path = np.load(SAMPLES.with_name("format_1") / "signal.npy"), SAMPLES / "python"
    model = SpIN.load_from_checkpoint(*path.glob("checkpoints/*"), encoder=MLP(12, [6]))
    data = SequenceDataModule.from_arrays(signal / 3, window=6, stride=3, clip=1.0)
    found = torch.cat(make_trainer().predict(model, data))
    np.testing.assert_allclose(found, load_run(path).transform(signal / 3), atol=1e-5)


def test_stored_probes_and_their_controls_score_other_data_as_they_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    flags = "--ckpt_path run/checkpoints/last.ckpt --data.path others.csv --run_name other"
    assert main(["test", *flags.split()]) == 0
    metrics = load_record(Path("other")).metrics
    found = [metrics[f"test/{who}whitened_probe/auc"] for who in ("", "untrained/")]
    assert found == pytest.approx([0.8496, 0.6667], abs=1e-3)


def test_a_stored_run_knows_its_training_data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    flags = "--ckpt_path run/checkpoints/last.ckpt --trainer.callbacks []"
    assert main(["test", *flags.split(), "--run_name=again"]) == 0
    assert load_record(Path("again")).trained_on is None


def test_a_stored_summary_of_other_data_says_where_its_scores_come_from():
    record = load_record(SAMPLES / "scored")
    assert (record.trained_on, record.scored_on.data) == ("subjects.csv", "others.csv")
    refitted, saved = (record.scores()[f"{k}whitened_probe/auc"] for k in ("", "transfer/"))
    assert (refitted.origin, saved.origin) == ("refitted", "as saved")
    assert (saved.value, saved.control) == pytest.approx((0.8496, 0.6667), abs=1e-3)


def test_a_stored_run_from_python_opens_and_trains_on(make_trainer, tmp_path):
    signal = np.load(SAMPLES.with_name("format_1") / "signal.npy")
    run = load_run(SAMPLES / "python")
    assert run.transform(signal)[0, :3] == pytest.approx([0.14329, -0.08866, -0.03380], abs=1e-4)
    assert load_record(SAMPLES / "python").scores()["loss"].value == pytest.approx(-1.3969, 1e-4)

    data = SequenceDataModule.from_arrays(signal, window=6, stride=3, clip=1.0, batch_size=8)
    trainer = make_trainer(max_steps=3, limit_val_batches=0, callbacks=RunReport())
    (path,) = SAMPLES.glob("python/checkpoints/*")
    trainer.fit(SpIN(MLP(12, [6]), num_eigenfunctions=3), data, ckpt_path=path)
    record = load_record(tmp_path)
    assert (record.seed, record.budget.steps, record.trained_on) == (1, 3, None)
    assert list(record.curves["train/loss"]) == [1, 2, 3]


def test_stored_frames_of_an_environment_agree_with_their_labels():
    frames = Frames([Rollout(SAMPLES / "pendulum.rollout", {})], (3,), np.float32)
    (notes,) = notes_of(frames)
    state = [notes[f"state/{name}"] for name in ("cos_angle", "sin_angle", "velocity")]
    np.testing.assert_allclose(frames.read(np.arange(12)).T, state, atol=1e-6)
    assert notes["reward"][0] == pytest.approx(-0.8668, abs=1e-4)


def test_a_stored_preparation_of_trajectories_is_applied():
    data = TrajectoryDataModule(observation="vectors", frame_stack=2)
    data.load_state_dict(torch.load(SAMPLES / "pendulum-state.pt", weights_only=True))
    (stacks,) = data.raw_batches(np.float32([[1, 0, 2], [0, 1, -2]]))
    expected = [0.6319, 0.6974, 1.2416, -0.8376, 2.2607, -0.7070]
    assert stacks[1].tolist() == pytest.approx(expected, abs=1e-4)
