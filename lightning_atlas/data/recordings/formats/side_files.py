"""The files that accompany a recording: its events, its list of channels, and results."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from lightning_atlas.errors import optional_import
from lightning_atlas.storage import open_text

_ENDING_OF_A_RECORDING = re.compile(
    r"(_split-\d+)?([-_](raw|epo)(_t?sss)?|_(i?eeg|meg|emg|nirs|motion|physio)|-PSG)$"
)
_MNE_SIDE_FILE = re.compile(
    r"[-_](eve|annot|ave|cov|ica|proj|trans|fwd|inv|src|bem|sol|head|fiducials|info|crosstalk"
    r"|epo-\d+|split-(?!0*1_)\d+_epo)\.fif(\.gz)?$|-Hypnogram\.edf$"
)
_BIDS_TABLE = re.compile(
    r"(^|_)(events|channels|electrodes|optodes|participants|samples|scans|sessions)\.tsv$"
)
_KEY_OF_A_BIDS_TABLE = re.compile(
    r"\b(onset|name|filename|(participant|sample|session)_id)\b", re.I
)


def suffix_of(path: Path) -> str:
    """In lower case, and with both parts of `.fif.gz`."""
    return ".fif.gz" if path.name.lower().endswith(".fif.gz") else path.suffix.lower()


def beside(recording: Path, *endings: str) -> Path | None:
    """The first file that has the recording's name with one of these endings."""
    stem = recording.name.removesuffix(recording.name[-len(suffix_of(recording)) :])
    endings += tuple(ending.replace(".tsv", ".TSV") for ending in endings)
    names = [own + end for own in (stem, _ENDING_OF_A_RECORDING.sub("", stem)) for end in endings]
    sides = list(map(recording.with_name, dict.fromkeys(names)))
    if "-Hypnogram.edf" in endings and stem.endswith("-PSG"):
        # In Sleep-EDF, the last letter before the dash names whoever scored the night.
        sides += sorted(recording.parent.glob(f"{glob.escape(stem[:-5])}?-Hypnogram.edf"))
    return next(filter(os.path.lexists, sides), None)  # A broken link is refused on reading.


def bids_table(recording: Path, kind: str) -> Path | None:
    """The table of "events" or "channels" beside a recording, or the one that it inherits."""
    subject, folders = recording.name.partition("_")[0], recording.absolute().parent.parts[-3:]
    if (found := beside(recording, f"_{kind}.tsv")) or subject not in folders:
        return found
    bids = optional_import("mne_bids", "eeg", f"Reading {recording}")
    with suppress(KeyError, ValueError):  # The name is none of BIDS's.
        path = bids.get_bids_path_from_fname(recording.absolute(), check=False)
        found = path.find_matching_sidecar(kind, ".tsv", on_error="ignore")
    # mne_bids also offers the table of a particular run to a recording that names none.
    applies = found and set(found.name.split("_")[:-1]) <= set(recording.name.split("_"))
    return found if applies else None


def is_side_file(path: Path) -> bool:
    """Whether a file with a recording's suffix holds events, a listing or a result."""
    # The name could be a recording's, so the header must agree.
    if _BIDS_TABLE.search(path.name.lower()):
        with suppress(OSError), open_text(path) as file:
            return bool(_KEY_OF_A_BIDS_TABLE.search(file.read(1000)))
    return bool(_MNE_SIDE_FILE.search(path.name))
