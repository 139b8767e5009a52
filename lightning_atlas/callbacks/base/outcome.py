"""What a measurement finds of one model, and setting that beside its control's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_atlas.probing.jackknife import Jackknifed, difference_error
from lightning_atlas.results import Difference, Result, Row, Score

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Drawing(NamedTuple):
    """A figure that is drawn only if its measurement is the last."""

    make: Callable[[Any, Any], "Figure | None"]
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


def scores_beside(scores: Mapping[str, Score], control: Mapping[str, Score]) -> dict[str, Score]:
    """Plain scores, each with its control's value and the error of their difference."""
    paired = {name: replace(score, value=float(score.value)) for name, score in scores.items()}
    for name in scores.keys() & control.keys():
        ours, theirs = scores[name].value, control[name].value
        difference = _difference(ours, theirs)
        paired[name] = replace(paired[name], control=float(theirs), difference=difference)
    return paired


def rows_beside(rows: list[Row], control: list[Row] | None) -> list[Row]:
    """A table in plain values, with the control's columns. A row's first labels identify it."""
    theirs = {_labels(row): row for row in control or ()}
    table = []
    for row in rows:
        merged = dict(row)
        for column, value in list(theirs.get(_labels(row), {}).items())[len(_labels(row)) :]:
            merged[f"untrained{'/' if '/' in column else '_'}{column}"] = value
            if difference := _difference(row.get(column), value):
                merged[f"{column}_difference_error"] = difference.error
                merged[f"{column}_difference_count"] = difference.count
        table.append({k: float(v) if isinstance(v, float) else v for k, v in merged.items()})
    return table


def _labels(row: Row) -> tuple[Any, ...]:
    return tuple(takewhile(lambda value: isinstance(value, str | int), row.values()))


def _difference(ours: Any, theirs: Any) -> Difference | None:
    if not (isinstance(ours, Jackknifed) and isinstance(theirs, Jackknifed)):
        return None
    return Difference(difference_error(ours, theirs), ours.units.kind, ours.units.count)
