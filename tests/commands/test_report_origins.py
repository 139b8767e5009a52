"""Which model a row is. Each case is tried on real runs."""

import csv
import io
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import seed_everything

from lightning_atlas.callbacks import RunReport, run_report
from lightning_atlas.cli import main
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.reporting.report import write_report
from lightning_atlas.runs.record_files import load_record, save_record
from tests.callbacks.test_run_report import Classifier, Rooted
from tests.reporting.stored_runs import Page

pytestmark = pytest.mark.filterwarnings("always::lightning_atlas.errors.AtlasWarning")
RECIPE = {
    "seed_everything": 0,
    "trainer": {
        "accelerator": "cpu",
        "max_steps": 4,
        "limit_val_batches": 1,
        "limit_test_batches": 1,
        "enable_progress_bar": False,
        "default_root_dir": "runs",
        "callbacks": [
            {
                "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
                "init_args": {"every_n_train_steps": 2, "save_top_k": -1, "filename": "{step}"},
            }
        ],
    },
    "model": {
        "class_path": "lightning_atlas.methods.VICReg",
        "init_args": {"learning_rate": 0.001},
    },
    "data": {
        "class_path": "lightning_atlas.data.SequenceDataModule",
        "init_args": {"path": "a.npy", "window": 2, "batch_size": 8},
    },
}
A = "--ckpt_path runs/a/checkpoints/last.ckpt"
COMMANDS = {
    "a": "fit --config tiny.yaml",
    "a1": "fit --config tiny.yaml --seed_everything 1",
    "b": "fit --config tiny.yaml --data.path b.npy",
    "a_again": f"test {A} --seed_everything 1",
    "a_on_b": f"test {A} --data.path b.npy --seed_everything 2",
    "a_validated": f"validate {A}",
    "a_halfway": "test --ckpt_path runs/a/checkpoints/step=2.ckpt",
    "untrained": "test --config tiny.yaml --seed_everything 3",
    "a_then_b": f"fit {A} --data.path b.npy --trainer.max_steps 6",
    "a_then_b_on_b": "test --ckpt_path runs/a_then_b/checkpoints/last.ckpt --seed_everything 4",
    "a_slower": "fit --ckpt_path runs/a/checkpoints/step=2.ckpt --model.learning_rate 0.5",
    "fast": "fit --config tiny.yaml --model.learning_rate 0.5 --seed_everything 5",
    "fast_by_recipe": "test --config tiny.yaml --ckpt_path runs/fast/checkpoints/last.ckpt",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    budget = SequenceDataModule.budget
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_report, "write_report", lambda *_: [])
        patch.setattr(
            SequenceDataModule,
            "budget",
            lambda data: {"fingerprint": data.path.stem} | budget(data),
        )
        for seed, name in enumerate("ab"):
            np.save(name, np.random.default_rng(seed).normal(size=(400, 2)))
        Path("tiny.yaml").write_text(yaml.safe_dump(RECIPE))
        for name, command in COMMANDS.items():
            saver = [f"--trainer.callbacks.dirpath=runs/{name}/checkpoints"]
            assert main([*command.split(), *saver, "--run_name", name]) == 0
    return folder / "runs"


@pytest.fixture
def report(made, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(made, "runs", ignore=shutil.ignore_patterns("*.ckpt"))

    def rows(names, export="--csv"):
        capsys.readouterr()
        assert main(["report", *(f"runs/{name}" for name in names.split()), export, "-"]) == 0
        printed = capsys.readouterr()
        rows.warnings = printed.err
        return list(csv.DictReader(io.StringIO(printed.out)))

    return rows


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a a1", {("a.npy", "", "0 1")}),
        ("a a_again", {("a.npy", "", "0")}),
        ("a1 a_again", {("a.npy", "", "0 1")}),
        ("b a_on_b", {("b.npy", "", "0"), ("b.npy", "trained_on=a.npy", "0")}),
        ("a1 a_validated", {("a.npy", "", "1"), ("a.npy", "", "0")}),
        ("a1 a_halfway", {("a.npy", "", "1"), ("a.npy", "step=2", "0")}),
        ("a untrained", {("a.npy", "", "0"), ("a.npy", "step=0", "3")}),
        (
            "a_then_b a_then_b_on_b",
            {("b.npy", "trainer.max_steps=6 trained_on=a.npy until step 4, then b.npy", "0")},
        ),
        (
            "fast a_slower",
            {
                ("a.npy", "model.learning_rate=0.5", "5"),
                ("a.npy", "model.learning_rate=0.5 until_step_2=(model.learning_rate=0.001)", "0"),
            },
        ),
        ("a fast_by_recipe", {("a.npy", "", "0"), ("a.npy", "model.learning_rate=0.5", "5")}),
    ],
)
def test_a_row_is_a_kind_of_model(report, names, expected):
    rows = report(names)
    assert len(rows) == len(expected)
    for row in rows:  # The flag that says where checkpoints go is no part of the case.
        words = [word for word in row["overrides"].split() if "dirpath" not in word]
        assert (row["data"], " ".join(words), row["seeds"]) in expected


def test_the_digest_is_equal_just_where_the_weights_are(made):
    def weights(name):
        path = yaml.safe_load((made / name / "config.yaml").read_text()).get("ckpt_path")
        path = made.parent / path if path else made / name / "checkpoints/last.ckpt"
        return torch.cat([w.flatten() for w in torch.load(path)["state_dict"].values()])

    for name in set(COMMANDS) - {"untrained"}:
        is_same = load_record(made / name).weights == load_record(made / "a").weights
        assert is_same == torch.equal(weights(name), weights("a")), name


def test_a_model_counts_once_with_the_score_of_its_own_seed(report):
    shutil.copytree("runs/a", "runs/copy")
    (row,) = report("a copy a_again")
    assert (row["runs"], row["loss_std"]) == ("1", "")
    assert float(row["loss_mean"]) == load_record(Path("runs/a")).metrics["test/loss"]
    assert "a_again" in report.warnings
    rows = report("a a_again", "--runs-csv")
    assert [(row["seed"], row["scoring_seed"]) for row in rows] == [("0", "0"), ("0", "1")]


def test_a_transferred_model_says_so_and_replaces_no_row(report):
    for name in ("b", "a_on_b"):
        folder = shutil.copytree(f"runs/{name}", Path(name, "run"))
        assert main(["report", name, "--runs-csv", "all.csv", "--keep-rows"]) == 0
    assert len(Path("all.csv").read_text().splitlines()) == 3
    text = " ".join(closing_table(load_record(folder)).split())
    assert "Trained on a.npy. Scored on b.npy." in text
    assert "training seed 0, scoring seed 2" in text
    write_report(load_record(folder), folder)
    assert "Trained on a.npy. Scored on b.npy." in Page(folder / "report.html").text


@pytest.mark.parametrize("settings", [{}, {"data.lag": "3"}])
def test_other_contents_at_one_path_are_other_data(report, settings):
    record = load_record(Path("runs/a1"))
    for stage in (record.scored_on, *record.training.stages):
        stage.fingerprint = "changed"
        stage.settings |= settings
    save_record(record, Path("runs/a1"))
    first, second = report("a a1")
    assert {first["seeds"], second["seeds"]} == {"0", "1"}
    assert "a.npy (contents changed)" in (first["data"], second["data"])


def test_a_table_of_runs_loses_no_namesake_and_repeats_no_run(report):
    """Your own Trainer calls every first run `version_0`, and nothing is typed for it."""
    for name in ("a", "fast"):
        record = load_record(shutil.copytree(f"runs/{name}", Path(name, "version_0")))
        record.overrides, record.seed = [], 0
        save_record(record, Path(name, "version_0"))
    for folders in (["a"], ["fast"], ["a", "fast"]):
        assert main(["report", *folders, "--runs-csv", "all.csv", "--keep-rows"]) == 0
    rows = csv.DictReader(Path("all.csv").read_text().splitlines())
    rates = [row["overrides"] for row in rows]
    assert rates == ["model.learning_rate=0.001", "model.learning_rate=0.5"]


def test_a_table_of_runs_keeps_two_tests_of_one_model_under_one_name(report):
    for seconds, overrides in enumerate([[], ["trainer.precision=bf16-mixed"]]):
        record = load_record(folder := shutil.copytree("runs/a", Path(str(seconds), "scored")))
        record.overrides, record.budget.seconds = overrides, seconds
        save_record(record, folder)
        assert main(["report", str(folder), "--runs-csv", "all.csv", "--keep-rows"]) == 0
    assert len(Path("all.csv").read_text().splitlines()) == 3


def test_a_report_on_other_data_draws_no_curves_of_the_training_data(report):
    for name, has_curves in (("a_again", True), ("a_on_b", False)):
        record = load_record(folder := Path("runs", name))
        assert record.curves
        write_report(record, folder)
        assert (folder / "figures" / "curve_loss.png").exists() == has_curves


def test_the_same_contents_at_another_path_are_the_same_data(report):
    record = load_record(Path("runs/a1"))
    for stage in (record.scored_on, *record.training.stages):
        stage.data = stage.settings["data.path"] = "/elsewhere/a.npy"
    save_record(record, Path("runs/a1"))
    (row,) = report("a a1")
    assert (row["data"], row["runs"]) == ("a.npy", "2")
    transferred = load_record(shutil.copytree("runs/a_on_b", Path("runs/again")))
    transferred.training.seed, transferred.weights = 7, "other"
    transferred.training.stages[-1].data = "/elsewhere/a.npy"
    save_record(transferred, Path("runs/again"))
    assert [row["runs"] for row in report("a_on_b again")] == ["2"]


def test_python_runs_know_their_model_too(make_trainer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run_report, "write_report", lambda *_: [])

    def trainer(name):
        return make_trainer(max_steps=2, callbacks=RunReport(), default_root_dir=tmp_path / name)

    seed_everything(0, verbose=False)
    model, first = Classifier(), trainer("a")
    first.fit(model, Rooted("a"))
    first.test(model, Rooted("a"), verbose=False)
    first.save_checkpoint(path := tmp_path / "a.ckpt")
    trainer("on_b").test(Classifier(), Rooted("b"), ckpt_path=path, verbose=False)
    for seed in (1, 2):  # Loaded by hand, so its training is unknown.
        seed_everything(seed, verbose=False)
        trainer(f"loaded{seed}").test(model, Rooted("a"), verbose=False)
    capsys.readouterr()
    assert main(["report", str(tmp_path), "--csv", "-"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["overrides"].partition("=")[0], row["runs"]) for row in rows] == [
        *(("", "1"), ("trained_on", "1"), ("weights", "1"))
    ]
