import pytest
import torch

from lightning_atlas.callbacks import FeatureMonitor
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import VICReg


def test_an_earlier_datamodule_is_never_scored_in_place_of_a_loader(make_trainer):
    trainer = make_trainer(max_steps=2, limit_val_batches=0, callbacks=FeatureMonitor())
    trainer.fit(model := VICReg(), RegionsDataModule())
    with pytest.raises(InputError, match="RegionsDataModule of an earlier call"):
        trainer.test(model, RegionsDataModule(seed=5).test_dataloader(), verbose=False)


def test_callbacks_with_their_own_loaders_do_not_mind_an_earlier_datamodule(make_trainer):
    data = RegionsDataModule()
    inputs = data.pair_batches("train", 32)[0].anchor
    labelled = [(inputs, torch.arange(32) % 2)]
    monitor = FeatureMonitor(train_loader=labelled, val_loader=labelled, test_loader=labelled)
    trainer = make_trainer(
        max_steps=2, limit_val_batches=0, limit_test_batches=1, callbacks=[monitor]
    )
    trainer.fit(model := VICReg(), data)
    (scores,) = trainer.test(model, data.test_dataloader(), verbose=False)
    assert "test/knn/accuracy" in scores
