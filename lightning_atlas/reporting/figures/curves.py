"""Curves over training."""

from collections.abc import Sequence
from statistics import fmean

from lightning_atlas.reporting.style import (
    BASELINE,
    COLOURS,
    CONTROL,
    LEARNED,
    Figure,
    as_text,
    new_figure,
)
from lightning_atlas.runs.record import RUNNING_LOSS

History = dict[str, dict[int, float]]

_SIZE = 5.5, 3.2
_MOST_POINTS, _MOST_MARKED = 500, 30
_TERM = "train/loss/"


def loss_figure(history: History) -> Figure:
    figure, axes = new_figure(size=_SIZE)
    if training := history.get("train/loss"):
        axes.plot(*_thinned(training), _style(training), color=LEARNED, lw=1, label="Training")
    if held_out := history.get(RUNNING_LOSS) or history.get("val/loss"):
        axes.plot(*_thinned(held_out), "D--", color=COLOURS[-1], ms=4, lw=1, label="Validation")
    return _labelled(figure, "Loss")


def loss_terms(history: History) -> History:
    return {name.removeprefix(_TERM): c for name, c in history.items() if name.startswith(_TERM)}


def terms_figure(terms: History) -> Figure:
    figure, axes = new_figure(size=_SIZE)
    colours = COLOURS[2:]  # Skip the colours of the model and its control.
    for index, (name, curve) in enumerate(terms.items()):
        dashes, colour = ("-", "--", ":", "-.")[index % 4], colours[index % len(colours)]
        axes.plot(
            *_thinned(curve), _style(curve, dashes), color=colour, lw=1.2, label=as_text(name)
        )
    return _labelled(figure, "Term of the training loss")


def validation_figure(history: History, metric: str) -> Figure:
    figure, axes = new_figure(size=_SIZE)
    curve = history[f"val/{metric}"]
    axes.plot(*_thinned(curve), _style(curve), color=LEARNED, ms=8, label="Trained")
    for name, colour, label in (
        ("untrained", CONTROL, "Control"),
        ("baseline", BASELINE, "Baseline"),
    ):
        if rival := history.get(f"val/{name}/{metric}"):
            axes.axhline(rival[max(rival)], color=colour, ls="--", lw=1, label=label)
    return _labelled(figure, as_text(f"val/{metric}"))


def _labelled(figure: Figure, quantity: str) -> Figure:
    (axes,) = figure.axes
    axes.set(xlabel="Training step", ylabel=quantity, xlim=(0, None))
    axes.locator_params(axis="x", integer=True, nbins=6)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def _style(curve: dict[int, float], dashes: str = "-") -> str:
    return f".{dashes}" if len(curve) <= _MOST_MARKED else dashes


def _thinned(curve: dict[int, float]) -> tuple[Sequence[float], Sequence[float]]:
    """Steps and values. A long curve becomes the means of equal stretches."""
    size = -(-len(curve) // _MOST_POINTS)

    def means(values: Sequence[float]) -> list[float]:
        return [fmean(values[start : start + size]) for start in range(0, len(values), size)]

    return means(list(curve)), means(list(curve.values()))
