"""The window, the lag, the stride and the gap, given in rows or as a time such as "2s"."""

import re
from numbers import Integral

from lightning_atlas.errors import InputError, require_at_least

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600}
_TIME = re.compile(rf"\s*(\d{{1,15}}\.?\d*|\.\d+)\s*({'|'.join(_SECONDS)})\s*")


def check_duration(name: str, duration: int | str) -> None:
    """Refuse what can be refused without a sampling rate."""
    if isinstance(duration, Integral):
        require_at_least(int(name != "gap"), **{name: int(duration)})
    elif not _TIME.fullmatch(str(duration)):
        raise InputError(
            f"{name} must be a whole number of rows, or a time such as '2s' or '500ms', but it is "
            f"{duration!r}."
        )


def in_rows(name: str, duration: int | str, rate: float | None) -> int:
    """A time becomes the nearest number of rows."""
    if not (time := _TIME.fullmatch(str(duration))):
        return int(duration)
    if rate is None:
        raise InputError(
            f"{name} is {duration!r}, and not every recording states its sampling rate. Set "
            f"sampling_rate to the number of rows a second, or give {name} in rows."
        )
    rows = round(float(time[1]) * _SECONDS[time[2]] * rate)
    if not rows and name != "gap":
        raise InputError(f"{name} is {duration!r}, less than one row at {rate:g} Hz. Raise it.")
    return rows
