import warnings

import pytest
import torch
from lightning import LightningDataModule

from lightning_atlas.callbacks import FeatureMonitor
from lightning_atlas.methods import VICReg


class NoisyViews(LightningDataModule):
    def __init__(self, batches, only_in_training):
        super().__init__()
        self.batches, self.only_in_training = batches, only_in_training

    def test_dataloader(self):
        return torch.utils.data.DataLoader(self.batches, batch_size=None)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        noise = float(self.trainer.training or not self.only_in_training)
        return [batch[0] + noise * torch.randn_like(batch[0]) for _ in range(2)]


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_hook_that_augments_the_scored_inputs_gets_a_warning(make_trainer, only_in_training):
    inputs = torch.randn(32, 8)
    batches = [(inputs, (inputs[:, 0] > 0).long())]
    monitor = FeatureMonitor(train_loader=batches, val_loader=batches, test_loader=batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = NoisyViews(batches, only_in_training)
        make_trainer(callbacks=[monitor]).test(VICReg(), data, verbose=False)
    shown = [warning for warning in caught if "score augmented inputs" in str(warning.message)]
    assert len(shown) == (0 if only_in_training else 1)
