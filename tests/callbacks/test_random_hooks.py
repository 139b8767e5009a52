import pytest
import torch
from lightning import LightningDataModule

from lightning_atlas.callbacks import FeatureMonitor
from lightning_atlas.errors import InputError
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


def test_a_hook_that_would_augment_the_scored_inputs_is_refused_until_it_is_replaced(make_trainer):
    inputs, model = torch.randn(32, 8), VICReg()
    batches = [(inputs, (inputs[:, 0] > 0).long())]

    def rank(data):
        monitor = FeatureMonitor(train_loader=batches, val_loader=batches, test_loader=batches)
        trainer = make_trainer(callbacks=[monitor])
        return trainer.test(model, data, verbose=False)[0]["test/effective_rank"]

    noisy = NoisyViews(batches, only_in_training=False)
    with pytest.raises(InputError, match=r"augments outside training.*prepare_inputs"):
        rank(noisy)
    noisy.prepare_inputs = lambda inputs: inputs
    assert rank(noisy) == rank(NoisyViews(batches, only_in_training=True))
