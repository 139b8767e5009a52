import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from lightning_atlas import products
from lightning_atlas.errors import InputError
from lightning_atlas.networks import AtlasHead


def make_head(num_charts=3, shared=False):
    head = AtlasHead(5, num_charts, 4).double()
    torch.nn.init.normal_(head.bias)
    head.share_updates(shared)
    return head


@given(st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_every_output_follows_from_separate_charts(num_charts, shared, seed):
    torch.manual_seed(seed)
    head, x = make_head(num_charts), torch.randn(9, 5, dtype=torch.float64)
    charts = torch.stack([x @ w.T + b for w, b in zip(head.weight, head.bias, strict=True)], dim=1)
    q = head.gate(x).softmax(1)
    head.share_updates(shared)
    torch.testing.assert_close(head.charts(x), charts)
    torch.testing.assert_close(head.mean_chart(x), charts.mean(1))
    torch.testing.assert_close(head.weighted_chart(x), torch.einsum("bk,bkd->bd", q, charts))
    torch.testing.assert_close(head(x), charts[torch.arange(9), q.argmax(1)])


def test_the_shared_part_gets_one_charts_gradient():
    head, x = make_head(), torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    plain = torch.autograd.grad(head.charts(x).mean(1).square().sum(), [head.weight, x])
    head.share_updates(True)
    ours = torch.autograd.grad(head.mean_chart(x).square().sum(), [head.shared_weight, x])
    torch.testing.assert_close(ours, (plain[0][0], plain[1]))
    assert not head.weight.requires_grad


@pytest.mark.parametrize("stored_shared", [False, True])
@pytest.mark.parametrize("target_shared", [False, True])
def test_either_stored_form_loads_into_either_head(stored_shared, target_shared):
    stored, target = make_head(shared=stored_shared), make_head(shared=target_shared)
    target.load_state_dict(stored.state_dict())
    x = torch.randn(7, 5, dtype=torch.float64)
    assert torch.equal(target(x), stored(x))


def test_the_exported_head_picks_the_same_charts():
    head, x = make_head(shared=True), torch.randn(16, 5, dtype=torch.float64)
    assert len(head.gate(x).argmax(1).unique()) > 1
    torch.testing.assert_close(torch.export.export(head, (x.flip(0),)).module()(x), head(x))


def test_zero_charts_are_refused():
    with pytest.raises(InputError, match="num_charts must be at least 1"):
        AtlasHead(5, 0, 4)


@pytest.mark.parametrize("share", [False, True])
def test_a_projection_of_the_head_is_the_head_projected(share):
    head, features, directions = AtlasHead(6, 3, 20), torch.randn(50, 6), torch.randn(20, 4)
    head.share_updates(share)
    assert len(head.choose(features).unique()) == 3
    torch.testing.assert_close(head.projected(directions)(features), head(features) @ directions)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("num_dead", [0, 300, 1024])
def test_dead_units_are_skipped_and_change_no_output(shared, num_dead, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", False)  # Torch cannot count its work.
    torch.manual_seed(0)
    head, directions = AtlasHead(1024, 2, 256, initialise=None), torch.randn(256, 128)
    head.share_updates(shared)
    features = torch.randn(300, 1024).relu()
    features[:, torch.randperm(1024)[:num_dead]] = 0

    def outputs():
        with FlopCounterMode(display=False) as counter:
            found = head(features), head.charts(features), head.projected(directions)(features)
        return found, counter.get_total_flops()

    expected, whole = outputs()  # With gradients, which dead units need too.
    with torch.no_grad():
        found, work = outputs()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (work < 0.9 * whole) == bool(num_dead)
