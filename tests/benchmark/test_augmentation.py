import numpy as np
import pytest
import torch

from lightning_atlas.benchmark import augmentation


def test_both_sides_make_views_of_one_distribution(monkeypatch):
    """A ratio of times means something only if the two sides do the same job."""
    views, threads = [], torch.get_num_threads()
    monkeypatch.setattr(
        augmentation, "median_seconds", lambda job, *_, **__: views.append(job()) or 1.0
    )
    augmentation.run(torch.device("cpu"))

    def statistics(batch):
        assert (batch.shape, batch.dtype) == ((512, 3, 32, 32), torch.uint8)
        pixels = batch.float()
        grey_share = (pixels.std(1).amax((1, 2)) == 0).float().mean()
        brightness_spread = pixels.mean((1, 2, 3)).std()
        sharpness = pixels.diff(dim=3).abs().mean()  # Of noise, it shows the crops' sizes.
        return np.array([grey_share, brightness_spread, sharpness])

    ours, torchvisions = map(statistics, views)
    assert ours[0] == pytest.approx(torchvisions[0], abs=0.06)
    assert ours[1:] == pytest.approx(torchvisions[1:], rel=0.12)
    assert torch.get_num_threads() == threads
