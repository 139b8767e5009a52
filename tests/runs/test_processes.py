"""Stopping and resuming on two real processes."""

import io
import shutil
import signal
from contextlib import redirect_stderr

import pytest
import torch
from lightning import Trainer

from lightning_atlas import distributed
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.methods import VICReg
from lightning_atlas.runs.signals import StopSignals
from tests.runs.runs import (
    Disturbance,
    atlas,
    checkpoint,
    last,
    sending,
    summary,
    write_recipe,
)
from tests.runs.test_resume import Clocked, with_dropout

EXACT = ["--trainer.precision", "64-true"]
TWO = ["--config", "ddp.yaml", "--trainer.devices", 2]


def spoil_own_rows(module):
    module.encoder.register_forward_hook(lambda _, inputs, output: output * torch.nan)


def in_two_processes(recipe, runs):
    """Each command's exit status and messages. Only the second process is ever disturbed."""

    def fit(*flags, plan=None):
        Disturbance.plan.update(plan if plan and distributed.rank() == 1 else {})
        with redirect_stderr(io.StringIO()) as messages:
            status = atlas("fit", *flags, *TWO)
        distributed.gather_objects(None)  # The first process may still be writing.
        return status, messages.getvalue()

    half, resume = ["--data.batch_size", 8], ["--ckpt_path", last(runs / "run")]
    anew = ["--config", recipe, "--run_name", "diverged"]
    return {
        "doubled": fit(*resume),
        "stopped": fit(*resume, *half, plan={("step", 6): sending(signal.SIGTERM)}),
        "diverged": fit(*anew, *half, plan={("step", 4): spoil_own_rows}),
        "dropout": with_dropout_resumed(runs / "dropout.ckpt"),
        "clocked": saved_by_the_second_clock(runs / "clocked.ckpt"),
    }


def two_processes(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ddp = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    return Trainer(limit_val_batches=0, **quiet, **ddp, **options)


def saved_by_the_second_clock(path):
    saver = Clocked(path, StopSignals(), every_seconds=0 if distributed.rank() else 1e9)
    trainer = two_processes(max_steps=5, log_every_n_steps=2, callbacks=saver)
    trainer.fit(VICReg(), RegionsDataModule(batch_size=8))
    return saver.steps


def with_dropout_resumed(path):
    """The weights without and with a stop, and the draw that would come next."""

    def fit(steps, ckpt_path=None):
        torch.manual_seed(0)
        model = VICReg(with_dropout(60))
        trainer = two_processes(max_steps=steps, enable_checkpointing=False)
        trainer.fit(model, RegionsDataModule(batch_size=8), ckpt_path=ckpt_path)
        trainer.save_checkpoint(path)
        return {name: own.detach() for name, own in model.named_parameters()}

    whole, _ = fit(4), fit(2)
    return whole, fit(4, path), torch.rand(())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One run goes from one process to two after step 3."""
    root = tmp_path_factory.mktemp("processes")
    recipe, runs = write_recipe(root), root / "runs"
    Disturbance.plan["step", 2] = sending(signal.SIGTERM)
    assert atlas("fit", "--config", recipe, "--run_name", "run", *EXACT) == 143
    return runs, on_processes(2, in_two_processes, recipe, runs)


def test_a_run_moves_from_one_process_to_two_and_back_and_ends_the_same(outcomes, tmp_path):
    folder = shutil.copytree(outcomes[0] / "run", tmp_path / "runs" / "moved")
    recipe = write_recipe(tmp_path)
    assert atlas("fit", "--config", recipe, "--run_name", "whole", *EXACT) == 0
    assert atlas("fit", "--config", recipe, "--ckpt_path", last(folder), *EXACT) == 0
    whole = folder.with_name("whole")
    weights = [checkpoint(own)["state_dict"] for own in (folder, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
    assert summary(folder)["metrics"] == pytest.approx(summary(whole)["metrics"], abs=1e-6)


def test_a_signal_to_one_process_stops_both_at_one_saved_step(outcomes):
    runs, (first, second) = outcomes
    assert (first["stopped"][0], second["stopped"]) == (143, (143, ""))
    assert "Stopped by SIGTERM. Step 8 is saved." in first["stopped"][1]  # The next logged step.
    assert checkpoint(runs / "run")["global_step"] == 8


def test_keeping_batch_size_on_more_processes_gets_a_message(outcomes):
    first, second = (own["doubled"] for own in outcomes[1])
    assert first[0] == second[0] == 2
    assert "global batch of 16, and this run has 32" in first[1]
    assert "Set batch_size to 8" in first[1]


def test_a_loss_that_is_not_finite_in_one_process_stops_both(outcomes):
    first, second = (own["diverged"] for own in outcomes[1])
    assert first[0] == second[0] == 1
    assert "not finite at step 6: loss/trace is nan" in first[1]
    assert checkpoint(outcomes[0] / "diverged")["global_step"] == 4


def test_all_processes_save_when_one_finds_that_it_is_time(outcomes):
    assert [own["clocked"] for own in outcomes[1]] == [[2, 4, 5]] * 2


def test_each_process_has_its_own_dropout_and_resumes_it(outcomes):
    (whole, resumed, first), (*_, second) = (own["dropout"] for own in outcomes[1])
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert first != second
