"""RunReport under a user's Trainer, with a module that is not ours."""

import csv
import json
import os
import warnings
from argparse import Namespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_atlas import load_run
from lightning_atlas.callbacks import AtlasMonitor, KernelPCA, LinearProbe, RunReport, run_report
from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import warn
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.reporting.figures.saving import save_figure
from lightning_atlas.reporting.style import new_figure
from lightning_atlas.runs.folder import results_folder
from lightning_atlas.runs.record_files import load_record
from lightning_atlas.runs.resume import Origin
from tests.callbacks.strangers import Labelled, Stranger, TwoCharts, loaders, pairs, samples
from tests.callbacks.test_under_pytorch_lightning import Old
from tests.distributed.test_callbacks import trainer_here
from tests.reporting.stored_runs import Page
from tests.runs.runs import contents
from tests.runs.runs import summary as read_summary

ODD_NAME = "<script>$x^$"


class Classifier(Stranger):
    def __init__(self, rate=0.1, options=None):
        super().__init__()
        self.rate = rate
        if options:
            self.save_hyperparameters("options", logger=False)

    def training_step(self, batch, batch_idx):
        self.log("effort", 1.0)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": super().training_step(batch, 0), ODD_NAME: 0.25})

    def test_step(self, batch, batch_idx):
        self.log("test_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)


class DrawsLast(Callback):
    def on_fit_end(self, trainer, pl_module):
        save_figure(new_figure(size=(1, 1))[0], results_folder(trainer), "drawn_last", None)


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing takes most of the time."""
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])


def compared(folder, capsys):
    capsys.readouterr()
    assert main(["report", str(folder), "--csv", "-", "--runs-csv", str(folder / "runs.csv")]) == 0
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_fit_then_test_make_one_summary(make_trainer, tmp_path, capsys):
    options = {(1, 2): np.float32(3), "f": torch.relu, "more": Namespace(path=tmp_path, set={1})}
    model = Classifier(options=options)
    callbacks = [RunReport(), LinearProbe(max_epochs=1, **loaders()), DrawsLast()]
    trainer = make_trainer(max_epochs=2, callbacks=callbacks, num_sanity_val_steps=1)
    trainer.fit(model, pairs(), pairs())
    trainer.test(model, pairs(), verbose=False)

    summary, page = read_summary(tmp_path), Page(tmp_path / "report.html")
    assert {"effort", "val_loss", "test_acc", "test/probe/f1"} <= summary["metrics"].keys()
    validated = load_record(tmp_path).scores("val")
    assert "effort" not in validated
    assert validated[ODD_NAME].value == 0.25
    assert (summary["budget"]["steps"], summary["budget"]["global_batch_size"]) == (16, 32)
    assert summary["seed"] is None
    assert [len(summary["curves"][name]) for name in ("train/loss", "val/loss")] == [16, 2]
    accuracy = f"{summary['metrics']['test_acc']:.3f}"
    assert page.row("acc")[1] == accuracy
    assert ["acc", accuracy] in map(str.split, capsys.readouterr().out.splitlines())
    assert "Curves" in page.headings
    assert "drawn_last" in page.text
    assert "None" not in page.text
    assert "script" not in page.tags
    (row,) = compared(tmp_path, capsys)
    assert (row["recipe"], row["seeds"], row["split"]) == ("Classifier", "", "test")


def test_another_model_inherits_nothing_from_the_folder(make_trainer, tmp_path, capsys):
    trainer = make_trainer(max_steps=2, callbacks=RunReport())
    trainer.fit(Classifier(), pairs())
    trainer.validate(Classifier(), pairs(), verbose=False)
    folder = tmp_path / "validate_2"
    summary, page = read_summary(folder), Page(folder / "report.html")
    assert set(summary["metrics"]) == {"val_loss", ODD_NAME}
    assert (summary["budget"]["steps"], summary["budget"]["global_batch_size"]) == (None, None)
    assert page.headings == ["Result", "Reproduce"]
    assert "training not recorded" in page.text
    assert compared(folder, capsys)[0]["steps"] == ""


class Rooted(LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def setup(self, stage):
        self.stage = stage

    def train_dataloader(self):
        return pairs()

    val_dataloader = test_dataloader = train_dataloader


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize("has_report", [True, False])
def test_no_call_writes_over_earlier_results(make_trainer, tmp_path, has_report):
    def trainer():
        probe = LinearProbe(["whitened"], **loaders())
        return make_trainer(max_epochs=1, callbacks=[probe, *[RunReport()] * has_report])

    model, first = Classifier(), trainer()
    first.fit(model, Rooted("a"))
    trainer().test(model, Rooted("a"), verbose=False)
    before = contents(tmp_path)
    assert not list(tmp_path.glob("*_2"))
    first.test(model, Rooted("b"), verbose=False)
    first.test(model, Rooted("a"), verbose=False)
    trainer().fit(other := Classifier(), Rooted("a"))
    trainer().test(other, Rooted("a"), verbose=False)
    assert before.items() < contents(tmp_path).items()
    assert sorted(path.name for path in tmp_path.glob("*_[0-9]")) == ["fit_2", "test_2", "test_3"]
    if has_report:
        on_b, on_a = (load_record(tmp_path / name) for name in ("test_2", "test_3"))
        assert (bool(on_b.trained_on), on_a.trained_on) == (True, None)
        assert (on_b.budget.steps, list(on_b.results)) == (8, ["test"])
        assert load_record(tmp_path / "fit_2").split == "test"


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize("name", ["report.html", "figures/private.png"])
def test_the_users_own_files_in_the_log_folder_are_left_alone(make_trainer, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    trainer = make_trainer(max_steps=2, callbacks=(report := RunReport()))
    trainer.fit(model := Classifier(), pairs())
    trainer.test(model, pairs(), verbose=False)
    assert report.folder == tmp_path / "fit_2"


@pytest.mark.usefixtures("no_pages")
def test_a_report_that_is_used_again_describes_each_fit(make_trainer):
    report = RunReport()
    for steps, callbacks in ((2, []), (3, [LinearProbe(["whitened"], **loaders())])):
        trainer = make_trainer(
            max_steps=steps, val_check_interval=2, callbacks=[report, *callbacks]
        )
        trainer.fit(Classifier(), pairs(), pairs())
        assert ("trainer.callbacks.LinearProbe" in report.record.scored_on.settings) == (steps == 3)
        assert any("are of step 2" in note for note in report.record.notes) == (steps == 3)


@pytest.mark.usefixtures("no_pages")
def test_a_search_for_the_rate_leaves_the_folder_to_the_fit(make_trainer, tmp_path):
    trainer, model = make_trainer(max_steps=2, callbacks=RunReport()), Classifier()
    Tuner(trainer).lr_find(model, pairs(), num_training=2, update_attr=False)
    trainer.fit(model, pairs())
    assert load_record(tmp_path).budget.steps == 2


@pytest.mark.usefixtures("no_pages")
def test_python_runs_know_their_model(make_trainer, tmp_path, capsys):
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
    rows = [(row["overrides"].partition("=")[0], row["runs"]) for row in compared(tmp_path, capsys)]
    assert rows == [("", "1"), ("trained_on", "1"), ("weights", "1")]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_warnings_from_before_the_run_are_in_its_record(make_trainer, tmp_path):
    model, data, callback = Classifier(), Rooted("a"), Callback()
    owners = {"of the data": data, "of the model": model, "of a layer": model.layers[0]}
    for message, owner in (owners := owners | {"of a callback": callback}).items():
        warn(owner, message)
    make_trainer(callbacks=[RunReport(), callback]).test(model, data, verbose=False)
    assert read_summary(tmp_path)["warnings"] == list(owners)
    assert all(message in Page(tmp_path / "report.html").text for message in owners)


class Undefined(Classifier):
    def test_step(self, batch, batch_idx):
        self.log_dict({"test_acc": 0.5, "test_ratio": torch.nan})


def test_a_failure_to_draw_keeps_the_scores_that_are_finite(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(run_report, "write_report", lambda *_: 1 / 0)
    make_trainer(callbacks=RunReport()).test(Undefined(), pairs(), verbose=False)
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["metrics"] == {"test_acc": 0.5}
    assert ["test_ratio" in text for text in summary["warnings"]] == [True, False]
    assert "ZeroDivisionError" in summary["warnings"][1]
    assert "0.500" in Page(tmp_path / "report.html").text


def test_the_report_comes_first_and_loggers_get_its_figures(make_trainer, tmp_path, monkeypatch):
    save_record, seen, logged = run_report.save_record, [], []

    def spy(record, folder):
        seen.append((folder / "report.html").is_file())
        save_record(record, folder)

    monkeypatch.setattr(run_report, "save_record", spy)
    monkeypatch.setattr(run_report, "log_figure", lambda _, path: logged.append(path))
    make_trainer(max_steps=2, callbacks=RunReport()).fit(Classifier(), pairs())
    assert seen == [True]
    assert logged == list(tmp_path.glob("figures/*")) == [tmp_path / "figures/curve_loss.png"]


@pytest.mark.usefixtures("no_pages")
def test_only_seeds_of_one_experiment_share_a_row(make_trainer, tmp_path, capsys):
    def run(seed, rate=0.1, dropout=0.1, steps=2, settings=None, trains=True, heat=1.0):
        seed_everything(seed, verbose=False)
        model = Classifier(rate)
        model.register_buffer("temperature", torch.tensor(heat))
        model.layers[2].p = dropout
        callbacks = [RunReport(settings=settings), AtlasMonitor(loader=pairs())]
        trainer = make_trainer(max_steps=steps, logger=CSVLogger(tmp_path), callbacks=callbacks)
        if trains:
            trainer.fit(model, pairs(), pairs())
        trainer.test(model, pairs(), verbose=False)

    run(0), run(1), run(2, rate=0.2), run(3, dropout=0.5), run(4, steps=3)
    run(5, settings={"start": "pretrained"}), run(6, trains=False), run(7, trains=False)
    run(8, heat=0.5)
    assert sorted(row["seeds"] for row in compared(tmp_path, capsys)) == ["0 1", *"2345678"]


@pytest.mark.usefixtures("no_pages")
def test_metrics_that_differ_only_in_the_splits_name_both_stay(make_trainer, tmp_path):
    class Twice(Stranger):
        def test_step(self, batch, batch_idx):
            self.log_dict({"test_acc": 0.75, "acc": 0.25, "test_f1": 0.5})

    make_trainer(callbacks=RunReport()).test(Twice(), pairs(), verbose=False)
    found = {name: score.value for name, score in load_record(tmp_path).scores().items()}
    assert found == {"test_acc": 0.75, "acc": 0.25, "f1": 0.5}


@pytest.mark.usefixtures("no_pages")
@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
@pytest.mark.parametrize("form", [TensorDataset, lambda *parts: list(zip(*parts, strict=True))])
@pytest.mark.parametrize(
    ("seeds_and_data", "rows"),
    [
        ([(0, 0), (1, 0), (0, 1), (1, 1)], ["0 1", "0 1"]),
        ([(0, 0), (1, 0), (2, 1)], ["0 1", "2"]),
        ([(0, 0), (1, 1)], ["0 1"]),
    ],
)
def test_other_arrays_of_one_shape_are_other_data(
    make_trainer, tmp_path, capsys, form, seeds_and_data, rows
):
    for seed, data in seeds_and_data:
        seed_everything(seed, verbose=False)
        splits = random_split(form(*samples(400, data)[:2]), [350, 50])
        train, test = (DataLoader(split, 50) for split in splits)
        trainer = make_trainer(max_steps=1, logger=CSVLogger(tmp_path), callbacks=RunReport())
        trainer.fit(model := Classifier(), train)
        trainer.test(model, test, verbose=False)
    found = compared(tmp_path, capsys)
    assert sorted(row["seeds"] for row in found) == rows
    assert (found[0]["overrides"] == "arrays=by_seed") == (len(rows) == 1)


@pytest.mark.usefixtures("no_pages")
@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_seeds_of_our_method_on_our_data_share_a_row(make_trainer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)
    for seed in (0, 1):
        seed_everything(seed, verbose=False)
        model, data = KernelContrastive(), RegionsDataModule(batch_size=16)
        callbacks = [KernelPCA(num_components=2), RunReport()]
        options = {"limit_val_batches": 0, "limit_test_batches": 1, "callbacks": callbacks}
        trainer = make_trainer(max_steps=2, logger=CSVLogger(tmp_path), **options)
        trainer.fit(model, data)
        trainer.test(model, data, verbose=False)
    assert [(r["seeds"], r["batch_size"]) for r in compared(tmp_path, capsys)] == [("0 1", "16")]


@pytest.mark.usefixtures("no_pages")
def test_a_checkpoint_carries_the_run_on(make_trainer, tmp_path):
    seed_everything(3, verbose=False)
    trainer = make_trainer(max_epochs=1, callbacks=RunReport())
    trainer.fit(Classifier(), pairs(), pairs())
    trainer.save_checkpoint(path := tmp_path / "first.ckpt")
    assert Origin(path).record.commands == []

    seed_everything(4, verbose=False)
    resumed = make_trainer(max_epochs=2, callbacks=RunReport(), default_root_dir=tmp_path / "on")
    resumed.fit(Classifier(), pairs(), pairs(), ckpt_path=path)
    summary = read_summary(tmp_path / "on")
    assert (summary["seed"], summary["budget"]["steps"]) == (3, 16)
    assert len(summary["curves"]["train/loss"]) == 16


@pytest.mark.usefixtures("no_pages")
def test_a_resumed_run_counts_the_time_before_its_checkpoint(make_trainer, tmp_path, monkeypatch):
    class Clock(Callback):
        now = 0.0

        def on_train_batch_start(self, *_):
            Clock.now += 1

    monkeypatch.setattr(run_report, "perf_counter", lambda: Clock.now)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8)
    first = make_trainer(
        max_epochs=1, callbacks=[Clock(), RunReport(), saver], enable_checkpointing=True
    )
    first.fit(Classifier(), pairs())
    Clock.now += 1000
    resumed = make_trainer(
        max_epochs=2, callbacks=[Clock(), RunReport()], default_root_dir=tmp_path / "on"
    )
    resumed.fit(Classifier(), pairs(), ckpt_path=saver.best_model_path)
    budget = read_summary(tmp_path / "on")["budget"]
    assert budget["seconds"] == budget["training_seconds"] == 16


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize(("weights_only", "steps"), [(False, 8), (True, None)])
def test_the_budget_is_that_of_the_tested_checkpoint(make_trainer, tmp_path, weights_only, steps):
    first = ModelCheckpoint(monitor="val_loss", mode="max", save_weights_only=weights_only)
    trainer = make_trainer(max_epochs=3, callbacks=[RunReport(), first], enable_checkpointing=True)
    trainer.fit(Classifier(rate=0.01), pairs(), pairs())
    trainer.test(dataloaders=pairs(), ckpt_path="best", verbose=False)
    fitted, tested = load_record(tmp_path), load_record(tmp_path / "test_2")
    assert (fitted.budget.steps, tested.budget.steps) == (24, steps)
    assert (fitted.split, tested.split) == ("val", "test")
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}_moved"))
    assert load_run(moved / "test_2", model=Classifier()).metrics == tested.metrics


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize("has_report", [True, False])
def test_a_collapsed_atlas_is_in_the_record_or_warned_of(
    make_trainer, tmp_path, monkeypatch, has_report
):
    monkeypatch.setattr(AtlasMonitor, "draw", lambda *_: None)
    trainer = make_trainer(max_epochs=2, callbacks=[AtlasMonitor(), *[RunReport()] * has_report])
    model = TwoCharts(-9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, Labelled())
        trainer.test(model, Labelled(), verbose=False)
    warned = sum("collapsed to one chart" in str(warning.message) for warning in caught)
    notes = load_record(tmp_path).notes if has_report else []
    noted = sum("collapsed to one chart" in note for note in notes)
    assert (noted, warned) == ((1, 0) if has_report else (0, 1))


@pytest.mark.usefixtures("no_pages")
def test_it_works_under_pytorch_lightning(tmp_path):
    views = torch.utils.data.DataLoader([(torch.ones(6), torch.zeros(6))] * 8, batch_size=4)
    trainer = pl.Trainer(
        max_epochs=1, callbacks=[RunReport()], default_root_dir=tmp_path, devices=1
    )
    trainer.fit(Old(), views, views)
    trainer.test(dataloaders=views, ckpt_path="best", verbose=False)
    assert read_summary(tmp_path / "lightning_logs/version_0")["budget"]["steps"] == 2


def fit_then_test_in_forks(folder):
    model, options = Classifier(), {"strategy": "ddp_fork", "devices": 2, "max_epochs": 1}
    with trainer_here(folder, [RunReport()], **options) as trainer:
        trainer.fit(model, pairs(), pairs())
        trainer.test(model, pairs(), verbose=False)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_processes_make_one_summary(tmp_path):
    on_processes(1, fit_then_test_in_forks, tmp_path, accelerator=None)
    summary = read_summary(tmp_path)
    assert {"val_loss", "test_acc"} <= summary["metrics"].keys()
    assert (summary["budget"]["steps"], summary["budget"]["global_batch_size"]) == (4, 64)


@pytest.mark.usefixtures("no_pages")
def test_a_difference_between_other_arrays_says_so(make_trainer, tmp_path, capsys):
    for name, data in ("first", 0), ("same", 0), ("other", 1):
        seed_everything(0, verbose=False)
        loader = DataLoader(TensorDataset(*samples(400, data)[:2]), 50)
        trainer = make_trainer(max_steps=1, logger=CSVLogger(tmp_path), callbacks=RunReport(name))
        trainer.fit(model := Classifier(), loader)
        trainer.test(model, loader, verbose=False)
    capsys.readouterr()
    assert main(["report", str(tmp_path), "--against", "first", "--differences-csv", "-"]) == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert {row["label"]: row["remarks"] for row in rows} == {
        "same": "",
        "other": "on other arrays",
    }
