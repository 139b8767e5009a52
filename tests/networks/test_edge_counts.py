from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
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


def plain_corners(image, background):
    shades = np.where(image == background, 0, np.minimum(image.numpy().astype(int), 254) + 1)
    framed = np.pad(shades, ((0, 0), (1, 4), (1, 4)))
    shapes, cells = Counter(), Counter()
    for channel, y, x in np.argwhere(shades):
        shade = shades[channel, y, x]
        if shade not in (framed[channel, y + 1, x], framed[channel, y, x + 1]):
            shape = (framed[channel, y + 1 : y + 6, x + 1 : x + 6] == shade).tobytes()
            shapes.update((channel, shade, shape, line) for line in (("row", y), ("column", x)))
            cells.update(
                (channel, shade, *cell) for cell in (("row", y, x // 20), ("column", x, y // 16))
            )
    return shapes, cells


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(1, 2), st.integers(1, 40), st.integers(1, 45))
def test_corners_are_those_of_a_loop_over_the_pixels_on_both_paths(seed, channels, height, width):
    rng = np.random.default_rng(seed)
    frames = torch.full((3, channels, height, width), 7, dtype=torch.uint8)
    for frame in [1, 2] * 3:
        channel, y, x, tall, wide = rng.integers((channels, height, width, 7, 7))
        frames[frame, channel, y : y + tall + 1, x : x + wide + 1] = rng.choice([0, 90, 255])
    counter = EdgeCounts(frames.shape[1:], 5, 40, 30)
    counter.background.copy_(frames[0])
    counter.keep_commonest(counter.tally(frames.split(2)))
    counts = counter(frames)

    edges, *corners = counts.split([5, 40, 30], dim=1)
    assert edges.equal(fitted(frames, 5, frames[0])(frames))
    assert edges.equal(counter(frames, edges_only=True))
    families = zip(*(plain_corners(frame, frames[0]) for frame in frames), strict=True)
    for found, plain in zip(corners, families, strict=True):
        expected = sorted([own[kind] for own in plain] for kind in set().union(*plain))
        assert sorted(column for column in found.T.tolist() if any(column)) == expected
    torch.testing.assert_close(counter.mean, counts.sqrt().mean(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        assert counter(frames).equal(counts)


def test_cells_tell_which_x_goes_with_which_y_and_edges_do_not():
    frames = torch.zeros(2, 1, 40, 50, dtype=torch.uint8)
    frames[0, 0, [3, 30], [4, 44]] = frames[1, 0, [3, 30], [44, 4]] = 200
    counter = EdgeCounts((1, 40, 50), 20, 20, 20)
    counter.keep_commonest(counter.tally([frames]))
    edges, shapes, cells = counter(frames).split(20, dim=1)
    assert torch.equal(*edges)
    assert torch.equal(*shapes)
    assert cells.sum(1).tolist() == [4, 4]
    assert cells[0] @ cells[1] == 0
