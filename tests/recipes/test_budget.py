"""`max_epochs` and `max_steps` over recipes, with the schedule and the validation following."""

import csv
import math

import pytest
import torch
import yaml
from lightning import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable
from torch.utils.data import DataLoader

from lightning_atlas.cli import main
from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.errors import InputError
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.recipes.command_line import read_options

# Five batches make three steps an epoch, the last of a single batch.
SMALL = """--config regions_spectral.yaml --trainer.callbacks [] --data.batch_size 8
    --trainer.limit_train_batches 5 --trainer.accumulate_grad_batches 2 --trainer.accelerator cpu
    --trainer.limit_val_batches 1 --trainer.limit_test_batches 1"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last(name):
    return f"runs/{name}/checkpoints/last.ckpt"


def fit(name, line):
    assert main(["fit", *line.split(), "--run_name", name]) == 0
    return torch.load(last(name), weights_only=True)


def validated_steps(folder):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [int(row["step"]) + 1 for row in rows if row.get("val/loss")]


@pytest.fixture
def rates(monkeypatch):
    seen = []

    def note(self, optimizer):
        seen.append(optimizer.param_groups[0]["lr"])

    monkeypatch.setattr(PairMethod, "on_before_optimizer_step", note)
    return seen


def cosine(steps):
    return [0.01 * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def test_epochs_set_the_length_and_the_saved_config_repeats_and_resumes(
    tmp_path, rates, monkeypatch
):
    (tmp_path / "short.yaml").write_text(
        "model: {class_path: lightning_atlas.methods.KernelContrastive}\ntrainer: {max_steps: 2}"
    )
    whole = fit("whole", f"{SMALL} --config short.yaml --trainer.max_epochs 3")
    assert rates == pytest.approx(cosine(9))
    assert validated_steps(tmp_path / "runs/whole") == [9]

    def crash_at(self, *_):
        if self.trainer.validating or self.global_step == stop:
            raise KeyError

    line = "--config runs/whole/config.yaml --checkpoint_every_n_steps 1"
    for stop, hook in ((4, "on_train_batch_start"), (9, "on_validation_batch_start")):
        with monkeypatch.context() as patch, pytest.raises(KeyError):  # noqa: PT012
            patch.setattr(PairMethod, hook, crash_at)
            fit(f"cut{stop}", line)
        resumed = fit(f"cut{stop}", f"--ckpt_path {last(f'cut{stop}')}")
        torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
        assert validated_steps(tmp_path / f"runs/cut{stop}") == [9]


@pytest.mark.parametrize("first", ["--trainer.max_steps 3", "--trainer.max_epochs 1"])
def test_more_epochs_on_resuming_lengthen_the_schedule(tmp_path, rates, first):
    fit("first", f"{SMALL} {first}")
    fit("longer", f"--ckpt_path {last('first')} --trainer.max_epochs 2")
    assert rates == pytest.approx(cosine(3) + cosine(6)[3:])
    assert validated_steps(tmp_path / "runs/longer") == [3, 6]


def test_more_steps_on_resuming_lengthen_the_schedule_and_move_the_validation(tmp_path, rates):
    fit("first", f"{SMALL} --trainer.max_steps 2 --trainer.val_check_interval 2")
    longer = parsed(f"--ckpt_path {last('first')} --trainer.max_steps 6")
    assert longer.val_check_interval == 6
    fit("longer", f"--ckpt_path {last('first')} --trainer.max_steps 6")
    assert rates == pytest.approx(cosine(2) + cosine(6)[2:])


def test_the_last_step_is_validated_though_the_interval_counts_batches(tmp_path):
    fit("run", f"{SMALL} --trainer.max_steps 6 --trainer.val_check_interval 6")
    assert validated_steps(tmp_path / "runs" / "run")[-1] == 6


def test_any_scheduler_follows_the_limit_that_comes_first(tmp_path):
    (tmp_path / "cycle.yaml").write_text("""
        model:
          init_args:
            lr_scheduler:
              class_path: torch.optim.lr_scheduler.OneCycleLR
              init_args: {max_lr: 0.01, total_steps: "${trainer.max_steps}"}
    """)
    both = "--trainer.max_epochs 2 --trainer.max_steps 50"
    checkpoint = fit("run", f"{SMALL} --config cycle.yaml {both}")
    assert checkpoint["global_step"] == checkpoint["lr_schedulers"][0]["total_steps"] == 6


def parsed(line):
    return parse_settings(make_parser("fit"), read_options(line.split())).trainer


@pytest.mark.parametrize(
    ("line", "steps", "epochs"),
    [
        ("-c dim_ua.yaml --trainer.max_epochs=7", -1, 7),
        ("--trainer.max_epochs 7 -c dim_ua.yaml", -1, 7),
        ("-c dim_ua.yaml -c epochs.yaml", -1, 7),
        ('-c dim_ua.yaml --trainer {"max_epochs":7}', -1, 7),
        ("-c dim_ua.yaml -c paper/atari_curve.yaml --trainer.max_epochs 7", -1, 7),
        ("-c dim_ua.yaml -c epochs.yaml --trainer.max_steps 5", 5, 7),
        ("-c dim_ua.yaml --trainer.max_steps 5 --trainer.max_epochs 7", 5, 7),
        ("-c dim_ua.yaml -c paper/atari.yaml --trainer.max_steps 500000", 500_000, -1),
    ],
)
def test_the_users_limit_replaces_the_recipes(tmp_path, line, steps, epochs):
    (tmp_path / "epochs.yaml").write_text("trainer: {max_epochs: 7}")
    trainer = parsed(line)
    assert (trainer.max_steps, trainer.max_epochs) == (steps, epochs)


def test_a_setting_that_cannot_follow_epochs_is_named(tmp_path):
    overlay = {"checkpoint_every_n_steps": "${trainer.max_steps}"}
    (tmp_path / "tied.yaml").write_text(yaml.safe_dump(overlay))
    with pytest.raises(InputError, match="checkpoint_every_n_steps follows"):
        parsed("-c dim_ua.yaml -c tied.yaml --trainer.max_epochs 2")


class Foreign(LightningModule):
    def __init__(self, scheduler: LRSchedulerCallable):
        super().__init__()
        self.layer, self.scheduler = torch.nn.Linear(2, 1), scheduler

    def training_step(self, batch):
        return self.layer(batch).sum()

    def test_step(self, batch):
        self.log("test/loss", self.training_step(batch))

    def train_dataloader(self):
        return DataLoader(torch.ones(7, 2), 2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]


def test_the_schedule_of_your_own_module_follows_too(tmp_path):
    scheduler = {"class_path": "CosineAnnealingLR", "init_args": {"T_max": "${trainer.max_steps}"}}
    model = {"class_path": f"{__name__}.Foreign", "init_args": {"scheduler": scheduler}}
    (tmp_path / "own.yaml").write_text(
        yaml.safe_dump({"model": model, "trainer": {"max_steps": 2}})
    )
    saved = fit("run", "-c own.yaml --trainer.max_epochs 2 --trainer.accelerator cpu")
    assert saved["global_step"] == saved["lr_schedulers"][0]["T_max"] == 8
