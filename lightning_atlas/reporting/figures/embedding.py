"""The leading eigenfunctions against each other, coloured by each label."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from lightning_atlas.contracts import Variable
from lightning_atlas.reporting.style import COLOURS, SEQUENTIAL, Figure, as_tick, new_figure

_MOST_LABELS, _MOST_POINTS, _MOST_NAMED_CLASSES = 4, 2000, 10
_CLASS_COLOURS = (*COLOURS, "#999999", "#F0E442", "#882255")
_POINTS: dict[str, Any] = {"s": 5, "linewidths": 0, "rasterized": True}


def embedding_figure(
    functions: np.ndarray, labels: np.ndarray, variables: Sequence[Variable]
) -> Figure | None:
    """`functions` is `[rows, n]` from f₂ on, and `labels` is NaN where a row has none."""
    if not (planes := list(combinations(range(min(functions.shape[1], 3)), 2))):
        return None
    # In a random order, so that no class is drawn over the others.
    shown = np.random.default_rng(0).permutation(len(functions))[:_MOST_POINTS]
    functions, labels, count = functions[shown], labels[shown], min(len(variables), _MOST_LABELS)
    size = 1.6 + 2.4 * len(planes), 0.4 + 2.3 * max(count, 1)
    figure, panels = new_figure(max(count, 1), len(planes), size, squeeze=False)
    for index, row in enumerate(panels):
        kept = ~np.isnan(labels[:, index]) if count else np.ones(len(functions), bool)
        colours = _colours(labels[kept, index], variables[index]) if count else {}
        for axes, (across, up) in zip(row, planes, strict=True):
            points = axes.scatter(*functions[kept][:, [across, up]].T, **_POINTS, **colours)
            axes.set(xlabel=f"$f_{across + 2}$", ylabel=f"$f_{up + 2}$")
        if "cmap" in colours:
            figure.colorbar(points, ax=row, label=as_tick(variables[index].name), aspect=12)
        elif count:
            _name_classes(row[-1], np.unique(labels[kept, index]), variables[index])
    some = f", for {count} of {len(variables)} labels" if count < len(variables) else ""
    figure.suptitle(f"The leading eigenfunctions on held-out inputs{some}", fontsize="medium")
    return figure


def _colours(values: np.ndarray, variable: Variable) -> dict[str, Any]:
    classes, places = np.unique(values, return_inverse=True)
    if variable.task == "regression" or len(classes) > _MOST_NAMED_CLASSES:
        return {"c": values, "cmap": SEQUENTIAL}
    return {"c": np.array(_CLASS_COLOURS)[places]}


def _name_classes(axes: Any, classes: np.ndarray, variable: Variable) -> None:
    names = dict(enumerate(variable.classes))
    marks = [axes.plot([], [], "o", color=colour, ms=5)[0] for colour in _CLASS_COLOURS]
    axes.legend(
        marks[: len(classes)],
        [as_tick(names.get(number, f"{number:g}")) for number in classes],
        title=as_tick(variable.name),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize="small",
        labelspacing=0.2,
    )
