"""Noise and drawn lags."""

import numpy as np
import pytest
import torch

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.sizing.views import suggested_variation

RAMP = np.arange(3000.0)[:, None]


def of(signal=RAMP, **options):
    return SequenceDataModule.from_arrays(signal, **{"window": 8, "batch_size": 200} | options)


def first(loader):
    return next(iter(loader))


def lags(batch):
    anchor, positive = (view[:, 0] for view in batch[:2])
    return set(((positive - anchor)[:, 0] / anchor.diff().mean()).round().int().tolist())


def test_only_training_draws_its_lags():
    data = of(lag=6, min_lag=3)
    assert lags(first(data.train_dataloader())) == {3, 4, 5, 6}
    assert lags(first(data.val_dataloader())) == lags(first(data.pair_batches("train", 99))) == {6}


def test_the_views_get_independent_noise_and_measurements_get_none():
    clean, noisy = of(), of(noise=0.5)
    batches = (first(data.train_dataloader())[:2] for data in (noisy, clean))
    added = torch.stack([ours - plain for ours, plain in zip(*batches, strict=True)]).flatten(1)
    torch.testing.assert_close(added.cov(), 0.25 * torch.eye(2), atol=0.03, rtol=0)
    torch.testing.assert_close(*(first(data.pair_batches("train", 9)) for data in (noisy, clean)))


def test_the_seed_decides_the_noise():
    one, same, other = (first(of(noise=1, seed=s).train_dataloader())[0] for s in (0, 0, 1))
    assert torch.equal(one, same)
    assert not torch.equal(one, other)


def test_spike_counts_get_much_noise_and_drawn_lags_and_a_smooth_signal_neither():
    time = np.arange(4000)[:, None] / 50 + np.arange(40)
    counts = np.random.default_rng(0).poisson(0.3 * (1 + np.sin(time)))

    def suggested(rows):
        rows = (rows - rows.mean(0)) / rows.std(0)
        return suggested_variation(np.stack([rows[:-1], rows[1:]], axis=2), 32, len(rows))

    spikes, smooth = suggested(counts), suggested(np.sin(time))
    assert (spikes.draws_lags, smooth.draws_lags) == (True, False)
    assert smooth.noise.max() < 0.1 < 1 < spikes.noise.min()


def test_the_automatic_choice_ignores_the_held_out_rows():
    signal = np.random.default_rng(0).normal(size=(3000, 2))
    altered = np.concatenate([signal[:2500], 9 * signal[2500:]])
    chosen = (of(own, noise="auto", min_lag="auto") for own in (signal, altered))
    torch.testing.assert_close(*(first(data.train_dataloader()) for data in chosen))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": -1}, "noise must be"),
        ({"noise": "much"}, "noise must be"),
        ({"min_lag": 0}, "min_lag"),
        ({"min_lag": 9}, "Lower min_lag"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        of(**options).train_dataloader()
