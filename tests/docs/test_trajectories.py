"""The pages on trajectories run as written, on a few frames."""

import json
from pathlib import Path

import numpy as np
import pytest

from lightning_atlas.cli import main
from lightning_atlas.data import TrajectoryDataModule
from tests import tiny
from tests.docs.examples import checks, run

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
FEW_FRAMES = {"steps": 112, "num_workers": 0, "data_dir": "cache"}


@checks("reference/trajectories.md")
def test_the_reference(name, monkeypatch):
    original = TrajectoryDataModule.__init__
    monkeypatch.setattr(
        TrajectoryDataModule,
        "__init__",
        lambda self, **given: original(self, **given, **FEW_FRAMES, batch_size=8),
    )
    page = run(name)
    assert page["anchor"].shape == (8, 3, 64, 64)
    assert page["names"] == ["cos_angle", "sin_angle", "velocity"]
    assert page["given"].labelled_batches("test")[0][0].shape == (100, 6, 64, 64)
    assert page["pump"]([0, 0, 1])[0] != 1


@checks("guides/observation-wrapper.md")
def test_the_wrapper_equals_predict(name, capsys):
    flags = [f"--data.{key}={value}" for key, value in (FEW_FRAMES | {"batch_size": 8}).items()]
    fit = ["fit", "--config=trajectories.yaml", "--data.env=Pendulum-v1", "--run_name=pendulum"]
    assert not main([*fit, *flags, *tiny.FEW_STEPS])
    assert "whitened_probe/r2" in capsys.readouterr().out
    metrics = json.loads(Path("runs/pendulum/summary.json").read_text())["metrics"]
    assert "test/whitened_probe/r2/velocity" in metrics
    assert "test/untrained/whitened_probe/r2/cos_angle" in metrics

    env = run(name)["env"]
    features, frames = [env.reset(seed=1)[0]], [env.render()]
    for _ in range(5):
        features.append(env.step(env.action_space.sample())[0])
        frames.append(env.render())
    assert features[-1] in env.observation_space
    np.savez("episode.npz", observations=frames)
    checkpoint = "--ckpt_path=runs/pendulum/checkpoints/last.ckpt"
    assert not main(["predict", checkpoint, "--data.env=null", "--data.path=episode.npz"])
    np.testing.assert_allclose(features, np.load("predictions.npz")["embeddings"], atol=1e-5)


@checks("guides/write-a-datamodule.md")
def test_a_datamodule_of_ones_own(name, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    assert run(name)["scores"]["test/whitened_probe/r2"] > 0.95
