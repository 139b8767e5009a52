"""Figures of what the eigenfunctions say about the labels, drawn from the run's tables."""

from typing import Any

import numpy as np

from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, Figure, as_tick, new_figure
from lightning_atlas.results import Row

SHARE_NAMES = {
    "explained": "Share of the label that a function explains",
    "separation": "Share of a function that lies between the classes",
}
_MOST_FUNCTIONS, _MOST_LABELS, _MOST_NUMBERED = 32, 48, 10
_CURVE_SCORES = {"accuracy": "Held-out accuracy", "r2": "Held-out R²"}
_CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    "eigenfunctions": ("Eigenfunctions", {"color": LEARNED, "marker": "o", "zorder": 3}),
    "principal_components": ("Principal components", {"color": COLOURS[2], "marker": "s"}),
    "random_projections": ("Random projections", {"color": COLOURS[3], "marker": "^"}),
    "untrained_eigenfunctions": (
        "Control's eigenfunctions",
        {"color": CONTROL, "marker": "o", "fillstyle": "none", "linestyle": "--"},
    ),
}


def by_label(rows: list[Row], column: str) -> dict[str, list[float]]:
    """A column of the `labels` table, as each label's values from the second component on."""
    values: dict[str, list[float]] = {}
    for row in rows:
        if row.get(column) is not None:
            values.setdefault(str(row["label"]), []).append(row[column])
    return values


def shares_figure(rows: list[Row], share: str) -> Figure:
    """A heat map of labels by functions, for the model and under it for its control."""
    models = {"Trained": by_label(rows, share), "Control": by_label(rows, f"untrained_{share}")}
    labels = list(models["Trained"])[:_MOST_LABELS]
    maps = {
        title: np.array([values[label][:_MOST_FUNCTIONS] for label in labels])
        for title, values in models.items()
        if values
    }
    count = maps["Trained"].shape[1]
    is_numbered = count <= _MOST_NUMBERED
    height = len(maps) * (0.4 + len(labels) * (0.3 if len(labels) <= 8 else 0.17))
    size = 5.8 if is_numbered else 7.5, 1.0 + height
    figure, panels = new_figure(len(maps), 1, size, sharex=True, squeeze=False)
    top = max(0.01, *(values.max() for values in maps.values()))
    for (axes,), (title, values) in zip(panels, maps.items(), strict=True):
        extent = 1.5, values.shape[1] + 1.5, len(labels) - 0.5, -0.5
        image = axes.imshow(values, "Blues", vmin=0, vmax=top, aspect="auto", extent=extent)
        axes.set_yticks(range(len(labels)), map(as_tick, labels), fontsize="small")
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[:].set(visible=True, color="lightgrey")
        for (row, column), value in np.ndenumerate(values if is_numbered else []):
            colour = "white" if value > 0.6 * top else "black"
            text = f"{value:z.2f}"
            axes.text(column + 2, row, text, ha="center", va="center", color=colour, size="small")
    axes.set(xticks=range(2, count + 2, 1 if count <= 16 else 2), xlabel="Eigenfunction $i$")
    axes.set_xlim(1.5, count + 1.5)
    figure.colorbar(image, ax=panels, aspect=12 * height / 1.4, fraction=0.04)
    left_out = len(models["Trained"]) - len(labels)
    remark = f" (first {len(labels)} labels)" if left_out else ""
    figure.suptitle(f"{SHARE_NAMES[share]}, held out{remark}", fontsize="medium")
    return figure


def curve_figure(rows: list[Row]) -> Figure:
    """The probe's score against the number of functions, from the `curve` table."""
    scores = [score for score in _CURVE_SCORES if any(row["score"] == score for row in rows)]
    figure, (panels,) = new_figure(1, len(scores), (2.4 + 3.4 * len(scores), 4.0), squeeze=False)
    for axes, score in zip(panels, scores, strict=True):
        constant, *points = (row for row in rows if row["score"] == score)
        sizes = [row["functions"] for row in points]
        for column, (label, style) in _CURVES.items():
            if column in constant:  # The control may have fewer functions.
                values = [row.get(column, np.nan) for row in points]
                axes.plot(sizes, values, label=label, ms=5, **style)
        guess = constant["eigenfunctions"]
        axes.axhline(guess, color="grey", linestyle=":", linewidth=1, label="Constant guess")
        axes.set_xscale("log", base=2)
        ticks = [size for size in sizes if size == sizes[-1] or size <= 0.8 * sizes[-1]]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set(xlabel="Number of functions, besides the constant", ylabel=_CURVE_SCORES[score])
        axes.set_ylim(bottom=max(axes.get_ylim()[0], min(guess, 0) - 0.5))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside upper center", ncols=1 + len(scores))
    return figure
