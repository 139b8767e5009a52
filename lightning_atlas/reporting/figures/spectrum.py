"""Figures of a recovered spectrum. Components are counted from 1, which is the constant."""

from typing import Any

import torch
from torch import Tensor

from lightning_atlas.evaluation.spectrum.scores import HeldOut, Truth
from lightning_atlas.reporting.style import (
    COLOURS,
    CONTROL,
    DIVERGING,
    LEARNED,
    SEQUENTIAL,
    TRUTH,
    Figure,
    new_figure,
)

DRAWN = slice(1, 9)  # Skip the constant function.
_MOST_CHANNELS = 3
_POINTS: dict[str, Any] = {"linestyle": "none", "elinewidth": 1}
_LEARNED = _POINTS | {"color": LEARNED, "marker": "o", "markersize": 4}
_CONTROL = _POINTS | {"color": CONTROL, "marker": "s", "markersize": 5, "fillstyle": "none"}


def eigenvalue_figure(learned: HeldOut, control: HeldOut | None, truth: Truth | None) -> Figure:
    """The fitted eigenvalues, and the held-out ones with their standard errors."""
    figure, axes = new_figure(size=(5.5, 4.0))
    fitted, cca = learned.basis.spectrum.eigenvalues, learned.basis.is_cca
    index = torch.arange(1, len(fitted) + 1)
    if truth is not None:
        true = truth.eigenvalues
        axes.plot(index[: len(true)], true, "--", color=TRUTH, linewidth=1, label="True", zorder=3)
    axes.plot(index, fitted, color=LEARNED, linewidth=1.5, label="Fitted")
    errors = 2 * learned.standard_errors
    axes.errorbar(index, learned.eigenvalues, errors, label="Held out, ±2 s.e.", **_LEARNED)
    if control is not None:
        beside = index + len(fitted) / 150  # So that the error bars do not hide each other.
        errors = 2 * control.standard_errors
        axes.errorbar(beside, control.eigenvalues, errors, label="Control, held out", **_CONTROL)
    axes.set(xlabel="Component $i$", ylabel=r"Singular value $σ_i$" if cca else r"Eigenvalue $λ_i$")
    axes.set_xlim(0.3, len(fitted) + 0.7)
    axes.locator_params(axis="x", integer=True)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def history_figure(history: dict[int, float], top: int) -> Figure:
    """Alignment by training step. Step 0 is the control."""
    figure, axes = new_figure()
    axes.plot(list(history), list(history.values()), "o-", color=LEARNED, ms=4, label="Trained")
    axes.axhline(history[0], color=CONTROL, linestyle="--", linewidth=1, label="Control")
    axes.set(xlabel="Training step", ylabel=f"Alignment with the true top {top}", ylim=(0, 1.03))
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def discrepancy_figure(
    learned: tuple[Tensor, Tensor, Tensor], control: tuple[Tensor, Tensor, Tensor] | None, cca: bool
) -> Figure:
    """Each holds the predicted discrepancies, the measured ones and their standard errors."""
    figure, axes = new_figure(size=(4.6, 4.0))
    axes.axline((0, 0), slope=1, color=TRUTH, linestyle="--", linewidth=1, label="Equality")
    axes.errorbar(*learned[:2], 2 * learned[2], label="Trained, ±2 s.e.", **_LEARNED)
    if control is not None:
        axes.errorbar(*control[:2], 2 * control[2], label="Control", **_CONTROL)
    value, second = ("σ", "g") if cca else ("λ", "f")
    axes.set_xlabel(f"Predicted discrepancy, $2 - 2{value}_i$")
    axes.set_ylabel(rf"Held-out discrepancy, $\mathrm{{E}}[(f_i(a_1) - {second}_i(a_2))^2]$")
    figure.legend(frameon=False, loc="outside upper center", ncols=3, columnspacing=1)
    return figure


def alignment_matrix_figure(learned: HeldOut, control: HeldOut | None, truth: Truth) -> Figure:
    """Each recovered function against each true one. A missing control's panel is blank."""
    figure, panels = new_figure(1, 2, size=(7.2, 3.7), sharey=True)
    figure.set_layout_engine("compressed")
    ours = learned.cosines(truth)
    theirs, edge = control.cosines(truth) if control else ours * torch.nan, len(ours) + 0.5
    for axes, matrix, title in zip(panels, (ours, theirs), ("Trained", "Control"), strict=True):
        image = axes.imshow(
            matrix.square(), cmap=SEQUENTIAL, vmin=0, vmax=1, extent=(0.5, edge, edge, 0.5)
        )
        axes.set(title=title, xlabel="True eigenfunction")
        axes.locator_params(integer=True, nbins=10)
    panels[0].set_ylabel("Recovered eigenfunction")
    figure.colorbar(image, ax=panels, label="Squared cosine", shrink=0.85)
    return figure


def grid_figure(learned: HeldOut, truth: Truth | None, p_a: Tensor) -> Figure:
    """The leading functions on the grid, above the true ones, whose signs they take."""
    fitted, rows = learned.basis.spectrum.eigenvalues, {}
    signs = torch.ones_like(fitted)
    if truth is not None:
        matches = learned.cosines(truth).diagonal()
        signs[: len(matches)] = torch.where(matches < 0, -1, 1)
        rows["True"] = truth.eigenvalues[DRAWN], truth.functions[:, DRAWN]
    rows = {"Learned": (fitted[DRAWN], (learned.grid * signs)[:, DRAWN])} | rows  # type: ignore[operator]
    count = min(len(eigenvalues) for eigenvalues, _ in rows.values())
    size = 1.25 * count + 1.4, 1.5 * len(rows) + 0.4
    figure, panels = new_figure(len(rows), max(count, 1), size, squeeze=False)
    occurs = p_a.flatten() > 0
    last_functions = next(reversed(rows.values()))[1]
    limit = float(last_functions[occurs].abs().max()) if count else 1.0
    for row, (title, (eigenvalues, functions)) in zip(panels, rows.items(), strict=True):
        for i, axes in enumerate(row[:count]):
            cells = functions[:, i].where(occurs, torch.nan).reshape(p_a.shape)
            axes.imshow(cells, cmap=DIVERGING, vmin=-limit, vmax=limit)
            axes.set_title(f"$λ_{{{i + 2}}}$ = {eigenvalues[i]:.3f}", fontsize=9)
            axes.set(xticks=[], yticks=[], facecolor="0.75")
            axes.spines[:].set_visible(True)
        row[0].set_ylabel(title)
    figure.supxlabel("Each panel is the grid: rows down, columns across", fontsize=9)
    if count:
        figure.colorbar(panels[0, 0].images[0], ax=panels, label="$f_i(a)$", pad=0.015)
    return figure


def extremes_figure(pictures: Tensor, eigenvalues: Tensor) -> Figure:
    """`pictures` is `[functions, 2, pictures, channels, height, width]`, from λ₂ on.

    The low end comes first, and each end starts with its mean input. Windows of a recording have
    one axis of time in place of height and width.
    """
    labels = [f"$f_{{{i}}}$ ({value:.3f})" for i, value in enumerate(eigenvalues.tolist(), 2)]
    if pictures.ndim == 5:
        return _extreme_windows_figure(pictures, labels)
    count, _, across, _, height, width = pictures.shape
    low, high = pictures.amin((3, 4, 5), keepdim=True), pictures.amax((3, 4, 5), keepdim=True)
    scaled = (pictures - low) / (high - low).clamp(min=1e-12)
    gap = max(width // 24, 1)
    framed = torch.nn.functional.pad(scaled, [gap] * 4, value=1)
    shape = min(max(height / width, 0.3), 2)
    figure, panels = new_figure(1, 2, (8.2, 0.7 * shape * count + 0.9), sharey=True)
    figure.set_layout_engine("constrained", wspace=0.06)
    for end, (axes, title) in enumerate(zip(panels, ("Lowest", "Highest"), strict=True)):
        sheet = framed[:, end].permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).squeeze(2)
        extent = -0.5, across - 0.5, count - 0.5, -0.5
        axes.imshow(sheet, cmap="gray", vmin=0, vmax=1, extent=extent, aspect=shape)
        axes.set(title=f"{title} values", xlabel="Held-out input, by rank")
        axes.set_xticks(range(across), ["Tail mean", *map(str, range(1, across))])
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    panels[0].set_yticks(range(count), labels)
    panels[0].set_ylabel("Function (its correlation within pairs)")
    return figure


def _extreme_windows_figure(windows: Tensor, labels: list[str]) -> Figure:
    """A row for each function and a column for each channel, with the mean window of each tail."""
    means = windows[:, :, 0, :_MOST_CHANNELS]
    count, _, channels, _ = means.shape
    size = 2.2 * channels + 2.2, 0.8 * count + 1.1
    figure, panels = new_figure(count, channels, size, sharex=True, squeeze=False)
    for row, label, (low, high) in zip(panels, labels, means, strict=True):
        for channel, axes in enumerate(row):
            axes.plot(low[channel], "--", color=COLOURS[2], label="Mean at the lowest values")
            axes.plot(high[channel], color=COLOURS[3], label="Mean at the highest values")
        row[0].set_ylabel(label, rotation=0, ha="right", va="center")
    for channel, axes in enumerate(panels[0]):
        axes.set_title(f"Channel {channel + 1}, scaled", fontsize=10)
    for axes in panels[-1]:
        axes.set_xlabel("Sample in the window")
    handles = panels[0, 0].get_legend_handles_labels()
    figure.legend(*handles, frameon=False, loc="outside upper center", ncols=min(channels, 2))
    return figure
