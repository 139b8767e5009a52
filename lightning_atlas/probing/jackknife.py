"""The standard error of a difference between two scores of the same held-out rows.

Each score is computed again without each independent unit in turn, such as an episode. The spread
of the differences gives the error (Tukey's jackknife).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

FEWEST_UNITS = 5
"""With fewer, an estimated error is too often less than half the true one."""
BLOCKS, NUM_BLOCKS = "blocks", 10
_MOST_PARTS = 200


@dataclass(frozen=True)
class Units:
    """The parts of a split that are left out in turn."""

    kind: str
    """What a unit is, in the plural."""
    count: int
    parts: np.ndarray
    """`[rows]`: each row's part, from 0. A part is one unit, or several if there are very many."""

    @classmethod
    def of(cls, kind: str, names: Sequence[Any] | np.ndarray) -> "Units":
        """`names` has each row's unit."""
        distinct, parts = np.unique(names, return_inverse=True)
        if len(distinct) > _MOST_PARTS:  # At random, since rows may be sorted by class.
            parts = np.random.default_rng(0).permutation(len(distinct))[parts] % _MOST_PARTS
        return cls(kind, len(distinct), parts)

    @classmethod
    def blocks(cls, rows: int, count: int = NUM_BLOCKS) -> "Units":
        return cls.of(BLOCKS, np.arange(rows) * count // max(rows, 1))

    @classmethod
    def blocks_of_classes(cls, labels: np.ndarray) -> "Units":
        """Rows that are sorted by class give each block a share of every class.

        Otherwise a block would be a class, and the error that of drawing other classes. Only the
        coarsest sorted column counts, since a finer one, or several together, may mark people.
        """
        runs = ((np.flatnonzero(np.append(True, own[1:] != own[:-1])), own) for own in labels.T)
        of_sorted = (firsts for firsts, own in runs if 1 < len(firsts) == len(np.unique(own)))
        starts = min(of_sorted, key=len, default=np.zeros(1, int))
        if np.median(lengths := np.diff(starts, append=len(labels))) < NUM_BLOCKS:
            return cls.blocks(len(labels))
        places = np.arange(len(labels)) - starts.repeat(lengths)
        return cls.of(BLOCKS, places * NUM_BLOCKS // lengths.repeat(lengths))

    def where(self, kept: np.ndarray) -> "Units":
        return Units(self.kind, self.count, self.parts[kept])

    def sums(self, values: Any, classes: Any = 0, width: int = 1) -> np.ndarray:
        """`[parts, width]`: the sum of the rows' `values` in each part, for each class."""
        size = min(self.count, _MOST_PARTS) * width
        return np.bincount(self.parts * width + classes, values, size).reshape(-1, width)

    def rest(self, values: Any, classes: Any = 0, width: int = 1) -> np.ndarray:
        """The same sums over all other parts."""
        sums = self.sums(values, classes, width)
        return sums.sum(0) - sums


class LeftOut(NamedTuple):
    """What the error of a score is found from."""

    values: np.ndarray
    """The score without each part. That is NaN where it has none."""
    chance: float = 0.0
    """Its value if the guesses were shuffled, for scores where that depends on the guesses."""
    step: float = 0.0
    """For a median, how far one row moves it. The jackknife is blind to smaller differences."""
    beats_chance: bool = False
    """Whether R² is clearly above 0, which no shuffled guesses reach."""

    def error(self) -> float:
        """The score's own standard error."""
        return float(np.sqrt(self.values.var() * (len(self.values) - 1)))


class Jackknifed(float):
    """A score that also holds its value without each part."""

    left_out: LeftOut
    units: Units

    @classmethod
    def of(cls, value: float, left_out: LeftOut, units: Units) -> "Jackknifed":
        score = cls(value)
        score.left_out, score.units = left_out, units
        return score


def mean_score(scores: Sequence[Any]) -> float:
    """The mean of scores of one split, which is jackknifed if they all are."""
    if not all(isinstance(score, Jackknifed) for score in scores):
        return fmean(scores)
    values, chances, _, beats = zip(*(score.left_out for score in scores), strict=True)
    left_out = LeftOut(np.mean(values, 0), fmean(chances), 0.0, all(beats))
    return Jackknifed.of(fmean(scores), left_out, scores[0].units)


def difference_error(first: Jackknifed, second: Jackknifed) -> float | None:
    """The standard error of `first - second`. None if too few units bear on it."""
    ours, theirs = first.left_out, second.left_out
    if len(ours.values) != len(theirs.values):
        return None
    differences = ours.values - theirs.values
    if not np.isfinite(differences).all():
        return None
    deviations = differences - differences.mean()
    squares = deviations @ deviations
    if first.units.kind == BLOCKS and (shared := deviations[1:] @ deviations[:-1]) > 0:
        # Neighbouring blocks are still alike. Widen as for a first-order autoregression.
        squares *= (squares + shared) / (squares - shared)
    return float(np.sqrt(squares * (1 - 1 / len(deviations)) + ours.step * theirs.step))
