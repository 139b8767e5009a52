import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.estimators.pairs import Pairs


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 900), max_size=4), st.integers(1, 5), st.integers(1, 5))
def test_pairs_stay_in_a_recording_and_validation_shares_no_row(lengths, window, lag):
    lengths = [*lengths, 200]
    owners = torch.repeat_interleave(torch.tensor(lengths))
    pairs = Pairs.in_recordings(torch.arange(len(owners))[:, None], lengths, window, lag)
    assert len(pairs) == sum(max(length - window - lag + 1, 0) for length in lengths)

    def rows(part):
        return torch.cat([view.flatten(1) for view in part.views()], 1)

    assert (owners[rows(pairs)] == owners[rows(pairs)[:, :1]]).all()
    split = pairs.split(0.2)
    assert torch.equal(torch.cat([part.starts for part in split]).sort().values, pairs.starts)
    assert not torch.isin(rows(split.training), rows(split.validation)).any()
    assert 0.18 < len(split.validation) / len(pairs) < 0.22
