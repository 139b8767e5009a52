"""Mapping values of more than 8 bits to 256 levels, by one range for a whole data set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from lightning_atlas.errors import InputError

_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_FEWEST_LEVELS = 16
_CURE = "Set intensity_range to the values of black and white, or give uint8 images."


class Extent(NamedTuple):
    """The values that one image has."""

    name: str
    kind: str
    """Either "float" or "integer". Each kind has a range of its own."""
    low: float
    high: float
    usual_white: float
    """That of its type. 0 for floats that are all 0 or 1, which may be dark bytes or fractions."""


@dataclass(frozen=True)
class Pixels:
    """An image as numbers, where Pillow would lose some of them."""

    name: str
    values: np.ndarray
    """`[height, width, bands]`, upright. A band beyond those of `mode` is alpha."""
    mode: str
    """Pillow's name for the bands: "L", "RGB" or "CMYK"."""
    white: float | None = None
    """The value of white, if the file states it."""
    opaque: float = 1
    """The largest alpha."""
    is_negative: bool = False

    def extent(self) -> Extent:
        values = self.values[..., : len(self.mode)]
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise InputError(f"{self.name} has pixels that are NaN or infinite. Fill them in.")
        if values.dtype.kind == "f":
            return Extent(self.name, "float", low, high, float(high > 1 or (values % 1).any()))
        usual_white = 2**16 - 1 if values.dtype.name == "uint16" else 255
        return Extent(self.name, "integer", low, high, usual_white)


@dataclass(frozen=True)
class Levels:
    """Black and white: the user's, else the file's, else the training data's, else the type's."""

    given: tuple[float, float] | None = None
    fitted: Mapping[str, float] = field(default_factory=dict)
    """White, for each kind of number in the training images. Black is 0."""

    def to_8_bits(self, image: Pixels) -> Image.Image:
        """The image in 256 levels, laid over white."""
        values = image.values
        if values.dtype == np.uint8 and image.mode != "CMYK" and not image.is_negative:
            return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        black, white = self._range_of(image)
        values, alpha = np.split(values.astype(np.float32), [len(image.mode)], axis=2)
        alpha = np.nan_to_num(alpha / image.opaque).clip(0, 1)
        levels = ((values - black) * (255 / (white - black))).clip(0, 255)
        levels = 255 - levels if image.is_negative else levels
        if alpha.size:  # White, in CMYK, is no ink.
            levels = alpha * levels + (1 - alpha) * (0 if image.mode == "CMYK" else 255)
        content = levels.round().astype(np.uint8).tobytes()
        return Image.frombytes(image.mode, levels.shape[1::-1], content)

    def require_to_suit(self, extents: Sequence[Extent]) -> None:
        """Refuse images that are beyond a range that nobody chose, or that would all be blank."""
        for whole, alike in _by_kind(extents):
            is_unfitted = not self.given and whole.kind not in self.fitted
            if is_unfitted and whole.high and not whole.usual_white:
                raise _refusal(whole, "and nothing between, so 1 could be white or nearly black")
            black, white = self.given or (0, self._white_of(whole))
            if not self.given:
                _require_within(max(alike, key=lambda e: max(e.high - white, -e.low)), white)
            is_blank = whole.high <= black + (white - black) / 255 or whole.low >= white
            is_dim = white > 255 and 0 < whole.high < white / _FEWEST_LEVELS
            if (self.given and is_blank and whole.low < whole.high) or (is_unfitted and is_dim):
                raise _refusal(whole, f"which is nearly blank in a range of [{black:g}, {white:g}]")

    def _white_of(self, extent: Extent) -> float:
        return self.fitted.get(extent.kind, extent.usual_white or 1)

    def _range_of(self, image: Pixels) -> tuple[float, float]:
        extent = image.extent()
        if image.values.dtype in (np.uint8, np.bool_):
            return 0, 255 if image.values.dtype == np.uint8 else 1
        if self.given:
            return self.given
        white = image.white or self._white_of(extent)
        _require_within(extent, white)
        return 0, white


def fit_whites(extents: Sequence[Extent]) -> dict[str, float]:
    """For each kind of number, the top of the smallest usual range that holds these images."""
    whites: dict[str, float] = {}
    for whole, alike in _by_kind(extents):
        usual = (1, *_WHITES) if whole.kind == "float" else _WHITES
        white = whites[whole.kind] = next((w for w in usual if _holds(whole, w)), usual[-1])
        _require_within(whole, white)
        # A few stuck pixels must not hide that most images use little of the range.
        span = np.quantile([extent.high for extent in alike], 0.9) - whole.low
        if (whole.kind, white) != ("integer", 255) and 0 < span < white / _FEWEST_LEVELS:
            raise _refusal(whole, f"and most images would keep under {_FEWEST_LEVELS} levels")
    return whites


def evident_whites(extents: Iterable[Extent]) -> dict[str, float]:
    """Floats far above 1 are no fractions, so they are bytes, even where training had no floats."""
    are_bytes = any(e.kind == "float" and e.high >= _FEWEST_LEVELS for e in extents)
    return {"float": 255} if are_bytes else {}


def _by_kind(extents: Sequence[Extent]) -> Iterator[tuple[Extent, list[Extent]]]:
    """The extent of all images of one kind together, and that of each."""
    for kind in sorted({extent.kind for extent in extents}):
        alike = [extent for extent in extents if extent.kind == kind]
        names, _, lows, highs, whites = zip(*alike, strict=True)
        yield Extent(f"The data with {names[0]}", kind, min(lows), max(highs), max(whites)), alike


def _holds(extent: Extent, white: float) -> bool:
    margin = 0.5 if white > 1 else 0.5 / 255  # For rounding.
    return extent.low >= -margin and extent.high <= white + margin


def _require_within(extent: Extent, white: float) -> None:
    if not _holds(extent, white):
        raise _refusal(extent, f"outside [0, {white:g}]")


def _refusal(extent: Extent, fault: str) -> InputError:
    found = f"{extent.name} has values from {extent.low:g} to {extent.high:g}"
    return InputError(f"{found}, {fault}. {_CURE}")
