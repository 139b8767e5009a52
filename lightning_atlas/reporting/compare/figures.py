"""Figures that compare groups of runs on one score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_atlas.probing.intervals import Interval
from lightning_atlas.reporting.compare.differences import Contrast
from lightning_atlas.reporting.compare.groups import Group, grouped
from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, as_text, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_LABEL = 70
_LOG_SCALE_RATIO, _LEAST_SPAN = 100, 0.2
_WIDTH_KEYS = ("model.chart_dim", "model.feature_dim")
_FEWEST_WIDTHS = 3
_MARKERS = "os^Dv<>"


def spread_figure(groups: Sequence[Group], metric: str, has_intervals: bool = False) -> "Figure":
    """A row for each group, with the trained model above its control."""
    is_mixed = len({group.data for group in groups}) > 1 or groups[0].is_pooled
    figure, axes = _rows_figure([_label(g, g.data if is_mixed else "") for g in groups], metric)
    for name, shift, legend, colour, marker in (
        (metric, -0.14, "Trained", LEARNED, "o"),
        (f"untrained/{metric}", 0.14, "Untrained", CONTROL, "s"),
    ):
        found = [(row + shift, g, s) for row, g in enumerate(groups) if (s := g.spread(name))]
        if not found:
            continue
        ticks = [(value, row) for row, group, _ in found for value in group.by_seed(name)]
        axes.plot([x for x, _ in ticks], [y for _, y in ticks], "|", color=colour, ms=9, alpha=0.6)
        means, bars = _means_and_bars([group for _, group, _ in found], name, has_intervals)
        rows = [row for row, *_ in found]
        axes.errorbar(means, rows, xerr=bars, fmt=marker, color=colour, ms=5, label=legend)
    low, high = axes.dataLim.intervalx
    if low > 0 and high > _LOG_SCALE_RATIO * low:
        axes.set_xscale("log")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    elif high - low < (span := _LEAST_SPAN * abs(high)):  # Don't magnify a tiny difference.
        axes.set_xlim(high - 1.05 * span, high + 0.05 * span)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def difference_figure(contrast: Contrast) -> "Figure":
    """A row for each paired difference, with its interval."""
    found = contrast.differences
    figure, axes = _rows_figure([_label(d.group, d.data) for d in found], contrast.title)
    bars = list(zip(*(_bar(d.mean, d.interval) for d in found), strict=True))
    axes.axvline(0, color="0.4", linewidth=1)
    axes.errorbar(
        [d.mean for d in found], range(len(found)), xerr=bars, fmt="o", color=LEARNED, ms=5
    )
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


def width_figure(
    series: Sequence[Sequence[Group]], metric: str, has_intervals: bool = False
) -> "Figure":
    """The score against the units of all charts together, as in the DIM-UA paper."""
    figure, axes = new_figure(size=(6.2, 3.8 + 0.2 * len(series)))
    for groups, colour, marker in zip(series, COLOURS, _MARKERS, strict=False):
        words = [w for w in groups[0].own_words if not w.startswith(_WIDTH_KEYS)]
        # A series takes the name of its row that sets no width.
        names = (group.name for group in groups if group.name and group.own_words == words)
        name = next(names, " ".join([groups[0].recipe, *words]))
        label = _shortened(f"{name}, {groups[0].data}")
        untrained = [(_units(g), s) for g in groups if (s := g.spread(f"untrained/{metric}"))]
        units = [_units(group) for group in groups if group.spread(metric)]
        means, bars = _means_and_bars(groups, metric, has_intervals)
        axes.errorbar(units, means, bars, color=colour, marker=marker, ms=5, label=as_text(label))
        axes.plot([u for u, _ in untrained], [s.mean for _, s in untrained], ":", color=colour)
    ticks = sorted({_units(group) for groups in series for group in groups})
    axes.set(xscale="log", xlabel="Units in all charts", ylabel=as_text(metric))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside upper left", frameon=False, fontsize=9)
    return figure


def _rows_figure(labels: Sequence[str], xlabel: str) -> tuple["Figure", Any]:
    longest = max(len(line) for label in labels for line in label.splitlines())
    figure, axes = new_figure(size=(3.6 + 0.07 * longest, 1.1 + 0.42 * len(labels)))
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlabel=as_text(xlabel), ylim=(len(labels) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="x", color="0.9")
    return figure, axes


def _means_and_bars(
    groups: Sequence[Group], metric: str, has_intervals: bool
) -> tuple[list[float], list[tuple[float, ...]]]:
    scored = [(group, spread) for group in groups if (spread := group.spread(metric))]
    bars = [
        _bar(s.mean, group.interval(metric)) if has_intervals else (s.std or 0, s.std or 0)
        for group, s in scored
    ]
    return [spread.mean for _, spread in scored], list(zip(*bars, strict=True))


def _bar(mean: float, interval: Interval | None) -> tuple[float, float]:
    return (mean - interval.low, interval.high - mean) if interval else (0, 0)


def _charts(group: Group) -> int:
    return int(group.runs[0].settings.get("model.num_charts", 1))


def _units(group: Group) -> int:
    settings = group.runs[0].settings
    return _charts(group) * max(int(settings.get(key, 0)) for key in _WIDTH_KEYS)


def _label(group: Group, data: str) -> str:
    recipe, overrides = group.label_parts
    first = f"{recipe}, {data}" if data else recipe
    return as_text("\n".join(_shortened(line) for line in (first, overrides) if line))


def _shortened(line: str) -> str:
    half = _LONGEST_LABEL // 2
    return line if len(line) <= _LONGEST_LABEL else f"{line[:half]}…{line[-half:]}"
