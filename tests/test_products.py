"""oneDNN's products against float64, on whatever processor runs the tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.autograd.functional import hessian
from torch.nn import functional as F

from lightning_atlas import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "rows": lambda m, n: torch.randn(m, n),
    "columns": lambda m, n: torch.randn(n, m).T,
    "a block": lambda m, n: torch.randn(m + 2, n + 3)[1:-1, 2:-1],
    "every other": lambda m, n: torch.randn(m, 2 * n)[:, ::2],
    "repeated": lambda m, n: torch.randn(1, n).expand(m, n),
}
layouts, sides = st.sampled_from(list(LAYOUTS.values())), st.integers(1, 40)


@pytest.fixture(autouse=True, scope="module")
def _always_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_PREFERS_ONEDNN", True)
        patch.setattr(products, "_LEAST_MULTIPLICATIONS", 1)
        patch.setattr(products, "_MULTIPLE", 4)
        yield


@given(sides, sides, sides, layouts, layouts, layouts, layouts)
def test_values_and_gradients_are_those_of_float64_in_any_layout(m, k, n, a, b, c, d):
    torch.manual_seed(0)
    ours = [x.requires_grad_() for x in (a(m, 4 * k), b(n, 4 * k), c(2, n)[0])]
    exact, gradient = [x.detach().double().requires_grad_() for x in ours], d(m, n)
    found, expected = products.linear(*ours), F.linear(*exact)
    assert "OneDNN" in found.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(
        [x.double() for x in (found, *torch.autograd.grad(found, ours, gradient))],
        [expected, *torch.autograd.grad(expected, exact, gradient.double())],
        atol=1e-4,
        rtol=1e-5,
    )


def test_forward_and_second_derivatives_and_function_transforms_work():
    torch.manual_seed(0)
    inputs, weight = torch.randn(3, 4), torch.randn(5, 4)

    def derivatives(linear):
        def loss(x):
            return linear(x, weight).tanh().sum()

        with forward_ad.dual_level():
            dual = linear(forward_ad.make_dual(inputs, inputs.cos()), weight, weight[:, 0])
            tangent = forward_ad.unpack_dual(dual).tangent
        return tangent, hessian(loss, inputs), torch.func.hessian(loss)(inputs)

    torch.testing.assert_close(derivatives(products.linear), derivatives(F.linear))


def test_autocast_and_other_dtypes_are_left_to_torch():
    inputs, weight = torch.ones(3, 4), torch.ones(5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(inputs, weight).dtype == torch.bfloat16
    assert products.product(inputs.double(), weight.double().T).dtype == torch.float64


def test_batches_of_every_size_make_few_shapes_for_onednn_to_keep():
    weight = torch.ones(8, 12, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(1, 17):
            products.linear(torch.ones(rows, 12), weight).sum().backward()
    calls = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert len({str(call.input_shapes) for call in calls}) == 2 * 16 / 4
