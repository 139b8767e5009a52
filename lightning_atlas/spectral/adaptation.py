"""Refitting a basis on new pairs, in the old basis's coordinates."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.spectral.rayleigh_ritz import Choice, RayleighRitz
from lightning_atlas.spectral.spectrum import Kernel, Spectrum

Align = Literal["rotation", "regression"]

_MOST_FEATURES, _MOST_PILOT_ROWS, _CHUNK = 256, 4096, 2048


def adapted(
    old: Spectrum, anchor: Tensor, positive: Tensor, kernel: Kernel | None, align: Align
) -> Spectrum:
    """The Rayleigh-Ritz functions of new pairs, mixed so as to be nearest to the old ones there.

    Args:
        old: The basis to adapt. The new functions read the same features or kernel values.
        anchor: `[pairs, width]` features of the new anchors.
        positive: Those of their positives.
        kernel: The kernel, if `old` is made of one.
        align: "rotation" keeps the functions orthonormal on the new data (orthogonal Procrustes).
            "regression" lets each keep its old mean and scale there (least squares).
    """
    count, is_cca = len(old.eigenvalues), old.positive_weights is not None
    if len(anchor) <= count:
        raise InputError(
            f"{len(anchor)} pairs are too few to adapt {count} functions. Give many more pairs "
            "than the model has features."
        )
    pilot = old.rows(anchor[:: 1 + len(anchor) // _MOST_PILOT_ROWS], kernel)
    solver = RayleighRitz(pilot, _MOST_FEATURES, is_cca)
    for views in zip(anchor.split(_CHUNK), positive.split(_CHUNK), strict=True):
        solver.update(*(old.rows(view, kernel) for view in views))
    # The old choice may have had more pairs, so wide features keep at least their usual ridge.
    ridge, width = old.choice or (0.0, None)
    new = solver.solve(count, choice=Choice(max(ridge, solver.ridge), width))
    new = replace(new, landmarks=old.landmarks)

    # The new functions are orthonormal on these inputs, so `overlap` is the least-squares fit.
    inputs = (anchor if is_cca else torch.cat([anchor, positive])).split(_CHUNK)
    products = [new.functions(x, kernel).T @ old.functions(x, kernel) for x in inputs]
    mixing = overlap = torch.stack(products).sum(0).cpu() / sum(map(len, inputs))
    if align == "rotation":
        left, _, right = torch.linalg.svd(overlap[1:, 1:])
        mixing = torch.block_diag(torch.ones(1, 1, dtype=torch.float64), left @ right)
    return _mixed(new, mixing)


def _mixed(spectrum: Spectrum, mixing: Tensor) -> Spectrum:
    """Each new "eigenvalue" is the mixed function's correlation within a pair."""
    shares = mixing[1:].square()
    correlations = spectrum.eigenvalues[1:] @ shares / shares.sum(0).clamp(min=1e-150)
    correlations[0] = 1
    linear = {
        name: value @ mixing
        for name, value in vars(spectrum).items()
        if name.endswith(("weights", "bias")) and value is not None
    }
    return replace(spectrum, eigenvalues=correlations, **linear)
