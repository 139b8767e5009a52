from dataclasses import replace

import pytest
import torch
from hypothesis import given
from scipy.linalg import subspace_angles
from torch.testing import assert_close

from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.eigenbasis import basis_content, spectrum_in
from lightning_atlas.spectral import FiniteChain, alignment
from lightning_atlas.spectral.adaptation import adapted
from lightning_atlas.spectral.comparison import widest_gap
from lightning_atlas.spectral.discrepancy import (
    discrepancies,
    kernel_fit,
    kernel_scale,
    orthonormal_eigenvalues,
    pair_eigenvalues,
    standard_errors,
)
from lightning_atlas.spectral.kernel_pca import (
    Nystrom,
    exact_kernel_pca,
    kernel_shape,
    rank_is_at_most_width,
)
from lightning_atlas.spectral.rayleigh_ritz import RIDGES, Choice, RayleighRitz
from tests.spectral.chains import chains, listed_pairs, non_reversible_joint, singular_functions

# Every probability of a pair is a multiple of 1/400, so 400 pairs can stand for the whole chain.
CHAIN = FiniteChain(
    [0.25] * 4,
    torch.tensor([[5, 3, 2, 0, 0], [0, 4, 5, 1, 0], [0, 0, 2, 7, 1], [0, 0, 0, 2, 8]]).double()
    / 10,
)
VIEWS = torch.eye(5, dtype=torch.float64)


def dot(left, right):
    return left @ right.T


def gaussian(left, right):
    return (-torch.cdist(left, right).square() / 2).exp()


def rayleigh_ritz(anchor, positive, count, max_features=100, cca=False, ridge=None):
    solver = RayleighRitz(anchor[:1000], max_features, cca, ridge)
    for batch in zip(anchor.split(97), positive.split(97), strict=True):
        solver.update(*batch)
    return solver.solve(count)


def slow_pairs(count, correlations, mixing):
    """Mixtures of Gaussian sources, whose eigenvalues are their correlations."""
    anchor, noise = torch.randn(2, count, len(correlations))
    positive = correlations * anchor + (1 - correlations**2).sqrt() * noise
    return anchor @ mixing, positive @ mixing


@given(chains)
def test_exact_kernel_pca_of_the_true_kernel_gives_the_chain(chain):
    spectrum = exact_kernel_pca(dot, chain.feature_map, chain.p_a, len(chain.p_a))
    f = spectrum.functions(chain.feature_map, dot)
    assert_close(spectrum.eigenvalues, chain.eigenvalues, atol=1e-8, rtol=0)
    assert_close(f * spectrum.eigenvalues @ f.T, chain.kernel, atol=1e-5, rtol=0)


def test_the_three_solvers_agree_with_the_chain():
    anchor, positive = listed_pairs(CHAIN.p_positive, 400)
    features = CHAIN.feature_map
    nystrom = Nystrom(dot, features[anchor[::20]])
    nystrom.update(features[anchor], features[positive])
    for spectrum, inputs in [
        (exact_kernel_pca(dot, features, CHAIN.p_a, 4), features),
        (nystrom.solve(4), features),
        (rayleigh_ritz(VIEWS[anchor], VIEWS[positive], 4), VIEWS),
    ]:
        f = spectrum.functions(inputs, dot)
        assert_close(spectrum.eigenvalues, CHAIN.eigenvalues[:4], atol=1e-10, rtol=0)
        assert_close(f[:, 0], torch.ones(5).double())
        assert_close(f * f[0].sign(), (true := CHAIN.eigenfunctions[:, :4]) * true[0].sign())


def test_nystrom_matches_the_dense_solution_for_a_kernel_of_full_rank():
    sample = torch.randn(500, 2, dtype=torch.float64) * torch.tensor([1.5, 0.7])
    values, vectors = torch.linalg.eigh(gaussian(sample, sample) / 500)
    solver = Nystrom(gaussian, sample[:150])
    solver.update(*sample.split(64))
    spectrum = solver.solve(6)
    assert_close(spectrum.eigenvalues, values.flip(0)[:6], atol=1e-4, rtol=0)
    assert alignment(spectrum.functions(sample, gaussian), vectors[:, -6:]) > 0.9999


def test_cca_gives_the_svd_of_a_chain_that_is_not_reversible():
    joint = non_reversible_joint()
    values, f, g = singular_functions(joint)
    anchor, positive = (torch.eye(6)[i] for i in listed_pairs(joint, 1 / joint.min()))
    spectrum = rayleigh_ritz(anchor, positive, 6, cca=True)
    our_f, our_g = (side.functions(torch.eye(6)) for side in (spectrum, spectrum.of_positive()))
    signs = (our_f * f).sum(0).sign()
    assert_close(spectrum.eigenvalues, values)
    assert_close(our_f, f * signs)
    assert_close(our_g, g * signs)
    # Eq. 4 holds between f at the anchor and g at the positive, and fails for f at both.
    on_anchor, on_positive = anchor.double() @ our_f, positive.double() @ our_g
    assert_close(discrepancies(on_anchor, on_positive), 2 - 2 * values)
    assert (discrepancies(on_anchor, positive.double() @ our_f) - (2 - 2 * values)).max() > 0.5


def test_rayleigh_ritz_ignores_the_features_scale_offset_and_repeats():
    anchor, positive = listed_pairs(CHAIN.p_positive, 400)
    features = 1e-2 * VIEWS @ torch.randn(5, 12, dtype=torch.float64) + 1e3
    spectrum = rayleigh_ritz(features[anchor], features[positive], 7)
    assert_close(spectrum.eigenvalues[:5], CHAIN.eigenvalues)
    assert spectrum.num_found == 5


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (1e-12, 0), (1e-3, 1e4)])
def test_a_slow_feature_in_small_units_is_found_beside_large_ones(scale, offset):
    pairs = slow_pairs(4000, torch.tensor([0.9, 0.5, 0.0]), torch.eye(3))
    units, origin = torch.tensor([scale, 1, 1]), torch.tensor([0, 0, offset])
    rescaled = rayleigh_ritz(*(side * units + origin for side in pairs), 3)
    assert_close(rescaled.eigenvalues, rayleigh_ritz(*pairs, 3).eigenvalues, atol=1e-4, rtol=0)


def test_the_rounding_error_of_a_collapsed_layer_is_not_enlarged():
    directions = torch.nn.functional.normalize(torch.randn(64) * (1 + torch.rand(2000, 1)))
    features = directions @ torch.randn(64, 200)
    assert rayleigh_ritz(*features.chunk(2), 4).num_found == 1


def test_nearly_dead_units_are_not_enlarged():
    pairs = slow_pairs(4000, torch.tensor([0.9, 0.5, 0.0]), torch.eye(3))
    features = [torch.cat([x, 1e-20 * (5 * x[:, :1]).exp()], 1) for x in pairs]
    assert rayleigh_ritz(*features, 5).num_found == 4


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize("cca", [False, True])
def test_collapsed_features_have_only_the_constant(width, cca):
    features = torch.full((50, width), 0.1)
    spectrum = rayleigh_ritz(features, features, 3, cca=cca)
    assert spectrum.eigenvalues.tolist() == [1, 0, 0]
    assert spectrum.functions(features[:1]).tolist() == [[1, 0, 0]]


def test_a_kernel_of_zeros_has_no_components():
    solver = Nystrom(dot, torch.zeros(4, 2))
    solver.update(torch.zeros(4, 2))
    assert solver.solve(2).num_found == 0


def test_reducing_wide_features_keeps_the_slow_directions_and_stops_overfitting():
    correlations = torch.cat([torch.tensor([0.9, 0.7, 0.5]), torch.zeros(297)])
    spreads = torch.cat([torch.ones(10), torch.full([290], 0.02)])
    mixing = spreads[:, None] * torch.linalg.qr(torch.randn(300, 300)).Q
    pairs, unseen = slow_pairs(2000, correlations, mixing), slow_pairs(4000, correlations, mixing)

    def overfit(spectrum):
        held_out = pair_eigenvalues(*map(spectrum.functions, unseen))
        return (spectrum.eigenvalues - held_out).max()

    reduced = rayleigh_ritz(*pairs, 5, max_features=12)
    assert reduced.eigenvalues[:4].tolist() == pytest.approx([1, 0.9, 0.7, 0.5], abs=0.04)
    assert overfit(reduced) < 0.15 < 0.4 < overfit(rayleigh_ritz(*pairs, 5, max_features=300))


@pytest.mark.parametrize("cca", [False, True])
def test_a_ridge_passes_over_faint_directions_and_leaves_eq_4_exact(cca):
    mixing = torch.tensor([0.003, 1, 0.2, 1]).diag()
    pairs = slow_pairs(5000, torch.tensor([0.99, 0.8, 0.6, 0.1]), mixing)
    plain, steadied = (rayleigh_ritz(*pairs, 3, cca=cca, ridge=ridge) for ridge in (0, 0.01))
    assert plain.eigenvalues.tolist() == pytest.approx([1, 0.99, 0.8], abs=0.03)
    assert steadied.eigenvalues.tolist() == pytest.approx([1, 0.8, 0.6], abs=0.03)
    values = steadied.functions(pairs[0]), steadied.of_positive().functions(pairs[1])
    assert_close(discrepancies(*values), 2 - 2 * steadied.eigenvalues)


def test_no_other_spectrum_fits_the_pairs_as_well_as_the_true_one():
    anchors, positives = listed_pairs(CHAIN.p_positive, 400)
    values, functions = CHAIN.eigenvalues[:3], CHAIN.eigenfunctions[:, :3]
    best = kernel_fit(values, functions[anchors], functions[positives])
    assert best == pytest.approx(float(values[1:].square().sum()))
    for _ in range(50):
        other, others = (x + 0.1 * torch.randn_like(x) for x in (values, functions))
        assert kernel_fit(other, functions[anchors], functions[positives]) < best
        assert kernel_fit(values, others[anchors], others[positives]) < best


@pytest.mark.parametrize("cca", [False, True])
def test_slow_functions_are_chosen_though_they_have_drifted_on_validation(cca):
    slowness = torch.tensor([0.5, 0.4, 0.3, 0.2, 0.95, 0.9, 0.1, 0.1])
    mixing = torch.tensor([1.0] * 4 + [0.1] * 4).diag()
    train, val = (slow_pairs(5000, slowness, mixing) for _ in range(2))
    solver = RayleighRitz(train[0], 8, cca)
    solver.update(*train)
    choice = solver.choose(3, *(view + 0.2 * (slowness > 0.8) for view in val), RIDGES)
    found = solver.solve(3, choice=choice).eigenvalues
    assert found.tolist() == pytest.approx([1, 0.95, 0.9], abs=0.03)


def test_adapting_to_the_same_few_pairs_keeps_the_choice_of_validation():
    pairs = slow_pairs(200, torch.tensor([0.9, 0.7] + [0] * 78), torch.logspace(0, -1, 80).diag())
    solver, choice = RayleighRitz(pairs[0], 256), Choice(0.01, 10)
    solver.update(*pairs)
    old = replace(solver.solve(4, choice=choice), choice=choice[:2])
    saved = spectrum_in(basis_content(old, "representation"))
    new = adapted(saved, *pairs, None, "rotation")
    assert_close(new.functions(pairs[0]), old.functions(pairs[0]), rtol=0, atol=1e-6)


def test_functions_that_follow_one_drift_count_it_once():
    copies = torch.tensor([[1, 1, 1], [0, 0.1, 0], [0, 0, 0.1]])
    pairs = slow_pairs(20_000, torch.tensor([0.9, 0, 0]), copies)
    values = [torch.nn.functional.pad(view, (1, 0), value=1) for view in pairs]
    assert pair_eigenvalues(*values)[1:].min() > 0.85
    assert float(orthonormal_eigenvalues(*values).sum()) == pytest.approx(0.9, abs=0.05)


def test_features_that_are_not_finite_are_refused():
    features = torch.tensor([[1.0], [torch.nan]])
    with pytest.raises(InputError, match="NaN"):
        rayleigh_ritz(features, features, 2)


def test_a_kernels_limits_are_seen():
    points = torch.randn(40, 3, dtype=torch.float64)
    assert kernel_shape(dot, points) == (pytest.approx(0, abs=1e-12), False)
    assert kernel_shape(dot, points / points.norm(dim=1, keepdim=True)).constant_diagonal
    signs = torch.tensor([2, -1, 0])
    assert kernel_shape(lambda a, b: a * signs @ b.T, torch.eye(3)).negative_share == 0.5
    assert rank_is_at_most_width(dot, points)
    assert not rank_is_at_most_width(gaussian, points)


def test_one_factor_restores_a_kernels_scale():
    f = CHAIN.eigenfunctions
    anchor, positive = listed_pairs(CHAIN.p_positive, 400)
    assert kernel_scale(CHAIN.eigenvalues / 7, f[anchor], f[positive]) == pytest.approx(7)


def test_alignment_is_the_mean_squared_cosine_of_the_principal_angles():
    left, right = torch.randn(2, 12, 4, dtype=torch.float64)
    expected = torch.from_numpy(subspace_angles(left, right)).cos().square().mean()
    assert alignment(left, right) == pytest.approx(float(expected))
    repeats = torch.arange(12) % 3
    listed = (values.repeat_interleave(repeats, 0) for values in (left, right))
    assert alignment(left, right, repeats / 12) == pytest.approx(alignment(*listed))
    assert alignment(left, left[:, [0, 1, 1, 1]]) == pytest.approx(0.5)


def test_the_gap_is_sought_only_among_eigenvalues_5_to_32():
    drops = torch.full([40], 0.001)
    drops[[4, 32]] = 0.3  # After λ₄ and after λ₃₂.
    for cut in (5, 17, 31):
        assert widest_gap(1 - drops.index_fill(0, torch.tensor(cut), 0.01).cumsum(0)) == cut


def test_a_function_that_is_constant_on_the_held_out_pairs_does_not_score_1():
    assert pair_eigenvalues(torch.ones(9, 2), torch.ones(9, 2)).tolist() == [1, 0]


@pytest.mark.parametrize("run_length", [1, 16])
def test_standard_errors_match_the_spread_of_repeats_when_neighbours_are_alike(run_length):
    pairs = slow_pairs(640 // run_length, torch.full([400], 0.8), torch.eye(400))
    anchor, positive = (values.repeat_interleave(run_length, 0) for values in pairs)
    claimed = standard_errors(pair_eigenvalues, anchor, positive).square().mean().sqrt()
    assert claimed / pair_eigenvalues(anchor, positive).std() == pytest.approx(1, abs=0.2)
