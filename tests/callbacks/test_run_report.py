"""RunReport under a user's Trainer, with a module that is not ours."""

import csv
import os
import warnings
from argparse import Namespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_atlas.callbacks import AtlasMonitor, KernelPCA, LinearProbe, RunReport
from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.reporting.findings import save_figure
from lightning_atlas.reporting.style import new_figure
from lightning_atlas.reporting.summary import read_summary
from lightning_atlas.runs.resume import Origin
from tests.callbacks.strangers import Labelled, Stranger, TwoCharts, loaders, pairs
from tests.callbacks.test_under_pytorch_lightning import Old
from tests.distributed.test_callbacks import trainer_here
from tests.reporting.stored_runs import Page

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
        save_figure(new_figure(size=(1, 1))[0], trainer.folder, "drawn_last")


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
    trainer.folder = tmp_path
    trainer.fit(model, pairs(), pairs())
    trainer.test(model, pairs(), verbose=False)

    summary, page = read_summary(tmp_path), Page(tmp_path / "report.html")
    assert {"effort", "val_loss", "test_acc", "test/probe/f1"} <= summary["metrics"].keys()
    assert "effort" not in summary["splits"]["val"]
    assert summary["splits"]["val"][ODD_NAME] == 0.25
    assert (summary["budget"]["steps"], summary["budget"]["global_batch_size"]) == (16, 32)
    assert summary["seed"] is None
    assert [len(summary["curves"][name]) for name in ("train/loss", "val/loss")] == [16, 2]
    assert page.row("acc")[1] == f"{summary['metrics']['test_acc']:.3f}"
    assert "Curves" in page.headings
    assert "drawn_last" in page.text
    assert "None" not in page.text
    assert "script" not in page.tags
    (row,) = compared(tmp_path, capsys)
    assert (row["recipe"], row["seeds"], row["split"]) == ("Classifier", "", "test")


def test_another_model_inherits_nothing_from_the_folder(make_trainer, tmp_path, capsys):
    trainer = make_trainer(max_steps=2, callbacks=RunReport())
    trainer.fit(Classifier(), pairs())
    with pytest.warns(AtlasWarning, match="another run"):
        trainer.validate(Classifier(), pairs(), verbose=False)
    summary, page = read_summary(tmp_path), Page(tmp_path / "report.html")
    assert set(summary["metrics"]) == {"val_loss", ODD_NAME}
    assert (summary["budget"]["steps"], summary["budget"]["global_batch_size"]) == (None, None)
    assert page.headings == ["Result", "Reproduce"]
    assert "training not recorded" in page.text
    assert compared(tmp_path, capsys)[0]["steps"] == ""


@pytest.mark.usefixtures("no_pages")
def test_only_seeds_of_one_experiment_share_a_row(make_trainer, tmp_path, capsys):
    def run(seed, rate=0.1, dropout=0.1, steps=2, settings=None, trains=True):
        seed_everything(seed, verbose=False)
        model = Classifier(rate)
        model.layers[2].p = dropout
        callbacks = [RunReport(settings=settings), AtlasMonitor(loader=pairs())]
        trainer = make_trainer(max_steps=steps, logger=CSVLogger(tmp_path), callbacks=callbacks)
        if trains:
            trainer.fit(model, pairs(), pairs())
        trainer.test(model, pairs(), verbose=False)

    run(0), run(1), run(2, rate=0.2), run(3, dropout=0.5), run(4, steps=3)
    run(5, settings={"start": "pretrained"}), run(6, trains=False), run(7, trains=False)
    assert sorted(row["seeds"] for row in compared(tmp_path, capsys)) == ["0 1", *"234567"]


@pytest.mark.usefixtures("no_pages")
@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_seeds_of_our_method_on_our_data_share_a_row(make_trainer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw_figures", lambda *_: None)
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
    assert Origin.read(path).commands == []

    seed_everything(4, verbose=False)
    resumed = make_trainer(max_epochs=2, callbacks=RunReport(), default_root_dir=tmp_path / "on")
    resumed.fit(Classifier(), pairs(), pairs(), ckpt_path=path)
    summary = read_summary(tmp_path / "on")
    assert (summary["seed"], summary["budget"]["steps"]) == (3, 16)
    assert len(summary["curves"]["train/loss"]) == 16


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize(("weights_only", "steps"), [(False, 8), (True, None)])
def test_the_budget_is_that_of_the_tested_checkpoint(make_trainer, tmp_path, weights_only, steps):
    first = ModelCheckpoint(monitor="val_loss", mode="max", save_weights_only=weights_only)
    trainer = make_trainer(max_epochs=3, callbacks=[RunReport(), first], enable_checkpointing=True)
    trainer.fit(Classifier(rate=0.01), pairs(), pairs())
    trainer.test(dataloaders=pairs(), ckpt_path="best", verbose=False)
    summary = read_summary(tmp_path)
    assert summary["budget"]["steps"] == steps
    assert {"val_loss", "test_acc"} <= summary["metrics"].keys()


@pytest.mark.usefixtures("no_pages")
@pytest.mark.parametrize("has_report", [True, False])
def test_a_collapsed_atlas_is_printed_or_warned_of(make_trainer, capsys, monkeypatch, has_report):
    monkeypatch.setattr(AtlasMonitor, "draw", lambda *_: None)
    trainer = make_trainer(max_epochs=2, callbacks=[AtlasMonitor(), *[RunReport()] * has_report])
    model = TwoCharts(-9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, Labelled())
        trainer.test(model, Labelled(), verbose=False)
    warned = sum("collapsed to one chart" in str(warning.message) for warning in caught)
    printed = capsys.readouterr().out.count("collapsed to one chart")
    assert (printed, warned) == ((2, 0) if has_report else (0, 1))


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
