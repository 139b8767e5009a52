"""The run's folder, and flags against a checkpoint."""

import math
import os
import shutil

import pytest
import torch
import yaml

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import SpIN
from lightning_atlas.runs.resume import Origin
from lightning_atlas.storage import occupied
from tests.runs.runs import assert_same_run, atlas, checkpoint, contents, last, rows, summary


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def changed(settings, key, value):
    inner = settings
    *parents, name = key.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[name] = value
    return settings


def test_a_run_leaves_the_promised_files_and_its_config_repeats_it(uninterrupted, tmp_path):
    names = {path.name for path in uninterrupted.iterdir()} - {"figures", "training_sample.pt"}
    assert names == {"config.yaml", "metrics.csv", "checkpoints", "summary.json", "report.html"}
    assert (uninterrupted / "training_sample.pt").is_file()
    limit = config(uninterrupted)["trainer"]["limit_val_batches"]
    assert (limit, type(limit)) == (1, int)  # 1.0 would be all of them.
    flags = ["--config", uninterrupted / "config.yaml", "--trainer.default_root_dir", tmp_path]
    assert atlas("fit", *flags) == 0
    (folder,) = tmp_path.iterdir()
    assert_same_run(folder, uninterrupted)


def test_listed_callbacks_keep_their_arguments_and_the_record_its_checkpoint(recipe, tmp_path):
    flags = ["--trainer.callbacks+=RunReport", "--trainer.callbacks.name=mine"]
    flags += ["--trainer.callbacks+=ModelCheckpoint", "--trainer.fast_dev_run=2"]
    # Its `device` has a default that YAML cannot hold.
    flags += ["--trainer.callbacks+=StochasticWeightAveraging", "--trainer.callbacks.swa_lrs=0.1"]
    flags += ["--trainer.callbacks.swa_epoch_start=1"]
    assert atlas("fit", "--config", recipe, "--run_name", "run", *flags) == 0
    found = summary(tmp_path / "runs" / "run")
    assert (found["recipe"], found["checkpoint"]) == ("mine", "checkpoints/last.ckpt")
    assert (found["budget"]["steps"], "test/loss" in found["metrics"]) == (2, True)


def test_a_named_run_resumes_in_place_after_a_kill(recipe, stopped, uninterrupted):
    with (stopped / "metrics.csv").open("a") as file:  # A row after the checkpoint, and half a row.
        file.write("0,5,1.0,1.0\r\n0,3,0.")
    (stopped / "checkpoints" / ".last.00000000-1-0a1b2c3d.partial.ckpt").write_bytes(b"PK")
    assert atlas("fit", "--config", recipe, "--run_name", "run", "--ckpt_path", last(stopped)) == 0
    assert list(stopped.parent.iterdir()) == [stopped]
    assert_same_run(stopped, uninterrupted)
    assert not list(stopped.rglob(".*"))
    assert not config(stopped).keys() & {"ckpt_path", "run_name"}


def test_a_finished_run_goes_on_in_a_new_folder_and_on_the_new_schedule(
    recipe, uninterrupted, tmp_path
):
    before = contents(uninterrupted)
    flags = ["--ckpt_path", last(uninterrupted), "--trainer.max_steps", 18]
    assert atlas("fit", "--config", recipe, *flags) == 0
    assert contents(uninterrupted) == before
    (folder,) = (tmp_path / "runs").iterdir()
    earlier = [row for row in rows(uninterrupted) if row[0] is not None]
    assert rows(folder)[: len(earlier)] == earlier
    logged = [(step, name) for step, name, _ in rows(folder)]
    assert [step for step, name in logged if name == "train/loss"] == list(range(1, 18, 2))
    assert [step for step, name in logged if name == "val/loss"] == [5, 11, 17]
    assert checkpoint(folder)["lr_schedulers"][0]["T_max"] == 18
    assert (
        "After step 12: model.lr_scheduler.T_max = 18 in place of 12." in summary(folder)["notes"]
    )


def test_a_new_learning_rate_takes_effect_at_the_checkpoints_step(stopped, plan):
    seen = []
    plan["step", 5] = lambda module: seen.extend(
        [
            module.optimizers().param_groups[0]["lr"],
            int(next(iter(module.optimizers().state.values()))["step"]),
        ]
    )
    flags = ["--model.learning_rate", 0.004, "--trainer.max_steps", 7]
    assert atlas("fit", "--ckpt_path", last(stopped), *flags) == 0
    assert seen == [pytest.approx(0.004 * (1 + math.cos(math.pi * 5 / 7)) / 2), 5]
    assert config(stopped)["model"]["init_args"]["learning_rate"] == 0.004


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed_everything", 4], "seed_everything = 3, not 4"),
        (["--model.optimizer", "torch.optim.SGD"], "model.optimizer = null, not SGD"),
        (["--model.optimizer=SGD", "--model.learning_rate=0.5"], "Use --model.optimizer.lr."),
        (["--data.batch_size", 8], "global batch of 16, and this run has 8"),
        (["--config", "regions_vicreg.yaml"], "model = SpIN, not VICReg"),
    ],
)
def test_a_refused_resume_changes_nothing(stopped, flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert atlas("fit", "--ckpt_path", last(stopped), *flags) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("key", "value", "in_fit", "in_test"),
    [
        ("model.init_args.num_eigenfunctions", 4, "refused", "refused"),
        ("model.init_args.momentum", 0.5, "refused", "refused"),
        ("model.init_args.encoder", {"class_path": "torch.nn.Identity"}, "refused", "refused"),
        ("model.init_args.optimizer", {"class_path": "torch.optim.SGD"}, "refused", "no matter"),
        ("model.init_args.learning_rate", 0.5, "noted", "no matter"),
        ("model.init_args.lr_scheduler", None, "noted", "no matter"),
        ("model.init_args.of_a_later_release", 1, "no matter", "no matter"),
        ("seed_everything", 9, "refused", "noted"),
        ("data.init_args.seed", 9, "noted", "noted"),
        ("trainer.precision", "bf16-mixed", "noted", "no matter"),
        ("trainer.max_steps", 11, "refused", "no matter"),
        ("trainer.devices", 2, "no matter", "no matter"),
    ],
)
def test_each_setting_is_honoured_or_refused(uninterrupted, key, value, in_fit, in_test):
    origin = Origin(last(uninterrupted))

    def outcome(check):
        try:
            return "noted" if check(changed(config(uninterrupted), key, value)) else "no matter"
        except InputError as error:
            return "refused" if key.rpartition(".")[2] in str(error) else str(error)

    assert outcome(origin.require_fit_can_resume) == in_fit
    assert outcome(origin.require_same_model) == in_test


def test_a_checkpoint_made_in_python_is_compared_too(make_trainer, uninterrupted, tmp_path):
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(SpIN(num_eigenfunctions=3, optimizer=torch.optim.SGD), RegionsDataModule())
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    settings, origin = config(uninterrupted), Origin(tmp_path / "own.ckpt")
    assert origin.require_same_model(settings) == []
    with pytest.raises(InputError, match=r"model\.optimizer = SGD, not null"):
        origin.require_fit_can_resume(settings)
    with pytest.raises(InputError, match=r"weights\.ckpt holds only weights"):
        Origin(tmp_path / "weights.ckpt").require_fit_can_resume(settings)


def test_no_run_is_overwritten(recipe, stopped, uninterrupted, tmp_path, capsys):
    done = shutil.copytree(uninterrupted, stopped.with_name("done"))
    before = contents(tmp_path)
    attempts = [
        (["fit", "--run_name", "done", "--ckpt_path", last(stopped)], "holds a finished run"),
        (["fit", "--run_name", "done", "--ckpt_path", last(done)], "holds a finished run"),
        (["fit", "--run_name", "run"], f"lightning-atlas fit --ckpt_path {last(stopped)}"),
        (["test", "--run_name", "run", "--ckpt_path", last(stopped)], "holds an unfinished run"),
    ]
    for (command, *flags), message in attempts:
        assert atlas(command, "--config", recipe, *flags) == 2
        assert message in capsys.readouterr().err
    with occupied(stopped, ""):
        assert atlas("fit", "--ckpt_path", last(stopped)) == 2
    assert "still running" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("command", "split"), [("test", "test/"), ("validate", "val/")])
def test_a_checkpoint_is_scored_as_its_run_did(uninterrupted, tmp_path, command, split):
    flags = ["--ckpt_path", last(uninterrupted), "--trainer.default_root_dir", tmp_path]
    assert atlas(command, *flags) == 0
    (folder,) = tmp_path.iterdir()
    ours, theirs = summary(folder), summary(uninterrupted)
    assert ours["metrics"] == {k: v for k, v in theirs["metrics"].items() if k.startswith(split)}
    assert (ours["recipe"], ours["earlier_commands"]) == ("tiny", [theirs["command"]])
    assert ours["budget"]["steps"] == 12


def cut_off(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_weight(path):
    weights = torch.load(path, weights_only=True)["state_dict"]
    stored = max(weights.values(), key=torch.numel).numpy().tobytes()
    content = bytearray(path.read_bytes())
    content[content.index(stored) + 100] ^= 1
    path.write_bytes(content)


def from_a_later_release(path, key):
    content = torch.load(path, weights_only=True)
    content[key]["format"] = 9
    torch.save(content, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_off, "cut off"),
        (flip_a_weight, "damaged"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "is not a checkpoint"),
        (lambda path: from_a_later_release(path, "lightning_atlas"), "has format 9"),
        (lambda path: from_a_later_release(path, "lightning_atlas_run"), "has format 9"),
    ],
)
def test_a_file_that_is_no_usable_checkpoint_is_refused_by_name(stopped, damage, message):
    damage(last(stopped))
    with pytest.raises(InputError, match=rf"last\.ckpt.* {message}"):
        Origin(last(stopped))


def test_steps_are_logged_in_place_when_the_checkpoints_validation_is_no_longer_due(
    recipe, tmp_path
):
    def fit(steps, *flags):
        budget = ["--trainer.max_steps", steps, "--trainer.val_check_interval", steps]
        assert atlas("fit", "--config", recipe, *budget, "--run_name", steps, *flags) == 0
        return tmp_path / "runs" / str(steps)

    longer = fit(8, "--ckpt_path", last(fit(3)))
    assert [step for step, name, _ in rows(longer) if name == "val/loss"] == [2, 7]
    assert [step for step, name, _ in rows(longer) if name == "train/loss"] == [1, 3, 5, 7]
