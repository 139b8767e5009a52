import torch

from lightning_atlas.benchmark import overhead
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.data.sampling import CPU, TrainingLoader
from tests import tiny


def test_the_loaders_that_are_compared_give_the_same_pairs(atari_cache, monkeypatch):
    def frames_of(_):
        return AtariARIDataModule(**tiny.BOXING, data_dir=atari_cache)

    monkeypatch.setattr(overhead, "frames_of", frames_of)
    sources = [overhead._resident_pairs(CPU, side) for side in (None, 1)]
    whole, corner, streamed = (
        torch.stack(TrainingLoader(source, 8, key=[0]).batch(3))
        for source in (*sources, frames_of("Pong").pair_source("train"))
    )
    assert torch.equal(whole, streamed)
    assert torch.equal(corner, streamed[..., :1, :1])
