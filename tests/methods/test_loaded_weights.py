"""A method sizes its layers by the data. That must never cost it weights that it was given."""

import json
import os

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.contracts import CHECKPOINT_KEY
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.methods import KernelContrastive, SimCLR, VICReg
from lightning_atlas.networks import MLP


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
    with pytest.raises(InputError, match=r"does not fit inputs of shape \[5\]"):
        estimator.fit(np.random.default_rng(0).normal(size=(200, 5)))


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
