"""Figures that compare groups of runs on one score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_atlas.reporting.compare.groups import Group, grouped
from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, as_text, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_LABEL = 70
_LOG_SCALE_RATIO, _LEAST_SPAN = 100, 0.2
_WIDTH_KEYS = ("model.chart_dim", "model.feature_dim")
_FEWEST_WIDTHS = 3
_MARKERS = "os^Dv<>"


def spread_figure(groups: Sequence[Group], metric: str) -> "Figure":
    """A row for each group, with the trained model above its control."""
    is_mixed = len({group.data for group in groups}) > 1 or groups[0].is_pooled
    labels = [_label(group, is_mixed) for group in groups]
    longest = max(len(line) for label in labels for line in label.splitlines())
    figure, axes = new_figure(size=(3.6 + 0.07 * longest, 1.1 + 0.42 * len(groups)))
    for name, shift, legend, colour, marker in (
        (metric, -0.14, "Trained", LEARNED, "o"),
        (f"untrained/{metric}", 0.14, "Untrained", CONTROL, "s"),
    ):
        found = [(row + shift, g, s) for row, g in enumerate(groups) if (s := g.spread(name))]
        if not found:
            continue
        ticks = [(value, row) for row, group, _ in found for value in group.by_seed(name)]
        axes.plot([x for x, _ in ticks], [y for _, y in ticks], "|", color=colour, ms=9, alpha=0.6)
        means, stds = [s.mean for *_, s in found], [s.std or 0 for *_, s in found]
        rows = [row for row, *_ in found]
        axes.errorbar(means, rows, xerr=stds, fmt=marker, color=colour, ms=5, label=legend)
    axes.set_yticks(range(len(groups)), labels, fontsize=9)
    axes.set(xlabel=as_text(metric), ylim=(len(groups) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=6)
    low, high = axes.dataLim.intervalx
    if low > 0 and high > _LOG_SCALE_RATIO * low:
        axes.set_xscale("log")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    elif high - low < (span := _LEAST_SPAN * abs(high)):  # Don't magnify a tiny difference.
        axes.set_xlim(high - 1.05 * span, high + 0.05 * span)
    axes.grid(axis="x", color="0.9")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def width_series(groups: Sequence[Group]) -> list[list[Group]]:
    """Series of groups that differ only in width. Empty if any series is too short to draw."""

    def all_but_width(group: Group) -> tuple[str, frozenset[tuple[str, str]]]:
        settings = group.runs[0].settings.items()
        return group.data, frozenset(item for item in settings if item[0] not in _WIDTH_KEYS)

    series = grouped(groups, all_but_width)
    if len(series) > len(COLOURS) or any(len(line) < _FEWEST_WIDTHS for line in series):
        return []
    return sorted((sorted(line, key=_units) for line in series), key=lambda line: _charts(line[0]))


def width_figure(series: Sequence[Sequence[Group]], metric: str) -> "Figure":
    """The score against the units of all charts together, as in the DIM-UA paper."""
    figure, axes = new_figure(size=(6.2, 3.8 + 0.2 * len(series)))
    for groups, colour, marker in zip(series, COLOURS, _MARKERS, strict=False):
        words = [w for w in groups[0].overrides.split() if not w.startswith(_WIDTH_KEYS)]
        label = _shortened(f"{' '.join([groups[0].recipe, *words])}, {groups[0].data}")
        trained, untrained = (
            [(_units(group), spread) for group in groups if (spread := group.spread(name))]
            for name in (metric, f"untrained/{metric}")
        )
        units, means, stds = zip(*((u, s.mean, s.std or 0) for u, s in trained), strict=True)
        axes.errorbar(units, means, stds, color=colour, marker=marker, ms=5, label=as_text(label))
        axes.plot([u for u, _ in untrained], [s.mean for _, s in untrained], ":", color=colour)
    ticks = sorted({_units(group) for groups in series for group in groups})
    axes.set(xscale="log", xlabel="Units in all charts", ylabel=as_text(metric))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside upper left", frameon=False, fontsize=9)
    return figure


def _charts(group: Group) -> int:
    return int(group.runs[0].settings.get("model.num_charts", 1))


def _units(group: Group) -> int:
    settings = group.runs[0].settings
    return _charts(group) * max(int(settings.get(key, 0)) for key in _WIDTH_KEYS)


def _label(group: Group, with_data: bool) -> str:
    first = f"{group.recipe}, {group.data}" if with_data else group.recipe
    return as_text("\n".join(_shortened(line) for line in (first, group.overrides) if line))


def _shortened(line: str) -> str:
    half = _LONGEST_LABEL // 2
    return line if len(line) <= _LONGEST_LABEL else f"{line[:half]}…{line[-half:]}"
