"""Files that an earlier release wrote, read by this one. See README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_atlas import methods
from lightning_atlas.callbacks import Eigenbasis
from lightning_atlas.cli import main
from lightning_atlas.data.cache import cached
from lightning_atlas.data.mnist import pixel_spectrum
from lightning_atlas.errors import InputError
from lightning_atlas.runs.record_files import load_record
from tests.runs.runs import rows, summary

SAMPLES = Path(__file__).with_name("format_1")
CHECKPOINT = "run/checkpoints/last.ckpt"
WEIGHTS = json.loads((SAMPLES / "weights.json").read_text())


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    return Path()


def test_a_stored_run_trains_on_to_the_losses_that_its_own_release_reached(samples):
    flags = ["--ckpt_path", CHECKPOINT, "--trainer.max_steps", "8", "--run_name", "longer"]
    assert main(["fit", *flags]) == 0
    old, new = summary(samples / "run"), summary(samples / "longer")
    losses = [new["metrics"][f"{split}/loss"] for split in ("train", "val", "test")]
    assert losses == pytest.approx([-2.6232, -1.9981, -2.3852], abs=1e-3)
    logged = [row for row in rows(samples / "run") if row[0] is not None]
    assert rows(samples / "longer")[: len(logged)] == logged
    # What users' programs read from a summary is still there.
    assert old["metrics"].keys() <= new["metrics"].keys()
    for name, value in old.items():
        assert type(new[name]) is type(value)
        assert not isinstance(value, dict) or value.keys() <= new[name].keys()


def test_a_stored_checkpoint_predicts_what_it_did(samples):
    assert main(["predict", "--ckpt_path", CHECKPOINT, "--output", "again.npz"]) == 0
    with np.load("predictions.npz") as old, np.load("again.npz") as new:
        assert set(old) == {"format", "embeddings", "eigenfunctions", "names", "rows"}
        for name, array in old.items():
            assert new[name].dtype == array.dtype
            if array.dtype.kind == "f":
                np.testing.assert_allclose(new[name], array, atol=1e-4)
            else:
                np.testing.assert_array_equal(new[name], array)


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_a_stored_checkpoint_and_its_basis_load_in_python():
    model = methods.SpIN.load_from_checkpoint(SAMPLES / CHECKPOINT, weights_only=True)
    basis = Eigenbasis.load(SAMPLES / "run" / "eigenbasis.pt", model)
    metrics = load_record(SAMPLES / "run").metrics
    expected = [metrics[f"test/spectrum/eigenvalue_0{index}"] for index in (1, 2, 3)]
    assert basis.eigenvalues.tolist() == pytest.approx(expected)


def test_a_stored_run_is_reported(samples, capsys):
    assert main(["report", "run"]) == 0
    mean = summary(samples / "run")["metrics"]["test/spectrum/held_out_mean"]
    assert f"{mean:.3f}" in capsys.readouterr().out


def test_a_summary_from_a_later_release_is_refused_by_name(samples):
    path = samples / "run" / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 9}))
    with pytest.raises(InputError, match=r"summary\.json has format 9"):
        load_record(path.parent)


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_keep_their_names_and_shapes(name):
    model = getattr(methods, name)(**WEIGHTS[name]["arguments"])
    shapes = {key: "x".join(map(str, own.shape)) for key, own in model.state_dict().items()}
    assert shapes == WEIGHTS[name]["shapes"]


def test_a_stored_reference_spectrum_is_not_computed_again(samples, monkeypatch):
    monkeypatch.delattr(pixel_spectrum, "compute_spectrum")
    spectrum = pixel_spectrum.cached_spectrum(torch.ones(8, 6) / 6, 2, samples, "sample")
    assert spectrum.eigenvalues[:3].tolist() == pytest.approx([1, 0.6717, 0.5619], abs=1e-4)
    assert spectrum.coefficients.shape == (8, 6)


def test_stored_decoded_images_are_read(samples):
    files = "f2e8041fe477f7a446108c7cf3d60e4df43ae34533298b19ecd5194613365b34"
    pixels = cached([samples / "cifar10-decoded.pt"], pytest.fail, files=files)["pixels"]
    assert pixels.shape == (2, 3, 32, 32)
    assert pixels[:, :, 9, 9].tolist() == [[0, 100, 200], [1, 100, 200]]


def test_stored_edges_give_the_features_that_they_did():
    model = methods.EdgePrediction.load_from_checkpoint(SAMPLES / "edges.ckpt", weights_only=True)
    frames = (torch.arange(40).view(2, 1, 4, 5) ** 2 % 7 * 40).byte()
    found = [own.cpu()(frames).flatten().tolist() for own in (model, model.untrained_copy())]
    assert found[0] == pytest.approx([0.796, -0.448, -2.342, -0.309], abs=1e-3)
    assert found[1] == pytest.approx([0.763, -0.462, -2.296, -0.313], abs=1e-3)
