"""`test`, `predict` and `load_run` on a recording at another gain and offset."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from lightning_atlas.reporting.summary import read_summary

from lightning_atlas import load_run
from lightning_atlas.cli import main
from lightning_atlas.errors import AtlasWarning
from tests.tiny import FEW_STEPS, write_heartbeats

OLD = Path(__file__).parents[1] / "formats" / "format_1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shift")
    table = np.loadtxt(write_heartbeats(folder / "own.csv", 1500), delimiter=",", skiprows=1)
    table[:, 1:3] = 2 * table[:, 1:3] + 5
    np.savetxt(
        folder / "gain.csv", table, "%g", ",", header="time_s,MLII,V5,beat_phase", comments=""
    )
    flags = [f"--data.path={folder / 'own.csv'}", "--data.label_columns=[beat_phase]"]
    flags += ["--data.window=8", "--data.batch_size=32", f"--trainer.default_root_dir={folder}"]
    assert main(["fit", "--config=sequence.yaml", *flags, *FEW_STEPS, "--run_name=run"]) == 0
    return folder


def test_the_saved_and_the_refitted_scores_are_told_apart(folder, capsys):
    flags = [f"--ckpt_path={folder}/run/checkpoints/last.ckpt", f"--data.path={folder}/gain.csv"]
    assert main(["test", *flags, "--run_name=other"]) == 0
    metrics, own = (read_summary(folder / name)["metrics"] for name in ("other", "run"))
    assert not any("transfer" in name for name in own)
    assert metrics["test/transfer/whitened_probe/accuracy"] < 0.4
    assert metrics["test/whitened_probe/accuracy"] > 0.6
    table = capsys.readouterr().out.partition("Trained on")[0]
    lines = {line.split()[0]: line for line in table.splitlines() if line}
    assert lines["whitened_probe/accuracy"].endswith("refitted")
    for name in ("transfer/whitened_probe/accuracy", "transfer/spectrum/held_out_mean"):
        assert lines[name].endswith("as saved")
    page = (folder / "other" / "report.html").read_text()
    assert "As saved. A linear probe on whitened" in page
    assert "Refitted. A linear probe on whitened" in page


def test_far_inputs_are_warned_of_and_familiar_ones_are_not(folder, capsys):
    flags = [f"--ckpt_path={folder}/run/checkpoints/last.ckpt", f"--output={folder}/out.npz"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert main(["predict", *flags, f"--data.path={folder}/gain.csv"]) == 0
    assert "far from the training data" in capsys.readouterr().err + str(
        [w.message for w in caught]
    )

    run = load_run(folder / "run")
    held_out = np.loadtxt(folder / "own.csv", delimiter=",", skiprows=1)[-250:, 1:3]
    for far in (held_out + 2, held_out / 20):
        with pytest.warns(AtlasWarning, match="far from the training data"):
            run.eigenfunctions(far)
    with warnings.catch_warnings(action="error", category=AtlasWarning):
        for piece in (held_out, held_out[:12], held_out[40:60]):
            assert len(run.transform(piece)) == len(piece) - 7


def test_a_released_run_has_its_basis_scored_and_says_that_it_has_no_probe(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(OLD, tmp_path / "old"))
    signal = np.load("signal.npy")
    table = np.column_stack([5 * signal + 3, signal[:, 0] > np.median(signal[:, 0])])
    np.savetxt("gain.csv", table, "%g", ",", header="column_0,column_1,state", comments="")
    flags = ["--ckpt_path=run/checkpoints/last.ckpt", "--data.path=gain.csv", "--run_name=other"]
    flags += [
        "--data.label_columns=[state]",
        "--trainer.callbacks+=lightning_atlas.callbacks.LinearProbe",
    ]
    assert main(["test", *flags, "--trainer.callbacks.max_epochs=1"]) == 0
    summary = read_summary(Path("other"))
    assert summary["metrics"]["test/shift/orthonormality_error"] > 1
    assert "test/transfer/spectrum/held_out_mean" in summary["metrics"]
    assert sum("The training run saved no probe" in text for text in summary["warnings"]) == 1
    assert Path("run/eigenbasis.pt").read_bytes() == (OLD / "run/eigenbasis.pt").read_bytes()


def test_without_a_sample_the_basis_tells_far_inputs(folder, tmp_path):
    no_sample = shutil.ignore_patterns("training_sample.pt")
    run = load_run(shutil.copytree(folder / "run", tmp_path / "run", ignore=no_sample))
    held_out = np.loadtxt(folder / "own.csv", delimiter=",", skiprows=1)[-250:, 1:3]
    with warnings.catch_warnings(action="error", category=AtlasWarning):
        run.transform(held_out)
    with pytest.warns(AtlasWarning, match="by their eigenfunctions"):
        run.transform(10 * held_out + 10)
