"""Requeued jobs, with SLURM's variables and a `scontrol` that only writes down its arguments."""

import shutil
import signal
import warnings

import pytest

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.methods import VICReg
from tests.runs.runs import assert_same_run, atlas, checkpoint, last, sending, summary


@pytest.fixture
def job(tmp_path, monkeypatch):
    scontrol = tmp_path / "bin" / "scontrol"
    scontrol.parent.mkdir()
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(scontrol.parent), prepend=":")

    def enter(number, restarts=0):
        variables = {"JOB_ID": number, "RESTART_COUNT": restarts, "NTASKS": 1, "JOB_NAME": "train"}
        for name, value in (variables | {"PROCID": 0, "LOCALID": 0, "NODEID": 0}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


@pytest.mark.parametrize("naming", [[], ["--run_name", "mine"]])
def test_a_requeued_job_resumes_its_run(naming, job, recipe, plan, uninterrupted, tmp_path, capsys):
    words, handler = ["fit", "--config", recipe, *naming], signal.getsignal(signal.SIGUSR1)
    job(7)
    plan["step", 4] = sending(signal.SIGUSR1)
    assert atlas(*words) == 128 + signal.SIGUSR1
    (folder,) = (tmp_path / "runs").iterdir()
    assert checkpoint(folder)["global_step"] == 5
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert signal.getsignal(signal.SIGUSR1) == handler

    job(7, restarts=1)
    plan["step", 2] = lambda _: pytest.fail("It started again.")
    assert atlas(*words) == 0
    assert_same_run(folder, uninterrupted)

    job(7, restarts=2)
    assert atlas(*words) == 0
    assert f"This job finished {folder}" in capsys.readouterr().out
    assert list((tmp_path / "runs").iterdir()) == [folder]


@pytest.mark.parametrize(
    ("number", "restarts", "flags"),
    [(8, 1, []), (7, 0, []), (7, 1, ["--trainer.limit_test_batches", 1])],
    ids=["another job", "the same allocation", "another command"],
)
def test_nothing_else_resumes_it(number, restarts, flags, job, recipe, plan, tmp_path):
    job(7)
    plan["step", 4] = sending(signal.SIGTERM)
    assert atlas("fit", "--config", recipe) == 143
    (stopped,) = (tmp_path / "runs").iterdir()
    job(number, restarts)
    assert atlas("fit", "--config", recipe, *flags) == 0
    (new,) = set((tmp_path / "runs").iterdir()) - {stopped}
    assert summary(new)["earlier_commands"] == []
    assert checkpoint(stopped)["global_step"] == 5
    assert not (tmp_path / "asked").exists()


def test_lightnings_hpc_checkpoint_is_never_loaded(job, recipe, uninterrupted, tmp_path):
    assert atlas("fit", "--config", recipe, "--seed_everything", 9, "--run_name", "other") == 0
    shutil.copy(last(tmp_path / "runs" / "other"), tmp_path / "runs" / "hpc_ckpt_1.ckpt")
    job(7)
    assert atlas("fit", "--config", recipe, "--run_name", "mine") == 0
    assert_same_run(tmp_path / "runs" / "mine", uninterrupted)


def test_a_users_trainer_hears_when_lightning_loads_another_jobs_weights(
    job, make_trainer, tmp_path
):
    def fit(steps):
        trainer = make_trainer(max_steps=steps, limit_val_batches=0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(VICReg(), RegionsDataModule())
        return trainer, [w for w in caught if "this SLURM job may not" in str(w.message)]

    job(7)
    fit(2)[0].save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
    assert fit(3)[1] == []
    job(8)
    assert len(fit(3)[1]) == 1
