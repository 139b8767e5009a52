"""A resumed run against one that was never stopped, bit for bit."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_atlas import data, methods
from lightning_atlas.errors import InputError
from lightning_atlas.runs import checkpoints
from lightning_atlas.runs.checkpoints import LatestCheckpoint
from lightning_atlas.runs.signals import StopSignals
from tests.data.mnist.test_mnist import write_mnist

pytestmark = pytest.mark.usefixtures("unsaved_figures")
DECAY = partial(ExponentialLR, gamma=0.9)
PLATEAU = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=1e9, threshold_mode="abs")


class Log(Callback):
    """What happens in a run: each batch with its place and rate, and each validation."""

    def __init__(self):
        self.events = []

    def on_train_batch_start(self, trainer, module, batch, index):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.events.append((trainer.global_step, trainer.current_epoch, index, rate))

    def on_validation_end(self, trainer, module):
        self.events.append((trainer.global_step, float(trainer.callback_metrics["val/loss"])))


class Crash(Exception):
    pass


class CrashAfterSaving(LatestCheckpoint):
    """Crashes each time that it has saved a new step."""

    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        self.first_step = trainer.global_step

    def _save(self, trainer, position):
        super()._save(trainer, position)
        if trainer.global_step not in (self.first_step, trainer.max_steps):
            raise Crash


def train(make_trainer, make_model, make_data, path=None, every=1, **options):
    """The final weights and the events. With a `path`, the run resumes at every checkpoint."""
    log, resumes = Log(), 0
    while True:
        torch.manual_seed(resumes)  # A resumed run must take nothing from its own seed.
        model = make_model()
        saving = [CrashAfterSaving(path, StopSignals(), every_n_steps=every)] if path else []
        trainer = make_trainer(
            callbacks=[log, *saving],
            enable_checkpointing=bool(path),
            limit_val_batches=2,
            **options,
        )
        try:
            trainer.fit(model, make_data(), ckpt_path=path if resumes else None)
        except Crash:
            resumes += 1
        else:
            assert bool(resumes) == bool(path)
            return model.state_dict(), log.events


def assert_resumes_exactly(make_trainer, tmp_path, make_model, make_data, every=1, **options):
    weights, events = train(make_trainer, make_model, make_data, **options)
    path = tmp_path / "last.ckpt"
    resumed = train(make_trainer, make_model, make_data, path, every, **options)
    assert resumed[1] == events
    torch.testing.assert_close(resumed[0], weights, rtol=0, atol=0)
    return events


def with_dropout(width):
    return nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8))


def regions(batch_size=16):
    return data.RegionsDataModule(batch_size=batch_size)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
@pytest.mark.parametrize(
    "schedule",
    [
        {"max_epochs": 3, "precision": "bf16-mixed"},
        {"max_epochs": 5, "check_val_every_n_epoch": 2},
        {"max_steps": 8, "precision": "64-true"},
        {"max_steps": 9, "val_check_interval": 2, "check_val_every_n_epoch": None},
        {"max_steps": 5, "accumulate_grad_batches": 2},
        {"max_steps": 7, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_a_run_resumes_from_every_step_of_every_schedule(make_trainer, tmp_path, schedule):
    def make_model():
        return methods.SpIN(with_dropout(60), num_eigenfunctions=3, lr_scheduler=PLATEAU)

    options = schedule | {"limit_train_batches": 3}
    events = assert_resumes_exactly(make_trainer, tmp_path, make_model, regions, **options)
    rates = {event[3] for event in events if len(event) == 4}
    assert len(rates) > 1  # The scheduler has acted.


def test_a_run_that_stopped_early_stops_there_again(make_trainer, tmp_path):
    def fit(ckpt_path):
        stopping = EarlyStopping("val/loss", min_delta=1e9, patience=2)
        callbacks = [stopping, LatestCheckpoint(tmp_path / "last.ckpt", StopSignals())]
        schedule = {"val_check_interval": 2, "check_val_every_n_epoch": None, "max_steps": 20}
        trainer = make_trainer(
            callbacks=callbacks, enable_checkpointing=True, limit_val_batches=1, **schedule
        )
        trainer.fit(methods.VICReg(), regions(), ckpt_path=ckpt_path)
        return trainer.global_step

    assert fit(None) == fit(tmp_path / "last.ckpt") == 6


class Clocked(LatestCheckpoint):
    """Notes the steps that it saves."""

    def _save(self, trainer, position):
        super()._save(trainer, position)
        self.steps = [*getattr(self, "steps", ()), trainer.global_step]


def test_checkpoints_follow_the_clock(make_trainer, tmp_path, monkeypatch):
    saver = Clocked(tmp_path / "last.ckpt", StopSignals())
    trainer = make_trainer(
        callbacks=saver, enable_checkpointing=True, max_steps=10, limit_val_batches=0
    )
    monkeypatch.setattr(checkpoints, "monotonic", lambda: 45 * trainer.global_step)
    trainer.fit(methods.VICReg(), regions())
    assert saver.steps == [3, 6, 9, 10]


def atari(folder):
    rng = np.random.default_rng(0)
    episodes = [list(rng.integers(0, 256, (6, 1, 210, 160), np.uint8)) for _ in range(5)]
    return lambda: data.AtariARIDataModule.from_episodes(episodes[:3], episodes[3:], batch_size=4)


def write_images(folder, count, side):
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).save(path)


def image_folder(folder):
    write_images(folder, 40, 16)
    return lambda: data.ImageFolderDataModule(folder, image_size=16, batch_size=8)


def cifar10(folder):
    write_images(folder / "cifar10" / "train", 30, 32)
    write_images(folder / "cifar10" / "test", 4, 32)
    return lambda: data.CIFAR10DataModule(folder, batch_size=8)


def mnist(folder):
    write_mnist(folder)
    return lambda: data.MNISTDataModule(folder, num_images=64, batch_size=16)


def sequence(folder):
    folder.mkdir()
    np.save(folder / "signal.npy", np.random.default_rng(0).normal(size=(200, 2)))
    return lambda: data.SequenceDataModule(folder / "signal.npy", window=4, batch_size=32)


SMALL = {"backbone": "small", "projection_dim": 4}
ATLAS = {"num_charts": 2, "chart_dim": 4}
CASES = [
    (methods.DIMUA, ATLAS, atari),  # Trains one shared update for all charts.
    (methods.DIMUA, ATLAS | {"uniform_prior_weight": 1.0}, atari),  # Draws noise.
    (methods.STDIM, {"feature_dim": 4}, atari),
    (methods.SimCLR, SMALL, image_folder),
    (methods.SimCLRUA, SMALL | ATLAS, cifar10),
    (methods.MSimCLR, SMALL | ATLAS, image_folder),
    (methods.KernelContrastive, {}, mnist),
    (methods.NeuralEF, {"num_eigenfunctions": 3}, sequence),
    (methods.SpIN, {"num_eigenfunctions": 3}, sequence),
    (methods.VICReg, {}, lambda _: regions),
]


@pytest.mark.parametrize(
    ("method", "arguments", "source"), CASES, ids=[case[0].__name__ for case in CASES]
)
def test_every_method_and_datamodule_resumes(make_trainer, tmp_path, method, arguments, source):
    make_model = partial(method, lr_scheduler=DECAY, **arguments)
    options = {"max_steps": 5, "val_check_interval": 5, "check_val_every_n_epoch": None}
    assert_resumes_exactly(
        make_trainer, tmp_path, make_model, source(tmp_path / "in"), 2, **options
    )


@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 2}], ids=str)
@pytest.mark.parametrize("budget", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
def test_lightnings_own_checkpoints_resume_too(make_trainer, tmp_path, every, budget):
    def fit(ckpt_path, **options):
        model = methods.SpIN(with_dropout(60), num_eigenfunctions=3, lr_scheduler=DECAY)
        trainer = make_trainer(limit_train_batches=3, limit_val_batches=0, **budget, **options)
        trainer.fit(model, regions(), ckpt_path=ckpt_path)
        return model.state_dict()

    saving = ModelCheckpoint(tmp_path / "all", save_top_k=-1, **every)
    weights = fit(None, callbacks=[saving], enable_checkpointing=True)
    first = shutil.copy(min((tmp_path / "all").iterdir()), tmp_path)
    torch.testing.assert_close(fit(first), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch_size", "options", "message"),
    [
        (8, {}, r"global batch of 16, and this run has 8 .* Set batch_size to 16"),
        (16, {"accumulate_grad_batches": 2}, "would change the global batch"),
    ],
)
def test_another_global_batch_is_refused(make_trainer, tmp_path, batch_size, options, message):
    limits = {"limit_train_batches": 2, "limit_val_batches": 0}
    trainer = make_trainer(max_epochs=1, **limits)
    trainer.fit(methods.VICReg(), regions())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=message):
        make_trainer(max_epochs=2, **limits, **options).fit(
            methods.VICReg(), regions(batch_size), ckpt_path=tmp_path / "last.ckpt"
        )


@pytest.mark.parametrize("stop", [3, 4])
def test_a_schedule_that_asks_for_the_number_of_steps_resumes_at_the_right_batch(
    stop, make_trainer, tmp_path
):
    """`estimated_stepping_batches` makes the loader before Lightning restores its position."""

    class Asks(methods.KernelContrastive):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    def fit(ckpt_path=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1)
        options = {"limit_train_batches": 3, "limit_val_batches": 0, "enable_checkpointing": True}
        trainer = make_trainer(max_epochs=3, callbacks=[saver], **options)
        trainer.fit(model := Asks(), data.RegionsDataModule(batch_size=16), ckpt_path=ckpt_path)
        return model.state_dict()

    whole = fit()
    torch.testing.assert_close(fit(tmp_path / f"step={stop}.ckpt"), whole, rtol=0, atol=0)
