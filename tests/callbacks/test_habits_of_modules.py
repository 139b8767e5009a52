"""Modules and loaders as people write them. Each good encoder trains at a rate near zero."""

import copy
import json

import numpy as np
import pytest
import torch
from filelock import FileLock
from lightning import LightningDataModule, seed_everything
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, default_collate

from lightning_atlas import load_run
from lightning_atlas.callbacks import DistributionShift, FeatureMonitor, LinearProbe, RunReport
from lightning_atlas.contracts import Variable
from lightning_atlas.errors import InputError
from tests.callbacks.strangers import (
    SPLITS,
    Labelled,
    Stranger,
    Transparent,
    loaders,
    pairs,
    samples,
)

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("unsaved_figures")]
TRAINED, CONTROL = "test/probe/accuracy", "test/untrained/probe/accuracy"


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("lightning_atlas.callbacks.run_report.write_report", lambda *_: [])


class Good(Stranger):
    """It starts with the three inputs that decide the class."""

    rate, width = 1e-9, 3

    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Linear(6, 3), nn.Linear(3, 3)
        self.layers.weight.data = torch.eye(6)[:3].clone()

    def forward(self, inputs):
        return self.layers(inputs)[:, : self.width]

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.head(self.layers(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


class KeepsLosses(Good):
    def on_train_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append(super().training_step(batch, batch_idx))
        return self.losses[-1]


class LazyHead(Good):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)


class TrainReturnsNothing(Good):
    def train(self, mode=True):
        super().train(mode)


class LogsInForward(Good):
    def forward(self, inputs):
        self.log("size", inputs.norm())
        return super().forward(inputs)


class PreparesByTrainer(Good):
    def prepare_inputs(self, inputs):
        return inputs * self.trainer.max_epochs


@pytest.fixture
def fitted(make_trainer):
    def fit(model, *more, **own):
        probe = LinearProbe(["converged"], baseline=False, **loaders() | own)
        trainer = make_trainer(max_epochs=1, callbacks=[probe, *more])
        trainer.fit(model, pairs(), pairs())
        return trainer

    return fit


def scores(trainer, model):
    return trainer.test(model, pairs(), verbose=False)[0]


@pytest.mark.parametrize(
    "kind", [KeepsLosses, LazyHead, TrainReturnsNothing, LogsInForward, PreparesByTrainer]
)
def test_the_control_is_the_start(fitted, kind):
    found = scores(fitted(model := kind()), model)
    assert found[CONTROL] == found[TRAINED] > 0.95


def test_the_control_follows_a_setting_that_changes_after_the_fit(fitted):
    (model := Good()).width = 1
    trainer = fitted(model)
    model.width = 3
    found = scores(trainer, model)
    assert found[CONTROL] == found[TRAINED] > 0.95


def test_the_control_is_the_start_once_a_head_is_taken_off(fitted):
    trainer = fitted(model := Good())
    model.head = nn.Identity()
    assert scores(trainer, model)[CONTROL] > 0.95


def test_the_controls_hooks_use_its_own_weights(fitted, make_trainer):
    class EncodesInHook(Transparent):
        def on_after_batch_transfer(self, batch, index):
            return self.layers[0](batch[0]), batch[1]

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(*batch)

    start = copy.deepcopy(model := EncodesInHook())
    found = scores(fitted(model), model)
    probe = LinearProbe(["converged"], baseline=False, **loaders())
    assert found[CONTROL] == scores(make_trainer(callbacks=probe), start)[TRAINED] < found[TRAINED]


@pytest.mark.parametrize("seed", range(8))
def test_a_hook_that_tosses_one_coin_for_a_batch_is_refused(make_trainer, seed):
    class Flips(Good):
        def on_after_batch_transfer(self, batch, index):
            return batch[0].flip(1) if torch.rand(()) < 0.5 else batch[0], batch[1]

    seed_everything(seed)
    with pytest.raises(InputError, match="augments outside training"):
        scores(make_trainer(callbacks=LinearProbe(**loaders())), Flips())


class Augmented(TensorDataset):
    generator = None

    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + 0.01 * (self.generator or np.random).normal(), label


@pytest.mark.parametrize("generator", [None, np.random.default_rng(0)])
def test_augmented_training_data_is_no_other_data_under_another_seed(fitted, generator):
    data = Augmented(*loaders()["train_loader"].dataset.tensors)
    data.generator = generator
    trainer = fitted(model := Good(), train_loader=DataLoader(data, 64))
    seed_everything(7)
    assert not [name for name in scores(trainer, model) if "refitted" in name]


def test_padded_sequences_are_probed_without_a_baseline(make_trainer):
    def padded(split):
        inputs, classes, _ = samples(200, SPLITS.index(split))
        batches = enumerate(zip(inputs.split(50), classes.split(50), strict=True))
        return [(rows[:, None].repeat(1, 5 + number, 1), own) for number, (rows, own) in batches]

    class FirstStep(Good):
        def forward(self, inputs):
            return super().forward(inputs[:, 0])

    probe = LinearProbe(["converged"], **{f"{split}_loader": padded(split) for split in SPLITS})
    found = scores(make_trainer(callbacks=probe), FirstStep())
    assert found[TRAINED] > 0.9
    assert "test/baseline/probe/accuracy" not in found


def test_a_collate_function_may_drop_rows(make_trainer):
    def valid(rows):
        return default_collate([row for row in rows if row[0][5] < 1])

    data = [TensorDataset(*samples(3000, seed)[:2]) for seed in range(3)]
    own = {
        f"{split}_loader": DataLoader(rows, 64, collate_fn=valid)
        for split, rows in zip(SPLITS, data, strict=True)
    }
    assert scores(make_trainer(callbacks=FeatureMonitor(**own)), Good())["test/knn/accuracy"] > 0.9


@pytest.mark.parametrize("factor", [100, 1000])
def test_a_few_wild_rows_do_not_spoil_the_whitened_probe(make_trainer, factor):
    own = {}
    for seed, split in enumerate(SPLITS):
        inputs, classes, _ = samples(1000, seed)
        inputs[::100] *= factor
        own[f"{split}_loader"] = DataLoader(TensorDataset(inputs, classes), 256)
    found = scores(make_trainer(callbacks=LinearProbe(["whitened"], **own)), Transparent())
    assert found["test/whitened_probe/accuracy"] > 0.95


def test_load_run_applies_the_hook_of_a_datamodule_that_is_not_set_up(make_trainer, tmp_path):
    class Halves(LightningDataModule):
        def setup(self, stage):
            self.loader = pairs()

        def train_dataloader(self):
            return self.loader

        val_dataloader = test_dataloader = train_dataloader

        def on_after_batch_transfer(self, batch, index):
            return batch[0] / 2, batch[1]

    trainer = make_trainer(max_epochs=1, callbacks=[RunReport()], enable_checkpointing=True)
    trainer.fit(model := Good(), Halves())
    inputs = samples(5, 0)[0]
    run = load_run(tmp_path, model=Good(), data=Halves())
    torch.testing.assert_close(run.transform(inputs), model(inputs / 2))


def test_a_run_leaves_a_folder_to_the_process_that_is_running_there(fitted, tmp_path):
    with FileLock(tmp_path / ".lock"):  # A lock of its own stands for another process.
        fitted(Good(), RunReport("second"))
    fitted(Good(), RunReport("first"))
    names = [json.loads((tmp_path / f / "summary.json").read_text()) for f in (".", "fit_2")]
    assert [summary["recipe"] for summary in names] == ["first", "second"]
    assert not list(tmp_path.rglob(".lock"))


def test_a_newly_built_control_borrows_hooks_that_need_setup(make_trainer):
    class Centres(Good):
        def setup(self, stage):
            self.mean = 0.1

        def on_after_batch_transfer(self, batch, index):
            return batch[0] - self.mean, batch[1]

        def untrained_copy(self):
            (new := Centres()).layers.reset_parameters()
            return new

    found = scores(make_trainer(callbacks=LinearProbe(["converged"], **loaders())), Centres())
    assert found[CONTROL] < 0.9 < found[TRAINED]


def test_other_training_inputs_with_the_same_labels_are_other_data(fitted):
    trainer = fitted(model := Good())
    inputs, labels = loaders()["train_loader"].dataset.tensors
    trainer.callbacks[0].loaders["train"] = DataLoader(TensorDataset(inputs.roll(1, 1), labels), 64)
    found = scores(trainer, model)
    assert found["test/refitted/probe/accuracy"] < 0.6 < 0.95 < found[TRAINED]


def test_a_loader_may_have_a_batch_sampler(make_trainer):
    own = {
        name: DataLoader(
            data := plain.dataset, batch_sampler=BatchSampler(range(len(data)), 9, False)
        )
        for name, plain in loaders().items()
    }
    assert scores(make_trainer(callbacks=LinearProbe(**own)), Good())[TRAINED] > 0.95


def test_rare_classes_may_differ_only_in_their_size(make_trainer):
    own = {}
    for seed, split in enumerate(SPLITS):
        inputs, classes = samples(1000, seed)[0], (torch.arange(1000) % 25 - 22).clamp(min=0)
        inputs[:, 0] += 300 * classes**2
        own[f"{split}_loader"] = DataLoader(TensorDataset(inputs, classes), 256)
    found = scores(make_trainer(callbacks=LinearProbe(["whitened"], **own)), Transparent())
    assert found["test/whitened_probe/accuracy"] > 0.99


def test_a_shift_scores_the_runs_own_probe_also_when_other_data_is_tested(make_trainer):
    callbacks = [LinearProbe(["converged"]), DistributionShift(data=Labelled())]
    (trainer := make_trainer(max_epochs=1, callbacks=callbacks)).fit(model := Good(), Labelled())
    for _, labels in (other := Labelled()).splits.values():
        labels[:, 0] = (labels[:, 0] + 1) % 3
    (found,) = trainer.test(model, other, verbose=False)
    assert found[TRAINED] < 0.1 < 0.9 < found["test/transfer/probe/accuracy"]


def test_unlabelled_rows_of_shifted_data_are_refused(make_trainer):
    inputs, labels = loaders(regression=True)["test_loader"].dataset.tensors
    shift = DistributionShift(test_loader=[(inputs, labels.abs().where(inputs[:, 5] > 0, -1))])
    probe = LinearProbe(task="regression", **loaders(regression=True))
    with pytest.raises(InputError, match="ignore_label"):
        scores(make_trainer(callbacks=[probe, shift]), Good())


def test_a_saved_probe_knows_a_number_in_another_spelling(make_trainer):
    class Named(Labelled):
        def __init__(self, *classes):
            super().__init__()
            self.classes = classes

        def label_variables(self):
            return [Variable("class", classes=self.classes), Variable("sum", task="regression")]

    shift = DistributionShift(data=Named("1", "2", "10"))
    trainer = make_trainer(callbacks=[LinearProbe(["converged"]), shift])
    (found,) = trainer.test(Good(), Named("01", "2.0", "10"), verbose=False)
    assert found["test/transfer/probe/accuracy"] == found[TRAINED]


def test_the_splits_that_a_checkpoint_restores_are_the_ones_scored(make_trainer, tmp_path):
    class Restores(Labelled):
        def state_dict(self):
            return {"rows": 90}

        def load_state_dict(self, state):
            self.splits = {s: [x[: state["rows"]] for x in own] for s, own in self.splits.items()}

        def label_groups(self, split):
            return [str(row % 9) for row in range(len(self.splits[split][0]))]

    (first := make_trainer(max_epochs=1)).fit(Good(), data := Restores())
    first.save_checkpoint(path := tmp_path / "a.ckpt")
    data.load_state_dict(data.state_dict())
    restored, plain = (
        make_trainer(callbacks=LinearProbe(["converged"])).test(Good(), own, path, verbose=False)
        for own in (Restores(), data)
    )
    assert restored == plain
