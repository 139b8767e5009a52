import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml
from lightning.pytorch.loggers import WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_atlas import load_run
from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.cli import main
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.runs import wandb_account
from tests import tiny
from tests.runs.tracking.offline import csv_curves, offline_runs

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
REGIONS = ["fit", "--config=regions_spectral.yaml", *tiny.FEW_STEPS]
WANDB = "--config=wandb.yaml"
BARE = "--trainer.callbacks=[]"


def assert_has_everything(run, folder):
    curves = csv_curves(folder)
    assert {"train/loss", "val/loss", "test/loss"} <= set(curves)
    for name, points in curves.items():
        np.testing.assert_allclose(run.curve(name), points, err_msg=name)
    for figure in folder.glob("figures/*.png"):
        (logged,) = run.last(f"figures/{figure.stem}.filenames")
        assert (run.files / logged).read_bytes() == figure.read_bytes()
    config = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
    assert {key: run.start["config"]["update"][key] for key in config} == config
    assert not set(run.start["config"]["update"]) & set(config["model"]["init_args"])
    assert run.start["display_name"] == folder.name
    assert run.records["exit"][0]["exit_code"] == 0
    assert "report" in run.keys


def test_real_runs_log_everything_and_feed_every_panel(capsys):
    # No game has variables of all five categories that move in so few frames.
    categories = ["agent", "small_object", "other_object", "score_clock_lives", "misc"]
    rows = [f"v{i},{32 + i % 4},{category}" for i, category in enumerate(categories)]
    Path("variables.csv").write_text("\n".join(["variable,address,categories", *rows]))
    atari = ["--config=dim_ua.yaml", *tiny.small_dim_ua("data"), "--data.annotations=variables.csv"]
    artifacts = "--trainer.logger.log_model=true"
    assert main(["fit", *atari, WANDB, *tiny.FEW_STEPS, "--run_name=atari"]) == 0
    board = ["--trainer.logger+=TensorBoardLogger", "--trainer.logger.save_dir=board"]
    assert main([*REGIONS, WANDB, artifacts, *board, "--run_name=regions"]) == 0
    assert "wandb: WARNING" not in capsys.readouterr().err

    (atari,), (regions,) = (offline_runs(Path("runs", name)) for name in ("atari", "regions"))
    assert_has_everything(atari, Path("runs/atari"))
    assert_has_everything(regions, Path("runs/regions"))
    assert not {"model", "eigenbasis"} & set(atari.artifacts)
    assert regions.artifacts["model"] == ["last.ckpt"]
    assert regions.artifacts["eigenbasis"] == ["eigenbasis.pt"]

    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    drawn = {f"figures/{path.stem}" for path in Path("runs/regions/figures").glob("*.png")}
    assert set(events.Tags()["images"]) == drawn
    assert "test/spectrum/alignment" in events.Tags()["scalars"]

    table = json.loads((atari.files / atari.last("tables/probe.path")).read_bytes())
    logged = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["categories"] for row in logged] == categories
    for row in logged:
        assert row["probe/f1"] == pytest.approx(atari.last(f"test/probe/f1/{row['categories']}"))

    assert main(["dashboard", "--dry-run"]) == 0
    *general, truth = (
        {line.strip() for line in section.splitlines() if line.startswith("    ")}
        for section in capsys.readouterr().out.split("\n\n")[1:]
    )
    assert all([*general, truth])
    missing = set().union(*general) - atari.keys
    assert {key.split("/")[1] for key in missing} == {"baseline"}  # Atari has none.
    assert truth - regions.keys == set()


def test_fit_continues_the_run_of_its_checkpoint_and_test_starts_its_own(monkeypatch):
    def fail_at_step_3(self, batch, index):
        if self.global_step == 3:
            raise RuntimeError("a crash")
        return step(self, batch, index)

    step = KernelContrastive.training_step
    with monkeypatch.context() as patch:
        patch.setattr(KernelContrastive, "training_step", fail_at_step_3)
        with pytest.raises(RuntimeError, match="a crash"):
            main([*REGIONS, WANDB, BARE, "--run_name=first", "--checkpoint_every_n_steps=2"])
    checkpoint = ["--ckpt_path", "runs/first/checkpoints/last.ckpt"]
    assert main(["fit", *checkpoint]) == 0
    assert main(["test", *checkpoint]) == 0
    assert main(["predict", *checkpoint]) == 0

    crashed, resumed, tested = offline_runs(Path())
    assert crashed.records["exit"][0]["exit_code"] == 1
    assert crashed.start["run_id"] == resumed.start["run_id"] != tested.start["run_id"]
    steps = [step for run in (crashed, resumed) for step, _ in run.curve("train/loss")]
    assert steps == [1, 3]
    assert tested.last("test/loss") == pytest.approx(resumed.last("test/loss"))


def test_a_fit_that_goes_on_from_a_finished_run_starts_its_own():
    assert main([*REGIONS, WANDB, BARE, "--run_name=first"]) == 0
    more = ["fit", "--ckpt_path=runs/first/checkpoints/last.ckpt", "--trainer.max_steps=9"]
    assert main([*more, "--data.seed=5"]) == 0
    assert main(more) == 0
    assert len({run.start["run_id"] for run in offline_runs(Path())}) == 3


def test_your_own_trainer_sends_its_report_and_its_run_opens(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.log_figure", lambda *_: None)
    signal = np.random.default_rng(0).normal(size=(400, 2))
    model, data = (
        KernelContrastive(),
        SequenceDataModule.from_arrays(signal, window=4, batch_size=8),
    )
    logger = WandbLogger(project="mine", save_dir=tmp_path, offline=True)
    callbacks = [KernelPCA(num_components=3, max_features=8), RunReport()]
    options = {"max_steps": 2, "val_check_interval": 2, "limit_val_batches": 1}
    trainer = make_trainer(logger=logger, callbacks=callbacks, enable_checkpointing=True, **options)
    trainer.fit(model, data)
    wandb.finish()
    assert {"report", "tables/spectrum"} <= offline_runs(tmp_path)[0].keys
    assert not (tmp_path / "checkpoints").exists()
    expected = model.eval()(data.prediction_batches()[0][0]).detach()
    np.testing.assert_allclose(load_run(tmp_path).transform(signal)[:8], expected[:8], atol=1e-6)


def test_two_processes_make_one_run():
    processes = ["--config=ddp.yaml", "--trainer.devices=2", "--run_name=two"]
    command = [sys.executable, "-m", "lightning_atlas", *REGIONS, WANDB, BARE, *processes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("runs/two/summary.json").read_bytes())["hardware"]["processes"] == 2
    (run,) = offline_runs(Path())
    assert_has_everything(run, Path("runs/two"))
    assert done.stderr.count("wandb sync") == 1


def test_without_a_login_the_run_is_offline_and_says_how_to_sync(monkeypatch, capsys):
    # Our code is told that W&B is on. The client itself stays offline, whatever our code does.
    monkeypatch.setattr(wandb_account, "is_switched_off", lambda: False)
    asked, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: asked.append(options) or init(**options))
    assert main([*REGIONS, WANDB, BARE, "--run_name=my run"]) == 0
    assert [(options["mode"], options["resume"]) for options in asked] == [("offline", "allow")]
    printed = capsys.readouterr().err
    assert "not logged in" in printed
    (line,) = (line for line in printed.splitlines() if "wandb login && wandb sync" in line)
    assert len(offline_runs(Path("runs/my run"))) == 1
    assert list(Path(shlex.split(line)[-1]).glob("*.wandb"))


def test_a_server_that_refuses_gives_a_message(monkeypatch, capsys):
    def refuse(**options):
        assert options.get("mode") is None
        raise wandb.errors.CommError("timed out\nand a long story")

    monkeypatch.setattr(wandb_account, "is_switched_off", lambda: False)
    monkeypatch.setattr(wandb_account, "is_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", refuse)
    assert main([*REGIONS, WANDB, BARE]) == 1
    assert "timed out\nRun `wandb login --relogin`, or set WANDB_MODE" in capsys.readouterr().err


def test_wandb_can_be_disabled():
    disabled = ["--trainer.logger.mode=disabled", "--trainer.logger.log_model=true"]
    assert main([*REGIONS, WANDB, BARE, *disabled, "--run_name=run"]) == 0
    assert Path("runs/run/summary.json").is_file()
    assert offline_runs(Path()) == []
