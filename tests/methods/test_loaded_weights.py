"""A method sizes its layers by the data. That must never cost it what a user did to them."""

import json
import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.contracts import CHECKPOINT_KEY
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.methods import STDIM, EdgePrediction, KernelContrastive, SimCLR, VICReg
from lightning_atlas.networks import MLP, WindowEncoder
from tests.networks.sprites import sprite_frames


def views(*shape):
    return DataLoader([(x, x.flip(-1)) for x in torch.rand(16, *shape)], batch_size=8)


@pytest.fixture
def trained(make_trainer):
    def trained(model, data):
        make_trainer(max_steps=2).fit(model, data)
        return model

    return trained


LOADS = {
    "state dict": lambda new, old: new.load_state_dict(old.state_dict()),
    "plain dict": lambda new, old: new.load_state_dict(dict(old.state_dict())),
    "encoder alone": lambda new, old: new.encoder.load_state_dict(old.encoder.state_dict()),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_loaded_weights_are_tested_on_another_size_than_the_default(trained, make_trainer, load):
    old, new = trained(SimCLR(), views(3, 16, 16)), SimCLR()
    load(new, old)
    make_trainer().test(new, views(3, 16, 16), verbose=False)
    torch.testing.assert_close(new.encoder.state_dict(), old.encoder.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_data_that_loaded_weights_do_not_fit_is_refused(trained, make_trainer, load):
    load(new := SimCLR(), trained(SimCLR(), views(3, 16, 16)))
    with pytest.raises(InputError, match=r"\[1, 16, 16\]"):
        make_trainer(max_steps=1).fit(new, views(1, 16, 16))


@pytest.mark.parametrize("make", [KernelContrastive, lambda: VICReg(encoder=MLP(6, [8]))])
def test_a_method_that_has_seen_no_data_takes_a_state_dict(trained, make, tmp_path):
    old, new, inputs = trained(make(), views(6)).eval(), make().eval(), torch.rand(4, 6)
    torch.save(old.state_dict(), tmp_path / "weights.pt")
    new.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert new(inputs).equal(old(inputs))


def test_the_estimator_refuses_rows_that_a_trained_method_does_not_fit(trained):
    estimator = PairEigenfunctions(method=trained(KernelContrastive(), views(6)), scale=False)
    with pytest.raises(InputError, match=r"Inputs of shape \[5\] get other layers"):
        estimator.fit(np.random.default_rng(0).normal(size=(200, 5)))


def test_loading_keeps_the_parameters_that_an_optimizer_holds(trained):
    new = SimCLR(backbone="small")
    held = [*map(id, new.parameters())]
    new.load_state_dict(trained(SimCLR(backbone="small"), views(3, 16, 16)).state_dict())
    assert [*map(id, new.parameters())] == held


def test_a_shape_of_numpy_integers_leaves_the_weights_free_of_pickles(tmp_path):
    torch.save(VICReg(input_shape=[np.int64(6)]).state_dict(), tmp_path / "weights.pt")
    (new := VICReg()).load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert new.input_shape == (6,)


def test_rounding_is_no_training_and_meta_layers_are_not_made():
    assert not SimCLR(backbone="small").bfloat16().has_trained()
    with torch.device("meta"), mock.patch.object(SimCLR, "to"):
        assert all(weight.is_meta for weight in SimCLR(backbone="small").parameters())


def test_a_rate_that_is_set_back_wins(make_trainer):
    model = VICReg(learning_rate=0.5)
    model.learning_rate = 0.25
    make_trainer().validate(model, views(6), verbose=False)
    model.learning_rate = 0.5
    (trainer := make_trainer(max_steps=1)).fit(model, views(6))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_weights_without_their_shape_are_refused_by_a_method_without_layers(trained):
    weights = dict(trained(KernelContrastive(), views(6)).state_dict())
    with pytest.raises(InputError, match="no layers yet"):
        KernelContrastive().load_state_dict(weights, strict=False)


def test_a_frozen_and_hooked_encoder_stays_so_on_another_size(trained):
    model, calls = SimCLR(backbone="small"), []
    model.encoder.requires_grad_(False).register_forward_hook(lambda *_: calls.append(1))
    before = [weight.clone() for weight in model.encoder.parameters()]
    trained(model, views(3, 16, 16))
    torch.testing.assert_close([*model.encoder.parameters()], before, rtol=0, atol=0)
    assert calls
    assert model.hparams["input_shape"] == [3, 16, 16]
    torch.testing.assert_close([*model.untrained_copy().encoder.parameters()], before)


def test_changed_layers_are_refused_where_the_data_gets_others(trained):
    model = SimCLR(backbone="resnet18")
    model.encoder.requires_grad_(False)
    with pytest.raises(InputError, match="input_shape="):
        trained(model, views(3, 80, 80))  # It gets ImageNet's first layer, and not CIFAR's.


def with_other_activations():
    model = KernelContrastive(input_shape=[6])
    for layer in model.encoder.modules():
        for name, child in layer.named_children():
            if not [*child.parameters()] and not isinstance(child, torch.nn.Flatten):
                setattr(layer, name, torch.nn.Tanh())
    return model


def with_assigned_encoder():
    model = KernelContrastive()
    model.encoder = torch.nn.Linear(6, 7)
    return model


@pytest.mark.parametrize("edited", [with_other_activations, with_assigned_encoder])
def test_an_edited_encoder_trains_and_must_be_passed_to_load(make_trainer, tmp_path, edited):
    model, inputs = edited(), torch.rand(4, 6)
    encoder, trainer = model.encoder, make_trainer(max_steps=2)
    trainer.fit(model, views(6))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    assert model.encoder is encoder
    with pytest.raises(InputError, match="Pass `encoder=` again"):
        KernelContrastive.load_from_checkpoint(path)
    loaded = KernelContrastive.load_from_checkpoint(path, encoder=edited().encoder)
    assert loaded.eval()(inputs).equal(model.eval()(inputs))


def test_a_subclass_may_add_layers_and_still_follows_the_data(trained):
    class WithAnotherHead(SimCLR):
        def __init__(self):
            super().__init__(backbone="small")
            self.other = torch.nn.Linear(2, 2).requires_grad_(False)
            self.scale = torch.nn.Parameter(torch.ones(()))

    assert trained(WithAnotherHead(), views(1, 16, 16)).input_shape == (1, 16, 16)


@pytest.mark.parametrize("place", [lambda model: model, lambda model: model.hparams])
def test_a_changed_rate_is_used_and_stored_and_any_other_argument_refused(make_trainer, place):
    place(model := VICReg()).learning_rate = 0.125
    (trainer := make_trainer(max_steps=1)).fit(model, views(6))
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.hparams["learning_rate"] == 0.125
    place(model := SimCLR(backbone="small")).temperature = 0.1
    with pytest.raises(InputError, match=r"as in SimCLR\(temperature=\.\.\.\)"):
        make_trainer(max_steps=1).fit(model, views(3, 16, 16))


def test_a_method_keeps_its_own_arguments_inside_another_module():
    class Holder(LightningModule):
        def __init__(self, temperature):
            super().__init__()
            self.method = SimCLR(backbone="small", temperature=temperature / 2)

    assert Holder(7).method.hparams["temperature"] == 3.5


class Holding(LightningModule):
    def __init__(self, method, sample=None):
        super().__init__()
        self.method, self.sample = method, sample

    def on_fit_start(self):
        if self.sample is not None:
            self.method.fit_statistics(lambda count: [self.sample[:count]])

    def training_step(self, batch, _):
        return sum(self.method.loss_terms(*batch).values())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (partial(STDIM, 8, foreground=True), sprite_frames(16, (48, 40))),
        (partial(EdgePrediction, 4, num_edges=16), sprite_frames(16, (48, 40))),
        (lambda **shape: VICReg(encoder=WindowEncoder(), **shape), torch.rand(16, 2, 32)),
    ],
)
def test_a_method_inside_another_module_never_trains_without_its_statistics(make, inputs, trained):
    data, shape = DataLoader([(x, x) for x in inputs], batch_size=8), inputs.shape[1:]
    with pytest.raises(InputError, match=r"call method\.fit_statistics"):
        trained(Holding(make(input_shape=shape)), data)
    method = trained(Holding(make(input_shape=shape), inputs), data).method
    fitted = [value for name, value in method.named_buffers() if name.endswith("is_fitted")]
    assert fitted == [True]


def test_a_callback_may_try_a_method_before_its_statistics_are_fitted(make_trainer):
    windows, model = torch.rand(16, 2, 32), VICReg(encoder=WindowEncoder())
    trying = LambdaCallback(on_fit_start=lambda _, module: module(windows))
    trainer = make_trainer(max_steps=1, callbacks=trying)
    trainer.fit(model, DataLoader([(x, x) for x in windows], batch_size=8))
    assert trainer.global_step == 1


def test_the_weights_in_a_spawned_fits_checkpoint_name_no_file():
    model = VICReg(input_shape=[5])
    model.data_history = [{"id": "a", "names": "smith"}]
    model.trainer = Trainer(accelerator="cpu", strategy="ddp_spawn", logger=False)
    for status in (TrainerStatus.RUNNING, TrainerStatus.FINISHED):
        model.trainer.state.status = status
        assert ("smith" in str(model.state_dict()._metadata)) == (status == "finished")


def test_a_method_without_statistics_trains_inside_another_module(trained):
    method = trained(Holding(VICReg(input_shape=[5])), views(5)).method
    assert not method.encoder[1].weight.equal(method.untrained_copy().encoder[1].weight)


def fit_and_test_in_forks(folder):
    signal = np.random.default_rng(0).normal(size=(1000, 3)).cumsum(0)
    model, data = (
        KernelContrastive(),
        SequenceDataModule.from_arrays(signal, window=4, batch_size=8),
    )
    trainer = Trainer(
        accelerator="cpu",
        strategy="ddp_fork",
        devices=2,
        max_steps=3,
        val_check_interval=3,
        callbacks=[KernelPCA(num_components=2, max_features=8), RunReport()],
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    del os.environ["LOCAL_RANK"]
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    return model.state_dict(), [entry["id"] for entry in model.data_history]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_processes_return_the_layers_that_they_made_and_what_they_saw(tmp_path):
    ((weights, seen),) = on_processes(1, fit_and_test_in_forks, tmp_path, accelerator=None)
    (path,) = tmp_path.rglob("*.ckpt")
    saved = torch.load(path, weights_only=True)
    torch.testing.assert_close(weights, saved["state_dict"], rtol=0, atol=0)
    assert seen == [entry["id"] for entry in saved[CHECKPOINT_KEY]["data_history"]] != []
    summaries = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("summary.json"))]
    assert "test/loss" in summaries[-1]["metrics"]
    assert summaries[-1]["budget"]["steps"] == 3
