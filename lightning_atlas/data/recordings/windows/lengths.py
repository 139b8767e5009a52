"""The window, the lag, the stride and the gap, given in rows or as a time such as "2s"."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple

from lightning_atlas.errors import InputError, require_at_least

Duration = int | str

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600}
_TIME = re.compile(rf"\s*(\d{{1,15}}\.?\d*|\.\d+)\s*({'|'.join(_SECONDS)})\s*")


class Lengths(NamedTuple):
    """In rows."""

    window: int
    lag: int
    stride: int
    gap: int

    @property
    def span(self) -> int:
        """The rows that one pair covers."""
        return self.window + self.lag


def check_durations(durations: Mapping[str, Duration]) -> None:
    """Refuse what can be refused without a sampling rate."""
    for name, duration in durations.items():
        if isinstance(duration, Integral):
            require_at_least(_fewest_rows(name), **{name: int(duration)})
        elif not _TIME.fullmatch(str(duration)):
            raise InputError(
                f"{name} must be a whole number of rows, or a time such as '2s' or '500ms', but "
                f"it is {duration!r}."
            )


def in_rows(name: str, duration: Duration, rate: float | None) -> int:
    """A time becomes the nearest number of rows."""
    if not (time := _TIME.fullmatch(str(duration))):
        return int(duration)
    if rate is None:
        raise InputError(
            f"{name} is {duration!r}, and not every recording states its sampling rate. Set "
            "sampling_rate to the number of rows a second, as in --data.sampling_rate 250, or give "
            f"{name} in rows."
        )
    rows = round(float(time[1]) * _SECONDS[time[2]] * rate)
    if rows < _fewest_rows(name):
        raise InputError(f"{name} is {duration!r}, less than one row at {rate:g} Hz. Raise it.")
    return rows


def _fewest_rows(name: str) -> int:
    return 0 if name == "gap" else 1
