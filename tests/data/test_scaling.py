import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.scaling import centre_and_scale


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 3000), st.sampled_from([1, 3, 10**6]), st.sampled_from([np.float32, float]))
def test_centre_and_scale_follow_numpys_quartiles(count, levels, dtype):
    values = np.random.default_rng(count).integers(levels, size=count).astype(dtype)
    low, median, high = np.quantile(before := values.copy(), [0.25, 0.5, 0.75])
    centre, scale = centre_and_scale(values)
    assert centre == median
    assert high == low or scale == pytest.approx((high - low) / 1.349)
    np.testing.assert_array_equal(values, before)
