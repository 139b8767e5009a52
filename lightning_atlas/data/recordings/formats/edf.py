"""What the header of an EDF or BDF file states and MNE passes over."""

from pathlib import Path

import numpy as np

from lightning_atlas.errors import InputError


def read_records(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Which channels are slower than the rest, and each record's start if there can be pauses."""
    with path.open("rb") as file:
        header = file.read(256)
        count, stated = int(header[252:256].strip(b" \0")), int(header[236:244].strip(b" \0"))
        fields = file.read(256 * count)
        samples = np.frombuffer(fields, "S8", count, 216 * count).astype(int)
        are_notes = np.char.find(np.frombuffer(fields, "S16", count), b"DF Annotations") == 1
        offsets = np.r_[0, samples.cumsum()] * (3 if header.startswith(b"\xff") else 2)
        records = (path.stat().st_size - file.tell()) // offsets[-1]
        if records < stated:
            raise InputError(
                f"{path} is cut off: it has {records:,} of {stated:,} records. Copy it again."
            )
        is_slow = samples[~are_notes] < samples[~are_notes].max()
        if header[193:197] != b"DF+D" or not are_notes.any():
            return is_slow, None
        starts = []
        for offset in file.tell() + offsets[are_notes.argmax()] + offsets[-1] * np.arange(records):
            file.seek(offset)
            starts.append(float(file.read(64).partition(b"\x14")[0]))
    return is_slow, np.array(starts) - starts[0]
