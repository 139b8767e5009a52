import warnings

import pytest
from lightning import Trainer

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.methods import KernelContrastive


class Remembering(RegionsDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__(batch_size=batch_size)
        self.save_hyperparameters()


def checkpoint_of(data, folder):
    trainer = Trainer(
        accelerator="cpu",
        max_steps=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(KernelContrastive(), data)
    trainer.save_checkpoint(folder / "one.ckpt")
    return folder / "one.ckpt"


def test_data_from_a_checkpoint_warns_that_its_settings_are_not_the_runs(tmp_path):
    path = checkpoint_of(RegionsDataModule(batch_size=7), tmp_path)
    with pytest.warns(AtlasWarning, match="does not hold the settings of RegionsDataModule"):
        assert RegionsDataModule.load_from_checkpoint(path, seed=3, weights_only=True).seed == 3


def test_a_subclass_that_saves_its_settings_gets_them_back_without_a_warning(tmp_path):
    path = checkpoint_of(Remembering(batch_size=7), tmp_path)
    with warnings.catch_warnings(action="error", category=AtlasWarning):
        assert Remembering.load_from_checkpoint(path, weights_only=True).batch_size == 7
