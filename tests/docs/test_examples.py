"""Each page's Python blocks run as written, in one namespace, and give what the page says."""

import json
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from lightning import Trainer
from torchvision.models.resnet import BasicBlock, ResNet

from lightning_atlas import data
from lightning_atlas.callbacks import KernelPCA
from lightning_atlas.cli import main
from lightning_atlas.evaluation.subject import held_still
from lightning_atlas.methods import KernelContrastive
from tests import tiny
from tests.docs import pages
from tests.docs.examples import checked_pages, checks, run

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")


@pytest.fixture
def few_frames(monkeypatch, atari_cache):
    """Whatever game and budget a page asks for, it gets a few cached frames."""
    original = data.AtariARIDataModule.__init__

    def small(self, *arguments, **options):
        original(self, *arguments, **options)  # The page's arguments must still be valid.
        if arguments or "game" in options:
            original(self, data_dir=atari_cache, batch_size=8, **tiny.BOXING)

    monkeypatch.setattr(data.AtariARIDataModule, "__init__", small)


def given_to_atari():
    episodes = [list(episode) for episode in torch.randint(256, (6, 8, 1, 20, 20))]
    labels = [[{"ball_x": step} for step in range(8)]] * 6

    def get_episodes(name, steps, train_mode):
        if train_mode == "train_encoder":
            return episodes[:4], episodes[4:]
        return episodes[:2], episodes[2:4], labels[:2], labels[2:4], episodes[4:], labels[4:]

    return {"get_episodes": get_episodes, "episodes": episodes, "labels": labels}


def given_to_spectrum():
    regions = data.RegionsDataModule()
    for folder in ("runs/0", "runs/1"):
        options = {"default_root_dir": folder, "logger": False, "enable_checkpointing": False}
        trainer = Trainer(max_steps=4, limit_val_batches=0, callbacks=[KernelPCA()], **options)
        trainer.fit(KernelContrastive(), regions)
        trainer.save_checkpoint(f"{folder}/checkpoints/last.ckpt")
    inputs, _ = regions.grid_inputs()
    return {"first_run": "runs/0", "second_run": "runs/1", "data": regions, "inputs": inputs}


def test_every_page_with_python_code_has_a_check():
    assert {page for page in pages.PAGES if pages.blocks(page, "python")} == checked_pages()


@checks("README.md")
def test_training_improves_the_alignment(name):
    scores = run(name)["trainer"].callback_metrics
    assert 0 < scores["test/untrained/spectrum/alignment"] < scores["test/spectrum/alignment"] <= 1
    assert "test/spectrum/eigenvalue_08" in scores
    assert "test/spectrum/eigenvalue_09" not in scores


@checks("guides/use-your-own-data.md")
def test_arrays_give_windows_and_a_plain_loader_trains(name):
    page = run(name)
    for windows in (page["anchor"], page["positive"]):
        assert (windows.dtype, windows.shape) == (torch.float32, (256, 4, 16))
    assert [variable.name for variable in page["data"].label_variables()] == ["sign"]

    assert page["model"].global_step == len(page["pairs"])
    assert (page["features"].ndim, len(page["features"])) == (2, len(page["inputs"]))
    assert not page["features"].allclose(page["model"].untrained_copy()(page["inputs"]))


@pytest.mark.usefixtures("strong_penalties")
@checks("guides/evaluate-your-own-model.md")
def test_foreign_modules_are_scored_beside_their_controls(name, monkeypatch):
    shallow = partial(ResNet, BasicBlock, layers=[1, 1, 1, 1])
    monkeypatch.setattr(torchvision.models, "resnet18", lambda weights: shallow())  # No download.
    page = run(name)

    measured = ("probe/f1", "spectrum/eigenvalue_02", "discrepancy/max_residual")
    both = [*measured, *(f"untrained/{metric}" for metric in measured)]
    for split, (scores,) in [("val", page["validated"]), ("test", page["tested"])]:
        assert {f"{split}/{metric}" for metric in both} <= set(scores)
    assert page["tested"][0]["test/whitened_probe/f1"] > page["tested"][0]["test/majority/f1"]
    assert {f"test/{metric}" for metric in both} <= set(page["frozen_scores"][0])
    frozen, images = page["Frozen"](), torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    with held_still(frozen, Trainer(accelerator="cpu")) as subject:
        assert subject.features(images).equal(frozen(images / 255))
    assert Path(page["trainer"].log_dir, "figures/spectrum_eigenvalues.png").is_file()

    folder = Path(page["reporting"].log_dir)
    assert "test/probe/f1" in json.loads((folder / "summary.json").read_bytes())["metrics"]
    assert (folder / "report.html").is_file()
    assert main(["report", str(folder)]) == 0


@checks("guides/gpus-and-clusters.md")
def test_the_trainer_uses_the_fast_path(name):
    page = run(name)
    assert isinstance(page["trainer"].precision_plugin, page["FastPath"])


@pytest.mark.usefixtures("few_frames")
@checks("reference/atari.md")
def test_atari_frames_come_with_their_labels(name, capsys):
    page = run(name, given_to_atari())
    for frames in (page["anchor"], page["positive"]):
        assert (frames.dtype, frames.shape) == (torch.uint8, (8, 1, 210, 160))  # See few_frames.
    assert page["ram_labels"].dtype == torch.int64
    assert page["ram_labels"].shape == (len(page["frames"]), len(page["names"]))
    assert "player_x" in page["names"]

    for given in (page["unsplit"], page["presplit"]):
        assert [variable.name for variable in given.label_variables()] == ["ball_x"]
    # Episodes have eight frames. The probe's splits are as given, and four episodes pretrain.
    assert [len(page["presplit"].labels(split)) for split in ("train", "val", "test")] == [16] * 3
    assert len(page["presplit"].pair_source("train")) == 4 * 7

    player_x = page["env"].unwrapped.ale.getRAM()[10]
    assert capsys.readouterr().out.splitlines()[-1] == str(player_x)


@checks("reference/spectrum.md")
def test_a_saved_basis_loads_and_the_chain_is_exact(name):
    page = run(name, given_to_spectrum())
    basis, inputs = page["basis"], page["inputs"]
    functions = basis(inputs)
    assert functions.shape == (len(inputs), len(basis.eigenvalues))
    scaled = basis.eigenvalues.clamp(min=0).sqrt() * functions
    torch.testing.assert_close(basis.principal_components(inputs), scaled.float())
    torch.testing.assert_close(basis.positive_functions(inputs), functions)
    assert basis.alignment(basis, page["held_out"], top=8) == pytest.approx(1)
    assert 0 < page["seed_alignment"] < 0.99

    assert page["chain"].eigenvalues.tolist() == pytest.approx([1, 0.5, 0], abs=1e-12)
    assert page["chain"].minimax_error(1, epsilon=0.1) == pytest.approx(0.1)


@checks("reference/architecture.md")
def test_a_new_method_gets_logging_and_a_control_from_its_base_class(name, monkeypatch):
    trainers, fit = [], Trainer.fit
    monkeypatch.setattr(
        Trainer, "fit", lambda self, *args: (trainers.append(self), fit(self, *args))
    )
    run(name)
    (trainer,) = trainers
    model = trainer.lightning_module
    assert trainer.global_step == 20
    assert trainer.callback_metrics["train/loss"].isfinite()
    assert not model.head.weight.equal(model.untrained_copy().head.weight)


@pytest.mark.usefixtures("few_frames")
@checks("reference/reuse.md")
def test_the_reuse_page_does_what_it_says(name, monkeypatch):
    def run_the_stock_cli_after(block):
        if pages.file_name(block) == "train.py":
            command = pages.shell_lines(name)[0]
            monkeypatch.setattr(sys, "argv", command[1:])
            runpy.run_path(command[1], run_name="__main__")

    state = tiny.authors_state(2)
    torch.save(state, "encoder.pt")
    released = Path(__file__).parents[1] / "formats" / "format_1"
    shutil.copytree(released / "run", "runs/NAME")
    shutil.copy(released / "signal.npy", ".")
    page = run(name, before=run_the_stock_cli_after)

    with np.load(released / "predictions.npz") as predicted:
        np.testing.assert_allclose(page["embeddings"], predicted["embeddings"], atol=1e-5)

    (optimizer,) = page["model"].trainer.optimizers
    assert type(optimizer) is torch.optim.SGD
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0)  # The cosine has run its course.

    images = torch.rand(5, 3, 16, 16)
    assert page["atlas"](images).shape == (5, 8)
    assert page["atlas"].head.gate.weight.grad.abs().sum() > 0

    (metrics,) = Path("logs").rglob("metrics.csv")
    assert "val/spectrum/alignment" in metrics.read_text()
    assert type(page["from_cli"].make_optimizer()) is torch.optim.AdamW
    exported = torch.export.load("encoder.pt2").module()
    torch.testing.assert_close(exported(images), page["model"].encoder(images))

    assert page["theirs"].head.weight[1].equal(state["coords.1.weight"])
    assert {"test/probe/f1", "test/untrained/probe/f1"} <= set(page["their_scores"][0])
