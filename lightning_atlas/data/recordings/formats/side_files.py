"""Telling recordings from the files that accompany them, by name."""

import csv
import glob
import re
from contextlib import suppress
from pathlib import Path

from lightning_atlas.storage import open_text

_ENDING_OF_A_RECORDING = re.compile(
    r"(_split-\d+)?([-_](raw|epo)(_t?sss)?|_(i?eeg|meg|emg|nirs|motion|physio)|-PSG)$"
)
_FIF_SIDE_FILE = re.compile(
    r"[-_](eve|annot|ave|cov|ica|proj|trans|fwd|inv|src|bem|sol|head|fiducials|info|crosstalk)"
    r"\.fif(\.gz)?$"
)
_FIRST_COLUMN_OF_A_BIDS_TABLE = {
    "events": "onset",
    "channels": "name",
    "electrodes": "name",
    "optodes": "name",
    "participants": "participant_id",
    "samples": "sample_id",
    "scans": "filename",
    "sessions": "session_id",
}


def suffix_of(path: Path) -> str:
    """In lower case, and with both parts of `.fif.gz`."""
    return ".fif.gz" if path.name.lower().endswith(".fif.gz") else path.suffix.lower()


def beside(recording: Path, *endings: str) -> Path | None:
    """The first file that has the recording's name with one of these endings."""
    stem = recording.name.removesuffix(recording.name[-len(suffix_of(recording)) :])
    for name in (stem, _ENDING_OF_A_RECORDING.sub("", stem)):
        for ending in endings:
            if (side := recording.with_name(name + ending)).is_file():
                return side
    if "-Hypnogram.edf" in endings and stem.endswith("-PSG"):
        # In Sleep-EDF, the last letter before the dash names whoever scored the night.
        return min(recording.parent.glob(f"{glob.escape(stem[:-5])}?-Hypnogram.edf"), default=None)
    return None


def is_side_file(path: Path) -> bool:
    """Whether a file with a recording's suffix holds events, a listing or a result."""
    if path.suffix.lower() != ".tsv":
        return path.name.endswith("-Hypnogram.edf") or bool(_FIF_SIDE_FILE.search(path.name))
    # The name alone could be a recording's, so the header must agree.
    if first_column := _FIRST_COLUMN_OF_A_BIDS_TABLE.get(path.stem.rpartition("_")[2]):
        with suppress(OSError, csv.Error, StopIteration), open_text(path) as file:
            names = next(row for row in csv.reader(file, delimiter="\t") if row)
            names = [name.strip().lower() for name in names]
            return names[0] == first_column or (first_column == "onset" and "onset" in names)
    return False
