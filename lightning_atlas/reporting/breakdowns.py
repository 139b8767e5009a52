"""A score taken apart: by category, by variable or by group."""

from collections.abc import Iterator
from dataclasses import replace
from math import nan
from typing import Any, NamedTuple

from lightning_atlas.reporting.scores import Rows, score_table
from lightning_atlas.reporting.style import (
    BASELINE,
    CONTROL,
    LEARNED,
    Figure,
    as_text,
    as_tick,
    new_figure,
)
from lightning_atlas.reporting.tables import Table, column_names
from lightning_atlas.results import Difference, Result, Row, Score


class Breakdown(NamedTuple):
    metric: str
    control: str
    labels: list[str]
    """The headings of the words that name a row, such as "variable" and "categories"."""
    rows: Rows

    @property
    def title(self) -> str:
        return f"{self.metric} by {self.labels[0]}"

    def table(self) -> Table:
        return score_table(self.title, self.labels, self.rows, self.control)

    def figure(self) -> Figure:
        """A bar for each row, above its control's and its baseline's."""
        places, scores = range(len(self.rows)), self.rows.values()
        every: list[tuple[list[Any], str, str]] = [
            ([score.value for score in scores], LEARNED, "Trained"),
            ([score.control for score in scores], CONTROL, self.control.capitalize()),
            ([score.baseline for score in scores], BASELINE, "Baseline"),
        ]
        bars = [bar for bar in every if any(value is not None for value in bar[0])]
        figure, axes = new_figure(size=(4.8, 1.3 + 0.18 * len(bars) * len(self.rows)))
        height = 0.76 / len(bars)
        for index, (values, colour, label) in enumerate(bars):
            middles = [place - 0.38 + (index + 0.5) * height for place in places]
            lengths = [nan if value is None else value for value in values]
            axes.barh(middles, lengths, 0.95 * height, color=colour, label=as_text(label))
        axes.set_yticks(places, [as_tick(words[0]) for words in self.rows])
        origins = "".join(f" ({origin})" for origin in {s.origin for s in scores} if origin)
        axes.set(xlabel=as_text(self.metric + origins), ylim=(len(places) - 0.5, -0.5))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        return figure


def breakdowns(result: Result) -> Iterator[Breakdown]:
    """For each score with a control: those named `<score>/<category>`, and its tables' columns."""
    control = result.control or "control"
    for metric in (name for name, score in result.scores.items() if score.control is not None):
        parts: Rows = {
            (name.removeprefix(f"{metric}/"),): score
            for name, score in result.scores.items()
            if name.startswith(f"{metric}/")
        }
        found = []
        for table in result.tables.values():
            rows = [row for row in table if isinstance(row.get(metric), int | float)]
            if labels := [name for name in column_names(rows) if _holds_words(rows, name)]:
                words = (tuple(row.get(label, "") for label in labels) for row in rows)
                scores = (_score_of(row, metric, result.scores[metric]) for row in rows)
                found.append(
                    Breakdown(metric, control, labels, dict(zip(words, scores, strict=True)))
                )
        # Where each variable is a category of its own, one table says it all.
        if parts and all(set(parts) != {words[:1] for words in each.rows} for each in found):
            yield Breakdown(metric, control, ["category"], parts)
        yield from found


def _holds_words(rows: list[Row], column: str) -> bool:
    cells = [row.get(column, "") for row in rows]
    return any(cells) and all(isinstance(cell, str) for cell in cells)


def _score_of(row: Row, metric: str, whole: Score) -> Score:
    def difference(start: str) -> Difference | None:
        if not whole.difference or f"{start}_difference_error" not in row:
            return None
        count = row.get(f"{start}_difference_count", whole.difference.count)
        by_chance = row.get(f"{start}_difference_by_chance", 0.0)
        return Difference(row[f"{start}_difference_error"], whole.difference.unit, count, by_chance)

    return replace(
        whole,
        value=row[metric],
        control=row.get(f"untrained/{metric}"),
        difference=difference(metric),
        baseline=row.get(f"baseline/{metric}"),
        baseline_difference=difference(f"{metric}_baseline"),
    )
