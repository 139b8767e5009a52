"""Implied timescales: how long an eigenfunction takes to forget, t = −lag / ln λ."""

import numpy as np
from numpy.typing import ArrayLike


def implied_timescales(eigenvalues: ArrayLike, lag: float) -> np.ndarray:
    """In the unit of `lag`. An eigenvalue of 1 or more gives infinity, and of 0 or less NaN."""
    values = np.asarray(eigenvalues, np.float64)
    with np.errstate(divide="ignore"):
        return lag / np.abs(np.log(np.where(values > 0, values.clip(max=1), np.nan)))


def timescale_intervals(eigenvalues: ArrayLike, margins: ArrayLike, lag: float) -> np.ndarray:
    """`[components, 2]`: the timescales at both ends of each eigenvalue's interval, from 0."""
    ends = np.asarray(eigenvalues)[:, None] + np.asarray(margins)[:, None] * [-1, 1]
    return np.nan_to_num(implied_timescales(ends, lag), nan=0, posinf=np.inf)


def timescale_rows(
    eigenvalues: ArrayLike, margins: ArrayLike, held_out: ArrayLike, lag: float
) -> list[dict[str, float]]:
    """A row for each function but the constant. `margins` are half-widths of 95% intervals."""
    low, high = timescale_intervals(eigenvalues, margins, lag).T
    columns = {
        "timescale": implied_timescales(eigenvalues, lag),
        "low": low,
        "high": high,
        "held_out_timescale": implied_timescales(held_out, lag),
    }
    return [
        {"component": index + 1, "lag": float(lag)}
        | {name: float(values[index]) for name, values in columns.items()}
        for index in range(1, len(low))
    ]
