"""Every loss and every method stays finite in bf16 and fp16, with zero vectors and τ = 0.01."""

import inspect
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

from lightning_atlas import losses
from lightning_atlas.commands.check_ddp.cases import CASES, INPUT_SHAPE
from lightning_atlas.losses.eigenfunctions import batch_moments, neural_ef_terms, spin_loss
from lightning_atlas.losses.nt_xent import nt_xent, unit_length
from lightning_atlas.losses.presence import presence_loss
from lightning_atlas.losses.vicreg import vicreg_terms

COLD = 0.01
half_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def cold_scores(a, b):
    return unit_length(a) @ unit_length(b).T / COLD


def as_patches(vectors):
    return vectors[:, :, None, None].expand(-1, -1, 2, 2)


LOSSES = {
    losses.spectral_loss: lambda a, b: [cold_scores(a, b)],
    losses.nt_xent_loss: lambda a, b: [cold_scores(a, b)],
    losses.nt_logistic_loss: lambda a, b: [cold_scores(a, b), 32.0],
    losses.global_local_infonce: lambda a, b: [a / COLD, as_patches(b)],
    losses.local_local_infonce: lambda a, b: [as_patches(a / COLD), as_patches(b)],
    losses.membership_spread: lambda a, b: [(a / COLD).softmax(1), (b / COLD).softmax(1)],
    losses.atlas_mmd: lambda a, b: [a.softmax(1), as_patches(b).flatten(2), torch.rand(8, 4)],
    presence_loss: lambda a, b: [a / COLD, b],
    nt_xent: lambda a, b: [a, b, COLD],
    neural_ef_terms: lambda a, b: [a, b],
    spin_loss: lambda a, b: [a, b, batch_moments(a, b)[0].detach()],
    vicreg_terms: lambda a, b: [a, b],
}


def total(terms):
    return sum(terms.values()) if isinstance(terms, dict) else terms


def test_every_loss_is_listed():
    modules = [
        import_module(f"{losses.__name__}.{own.name}") for own in iter_modules(losses.__path__)
    ]
    found = {f for module in modules for _, f in inspect.getmembers(module, inspect.isfunction)}
    assert {f for f in found if f.__name__.endswith(("_loss", "_terms", "_infonce"))} <= set(LOSSES)


@half_precision
@pytest.mark.parametrize("zero_rows", [0, 3, 8])
@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
def test_a_loss_and_its_gradient_stay_finite(loss, zero_rows, dtype):
    views = torch.randn(2, 8, 5, dtype=dtype)
    views[:, :zero_rows] = 0
    value = total(loss(*LOSSES[loss](*views.requires_grad_())))
    value.backward()
    assert value.dtype == torch.float32
    assert value.isfinite()
    assert views.grad.isfinite().all()


@half_precision
@pytest.mark.parametrize("mixed", [True, False], ids=["mixed", "true"])
@pytest.mark.parametrize("weights", [0, 1], ids=["zero", "random"])
@pytest.mark.parametrize("name", CASES)
def test_a_method_stays_finite(name, weights, mixed, dtype):
    has_temperature = "temperature" in CASES[name]().hparams
    model = CASES[name](**{"temperature": COLD} if has_temperature else {})
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= weights if parameter.ndim else 1
    views = torch.rand(2, 8, *INPUT_SHAPE)
    views[:, :3] = 0
    with torch.autocast("cpu", dtype, enabled=mixed):
        loss = total((model if mixed else model.to(dtype)).loss_terms(*views))
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert all(gradient.isfinite().all() for gradient in gradients)
