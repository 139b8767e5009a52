"""`test`, `predict` and `load_run` on a recording at another gain and offset."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from lightning_atlas import load_run
from lightning_atlas.cli import main
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.runs.record_files import load_record
from tests.tiny import FEW_STEPS, write_heartbeats

pytestmark = pytest.mark.usefixtures("unsaved_figures", "strong_penalties")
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
    metrics, own = (load_record(folder / name).metrics for name in ("other", "run"))
    assert not any("refitted" in name for name in own)
    assert metrics["test/whitened_probe/accuracy"] < 0.4
    assert metrics["test/refitted/whitened_probe/accuracy"] > 0.6
    assert "refitted" in capsys.readouterr().out
    assert "refitted/whitened_probe" in (folder / "other" / "report.html").read_text()
    raw = np.loadtxt(folder / "own.csv", delimiter=",", skiprows=1)[-50:, 1:3]
    functions = [load_run(folder / name).eigenfunctions(raw) for name in ("other", "run")]
    np.testing.assert_array_equal(*functions)  # The run's own basis, and not the refit.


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


def test_a_released_runs_basis_is_scored_and_a_new_probe_is_a_refit(tmp_path, monkeypatch):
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
    record = load_record(Path("other"))
    assert record.metrics["test/shift/orthonormality_error"] > 1
    assert "test/spectrum/held_out_mean" in record.metrics
    assert "test/refitted/probe/accuracy" in record.metrics
    assert "test/probe/accuracy" not in record.metrics
    assert Path("run/eigenbasis.pt").read_bytes() == (OLD / "run/eigenbasis.pt").read_bytes()
