"""A centre and a scale for one channel of numbers, and a limit on the scaled values."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

USUAL_LIMIT = 20
_NORMAL_IQR = 1.349


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and the interquartile range in units of a normal distribution's deviation.

    A few wild values cannot move either.
    A channel that mostly rests at one value, as spike counts do, has no interquartile range.
    Its scale is the median size of its departures from that value. A constant's scale is 1.
    """
    low, centre, high = _quartiles(values)
    if high > low:
        return float(centre), float((high - low) / _NORMAL_IQR)
    departures = np.abs(values[values != centre] - centre)
    return float(centre), float(np.median(departures)) if departures.size else 1.0


def limited(scaled: Tensor, clip: float | None) -> Tensor:
    """Within ±`clip`, or else growing only as a logarithm beyond `USUAL_LIMIT`.

    That keeps apart the levels of a signal that mostly rests, which all lie beyond the limit.
    """
    near = scaled.clamp(-(limit := clip or USUAL_LIMIT), limit)
    return near if clip else near + (scaled - near).nan_to_num_().abs_().log1p_().copysign_(near)


def _quartiles(values: np.ndarray) -> Iterator[float]:
    """As `np.quantile` gives them, but faster: NumPy vectorises a partition at one place only."""
    rest, passed = values.copy(), 0
    for share in (0.25, 0.5, 0.75):
        place, part = divmod(share * (len(values) - 1), 1)
        rest.partition(ahead := int(place) - passed)
        rest, passed = rest[ahead:], int(place)
        yield np.quantile([rest[0], rest[1:].min(initial=rest[-1])], [part])[0]
