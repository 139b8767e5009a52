"""Scoring a fitted spectrum on held-out pairs, and against the true spectrum if it is known."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.contracts import GridData, KnownSpectrum
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.measurement import Metrics, prefixed
from lightning_atlas.evaluation.pairs import LazyBatch, collect
from lightning_atlas.evaluation.spectrum.fit import Fit, encode_grid
from lightning_atlas.spectral.comparison import alignment
from lightning_atlas.spectral.discrepancy import pair_eigenvalues, standard_errors
from lightning_atlas.spectral.spectrum import require_finite

_MOST_TRUE_INPUTS = 4096
_MOST_LOGGED_IN_FULL = 10  # Later components appear only in the table.


@dataclass(frozen=True)
class Truth:
    """The true spectrum, with its functions at every cell of a grid or at some held-out anchors."""

    eigenvalues: Tensor
    functions: Tensor
    p_a: Tensor | None = None
    """On a grid, the probability of each cell."""
    rows: Tensor | None = None
    """Off a grid, a mask of the held-out anchors at which `functions` is given."""


def true_spectrum(
    data: KnownSpectrum, count: int, batches: Callable[[], Iterator[LazyBatch]], num_anchors: int
) -> Truth:
    """The top `count`. Off a grid, true functions can be costly, so only some anchors get them."""
    eigenvalues = data.true_eigenvalues()[:count].cpu()
    if isinstance(data, GridData):
        inputs, p_a = data.grid_inputs()
        functions = data.true_eigenfunctions(inputs)[:, :count].cpu()
        return Truth(eigenvalues, functions, p_a=p_a.flatten().cpu())
    stride = math.ceil(num_anchors / _MOST_TRUE_INPUTS)

    def evaluate(batch: LazyBatch) -> dict[str, Tensor]:
        anchor = batch.make().anchor
        functions = data.true_eigenfunctions(anchor[::stride])[:, :count]
        return {"functions": functions, "rows": torch.arange(len(anchor)) % stride == 0}

    return Truth(eigenvalues, **collect(batches(), evaluate))


@dataclass(frozen=True)
class HeldOut:
    """A fit's functions on held-out pairs. Each tensor is `[inputs, components]`."""

    fit: Fit
    anchor: Tensor
    positive: Tensor
    repeats: tuple[Tensor, Tensor] | None
    """The two independent estimates, at the anchors."""
    grid: Tensor | None

    @cached_property
    def eigenvalues(self) -> Tensor:
        return pair_eigenvalues(self.anchor, self.positive)

    @cached_property
    def standard_errors(self) -> Tensor:
        return standard_errors(pair_eigenvalues, self.anchor, self.positive)

    def columns(self) -> dict[str, Tensor]:
        return {
            "eigenvalue": self.fit.spectrum.eigenvalues,
            "held_out_eigenvalue": self.eigenvalues,
            "standard_error": self.standard_errors,
        }

    def agreement(self, top: int) -> float:
        assert self.repeats is not None
        return alignment(self.repeats[0][:, :top], self.repeats[1][:, :top])

    def beside(self, truth: Truth) -> Tensor:
        """The fitted functions at the same inputs as `truth.functions`, and at most as many."""
        values = self.anchor[truth.rows] if self.grid is None else self.grid
        return values[:, : truth.functions.shape[1]]


def held_out_values(subject: Subject, fit: Fit, batches: Iterator[LazyBatch], data: Any) -> HeldOut:
    kernel = getattr(subject.module, "kernel", None)

    def evaluate(batch: LazyBatch) -> dict[str, Tensor]:
        anchor, positive = (fit.plan.encode(subject, view).double() for view in batch.make())
        values = {
            "anchor": fit.spectrum.functions(anchor, kernel),
            "positive": fit.spectrum.of_positive().functions(positive, kernel),
        }
        if fit.repeats is not None:
            values["repeats"] = torch.stack([r.functions(anchor, kernel) for r in fit.repeats], 1)
        return values

    found = collect(batches, evaluate)
    if len(found.get("anchor", [])) < 2:
        raise InputError("A held-out split has fewer than 2 pairs. Give KernelPCA more data.")
    anchor, positive = require_finite(found["anchor"]), require_finite(found["positive"])
    repeats = (found["repeats"][:, 0], found["repeats"][:, 1]) if "repeats" in found else None
    grid = None
    if isinstance(data, GridData):
        features = encode_grid(subject, fit.plan, data.grid_inputs()[0])
        grid = fit.spectrum.functions(features, kernel).cpu()
    return HeldOut(fit, anchor, positive, repeats, grid)


def spectrum_metrics(held_out: HeldOut, truth: Truth | None, cuts: Sequence[int]) -> Metrics:
    fitted = held_out.fit.spectrum.eigenvalues

    def of_top(top: int) -> Metrics:
        difference = (fitted - held_out.eigenvalues)[:top].abs().max()
        metrics = {"held_out_difference": float(difference)}
        if held_out.repeats is not None:
            metrics["agreement"] = held_out.agreement(top)
        if truth is not None:
            top = min(top, len(truth.eigenvalues))
            error = (fitted[:top] - truth.eigenvalues[:top]).abs().max()
            learned, true = held_out.beside(truth)[:, :top], truth.functions[:, :top]
            metrics["eigenvalue_error"] = float(error)
            metrics["alignment"] = alignment(learned, true, truth.p_a)
        return metrics

    metrics = of_top(len(fitted)) | {"held_out_mean": float(held_out.eigenvalues[1:].mean())}
    for top in cuts:
        metrics |= prefixed(f"top_{top}", of_top(top))
    if (cut := held_out.fit.gap_cut) is not None:
        metrics |= prefixed("gap", {"cut": cut} | of_top(cut))
    for name, values in held_out.columns().items():
        logged = values if name == "eigenvalue" else values[:_MOST_LOGGED_IN_FULL]
        metrics |= {f"{name}_{i:02}": value for i, value in enumerate(logged.tolist(), 1)}
    return metrics
