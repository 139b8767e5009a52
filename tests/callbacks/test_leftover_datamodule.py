import json

import pytest
import torch

from lightning_atlas.callbacks import FeatureMonitor, RunReport
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.methods import VICReg


def test_scoring_loaders_after_a_datamodule_says_which_data_is_measured(make_trainer, tmp_path):
    callbacks = [FeatureMonitor(num_samples=16), RunReport()]
    trainer = make_trainer(max_steps=2, limit_val_batches=0, callbacks=callbacks)
    trainer.fit(model := VICReg(), RegionsDataModule())
    with pytest.warns(AtlasWarning, match="still holds an earlier RegionsDataModule"):
        trainer.test(model, RegionsDataModule(seed=5).test_dataloader(), verbose=False)
    notes = json.loads((tmp_path / "summary.json").read_bytes())["notes"]
    assert any("from the loaders given to the last call" in note for note in notes)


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
    assert not any("still holds" in text for text in monitor.findings.warnings)
