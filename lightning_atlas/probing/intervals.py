"""Confidence intervals for a mean score over games and seeds."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

_UPPER_TAIL, _RESAMPLES, _SEED = 0.975, 10_000, 0
_ROUNDING_ERROR = 1e-12
SEEDS, GAMES, GAMES_AND_SEEDS = "seeds", "games", "games and seeds"


class Interval(NamedTuple):
    low: float
    high: float
    resampled: str


def mean_interval(scores: Iterable[Iterable[float]]) -> Interval | None:
    """A 95% interval for the mean over games, given each game's score for each of its seeds.

    A resample draws games, and then seeds within each game drawn. Its percentiles are far too
    close together for few units (games, or one game's seeds): with three they cover 75% of the
    time. So they are stretched by the ratio of Student's interval to the plain normal one, and
    neither end may lie inside Student's. Scores that do not vary have no interval.
    """
    # Sorted, so that the order of the runs does not matter.
    return _interval(tuple(sorted(tuple(sorted(seeds)) for seeds in scores)))


@lru_cache(maxsize=4096)  # A table, its notes and its figure all ask.
def _interval(games: tuple[tuple[float, ...], ...]) -> Interval | None:
    values = np.concatenate(games)
    if np.ptp(values) <= _ROUNDING_ERROR * np.abs(values).max():
        return None
    generator = np.random.default_rng(_SEED)
    drawn = generator.integers(len(games), size=(_RESAMPLES, len(games)))
    means = np.empty(drawn.shape)
    for game, seeds in enumerate(games):
        is_drawn = drawn == game
        means[is_drawn] = generator.choice(seeds, (is_drawn.sum(), len(seeds))).mean(1)
    units = values if len(games) == 1 else np.array([np.mean(seeds) for seeds in games])
    count, mean = len(units), units.mean()
    student = stdtrit(count - 1, _UPPER_TAIL)
    stretch = student / ndtri(_UPPER_TAIL) * np.sqrt(count / (count - 1))
    below, above = stretch * (np.quantile(means.mean(1), [1 - _UPPER_TAIL, _UPPER_TAIL]) - mean)
    least = student * units.std(ddof=1) / np.sqrt(count)
    resampled = SEEDS if len(games) == 1 else GAMES if len(values) == count else GAMES_AND_SEEDS
    return Interval(float(mean + min(below, -least)), float(mean + max(above, least)), resampled)
