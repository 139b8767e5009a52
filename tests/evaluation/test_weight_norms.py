from torch import nn

from lightning_atlas.evaluation.digests import weight_norms


def test_a_state_dict_override_needs_no_keywords():
    class Partial(nn.BatchNorm1d):
        def state_dict(self):
            return {}

    assert len(weight_norms(Partial(2))["buffer_norms"]) == 2
