import json

import pytest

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
