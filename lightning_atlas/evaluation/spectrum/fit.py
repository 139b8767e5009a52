"""Solving for the spectrum of the training pairs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.contracts import Split, inputs_of
from lightning_atlas.evaluation.eigenbasis import (
    basis_content,
    function_values,
    kernel_of,
    spectrum_in,
)
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.readers import READERS, Projection, Reader
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.splits import NUM_PARTS
from lightning_atlas.evaluation.view import Pairs, View
from lightning_atlas.spectral.comparison import GAP_RANGE, widest_gap
from lightning_atlas.spectral.discrepancy import NUM_BLOCKS, kernel_scale
from lightning_atlas.spectral.kernel_pca import KernelShape, Nystrom, exact_kernel_pca, kernel_shape
from lightning_atlas.spectral.rayleigh_ritz import (
    RIDGE_FOR_WIDE_FEATURES,
    RIDGES,
    Choice,
    RayleighRitz,
    principal_directions,
)
from lightning_atlas.spectral.spectrum import Spectrum, steady_signs, with_columns

# The first and last parts give the two estimates that are compared, since in a recording they are
# not adjacent. The middle part chooses the spectral gap at which they are compared.
_FIRST, _MIDDLE, _LAST = range(NUM_PARTS)
_CHUNK = 512


@dataclass(frozen=True, eq=False)
class Basis:
    """Eigenfunctions without their model. The last fields are unknown for a saved one."""

    spectrum: Spectrum
    features: str
    """What of the model they are functions of: a key of `READERS`."""
    narrow: tuple[Projection, Spectrum] | None = None
    """The same functions, of fewer features that are cheaper to compute."""
    repeats: tuple[Spectrum, ...] = ()
    """Two estimates from disjoint data, of the narrow features if there are any."""
    gap_cut: int | None = None
    """How many eigenvalues lie above the widest gap, in the spectrum of a third sample."""
    shape: KernelShape | None = None
    num_pairs: int = 0
    method: str = ""
    """How it was fitted, in words."""

    @property
    def cheapest(self) -> tuple[Reader, Spectrum]:
        return self.narrow or (READERS[self.features], self.spectrum)

    @property
    def is_cca(self) -> bool:
        return self.spectrum.positive_weights is not None

    def content(self) -> dict[str, Any]:
        return basis_content(self.spectrum, self.features)

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        return cls(spectrum_in(content), content["features"])


def values_of(spectrum: Spectrum, features: Tensor, view: View) -> Tensor:
    return function_values(spectrum, features, view.module, view.subject.device)


def held_out_pairs(view: View, split: Split, count: int, read: Reader) -> Pairs:
    """In an order that keeps neighbours together, as the block jackknife needs."""
    key = "held-out pairs", split, count, read
    return view.once(key, lambda: view.pairs(split, count, NUM_BLOCKS, read))


def fit_basis(view: View, plan: Plan) -> Basis:
    return (_rayleigh_ritz if plan.solver == "rayleigh_ritz" else _kernel_pca)(view, plan)


def _rayleigh_ritz(view: View, plan: Plan) -> Basis:
    projection = _reductions(view, plan)
    read = projection or READERS[plan.features]
    anchor, positive, part = view.pairs("train", plan.num_pairs, NUM_PARTS, read)
    identity = torch.eye(anchor.shape[1], dtype=anchor.dtype)
    of_all, of_first, of_last = identity.chunk(3, dim=1) if projection else 3 * [identity]

    def reduced(features: Tensor, columns: Tensor) -> Tensor:
        return features[:, columns.any(1)].to(view.maths_device)

    def solver_of(is_used: Tensor, columns: Tensor) -> RayleighRitz:
        rows = is_used.nonzero()[:, 0]
        sample = reduced(anchor[_evenly_spaced(rows, _CHUNK)], columns)
        solver = RayleighRitz(sample, plan.max_features, plan.cca)
        for chunk in rows.split(_CHUNK):
            solver.update(reduced(anchor[chunk], columns), reduced(positive[chunk], columns))
        return solver

    whole = solver_of(part >= 0, of_all)
    ridges = RIDGES if plan.ridge is None else [plan.ridge]
    if view.data.has("val"):
        val = held_out_pairs(view, "val", plan.num_held_out_pairs, read)
        views = reduced(val.anchor, of_all), reduced(val.positive, of_all)
        choice = whole.choose(plan.num_components, *views, ridges)
    else:
        ridge = RIDGE_FOR_WIDE_FEATURES * bool(projection) if plan.ridge is None else plan.ridge
        choice = Choice(ridge, of_all.shape[1])

    def solved(solver: RayleighRitz, columns: Tensor) -> Spectrum:
        spectrum = solver.solve(plan.num_components, choice=choice).through(columns)
        return replace(spectrum, choice=(choice.ridge, choice.width))

    own = {_FIRST: of_first, _MIDDLE: of_all, _LAST: of_last}
    by_part = {i: solved(solver_of(part == i, own[i]), own[i]) for i in _parts(plan, part)}
    method = f"Rayleigh-Ritz{' (CCA)' * plan.cca} on {len(anchor):,} pairs, with {_told(choice)}"
    basis = _basis(solved(whole, of_all), plan, by_part, len(anchor), method)
    if projection is None:
        return basis
    signs = steady_signs(basis.spectrum.through(projection.directions).weights)
    narrow = basis.spectrum.through(identity, signs)
    wide = narrow.through(projection.directions)
    return replace(basis, spectrum=wide, narrow=(projection, narrow))


def _told(choice: Choice) -> str:
    text = f"{choice.width:,} principal components and a ridge of {choice.ridge:g}"
    if choice.leading:
        text += f" (for the first {choice.leading[0]} functions, {_told(choice.leading[1])})"
    return text


def _reductions(view: View, plan: Plan) -> Projection | None:
    """For wide features, the principal directions of all parts, of the first and of the last.

    The two estimates that are compared then share nothing.
    """
    encode = view.subject.encoder(read := READERS[plan.features])
    if encode(view.data.example()).shape[1] <= plan.max_features:
        return None
    count = min(NUM_PARTS * max(4 * plan.max_features, 1024), plan.num_pairs)
    streams = view.data.pairs("train", count, NUM_PARTS)
    found = (gathered(s, lambda b: [encode(inputs_of(b))], turn) for turn, s in enumerate(streams))
    parts = [rows for features in found for rows in features]
    pilot = torch.cat(parts)
    first, last = (parts[0], parts[-1]) if len(parts) > 1 else (pilot[::3], pilot[2::3])
    samples = (rows.to(view.maths_device) for rows in (pilot, first, last))
    each = (principal_directions(rows, plan.max_features) for rows in samples)
    directions = torch.cat([with_columns(own, plan.max_features) for own in each], dim=1)
    return Projection(read, distributed.first_tensor(directions.to(pilot.dtype)))


def _kernel_pca(view: View, plan: Plan) -> Basis:
    kernel, read = kernel_of(view.module, view.subject.device), READERS[plan.features]
    pilot_pairs = min(NUM_PARTS * max(plan.num_landmarks, 1024), plan.num_pairs)
    count = pilot_pairs if plan.solver == "exact" else plan.num_pairs
    pairs = view.pairs("train", count, NUM_PARTS, read)
    anchor, positive, part = (rows.to(view.maths_device) for rows in pairs)

    def nystrom(rows: Tensor) -> Spectrum:
        solver = Nystrom(kernel, _evenly_spaced(anchor[rows], plan.num_landmarks))
        solver.update(*anchor[rows].split(_CHUNK), *positive[rows].split(_CHUNK))
        return solver.solve(plan.num_components)

    by_part: dict[int, Spectrum] = {}
    if plan.solver == "exact":
        inputs, p_a = view.data.datamodule.grid_inputs()
        cells = view.encoded(inputs, read).to(view.maths_device)
        spectrum = exact_kernel_pca(kernel, cells, p_a.flatten(), plan.num_components)
        method = "exact kernel PCA"
    else:
        spectrum, method = nystrom(part >= 0), f"Nyström kernel PCA on {len(anchor):,} pairs"
        by_part = {index: nystrom(part == index) for index in _parts(plan, part)}
    if not view.module.kernel_has_scale:
        values = (values_of(spectrum, rows, view) for rows in (anchor, positive))
        scale = kernel_scale(spectrum.eigenvalues, *values)
        spectrum = replace(spectrum, eigenvalues=spectrum.eigenvalues * scale)
        method += f", scaled by {scale:.3g} to fit Eq. 4"
    shape = kernel_shape(kernel, _evenly_spaced(anchor, _CHUNK))
    return replace(_basis(spectrum, plan, by_part, len(anchor), method), shape=shape)


def _parts(plan: Plan, part: Tensor) -> list[int]:
    """The parts that get a spectrum of their own."""
    wanted = [_FIRST, _LAST] + [_MIDDLE] * (plan.num_components >= GAP_RANGE[1])
    return wanted if len(part.unique()) == NUM_PARTS else []


def _basis(
    spectrum: Spectrum, plan: Plan, by_part: dict[int, Spectrum], num_pairs: int, method: str
) -> Basis:
    repeats = (by_part[_FIRST], by_part[_LAST]) if by_part else ()
    gap_cut = widest_gap(by_part[_MIDDLE].eigenvalues) if _MIDDLE in by_part else None
    return Basis(spectrum, plan.features, None, repeats, gap_cut, None, num_pairs, method)


def _evenly_spaced(rows: Tensor, count: int) -> Tensor:
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]
