"""Scoring a basis on held-out pairs, and against the true spectrum if it is known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import GridData, KnownSpectrum, Split, inputs_of
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.spectrum.fit import Basis, held_out_pairs, values_of
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.jackknife import FEWEST_UNITS, Jackknifed, LeftOut, Units
from lightning_atlas.results import Row, Score
from lightning_atlas.spectral.comparison import alignment, cosines
from lightning_atlas.spectral.discrepancy import (
    NUM_BLOCKS,
    orthonormal_eigenvalues,
    pair_eigenvalues,
    standard_errors,
)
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


def true_spectrum(splits: Splits, split: Split, count: int, num_pairs: int) -> Truth | None:
    """The top `count`. Off a grid, true functions can be costly, so only some anchors get them."""
    if not isinstance(data := splits.datamodule, KnownSpectrum):
        return None
    eigenvalues = data.true_eigenvalues()[:count].cpu()
    if isinstance(data, GridData):
        inputs, p_a = data.grid_inputs()
        functions = data.true_eigenfunctions(inputs)[:, :count].cpu()
        return Truth(eigenvalues, functions, p_a=p_a.flatten().cpu())
    stride = math.ceil(num_pairs / _MOST_TRUE_INPUTS)

    def evaluate(batch: object) -> tuple[Tensor, Tensor]:
        anchor = inputs_of(batch)
        functions = data.true_eigenfunctions(anchor[::stride])[:, :count]
        return functions, torch.arange(len(anchor)) % stride == 0

    functions, rows = gathered(chain(*splits.pairs(split, num_pairs, NUM_BLOCKS)), evaluate)
    return Truth(eigenvalues, functions, rows=rows)


@dataclass(frozen=True)
class HeldOut:
    """A basis's functions on held-out pairs. Each tensor is `[inputs, components]`."""

    basis: Basis
    anchor: Tensor
    positive: Tensor
    repeats: list[Tensor]
    """The two independent estimates, at the anchors."""
    grid: Tensor | None
    units: Units

    @classmethod
    def of(cls, basis: Basis, view: View, split: Split, count: int) -> "HeldOut":
        read, spectrum = basis.cheapest
        pairs, grid = held_out_pairs(view, split, count, read), None
        anchor = require_finite(values_of(spectrum, pairs.anchor, view))
        positive = require_finite(values_of(spectrum.of_positive(), pairs.positive, view))
        repeats = [values_of(repeat, pairs.anchor, view) for repeat in basis.repeats]
        if isinstance(data := view.data.datamodule, GridData):
            grid = values_of(spectrum, view.encoded(data.grid_inputs()[0], read), view)
        units = view.data.pair_units(split, count, NUM_BLOCKS)
        units = units if units and len(units.parts) == len(anchor) else Units.blocks(len(anchor))
        return cls(basis, anchor, positive, repeats, grid, units)

    @cached_property
    def eigenvalues(self) -> Tensor:
        return pair_eigenvalues(self.anchor, self.positive)

    @cached_property
    def standard_errors(self) -> Tensor:
        return standard_errors(pair_eigenvalues, self.anchor, self.positive)

    @cached_property
    def mean(self) -> Jackknifed:
        """That of the eigenvalues, without the constant's, and with no function counted twice."""

        def of_rows(rows: np.ndarray | slice) -> float:
            return float(_mean_eigenvalue(self.anchor[rows], self.positive[rows]))

        parts, is_few = self.units.parts, self.units.count < FEWEST_UNITS
        rest = [np.nan if is_few else of_rows(parts != n) for n in np.unique(parts)]
        return Jackknifed.of(of_rows(slice(None)), LeftOut(np.array(rest)), self.units)

    def error_of_mean(self) -> float:
        """Over blocks, so that there is one however few the units are."""
        return float(standard_errors(_mean_eigenvalue, self.anchor, self.positive))

    def columns(self) -> dict[str, Tensor]:
        return {
            "eigenvalue": self.basis.spectrum.eigenvalues,
            "held_out_eigenvalue": self.eigenvalues,
            "standard_error": self.standard_errors,
        }

    def agreement(self, top: int) -> float:
        return alignment(self.repeats[0][:, :top], self.repeats[1][:, :top])

    def beside(self, truth: Truth) -> Tensor:
        """The fitted functions at the same inputs as `truth.functions`, and at most as many."""
        values = self.anchor[truth.rows] if self.grid is None else self.grid
        return values[:, : truth.functions.shape[1]]

    def cosines(self, truth: Truth) -> Tensor:
        """`[recovered, true]`"""
        return cosines(self.beside(truth), truth.functions, truth.p_a)


def spectrum_scores(
    held_out: HeldOut, truth: Truth | None, cuts: Sequence[int]
) -> dict[str, Score]:
    fitted = held_out.basis.spectrum.eigenvalues

    def of_top(top: int, prefix: str, headline: int | None) -> dict[str, Score]:
        difference = float((fitted - held_out.eigenvalues)[:top].abs().max())
        meaning = "The largest difference between a fitted eigenvalue and its held-out one."
        scores = {"held_out_difference": Score(difference, meaning)}
        if held_out.repeats:
            meaning = "The overlap of two estimates from disjoint data. 1 is the same span."
            scores["agreement"] = Score(held_out.agreement(top), meaning)
        if truth is not None:
            top = min(top, len(truth.eigenvalues), len(fitted))
            learned, true = held_out.beside(truth)[:, :top], truth.functions[:, :top]
            meaning = "The overlap with the true eigenfunctions. 1 is the same span."
            overlap = alignment(learned, true, truth.p_a)
            scores["alignment"] = Score(overlap, meaning, True, headline)
            error = float((fitted[:top] - truth.eigenvalues[:top]).abs().max())
            meaning = "The largest error of an eigenvalue."
            scores["eigenvalue_error"] = Score(error, meaning, False, headline)
        return {prefix + name: score for name, score in scores.items()}

    meaning = "The mean eigenvalue on held-out pairs. Higher is more invariant."
    scores = {"held_out_mean": Score(held_out.mean, meaning, True, 40)}
    scores |= of_top(len(fitted), "", 30)
    for top in cuts:
        scores |= of_top(top, f"top_{top}/", 45)
    if (cut := held_out.basis.gap_cut) is not None:
        scores |= {"gap/cut": Score(cut)} | of_top(cut, "gap/", None)
    for name, values in held_out.columns().items():
        logged = values if name == "eigenvalue" else values[:_MOST_LOGGED_IN_FULL]
        scores |= {f"{name}_{i:02}": Score(value) for i, value in enumerate(logged.tolist(), 1)}
    return scores


def component_table(columns: dict[str, Tensor]) -> list[Row]:
    """A row for each entry of the first column. A shorter column is filled with None."""
    return [
        {"component": i + 1}
        | {name: float(values[i]) if i < len(values) else None for name, values in columns.items()}
        for i in range(len(next(iter(columns.values()))))
    ]


def _mean_eigenvalue(anchor: Tensor, positive: Tensor) -> Tensor:
    return orthonormal_eigenvalues(anchor, positive).mean()
