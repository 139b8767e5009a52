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
        tick = stream.time_base
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for frame in container.decode(stream):
            if frame.is_corrupt:
                raise OSError(f"frame {len(times)} is damaged")
            times.append(frame.pts)
            yield _upright(frame)
        # FFmpeg skips the damaged parts of a container, and says so only in its log.
        for _, part, text in errors:
            if part == container.format.name or "CRC" in text:
                raise OSError(f"it is cut off or damaged ({text.strip()})")
        if container.format.name == "avi" and times:
            times.sort(key=lambda time: time or 0)  # Its times follow the order of storage.
            if (times[-1] or 0) + 1 < stream.frames:
                raise OSError(f"it states {stream.frames:,} frames, and {len(times):,} are left")
    if len(times) > 1 and None not in times:
        usual = np.median(intervals := np.diff(times))
        rates += [float(1 / usual / tick)] if usual > 0 else []
        breaks += (np.flatnonzero(abs(intervals - usual) > usual / 3) + 1).tolist()
    breaks[:] = sorted({frame for frame in breaks if frame < len(times)})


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
