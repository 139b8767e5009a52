"""Figures that compare groups of runs on one score."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_atlas.reporting.compare.columns import Column, Sample
from lightning_atlas.reporting.compare.groups import Group, grouped
from lightning_atlas.reporting.compare.sections import Section
from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, Figure, as_text, new_figure
from lightning_atlas.reporting.tables import shortened

_LONGEST_LABEL, _MOST_ROWS = 70, 64
_LOG_SCALE_RATIO, _LEAST_SPAN = 100, 0.2
_WIDTH_KEYS, _FEWEST_WIDTHS = ("model.chart_dim", "model.feature_dim"), 3


def figures_of(section: Section, most: int | None = None) -> Iterator[tuple[Column, Figure, str]]:
    """The figure and caption of the first `most` scores, and of their paired differences."""
    pooled = {group.label for group in section.groups if group.is_pooled}
    means = [group for group in section.groups if group.is_pooled or group.label not in pooled]
    scores = section.scores[:most]
    metrics = [score.metric for score, *_ in scores]
    for columns in scores + [[d] for d in section.differences if d.metric in metrics]:
        first = columns[0]
        groups = [group for group in means if first.sample(group)]
        if len(groups) <= 1:  # Only a single recipe has room for its tasks.
            groups += [g for g in section.groups if g not in groups and first.sample(g)]
        if not first.against and (series := _width_series(groups)):
            figure = _width_figure(series, columns, section.has_intervals)
            key = " ".join(f"A dotted line is with {control.heading}." for control in columns[1:])
        else:
            figure = _rows_figure(groups[:_MOST_ROWS], columns, section.has_intervals)
            cut = f" These are the first {_MOST_ROWS} of {len(groups)} rows."
            key = "Each tick is one seed." + cut * (len(groups) > _MOST_ROWS)
        yield first, figure, " ".join([f"{first.heading}.", *section.notes(columns), key]).rstrip()


def _rows_figure(groups: list[Group], columns: Sequence[Column], has_intervals: bool) -> Figure:
    """A row for each group, with the trained model above its control."""
    labels = [_label(sample, columns[0]) for g in groups if (sample := columns[0].sample(g))]
    longest = max(len(line) for label in labels for line in label.splitlines())
    figure, axes = new_figure(size=(3.6 + 0.07 * longest, 1.1 + 0.42 * len(labels)))
    for column, shift, colour, marker in zip(
        columns, (0, 0.25), (LEARNED, CONTROL), "os", strict=False
    ):
        found = {row + shift: s for row, group in enumerate(groups) if (s := column.sample(group))}
        for row, sample in found.items():
            axes.plot(sample.by_seed, [row] * len(sample.by_seed), "|", c=colour, ms=9, alpha=0.6)
        means, bars = _means_and_bars(list(found.values()), has_intervals)
        label = column.heading.capitalize() if shift else "Trained"
        axes.errorbar(means, list(found), xerr=bars, fmt=marker, color=colour, ms=5, label=label)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlabel=as_text(columns[0].heading), ylim=(len(labels) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="x", color="0.9")
    low, high = axes.dataLim.intervalx
    if columns[0].against:
        axes.axvline(0, color="0.4", linewidth=1)
    elif low > 0 and high > _LOG_SCALE_RATIO * low:
        axes.set_xscale("log")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    elif high - low < (span := _LEAST_SPAN * abs(high)):  # Don't magnify a tiny difference.
        axes.set_xlim(high - 1.05 * span, high + 0.05 * span)
    if len(columns) > 1:
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _width_series(groups: list[Group]) -> list[list[Group]]:
    """Series of groups that differ only in width. Empty if any series is too short to draw."""

    def all_but_width(group: Group) -> tuple[str, frozenset[tuple[str, str]]]:
        settings = group.runs[0].settings.items()
        return group.data, frozenset(item for item in settings if item[0] not in _WIDTH_KEYS)

    series = grouped(groups, all_but_width)
    if len(series) > len(COLOURS) or any(len(line) < _FEWEST_WIDTHS for line in series):
        return []
    return [sorted(line, key=_units) for line in series]


def _width_figure(
    series: list[list[Group]], columns: Sequence[Column], has_intervals: bool
) -> Figure:
    """The score against the units of all charts together, as in the DIM-UA paper."""
    figure, axes = new_figure(size=(6.2, 3.8 + 0.2 * len(series)))
    for groups, colour, marker in zip(series, COLOURS, "os^Dv<>", strict=False):
        words = [word for word in groups[0].own_overrides if not word.startswith(_WIDTH_KEYS)]
        # A series takes the name of its row that sets no width.
        names = (group.name for group in groups if group.name and group.own_overrides == words)
        name = f"{next(names, ' '.join([groups[0].recipe, *words]))}, {groups[0].data}"
        scores, *controls = ([s for g in groups if (s := c.sample(g))] for c in columns)
        means, bars = _means_and_bars(scores, has_intervals)
        style = {
            "color": colour,
            "marker": marker,
            "label": as_text(shortened(name, _LONGEST_LABEL)),
        }
        axes.errorbar([_units(sample.group) for sample in scores], means, bars, ms=5, **style)
        for own in controls:
            axes.plot([_units(s.group) for s in own], [s.mean for s in own], ":", color=colour)
    ticks = sorted({_units(group) for groups in series for group in groups})
    axes.set(xscale="log", xlabel="Units in all charts", ylabel=as_text(columns[0].heading))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside upper left", frameon=False, fontsize=9)
    return figure


def _means_and_bars(samples: Sequence[Sample], has_intervals: bool) -> tuple[list[float], Any]:
    def bar(sample: Sample) -> tuple[float, float]:
        if has_intervals and sample.interval:
            return sample.mean - sample.interval.low, sample.interval.high - sample.mean
        return (0, 0) if has_intervals or not sample.std else (sample.std, sample.std)

    return [sample.mean for sample in samples], list(zip(*map(bar, samples), strict=True)) or None


def _units(group: Group) -> int:
    settings = group.runs[0].settings
    width = max(int(settings.get(key, 0)) for key in _WIDTH_KEYS)
    return int(settings.get("model.num_charts", 1)) * width


def _label(sample: Sample, column: Column) -> str:
    (recipe, overrides), origin = sample.group.label_parts, column.remarks.get(sample.group.runs[0])
    first = f"{recipe}, {sample.group.data}" + (f" ({origin})" if origin else "")
    lines = (shortened(line, _LONGEST_LABEL) for line in (first, overrides) if line)
    return as_text("\n".join(lines))
