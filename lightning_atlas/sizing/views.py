"""How much the training views of a recording should vary, judged without labels."""

from typing import NamedTuple

import numpy as np

_MOST_NOISE, _FULL_NOISE_WINDOW = 3.0, 32
_MOSTLY_WHITE = 0.5
_SAMPLED_STEPS = 16_384


class Variation(NamedTuple):
    noise: np.ndarray
    """`[channels]`: the standard deviation of the Gaussian noise to add to each."""
    draws_lags: bool
    """Whether lags should be drawn from 1 up to the lag."""


def sampled_steps(count: int) -> np.ndarray:
    """Which of `count` steps from a row to the next to look at."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED_STEPS), False))


def suggested_variation(steps: np.ndarray, window: int, num_rows: int) -> Variation:
    """`steps` is `[n, channels, 2]`: neighbours among the `num_rows` scaled training rows.

    The noise is a multiple of each channel's own jitter from row to row. The multiple grows with
    the inputs for each independent window, as a ridge does. It is at least 1 for windows that are
    long enough to average it out. Lags are drawn only where the rows are mostly jitter, as spike
    counts are: in a smooth signal they would blur the phase.
    """
    steps = steps.astype(np.float64)
    jitter, variance = np.square(np.diff(steps)).mean((0, 2)) / 2, steps.var((0, 2))
    scarcity = steps.shape[1] * window / (num_rows / window)
    multiple = min(max(scarcity, min(window / _FULL_NOISE_WINDOW, 1)) ** 0.5, _MOST_NOISE)
    is_white = jitter.sum() > _MOSTLY_WHITE * variance.sum()
    return Variation(multiple * np.sqrt(jitter), bool(is_white and window > 1))
