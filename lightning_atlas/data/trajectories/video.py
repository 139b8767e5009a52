"""A video's frames as its file states them: upright, at their depth and times, and whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.errors import optional_import

VIDEOS = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm")


def video_frames(file: Path, breaks: list[int], rates: list[float]) -> Iterator[np.ndarray]:
    """After the last frame, `rates` has the video's frames a second, if it has several frames.

    `breaks` then also has the frames that come too early or late to be paired.
    """
    av = optional_import("av", "video", f"Reading {file}")
    times: list[Any] = []
    with _ffmpeg_errors(av) as errors, file.open("rb") as content, av.open(content) as container:
        stream = container.streams.video[0]
        tick, kind = stream.time_base, container.format.name
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for packet in container.demux(stream):
            frames = packet.decode()
            if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                raise OSError(f"it is cut off or damaged near frame {len(times)}")
            times += [frame.pts for frame in frames]
            yield from map(_upright, frames)
        # FFmpeg skips the damaged parts of a container, and says so only in its log.
        for _, part, text in errors:
            if part == kind or "CRC" in text:
                raise OSError(f"it is cut off or damaged ({text.strip()})")
        if kind == "gif" and not _reaches_its_trailer(file.read_bytes()):
            raise OSError(f"it is cut off or damaged after {len(times):,} frames")
        if kind == "avi" and times:
            times.sort(key=lambda time: time or 0)  # Its times follow the order of storage.
            if (times[-1] or 0) + 1 < stream.frames:
                raise OSError(f"it states {stream.frames:,} frames, and {len(times):,} are left")
    if len(times) > 1 and None not in times:
        usual = np.quantile(intervals := np.diff(times), 0.5, method="lower")
        # A GIF rounds its times to ticks of 10 ms, which is over a third of a short interval.
        rounding = 1 if kind == "gif" else 0
        is_usual = abs(intervals - usual) <= max(usual / 3, rounding)
        rates += [float(1 / np.mean(intervals[is_usual]) / tick)] if usual > 0 else []
        breaks += (np.flatnonzero(~is_usual) + 1).tolist()
    breaks[:] = sorted({frame for frame in breaks if frame < len(times)})


def _reaches_its_trailer(gif: bytes) -> bool:
    """Whether each block of a GIF leads to the next. FFmpeg takes a hole for the end."""

    def after_palette(place: int, flags: int) -> int:
        return place + (3 * 2 ** (flags % 8 + 1) if flags >= 128 else 0)

    place = after_palette(13, gif[10])
    while (mark := gif[place : place + 1]) in (b"!", b","):  # An extension, or an image.
        place = place + 2 if mark == b"!" else after_palette(place + 11, gif[place + 9])
        while place < len(gif) and gif[place]:  # Each part starts with its size.
            place += gif[place] + 1
        place += 1
    return mark == b";"


def _upright(frame: Any) -> np.ndarray:
    # A camera often fills only the lower bits of a deep format, so those keep their values.
    is_deep = frame.format.components[0].bits > 10
    pixels = frame.to_ndarray(format="rgb48le" if is_deep else "rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)
    if abs(b) > abs(a):  # The pixel at (x, y) is shown at (ax + cy, bx + dy).
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@contextmanager
def _ffmpeg_errors(av: Any) -> Iterator[list[tuple[int, str, str]]]:
    level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=False) as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeats)
