from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lightning_atlas.networks.edge_counts import EdgeCounts
from lightning_atlas.networks.running_whitening import RunningWhitening, moment_sums

images = arrays(
    np.uint8,
    array_shapes(min_dims=4, max_dims=4, min_side=1, max_side=4),
    elements=st.sampled_from([0, 1, 90, 254, 255]),
).map(torch.from_numpy)


def plain_counts(image, background):
    def shade(place):
        return 0 if image[place] == background[place] else min(int(image[place]), 254) + 1

    counts = Counter()
    for channel, y, x in np.ndindex(*image.shape):
        for line, other in ((("row", y), (y + 1, x)), (("column", x), (y, x + 1))):
            if other[0] < image.shape[1] and other[1] < image.shape[2]:
                shades = shade((channel, y, x)), shade((channel, *other))
                if shades[0] != shades[1]:
                    counts.update((side, own, channel, line) for side, own in enumerate(shades))
    return counts


def fitted(frames, num_edges, background=None):
    edges = EdgeCounts(frames.shape[1:], num_edges)
    if background is not None:
        edges.background.copy_(background)
    edges.keep_commonest(edges.tally(frames.split(3)))
    return edges


@given(images)
def test_counts_are_those_of_a_loop_over_the_pixels(frames):
    plain = [plain_counts(frame, frames[0]) for frame in frames]
    expected = sorted([own[kind] for own in plain] for kind in set().union(*plain))
    found = fitted(frames, 800, frames[0])(frames).T.tolist()
    assert sorted(column for column in found if any(column)) == expected


@given(images)
def test_the_path_for_gpus_gives_the_same_counts(frames):
    edges = fitted(frames, 7, frames[0])
    expected = edges(frames)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        assert edges(frames).equal(expected)
    assert edges(frames / 255).equal(expected)


def test_the_commonest_edges_are_kept_and_standardised():
    frames = 80 * torch.randint(3, (40, 1, 6, 5), dtype=torch.uint8)
    shares = (fitted(frames, 500)(frames) > 0).float().mean(0)
    edges = fitted(frames, 10)
    torch.testing.assert_close(edges.log_odds.sigmoid(), shares.topk(10).values, atol=2e-4, rtol=0)
    roots = edges(frames).sqrt()
    variances = roots.var(0, correction=0)
    expected = (roots - roots.mean(0)) / (variances + 0.1 * variances.mean()).sqrt()
    torch.testing.assert_close(edges.standardise(edges(frames)), expected)


def test_moving_a_sprite_down_leaves_its_column_counts_alone():
    frames = torch.zeros(2, 1, 20, 20, dtype=torch.uint8)
    frames[0, 0, 2:5, 7:9] = frames[1, 0, 11:14, 7:9] = 200
    high, low = fitted(frames, 50)(frames)
    # Two sides of two vertical edges of three pixels are shared, and no horizontal edge is.
    assert high[high == low].sum() == 12
    assert high[high != low].sum() == low[high != low].sum() == 8


def test_whitening_gives_unit_covariance_and_ignores_the_batch():
    features = 3 + torch.randn(4000, 5) @ (torch.eye(5) + 0.2 * torch.randn(5, 5))
    whitening = RunningWhitening(5)
    for batch in features.split(200):
        whitening.update(moment_sums(batch))
    white = whitening(features)
    torch.testing.assert_close(white.T @ white / len(white), torch.eye(5), atol=0.02, rtol=0)
    torch.testing.assert_close(whitening(features[:1]), white[:1])


@pytest.mark.parametrize("value", [0.0, 1e3])
def test_whitening_survives_constant_features(value):
    whitening, features = RunningWhitening(64), torch.full((8, 64), value) * torch.rand(64)
    whitening.update(moment_sums(features))
    assert whitening(features).abs().max() < 0.01
