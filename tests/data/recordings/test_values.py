import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.recordings.values import Values


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_rows_come_back_in_the_order_asked_for(lengths, data):
    whole = np.random.default_rng(0).normal(size=(sum(lengths), 3))
    values = Values()
    for part in np.split(whole, np.cumsum(lengths)[:-1]):
        values.append(part)
    rows = np.array(data.draw(st.lists(st.integers(0, len(whole) - 1))), int)
    np.testing.assert_array_equal(values.rows(rows), whole[rows])
