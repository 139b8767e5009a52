"""Judging a fitted spectrum on pairs that it has not seen, and against the truth."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.contracts import KnownSpectrum
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.measurement import Metrics
from lightning_atlas.evaluation.pairs import Slot, collect
from lightning_atlas.evaluation.spectrum.fit import Fit, Plan, encode_grid
from lightning_atlas.spectral.comparison import alignment
from lightning_atlas.spectral.discrepancy import pair_eigenvalues, standard_errors
from lightning_atlas.spectral.spectrum import require_finite

_MOST_TRUE_INPUTS = 4096
_MOST_LOGGED_IN_FULL = 10  # The table has the rest.


@dataclass(frozen=True)
class Truth:
    """The true spectrum, with its functions at every cell of a grid or at some held-out anchors."""

    eigenvalues: Tensor
    functions: Tensor
    p_a: Tensor | None = None
    """On a grid, the probability of each cell."""
    rows: Tensor | None = None
    """Otherwise, which of the held-out anchors."""


def truth_on_grid(data: Any, count: int) -> Truth:
    inputs, p_a = data.grid_inputs()
    functions = data.true_eigenfunctions(inputs)[:, :count].cpu()
    return Truth(data.true_eigenvalues()[:count].cpu(), functions, p_a=p_a.flatten().cpu())


def truth_on_sample(data: KnownSpectrum, count: int, slots: Iterator[Slot], size: int) -> Truth:
    """True eigenfunctions can be costly, so only a few thousand of `size` anchors get them."""
    stride = math.ceil(size / _MOST_TRUE_INPUTS)

    def evaluate(slot: Slot) -> dict[str, Tensor]:
        anchor = slot.make().anchor
        return {
            "functions": data.true_eigenfunctions(anchor[::stride])[:, :count],
            "rows": torch.arange(len(anchor)) % stride == 0,
        }

    found = collect(slots, evaluate)
    return Truth(data.true_eigenvalues()[:count].cpu(), found["functions"], rows=found["rows"])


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

    def agreement(self, top: int) -> float:
        assert self.repeats is not None
        return alignment(self.repeats[0][:, :top], self.repeats[1][:, :top])

    def beside(self, truth: Truth) -> Tensor:
        """The functions at the inputs of `truth.functions`, and no more of them than it has."""
        values = self.anchor[truth.rows] if self.grid is None else self.grid
        return values[:, : truth.functions.shape[1]]


def hold_out(
    subject: Subject, plan: Plan, fit: Fit, slots: Iterator[Slot], grid_inputs: Tensor | None
) -> HeldOut:
    kernel = getattr(subject.module, "kernel", None)

    def evaluate(slot: Slot) -> dict[str, Tensor]:
        anchor, positive = (plan.encode(subject, view).double() for view in slot.make())
        values = {
            "anchor": fit.spectrum.functions(anchor, kernel),
            "positive": fit.spectrum.of_positive().functions(positive, kernel),
        }
        if fit.repeats is not None:
            values["repeats"] = torch.stack([r.functions(anchor, kernel) for r in fit.repeats], 1)
        return values

    found = collect(slots, evaluate)
    if len(found.get("anchor", [])) < 2:
        raise InputError("A held-out split has fewer than 2 pairs. Give KernelPCA more data.")
    anchor, positive = require_finite(found["anchor"]), require_finite(found["positive"])
    repeats = (found["repeats"][:, 0], found["repeats"][:, 1]) if "repeats" in found else None
    grid = None
    if grid_inputs is not None:
        grid = fit.spectrum.functions(encode_grid(subject, plan, grid_inputs), kernel).cpu()
    return HeldOut(fit, anchor, positive, repeats, grid)


def spectrum_metrics(held_out: HeldOut, truth: Truth | None, cuts: Sequence[int]) -> Metrics:
    fitted = held_out.fit.spectrum.eigenvalues

    def of_top(top: int, prefix: str = "") -> Metrics:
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
        return {prefix + name: value for name, value in metrics.items()}

    metrics = of_top(len(fitted)) | {"held_out_mean": float(held_out.eigenvalues[1:].mean())}
    for top in cuts:
        metrics |= of_top(top, f"top_{top}/")
    if (cut := held_out.fit.gap_cut) is not None:
        metrics |= {"gap/cut": cut} | of_top(cut, "gap/")
    for name, values in _columns(held_out).items():
        logged = values if name == "eigenvalue" else values[:_MOST_LOGGED_IN_FULL]
        metrics |= {f"{name}_{i:02}": value for i, value in enumerate(logged.tolist(), 1)}
    return metrics


def spectrum_table(learned: HeldOut, control: HeldOut, truth: Truth | None) -> list[dict[str, Any]]:
    columns = _columns(learned) | {"untrained_held_out_eigenvalue": control.eigenvalues}
    if truth is not None:
        columns["true_eigenvalue"] = truth.eigenvalues
    return [
        {"component": i + 1}
        | {name: float(values[i]) if i < len(values) else None for name, values in columns.items()}
        for i in range(len(learned.eigenvalues))
    ]


def _columns(held_out: HeldOut) -> dict[str, Tensor]:
    return {
        "eigenvalue": held_out.fit.spectrum.eigenvalues,
        "held_out_eigenvalue": held_out.eigenvalues,
        "standard_error": held_out.standard_errors,
    }
