"""Implied timescales against the lag."""

from typing import Any

import numpy as np

from lightning_atlas.reporting.style import COLOURS, Figure, new_figure

_MOST_FUNCTIONS = 5


def timescales_figure(rows: list[dict[str, Any]], unit: str) -> Figure:
    """A line for each of the slowest functions, from rows of `timescale_rows` at several lags."""
    figure, axes = new_figure(size=(6.2, 4.0))
    lags = sorted({row["lag"] for row in rows})
    finite = [row["timescale"] for row in rows if np.isfinite(row["timescale"])]
    bottom, top = lags[0] / 3, 3 * max([*finite, lags[-1]])
    for component, colour in zip(range(2, 2 + _MOST_FUNCTIONS), COLOURS, strict=False):
        if own := [row for row in rows if row["component"] == component]:
            lag, timescale, low, high, held_out = (
                np.array([row[name] for row in own])
                for name in ("lag", "timescale", "low", "high", "held_out_timescale")
            )
            axes.plot(lag, timescale, "o-", color=colour, ms=4, label=f"$t_{{{component}}}$")
            axes.fill_between(lag, low.clip(bottom), high.clip(max=top), color=colour, alpha=0.15)
            axes.plot(lag, held_out, "x", color=colour, ms=5)
    axes.plot([], [], "x", color="black", ms=5, label="Held out")
    ends = [lags[0] / 1.2, lags[-1] * 1.2]
    axes.fill_between(ends, bottom, ends, color="0.9", zorder=0, label="Shorter than the lag")
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=(bottom, top))
    axes.set(xlabel=f"Lag ({unit})", ylabel=f"Implied timescale ({unit}), with a 95% interval")
    axes.set_xticks(lags, [f"{lag:.3g}" for lag in lags])
    axes.set_xticks([], minor=True)
    figure.legend(frameon=False, loc="outside right upper")
    return figure
