"""One pass over the training pairs that feeds a solver, and its independent repeats."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.pairs import NUM_PARTS, PairSupply, Slot, collect, own_slots
from lightning_atlas.evaluation.spectrum.eigenbasis import Features
from lightning_atlas.spectral.comparison import GAP_RANGE, widest_gap
from lightning_atlas.spectral.discrepancy import kernel_scale
from lightning_atlas.spectral.kernel_pca import KernelShape, Nystrom, exact_kernel_pca, kernel_shape
from lightning_atlas.spectral.rayleigh_ritz import RayleighRitz
from lightning_atlas.spectral.spectrum import Spectrum

Solver = Literal["exact", "nystrom", "rayleigh_ritz"]

# The middle third chooses the cut, so in a recording the two that are compared are not adjacent.
_FIRST, _REFEREE, _SECOND = range(NUM_PARTS)
_CHUNK = 512


@dataclass(frozen=True)
class Plan:
    """`KernelPCA`'s arguments, with every choice made."""

    solver: Solver
    features: Features
    cca: bool
    num_components: int
    num_pairs: int
    num_landmarks: int
    max_features: int
    ridge: float | None

    @property
    def pilot_pairs(self) -> int:
        """The pairs of each part that are held at once, to choose landmarks or a reduction."""
        wanted = 4 * self.max_features if self.solver == "rayleigh_ritz" else self.num_landmarks
        return max(wanted, 1024)

    def encode(self, subject: Subject, inputs: Tensor) -> Tensor:
        module: Any = subject.module
        if self.features == "representation":
            return subject.features(inputs)
        return subject.call(module.kernel_embedding, inputs)


@dataclass(frozen=True)
class Fit:
    spectrum: Spectrum
    num_pairs: int
    width: int
    """The number of features, before any reduction."""
    repeats: tuple[Spectrum, Spectrum] | None
    """Two estimates that share no data. The exact solver has no sample to vary."""
    gap_cut: int | None
    """Where a third sample's spectrum has its widest gap."""
    shape: KernelShape | None
    scale: float | None
    """The factor that was fitted to a kernel without a scale of its own."""


def fit_spectrum(subject: Subject, plan: Plan, pairs: PairSupply, batch_size: int) -> Fit:
    """Every process gets the same fit. `batch_size` is that of the stream's first batch."""

    def encode(slot: Slot) -> dict[str, Tensor]:
        anchor, positive = (plan.encode(subject, view) for view in slot.make())
        return {
            "anchor": anchor,
            "positive": positive,
            "part": torch.full([len(anchor)], slot.part),
        }

    module: Any = subject.module
    slots = pairs.training(plan.num_pairs)
    pilot = collect(islice(slots, NUM_PARTS * math.ceil(plan.pilot_pairs / batch_size)), encode)
    anchor, positive, part = (pilot[k].to(subject.device) for k in ("anchor", "positive", "part"))
    # One view of each pair, since the other tells little more about p(a).
    views = anchor.clone()
    views[1::2] = positive[1::2]

    parts: dict[int, Spectrum] = {}
    if plan.solver == "exact":
        spectrum, num_pairs = _on_grid(subject, plan, pairs.data), len(anchor)
    else:
        solvers = _Solvers(module, plan, views, part)
        for index in range(NUM_PARTS):
            for rows in distributed.share((part == index).nonzero()[:, 0].split(_CHUNK)):
                solvers.update(index, anchor[rows], positive[rows])
        for slot in own_slots(slots):
            solvers.update(slot.part, *(plan.encode(subject, view) for view in slot.make()))
        spectrum, parts, num_pairs = solvers.solve()

    shape = scale = None
    if plan.solver != "rayleigh_ritz":
        shape = kernel_shape(module.kernel, _spread(views, _CHUNK))
        if not module.kernel_has_scale:
            values = (spectrum.functions(view, module.kernel) for view in (anchor, positive))
            scale = kernel_scale(spectrum.eigenvalues, *values)
            spectrum = spectrum.scaled(scale)
    repeats = (parts[_FIRST], parts[_SECOND]) if parts else None
    gap_cut = widest_gap(parts[_REFEREE].eigenvalues) if _REFEREE in parts else None
    return Fit(spectrum, num_pairs, anchor.shape[1], repeats, gap_cut, shape, scale)


class _Solvers:
    """One solver for all pairs, and one for each part, with its own landmarks or reduction."""

    def __init__(self, module: Any, plan: Plan, views: Tensor, part: Tensor) -> None:
        def solver(sample: Tensor) -> Nystrom | RayleighRitz:
            if plan.solver == "nystrom":
                return Nystrom(module.kernel, _spread(sample, plan.num_landmarks))
            return RayleighRitz(sample, plan.max_features, plan.cca, plan.ridge)

        self.num_components = plan.num_components
        self.whole = solver(views)
        wanted = [_FIRST, _SECOND] + [_REFEREE] * (plan.num_components >= GAP_RANGE[1])
        has_all = len(part.unique()) == NUM_PARTS
        self.parts = {index: solver(views[part == index]) for index in wanted if has_all}
        self.num_pairs = 0

    def update(self, part: int, anchor: Tensor, positive: Tensor) -> None:
        self.whole.update(anchor, positive)
        if part in self.parts:
            self.parts[part].update(anchor, positive)
        self.num_pairs += len(anchor)

    def solve(self) -> tuple[Spectrum, dict[int, Spectrum], int]:
        options = self.num_components, distributed.sum_across
        whole = self.whole.solve(*options)
        parts = {index: solver.solve(*options) for index, solver in self.parts.items()}
        return whole, parts, sum(distributed.gather_objects(self.num_pairs))


def encode_grid(subject: Subject, plan: Plan, inputs: Tensor) -> Tensor:
    """The features of every cell. The processes split the work."""
    own = [plan.encode(subject, batch) for batch in distributed.share(inputs.split(_CHUNK))]
    features = distributed.gather_rows(torch.cat(own) if own else None)
    assert features is not None
    return features.to(subject.device)


def _on_grid(subject: Subject, plan: Plan, grid: Any) -> Spectrum:
    module: Any = subject.module
    inputs, p_a = grid.grid_inputs()
    embeddings = encode_grid(subject, plan, inputs)
    return exact_kernel_pca(module.kernel, embeddings, p_a.flatten(), plan.num_components)


def _spread(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows, evenly spaced."""
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]
