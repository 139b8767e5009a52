"""Figures that compare groups of runs on one score."""

from collections.abc import Iterator, Sequence
from textwrap import fill

from lightning_atlas.reporting.compare.columns import Column, Sample
from lightning_atlas.reporting.compare.groups import Group
from lightning_atlas.reporting.compare.sections import Section
from lightning_atlas.reporting.style import BASELINE, CONTROL, LEARNED, Figure, as_text, new_figure

_LONGEST_LINE, _MOST_LINES, _MOST_ROWS = 70, 5, 64
_LOG_SCALE_RATIO, _LEAST_SPAN = 100, 0.2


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
        figure = _rows_figure(groups[:_MOST_ROWS], columns, section.has_intervals)
        notes = [f"{first.heading}.", *section.notes(columns), "Each tick is one seed."]
        if len(groups) > _MOST_ROWS:
            notes.append(f"These are the first {_MOST_ROWS} of {len(groups)} rows.")
        yield first, figure, " ".join(notes)


def _rows_figure(groups: list[Group], columns: Sequence[Column], has_intervals: bool) -> Figure:
    """A row for each group, with the trained model above its control and its baseline."""
    labels = [_label(sample, columns[0]) for g in groups if (sample := columns[0].sample(g))]
    longest = max(len(line) for label in labels for line in label.splitlines())
    height = 0.21 * max(2, *(len(label.splitlines()) for label in labels))
    figure, axes = new_figure(size=(3.6 + 0.07 * longest, 1.1 + height * len(labels)))
    for column, shift, colour, marker in zip(
        columns, (0, 0.2, 0.4), (LEARNED, CONTROL, BASELINE), "os^", strict=False
    ):
        found = {row + shift: s for row, group in enumerate(groups) if (s := column.sample(group))}
        for row, sample in found.items():
            axes.plot(sample.by_seed, [row] * len(sample.by_seed), "|", c=colour, ms=9, alpha=0.6)
        means = [sample.mean for sample in found.values()]
        bars = list(zip(*(_bar(s, has_intervals) for s in found.values()), strict=True)) or None
        label = column.heading.capitalize() if shift else "Trained"
        axes.errorbar(means, list(found), xerr=bars, fmt=marker, color=colour, ms=5, label=label)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlabel=as_text(columns[0].heading), ylim=(len(labels) - 0.4, -0.4))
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
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _bar(sample: Sample, has_intervals: bool) -> tuple[float, float]:
    """How far the error bar reaches below and above the mean."""
    if has_intervals and sample.interval:
        return sample.mean - sample.interval.low, sample.interval.high - sample.mean
    return (0, 0) if has_intervals or not sample.std else (sample.std, sample.std)


def _label(sample: Sample, column: Column) -> str:
    (recipe, overrides), remarks = sample.group.label_parts, column.remarks_on(sample.group)
    first = f"{recipe}, {sample.group.data}" + (f" ({', '.join(remarks)})" if remarks else "")
    lines = (
        fill(line, _LONGEST_LINE, max_lines=_MOST_LINES) for line in (first, overrides) if line
    )
    return as_text("\n".join(lines))
