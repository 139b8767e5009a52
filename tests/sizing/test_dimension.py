import numpy as np
import pytest
import skdim
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.data import ManifoldsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.sizing.dimension import distinct_rows, estimate_dimension


def bent_sphere(dimension, count):
    batches = ManifoldsDataModule([dimension], seed=0).pair_batches("train", count)
    return torch.cat([pair.anchor for pair in batches])


def turned(points):
    return points @ torch.linalg.qr(torch.randn(24, points.shape[1])).Q.T


MANIFOLDS = {
    "sphere": bent_sphere,
    "cube": lambda dimension, count: turned(torch.rand(count, dimension)),
    "gaussian": lambda dimension, count: turned(torch.randn(count, dimension)),
}


@pytest.mark.parametrize("dimension", [2, 3, 5, 7, 10])
@pytest.mark.parametrize("name", MANIFOLDS)
def test_known_dimensions_are_found_within_a_fifth(name, dimension):
    found = estimate_dimension(MANIFOLDS[name](dimension, 8000))
    estimates = [found.overall, found.two_nn, float(found.local.median())]
    assert estimates == pytest.approx([dimension] * 3, rel=0.2)


@pytest.mark.parametrize("dimension", [2, 6])
def test_the_estimates_are_scikit_dimensions(dimension):
    points = bent_sphere(dimension, 600).double()
    found = estimate_dimension(points)
    likelihood = skdim.id.MLE().fit(points.numpy(), n_neighbors=20)
    assert found.overall == pytest.approx(likelihood.dimension_)
    assert found.two_nn == pytest.approx(skdim.id.TwoNN().fit(points.numpy()).dimension_)
    _, neighbours = skdim._commonfuncs.get_nn(points.numpy(), k=20)
    inverses = 1 / likelihood.dimension_pw_
    pooled = 1 / np.c_[inverses, inverses[neighbours]].mean(1)
    np.testing.assert_allclose(found.local, pooled)


@given(st.integers(0, 99), st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_repeats_scale_and_offset_change_nothing(seed, scale, offset):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(100, 3, generator=generator).double()
    repeated = points.repeat_interleave(torch.randint(1, 40, (100,), generator=generator), dim=0)
    plain, found = estimate_dimension(points), estimate_dimension(scale * repeated + offset)
    assert (found.overall, found.two_nn) == pytest.approx((plain.overall, plain.two_nn))
    torch.testing.assert_close(found.local, plain.local, atol=0, rtol=1e-5)


def test_zeros_of_either_sign_are_one_point():
    assert len(distinct_rows(torch.tensor([[0.0, 1], [-0.0, 1], [1, 0]]))) == 2


def test_a_few_frames_repeated_many_times_are_refused():
    with pytest.raises(InputError, match="Only 5 inputs differ"):
        estimate_dimension(torch.randn(5, 3).repeat(100, 1))
