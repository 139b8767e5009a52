"""Collecting the features of the training pairs in one pass, and solving for their spectrum."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.pairs import NUM_PARTS, LazyBatch, PairSupply, collect, local_share
from lightning_atlas.evaluation.rows import gather_batches
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.spectral.comparison import GAP_RANGE, widest_gap
from lightning_atlas.spectral.discrepancy import kernel_scale
from lightning_atlas.spectral.kernel_pca import KernelShape, Nystrom, exact_kernel_pca, kernel_shape
from lightning_atlas.spectral.rayleigh_ritz import RayleighRitz
from lightning_atlas.spectral.spectrum import Spectrum

# The first and last parts give the two estimates that are compared, since in a recording they are
# not adjacent. The middle part chooses the spectral gap at which they are compared.
_FIRST, _MIDDLE, _LAST = range(NUM_PARTS)
_CHUNK = 512


@dataclass(frozen=True, eq=False)
class Fit:
    plan: Plan
    spectrum: Spectrum
    num_pairs: int
    width: int
    """The number of features, before any reduction."""
    repeats: tuple[Spectrum, Spectrum] | None
    """Two estimates from disjoint data. None for the exact solver, which does not sample."""
    gap_cut: int | None
    """How many eigenvalues lie above the widest gap, in the spectrum of a third sample."""
    shape: KernelShape | None
    scale: float | None
    """The factor fitted to a kernel whose loss leaves its scale free."""


def fit_spectrum(subject: Subject, plan: Plan, pairs: PairSupply, batch_size: int) -> Fit:
    """Every process gets the same fit. `batch_size` is that of the stream's first batch."""
    module: Any = subject.module
    pilot_batches, batches = pairs.pilot_and_rest(plan.num_pairs, plan.pilot_pairs, batch_size)

    def encode(batch: LazyBatch) -> dict[str, Tensor]:
        anchor, positive = (plan.encode(subject, view) for view in batch.make())
        part = torch.full([len(anchor)], batch.part)
        return {"anchor": anchor, "positive": positive, "part": part}

    # A solver chooses its landmarks or projection from the pilot sample.
    pilot = collect(pilot_batches, encode)
    anchor, positive, part = (pilot[k].to(subject.device) for k in ("anchor", "positive", "part"))
    # One view of each pair, since the other tells little more about p(a).
    views = anchor.clone()
    views[1::2] = positive[1::2]

    by_part: dict[int, Spectrum] = {}
    if plan.solver == "exact":
        inputs, p_a = pairs.data.grid_inputs()
        embeddings = encode_grid(subject, plan, inputs)
        spectrum = exact_kernel_pca(module.kernel, embeddings, p_a.flatten(), plan.num_components)
        num_pairs = len(anchor)
    else:
        from_pilot = (
            (index, anchor[rows], positive[rows])
            for index in range(NUM_PARTS)
            for rows in distributed.share((part == index).nonzero()[:, 0].split(_CHUNK))
        )
        the_rest = (
            (batch.part, *(plan.encode(subject, view) for view in batch.make()))
            for batch in local_share(batches)
        )
        features = chain(from_pilot, the_rest)
        spectrum, by_part, num_pairs = _solve(module, plan, views, part, features)

    shape = scale = None
    if plan.solver != "rayleigh_ritz":
        shape = kernel_shape(module.kernel, _evenly_spaced(views, _CHUNK))
        if not module.kernel_has_scale:
            values = (spectrum.functions(view, module.kernel) for view in (anchor, positive))
            scale = kernel_scale(spectrum.eigenvalues, *values)
            spectrum = replace(spectrum, eigenvalues=spectrum.eigenvalues * scale)
    repeats = (by_part[_FIRST], by_part[_LAST]) if by_part else None
    gap_cut = widest_gap(by_part[_MIDDLE].eigenvalues) if _MIDDLE in by_part else None
    return Fit(plan, spectrum, num_pairs, anchor.shape[1], repeats, gap_cut, shape, scale)


def _solve(
    module: Any, plan: Plan, pilot: Tensor, part: Tensor, features: Iterable[Sequence[Any]]
) -> tuple[Spectrum, dict[int, Spectrum], int]:
    """The spectrum of all pairs, that of each part alone, and the number of pairs.

    `features` yields this process's `(part, anchor, positive)` batches.
    """

    def new_solver(sample: Tensor) -> Nystrom | RayleighRitz:
        if plan.solver == "nystrom":
            return Nystrom(module.kernel, _evenly_spaced(sample, plan.num_landmarks))
        return RayleighRitz(sample, plan.max_features, plan.cca, plan.ridge)

    whole, num_pairs = new_solver(pilot), 0
    wanted = [_FIRST, _LAST] + [_MIDDLE] * (plan.num_components >= GAP_RANGE[1])
    has_all = len(part.unique()) == NUM_PARTS
    solvers = {index: new_solver(pilot[part == index]) for index in wanted if has_all}
    for index, anchor, positive in features:
        whole.update(anchor, positive)
        if index in solvers:
            solvers[index].update(anchor, positive)
        num_pairs += len(anchor)
    options = plan.num_components, distributed.sum_across
    spectrum = whole.solve(*options)
    by_part = {index: solver.solve(*options) for index, solver in solvers.items()}
    return spectrum, by_part, sum(distributed.gather_objects(num_pairs))


def encode_grid(subject: Subject, plan: Plan, inputs: Tensor) -> Tensor:
    """The features of every cell. The processes split the work."""
    chunks = distributed.share(inputs.split(_CHUNK))
    return gather_batches([plan.encode(subject, chunk) for chunk in chunks]).to(subject.device)


def _evenly_spaced(rows: Tensor, count: int) -> Tensor:
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]
