"""Callbacks measure the inputs that a module's steps get, and the weights that are kept."""

import numpy as np
import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import (
    AtlasMonitor,
    Eigenbasis,
    FeatureMonitor,
    KernelPCA,
    LinearProbe,
)
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.commands.prediction_writer import write_predictions
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.subject import held_still
from tests.callbacks.strangers import Labelled, Stranger, Transparent, loaders, pairs, samples

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning"),
    pytest.mark.usefixtures("unsaved_figures"),
]

INPUTS, CLASSES, _ = samples(40, seed=0)
IMAGES = torch.arange(0, 240, 5, dtype=torch.uint8).reshape(4, 3, 2, 2)


@pytest.fixture(autouse=True)
def _skip_slow_drawing(monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)


class Records(Measurement):
    def __init__(self, inputs):
        super().__init__()
        self.inputs = inputs

    def measure(self, subject, split):
        self.features = subject.features(self.inputs)
        return {}


def hooked(name, hook):
    return type("Hooked", (Transparent,), {name: lambda self, batch, *_: hook(batch)})()


@pytest.mark.parametrize(
    "name", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
@pytest.mark.parametrize(
    ("row", "hook"),
    [
        (lambda x, y: (x, y), lambda batch: (batch[0].mul_(2), batch[1] - 1)),
        (lambda x, y: ((x, x), y), lambda batch: ([2 * view for view in batch[0]], batch[1])),
        (lambda x, y: {"label": y, "image": x}, lambda batch: (2 * batch["image"], batch["label"])),
    ],
)
def test_hooks_get_the_layout_they_were_written_for(make_trainer, name, row, hook):
    records = Records(INPUTS.clone())
    loader = DataLoader(list(map(row, INPUTS, CLASSES)), batch_size=7)
    make_trainer(callbacks=records).test(hooked(name, hook), loader, verbose=False)
    assert records.features.equal(2 * INPUTS)
    assert records.inputs.equal(INPUTS)


class Shifted(Labelled):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + (torch.rand(()) if self.trainer.training else 3), batch[1]


def test_a_datamodule_hook_serves_callbacks_and_predict(make_trainer, tmp_path):
    records = Records(INPUTS)
    make_trainer(callbacks=records).validate(Transparent(), Shifted(), verbose=False)
    assert records.features.equal(INPUTS + 3)
    with held_still(Transparent(), make_trainer(), Shifted()) as subject:
        write_predictions(subject, [(INPUTS,)], tmp_path / "p.npz")
    assert np.array_equal(np.load(tmp_path / "p.npz")["embeddings"], INPUTS + 3)


def test_a_hook_that_reads_other_entries_is_refused(make_trainer):
    model = hooked("on_after_batch_transfer", lambda b: (b[0] - b[1][:, None], b[1]))
    with pytest.raises(InputError, match="uses other entries"):
        make_trainer(callbacks=Records(INPUTS)).test(model, pairs(), verbose=False)


class Pixels(LightningModule):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.layer = prepare, nn.Linear(12, 3)

    def forward(self, images):
        return self.layer(self.prepare(images).flatten(1))

    def test_step(self, batch, batch_idx): ...


def features_of(make_trainer, model):
    records = Records(IMAGES)
    make_trainer(callbacks=records).test(model, DataLoader(TensorDataset(IMAGES), 4), verbose=False)
    return records.features


@pytest.mark.parametrize(
    ("prepare", "right"),
    [(lambda x: x, IMAGES / 255), (lambda x: x / 255, IMAGES), (lambda x: x / 127.5 - 1, IMAGES)],
)
def test_uint8_images_come_in_the_range_that_is_expected(make_trainer, prepare, right):
    model = Pixels(prepare)
    assert features_of(make_trainer, model).equal(model(right))


@pytest.mark.parametrize("prepare", [lambda x: (x - 0.45) / 0.22, lambda x: x.float()])
def test_an_unknown_range_is_refused_until_the_module_states_it(make_trainer, prepare):
    model = Pixels(prepare)
    with pytest.raises(InputError, match="takes_uint8"):
        features_of(make_trainer, torch.compile(model, backend="eager"))
    for model.takes_uint8, right in ((False, IMAGES / 255), (True, IMAGES)):
        assert features_of(make_trainer, model).equal(model(right))


def spectrum():
    noisy = TensorDataset(views := samples(1200, 1)[0], views + 0.3 * samples(1200, 2)[0])
    splits = dict.fromkeys(("train_loader", "val_loader", "test_loader"), DataLoader(noisy, 600))
    return KernelPCA(num_components=3, **splits)


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_measured_in_either_order(make_trainer, tmp_path, order):
    model, records = Stranger(), Records(INPUTS)
    callbacks = [EMAWeightAveraging(decay=0.9), records, spectrum()][::order]
    make_trainer(max_epochs=1, callbacks=callbacks).fit(model, pairs(), pairs())
    assert records.features.equal(model.eval()(INPUTS))
    Eigenbasis.load(tmp_path / "eigenbasis.pt", model)  # It refuses other weights.


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("call", ["validate", "test"])
def test_a_checkpoint_is_scored_by_its_averaged_weights(make_trainer, tmp_path, order, call):
    model, records = Stranger(), Records(INPUTS)
    trainer = make_trainer(
        max_epochs=1, callbacks=[EMAWeightAveraging(decay=0.9), records][::order]
    )
    trainer.callbacks.append(
        LambdaCallback(on_validation_end=lambda *_: trainer.save_checkpoint(tmp_path / "a.ckpt"))
    )
    trainer.fit(model, pairs(), pairs())
    averaged = records.features
    getattr(trainer, call)(model, pairs(), ckpt_path=tmp_path / "a.ckpt")
    assert records.features is not averaged
    assert records.features.equal(averaged)
    assert model.eval()(INPUTS).equal(averaged)


def test_a_basis_is_refused_beside_other_running_statistics(make_trainer, tmp_path):
    model = Stranger()
    make_trainer(max_epochs=1, callbacks=[spectrum()]).fit(model, pairs(), pairs())
    Eigenbasis.load(tmp_path / "eigenbasis.pt", model.double())
    model.train()(5 + INPUTS.double())
    with pytest.raises(InputError, match="running statistics"):
        Eigenbasis.load(tmp_path / "eigenbasis.pt", model)


def test_the_basis_belongs_to_stochastically_averaged_weights(make_trainer, tmp_path):
    model = Stranger()
    del model.layers[1]
    callbacks = [spectrum(), StochasticWeightAveraging(0.1, swa_epoch_start=1)]
    make_trainer(max_epochs=2, callbacks=callbacks, limit_val_batches=0).fit(model, pairs())
    functions = Eigenbasis.load(tmp_path / "eigenbasis.pt", model)(samples(1200, 1)[0])
    assert functions.square().mean(0).tolist() == pytest.approx([1] * 3, abs=0.1)


def everything():
    splits = loaders()
    monitors = [FeatureMonitor(**splits), AtlasMonitor(loader=splits["val_loader"])]
    return [LinearProbe(max_epochs=1, **splits), spectrum(), *monitors]


class Tunable(Stranger):
    lr, batch_size = 0.1, 8

    def train_dataloader(self):
        return DataLoader(pairs().dataset, self.batch_size)

    def val_dataloader(self):
        return [pairs(), pairs()]

    def validation_step(self, batch, batch_idx, dataloader_idx=0): ...

    test_dataloader, test_step = val_dataloader, validation_step


def test_several_loaders_and_the_tuner_change_no_score(make_trainer):
    model, trainer = Tunable(), make_trainer(max_epochs=1, callbacks=everything())
    Tuner(trainer).scale_batch_size(model, init_val=16, max_trials=2)
    Tuner(trainer).lr_find(model, num_training=15, update_attr=False)
    trainer.fit(model)
    in_fit = {name: float(value) for name, value in trainer.callback_metrics.items()}
    assert make_trainer(callbacks=everything()).validate(model, pairs(), verbose=False) == [in_fit]
    (alone,) = make_trainer(callbacks=everything()).test(model, pairs(), verbose=False)
    assert trainer.test(model, verbose=False) == [alone, alone]


@pytest.mark.parametrize("kind", [LinearProbe, FeatureMonitor, KernelPCA])
def test_dict_batches_are_refused_by_name(make_trainer, kind):
    splits = {name: [(INPUTS, INPUTS if kind is KernelPCA else CLASSES)] for name in loaders()}
    callback = kind(**splits | {"test_loader": [{"image": INPUTS, "label": CLASSES}]})
    callback.num_components = 3
    with pytest.raises(InputError, match=r"holds a dict|as \(x1, x2\)"):
        make_trainer(callbacks=callback).test(Stranger(), pairs())


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_codes_that_are_not_floats_have_the_spectrum_of_their_floats(make_trainer, dtype):
    class Codes(Transparent):
        def __init__(self, dtype):
            super().__init__()
            self.kind = dtype

        def forward(self, inputs):
            return (inputs > 0).to(self.kind)

    def score(dtype):
        callback = KernelPCA(num_components=3, max_features=4, baseline=False)
        (metrics,) = make_trainer(callbacks=callback).test(Codes(dtype), Labelled(), verbose=False)
        return metrics["test/spectrum/held_out_mean"]

    assert score(dtype) == score(torch.float32) > 0.9
