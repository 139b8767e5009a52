"""Modules and data that know nothing of our base classes."""

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.contracts import AtlasView, PairBatch, Variable

SPLITS = ("train", "val", "test")


def samples(count, seed):
    """Six inputs. The class is the larger of the first three, and the value is their sum."""
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1), inputs[:, :3].sum(1)


def loaders(regression=False, shuffle=False):
    made = {}
    for seed, (split, count) in enumerate(zip(SPLITS, (331, 101, 127), strict=True)):
        inputs, classes, values = samples(count, seed)
        data = TensorDataset(inputs, values if regression else 100 * classes - 5)
        made[f"{split}_loader"] = DataLoader(data, batch_size=64, shuffle=shuffle)
    return made


def pairs():
    inputs, classes, _ = samples(256, seed=9)
    return DataLoader(TensorDataset(inputs, classes), batch_size=32, shuffle=True)


class Stranger(LightningModule):
    """Learns to keep the class in three features. BatchNorm and dropout expose side effects."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))
        self.gain = 1.0

    def forward(self, inputs):
        return self.gain * self.layers(inputs)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        pass

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Transparent(Stranger):
    """Its features are its inputs."""

    def forward(self, inputs):
        return inputs


class TwoCharts(Transparent):
    """Chart 1 takes the inputs whose last entry exceeds `edge`, and flips their sign."""

    def __init__(self, edge=0.0):
        super().__init__()
        self.edge = edge

    def forward(self, inputs):
        return torch.where(inputs[:, -1:] > self.edge, -inputs[:, :3], inputs[:, :3])

    def atlas_view(self, inputs):
        second = (inputs[:, -1] > self.edge).float()
        charts = torch.stack([inputs[:, :3], -inputs[:, :3]], dim=1)
        trunk = nn.functional.pad(inputs, (0, 2))
        return AtlasView(trunk, torch.stack([1 - second, second], dim=1), charts)


class Labelled(LightningDataModule):
    """Offers the labelled-data and pair protocols, with a class and a value for each input."""

    symmetric_pairs = True

    def __init__(self, labelled=True):
        super().__init__()
        self.labelled = labelled
        self.splits = {}
        for seed, (split, count) in enumerate(zip(SPLITS, (331, 101, 127), strict=True)):
            inputs, classes, values = samples(count, seed)
            self.splits[split] = inputs, torch.stack([classes, values], dim=1)

    def label_variables(self):
        variables = [Variable("class", ("agent", "misc")), Variable("sum", task="regression")]
        return variables if self.labelled else []

    def labelled_batches(self, split):
        return list(zip(*(tensor.split(64) for tensor in self.splits[split]), strict=True))

    def pair_batches(self, split, num_pairs, part=(0, 1)):
        inputs = self.splits[split][0].tensor_split(part[1])[part[0]][:num_pairs]
        return [PairBatch(batch, batch) for batch in inputs.split(64)]

    def train_dataloader(self):
        return pairs()

    val_dataloader = test_dataloader = train_dataloader


class Episodes(Labelled):
    """Each episode is longer than the last."""

    def label_episodes(self, split):
        return [int(row**0.5) for row in range(len(self.splits[split][0]))]


class Subjects(Labelled):
    """The last input tells the subjects apart, as it does TwoCharts' charts."""

    def __init__(self, cuts=(-0.5, 0.2), are_held_out=False):
        super().__init__()
        self.cuts, self.are_held_out = torch.tensor(cuts), are_held_out

    def label_groups(self, split):
        subjects = torch.bucketize(self.splits[split][0][:, -1].contiguous(), self.cuts)
        return [f"{split if self.are_held_out else 's'}{i}" for i in subjects.tolist()]
