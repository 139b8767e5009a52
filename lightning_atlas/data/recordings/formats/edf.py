"""What the header of an EDF or BDF file states and MNE passes over."""

from pathlib import Path

import numpy as np

from lightning_atlas.errors import InputError

NO_UNIT = "no unit"
_AS_MNE_GIVES = dict.fromkeys(["mV", "uV", "µV", "\x83\xcaV"], "V") | {"": NO_UNIT}
"""MNE converts these spellings to volts, and leaves the values of any other unit as they are."""


def read_records(path: Path) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    """Each channel's unit, which channels are slower, and the records' starts if it can pause."""
    with path.open("rb") as file:
        header = file.read(256)
        count, stated = int(header[252:256].strip(b" \0")), int(header[236:244].strip(b" \0"))
        if not float(header[244:252].strip(b" \0")):  # MNE would take a second for it.
            raise InputError(
                f"{path} has no sampling rate, as its records last 0 s. Export it again."
            )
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
        spelled = np.frombuffer(fields, "S8", count, 96 * count)[~are_notes]
        units = [_AS_MNE_GIVES.get(unit := own.strip().decode("latin-1"), unit) for own in spelled]
        if header[193:197] != b"DF+D" or not are_notes.any():
            return units, is_slow, None
        starts = []
        for offset in file.tell() + offsets[are_notes.argmax()] + offsets[-1] * np.arange(records):
            file.seek(offset)
            starts.append(float(file.read(64).partition(b"\x14")[0]))
    return units, is_slow, np.array(starts) - starts[0]
