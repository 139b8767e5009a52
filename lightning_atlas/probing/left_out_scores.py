"""Each score of `scores.py` without each part of a split, from sums that take one pass."""

import numpy as np

from lightning_atlas.probing.jackknife import FEWEST_UNITS, LeftOut, Units

_ROUNDING_ERROR = 1e-12


def class_scores(
    predictions: np.ndarray, labels: np.ndarray, units: Units, episodes: np.ndarray | None
) -> dict[str, LeftOut]:
    classes, indices = np.unique(np.concatenate([predictions, labels]), return_inverse=True)
    guessed, true = indices.reshape(2, -1)
    weightings = {"": np.ones(len(labels))}
    if episodes is not None:
        _, owners, lengths = np.unique(episodes, return_inverse=True, return_counts=True)
        weightings["_by_episode"] = 1 / lengths[owners]
    scores = {}
    for suffix, weights in weightings.items():
        support, claimed = (units.rest(weights, found, len(classes)) for found in (true, guessed))
        hits = units.rest(weights * (guessed == true), true, len(classes))
        lucky = support * claimed / support.sum(1, keepdims=True)
        f1_of_a_hit = 2 * support / np.maximum(support + claimed, _ROUNDING_ERROR)
        for name, worth in (("f1", f1_of_a_hit), ("accuracy", 1)):
            own, shuffled = ((worth * right).sum(1) / support.sum(1) for right in (hits, lucky))
            scores[name + suffix] = LeftOut(own, float(shuffled.mean()))
    return scores


def regression_scores(
    predictions: np.ndarray, labels: np.ndarray, units: Units
) -> dict[str, LeftOut]:
    centred, rows = labels - labels.mean(), units.rest(None)
    error, mean, square = (
        (units.rest(values) / rows)[:, 0]
        for values in ((predictions - labels) ** 2, centred, centred**2)
    )
    variance = square - mean**2
    r2 = 1 - error / np.where(variance > _ROUNDING_ERROR * centred.var(), variance, np.nan)
    by_chance = float(predictions.var() + labels.var() + (predictions - labels).mean() ** 2)
    medians = _smoothed_medians(np.abs(predictions - labels), units)
    shuffled = np.random.default_rng(0).permutation(predictions)
    scores = {
        "r2": LeftOut(r2, 1 - by_chance / labels.var()) if np.ptp(labels) else LeftOut(0 * error),
        "mse": LeftOut(error, by_chance),
        "median_error": medians._replace(chance=float(np.median(np.abs(shuffled - labels)))),
    }
    beats = bool(r2.mean() > 3 * LeftOut(r2).error())
    return {name: own._replace(beats_chance=beats) for name, own in scores.items()}


def _smoothed_medians(values: np.ndarray, units: Units) -> LeftOut:
    """Exact medians jump between a few values, so their jackknife is often far too narrow.

    These follow the share of the rows below the median, along the slope of the quantiles there.
    """
    median, reach = np.median(values), min(len(values) ** -0.5, 0.5)
    slope = np.ptp(np.quantile(values, [0.5 - reach, 0.5 + reach])) / (2 * reach)
    below = (units.rest(values <= median) / units.rest(None))[:, 0]
    return LeftOut(median + slope * (0.5 - below), step=slope / len(values))


def area_under_roc(evidence: np.ndarray, is_positive: np.ndarray, units: Units) -> LeftOut:
    def beaten(values: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """How many of the rows `rivals` each row exceeds. A tie counts half."""
        ordered = np.sort(values[rivals])
        return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2

    ranks, is_negative = np.unique(evidence, return_inverse=True)[1], ~is_positive
    offsets = units.parts * len(ranks)
    # A positive row's wins over the negative rows of its own part.
    own = beaten(offsets + ranks, is_negative) - np.sort(offsets[is_negative]).searchsorted(offsets)
    wins = units.rest(is_positive * beaten(ranks, is_negative)) + units.sums(is_positive * own)
    wins -= units.sums(is_negative * beaten(-ranks, is_positive))
    if (
        min(np.count_nonzero(units.sums(rows)) for rows in (is_positive, is_negative))
        < FEWEST_UNITS
    ):
        return LeftOut(np.full(len(wins), np.nan))
    return LeftOut((wins / (units.rest(is_positive) * units.rest(is_negative)))[:, 0])
