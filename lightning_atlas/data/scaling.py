"""A centre and a scale for one channel of numbers."""

import numpy as np

_NORMAL_IQR = 1.349


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and the interquartile range in units of a normal distribution's deviation.

    A few wild values cannot move either.
    A channel that mostly rests at one value, as spike counts do, has no interquartile range.
    Its scale is the median size of its departures from that value. A constant's scale is 1.
    """
    ordered = np.sort(values)  # Faster than `quantile` of them all.
    places = [divmod(share * (len(ordered) - 1), 1) for share in (0.25, 0.5, 0.75)]
    low, centre, high = (np.quantile(ordered[int(i) :][:2], [part])[0] for i, part in places)
    if high > low:
        return float(centre), float((high - low) / _NORMAL_IQR)
    departures = np.abs(values[values != centre] - centre)
    return float(centre), float(np.median(departures)) if departures.size else 1.0
