import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.tuner import Tuner

from lightning_atlas.data import SequenceDataModule


class Watching(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.learning_rate, self.seen = torch.nn.Parameter(torch.ones(())), 0.1, []

    def training_step(self, batch, _):
        self.seen.append(batch[0].flatten().tolist())
        return self.weight.square()

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)


def data(batch_size=8):
    signal = torch.randn(100, 1, generator=torch.Generator().manual_seed(0))
    return SequenceDataModule.from_arrays(signal, window=1, batch_size=batch_size)


@pytest.fixture
def trainer(tmp_path):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lambda **options: Trainer(
        accelerator="cpu", default_root_dir=tmp_path, **{"max_steps": 12} | quiet | options
    )


def batches(trainer, source):
    trainer.fit(model := Watching(), source)
    return model.seen


@pytest.mark.parametrize(
    ("finder", "options", "size"),
    [
        ("lr_find", {"num_training": 11}, 8),
        ("scale_batch_size", {"max_trials": 2}, 4),
        ("scale_batch_size", {"init_val": 32}, 64),  # The training split has 69 pairs.
        ("scale_batch_size", {"init_val": 32, "mode": "binsearch"}, 60),
    ],
)
def test_after_a_finder_training_sees_its_usual_batches(trainer, finder, options, size):
    model, source, fitting = Watching(), data(), trainer()
    getattr(Tuner(fitting), finder)(model, datamodule=source, **options)
    model.seen.clear()
    fitting.fit(model, source)
    assert model.seen == batches(trainer(), data(size))


@pytest.mark.parametrize(
    ("finder", "size"),
    [(LearningRateFinder(num_training_steps=11), 8), (BatchSizeFinder(max_trials=2), 4)],
)
def test_a_finder_as_a_callback_leaves_the_batches_alone_too(trainer, finder, size):
    assert batches(trainer(callbacks=[finder]), data())[-12:] == batches(trainer(), data(size))


def test_overfit_batches_repeats_the_first_batches(trainer):
    assert batches(trainer(overfit_batches=2), data()) == batches(trainer(), data())[:2] * 6
