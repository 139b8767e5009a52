"""What a measurement finds of one model, and setting that beside its control and baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

from lightning_atlas.probing.jackknife import Jackknifed, difference_error
from lightning_atlas.reporting.style import Figure
from lightning_atlas.results import BASELINE, CONTROL, Difference, Result, Row, Score


class Drawing(NamedTuple):
    """A figure that is drawn only if its measurement is the last."""

    make: Callable[[Any, Any], Figure | None]
    """Takes the model's `values` and the control's, which are None without a control.

    It gives None if there turns out to be nothing to draw."""
    values: Any
    caption: str


@dataclass
class Outcome(Result):
    drawings: dict[str, Drawing] = field(default_factory=dict)

    def add(self, other: Result, under: str | None = None, origin: str = "") -> "Outcome":
        """Take in `other`, with its names after `under`. `origin` says where its fit is from."""
        start = f"{under}/" if under else ""
        for name, score in other.scores.items():
            self.scores[start + name] = replace(score, origin=origin or score.origin)
        for name, rows in other.tables.items():
            columns = ({start * ("/" in k) + k: v for k, v in row.items()} for row in rows)
            self.tables[start + name] = list(columns)
        for name, drawing in getattr(other, "drawings", {}).items():
            self.drawings[start.replace("/", "_") + name] = drawing
        self.notes += other.notes
        self.warnings += other.warnings
        return self


def scores_beside(
    scores: Mapping[str, Score], control: Mapping[str, Score], baseline: Mapping[str, Score]
) -> dict[str, Score]:
    """Plain scores, each with its rivals' values and the errors of its differences from them."""

    def against(name: str, rival: Mapping[str, Score]) -> tuple[float | None, Difference | None]:
        if name not in rival:
            return None, None
        return float(rival[name].value), _difference(scores[name].value, rival[name].value)

    paired = {}
    for name, score in scores.items():
        value, difference = against(name, control)
        score = replace(score, value=float(score.value), control=value, difference=difference)
        value, difference = against(name, baseline)
        paired[name] = replace(score, baseline=value, baseline_difference=difference)
    return paired


def rows_beside(
    rows: list[Row], control: list[Row] | None, baseline: list[Row] | None = None
) -> list[Row]:
    """A table in plain values, with its rivals' columns. A row's first labels identify it."""
    table = [dict(row) for row in rows]
    for rival, own, mark in ((CONTROL, control, ""), (BASELINE, baseline, "_baseline")):
        theirs = {_labels(row): row for row in own or ()}
        for row, merged in zip(rows, table, strict=True):
            for column, value in list(theirs.get(_labels(row), {}).items())[len(_labels(row)) :]:
                merged[f"{rival}{'/' if '/' in column else '_'}{column}"] = value
                if difference := _difference(row.get(column), value):
                    merged[f"{column}{mark}_difference_error"] = difference.error
                    merged[f"{column}{mark}_difference_count"] = difference.count
                    if difference.by_chance:
                        merged[f"{column}{mark}_difference_by_chance"] = difference.by_chance
    return [{k: float(v) if isinstance(v, float) else v for k, v in row.items()} for row in table]


def best_of(candidates: Sequence[Outcome], on_validation: Sequence[Outcome]) -> Outcome:
    """Each score that has a direction, and its columns, from the one that validated best on it."""
    best, winners = Outcome(), {}
    for name, score in candidates[0].scores.items():
        if score.higher_is_better is not None:
            sign = 1 if score.higher_is_better else -1
            values = [sign * own.scores.get(name, score).value for own in on_validation]
            winners[name] = candidates[values.index(max(values))]
            best.scores[name] = winners[name].scores.get(name, score)
    for title, rows in candidates[0].tables.items():
        table = best.tables[title] = [dict(islice(r.items(), len(_labels(r)))) for r in rows]
        for name, winner in winners.items():
            for row, theirs in zip(table, winner.tables[title], strict=True):
                row |= {name: theirs[name]} if name in theirs else {}
    return best


def _labels(row: Row) -> tuple[Any, ...]:
    return tuple(takewhile(lambda value: isinstance(value, str | int), row.values()))


def _difference(ours: Any, theirs: Any) -> Difference | None:
    if not (isinstance(ours, Jackknifed) and isinstance(theirs, Jackknifed)):
        return None
    units, by_chance = ours.units, ours.left_out.chance - theirs.left_out.chance
    if ours.left_out.beats_chance or theirs.left_out.beats_chance:
        by_chance = 0.0  # Beside a real fit, an offset or noise is a real difference.
    return Difference(difference_error(ours, theirs), units.kind, units.count, by_chance)
