"""The exact answer under distribution shift, against plain linear algebra."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.spectral import FiniteChain, orthonormality_error
from tests.spectral.chains import chains, random_chain


def shifted(chain, seed):
    q = torch.rand(len(chain.p_a), generator=torch.Generator().manual_seed(seed)).double() + 0.01
    return q / q.sum()


def plain_error(chain, functions, q, epsilon):
    """The largest ratio of a target's squared residual under q to its discrepancy."""
    f, weights = functions.numpy(), np.diag(q.numpy())
    residual = weights - weights @ f @ np.linalg.solve(f.T @ weights @ f, f.T @ weights)
    varying = scipy.linalg.orth(chain.laplacian.numpy(), rcond=1e-10)
    forms = (varying.T @ form @ varying for form in (residual, 2 * chain.laplacian.numpy()))
    return epsilon * scipy.linalg.eigvalsh(*forms)[-1]


def test_the_toy_task_with_reweighted_regions():
    data = RegionsDataModule()
    source, first_rows = data.chain, torch.tensor(data.layout.rectangles[:, 0]).double()
    q = FiniteChain((-first_rows / 5).softmax(0), source.p_a_given_z).p_a
    saved = source.leading_eigenfunctions(8)
    found = [
        source.shifted_error(saved, source.p_a, 1),
        source.shifted_error(saved, q, 1),
        source.shifted_error_bound(8, q, 1),
        source.shifted_error(source.minimax_basis(8, q), q, 1),
    ]
    assert found == pytest.approx([1.505, 3.280, 5.081, 1.951], abs=5e-4)


@given(chains, st.integers(0, 99), st.data())
def test_the_error_lies_between_the_minimax_and_the_bound(chain, seed, data):
    d = data.draw(st.integers(len(chain.communicating_classes), len(chain.p_a) - 1))
    q, saved = shifted(chain, seed), chain.leading_eigenfunctions(d)
    error, best = chain.shifted_error(saved, q, 0.3), chain.minimax_basis(d, q)
    assert error == pytest.approx(plain_error(chain, saved, q, 0.3), rel=1e-6)
    mu = scipy.linalg.eigvalsh(chain.laplacian.numpy(), np.diag(q.numpy()))
    assert chain.shifted_error(best, q, 0.3) == pytest.approx(0.3 / (2 * mu[d]), rel=1e-6)
    assert 0.3 / (2 * mu[d]) - 1e-9 <= error <= chain.shifted_error_bound(d, q, 0.3) + 1e-9
    assert_close(best[:, 0], torch.ones_like(q))
    assert orthonormality_error(best, q) < 1e-7
    assert chain.shifted_error(saved, chain.p_a, 0.3) == pytest.approx(chain.minimax_error(d, 0.3))


def test_a_span_that_lacks_a_class_has_no_bound():
    chain = random_chain(0, 3, 4, classes=2)
    assert chain.shifted_error(chain.leading_eigenfunctions(1), shifted(chain, 0), 1) == math.inf


def test_views_may_vanish_but_not_appear():
    chain = random_chain(1, 5, 7)
    q = torch.tensor([0.5, 0.2, 0.2, 0.1, 0, 0, 0]).double()
    nearly = (q + 1e-9) / (1 + 7e-9)
    errors = [chain.shifted_error(chain.minimax_basis(2, p), p, 1) for p in (q, nearly)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-5)
    assert chain.shifted_error(chain.minimax_basis(4, q), q, 1) == pytest.approx(0, abs=1e-12)
    with pytest.raises(InputError, match="d must be from 1 to 4"):
        chain.minimax_basis(5, q)
    with pytest.raises(InputError, match="never occurs"):
        FiniteChain([1.0], [[0.5, 0.5, 0.0]]).shifted_error_bound(1, [0.2, 0.2, 0.6], 1)
