"""Finding the recordings that a path names, and the reader of each."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_atlas.data.files import find_files, reading
from lightning_atlas.data.names import listed
from lightning_atlas.data.recordings.formats.array_files import read_hdf5, read_numpy
from lightning_atlas.data.recordings.formats.eeg import read_eeg
from lightning_atlas.data.recordings.formats.events import add_bids_events
from lightning_atlas.data.recordings.formats.matlab import read_matlab
from lightning_atlas.data.recordings.formats.nwb import read_nwb
from lightning_atlas.data.recordings.formats.objects import read_parquet
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.side_files import beside, is_side_file, suffix_of
from lightning_atlas.data.recordings.formats.table import Table, share_unusable_channels
from lightning_atlas.data.recordings.formats.text import read_text
from lightning_atlas.errors import InputError

_PLAIN = (".csv", ".tsv", ".npy", ".npz")
_MNE_FOLDERS = (".ds", ".mff", ".mefd")
_MNE = (
    *(".edf", ".bdf", ".gdf", ".fif", ".fif.gz", ".vhdr", ".ahdr", ".set", ".cnt", ".nxe"),
    *(".snirf", ".sqd", ".con", ".cdt", ".nedf", ".ns3", ".lay", *_MNE_FOLDERS),
)
# Many programs use these suffixes, so they are read only if `path` names them.
_MNE_BY_NAME = (".eeg", ".data", ".dat", ".hdr", ".bin", ".asc", ".dap", ".rs3", ".cef", ".dpa")
_TEXT_BY_NAME = (".txt", ".dat", ".data", ".log", ".psv")
_READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Table]]] = {
    **dict.fromkeys((".csv", ".tsv", *_TEXT_BY_NAME), read_text),
    **dict.fromkeys((".npy", ".npz"), read_numpy),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    ".mat": read_matlab,
    ".nwb": read_nwb,
}
_IN_A_FOLDER = {*_READERS, *_MNE} - {*_TEXT_BY_NAME}
_A_PART = r"\.(ds|mff|mefd)/"
_KINDS = "a CSV, TSV, NumPy, EDF, BDF, FIF, BrainVision, EEGLAB, NWB, HDF5, MAT or Parquet file"


def tables_of_path(path: Path, options: ReadOptions) -> Iterator[tuple[str, Table]]:
    """Each table, with the name of its file. A file is open only until the next is asked for."""
    files = find_recordings(path)
    of_mne = {name: file for name, file in files.items() if _is_for_mne(file)}
    opened = {name: read_eeg(file, options) for name, file in of_mne.items()}
    later_parts = {part for _, parts in opened.values() for part in parts}
    share_unusable_channels([table for table, _ in opened.values()])
    for name, file in files.items():
        if name in opened:
            if file.resolve() not in later_parts:
                yield name, opened.pop(name)[0]
            continue
        with reading(file):
            for table in _READERS[suffix_of(file)](file, options):
                events = beside(file, "_events.tsv")
                if events and not (table.trial_length or table.suffix):
                    add_bids_events(table, events)
                yield name, table


def _is_for_mne(file: Path) -> bool:
    """A `.dat` is a text table, unless it is binary or has a header of MNE's formats beside it."""
    if suffix_of(file) not in (".dat", ".data"):
        return suffix_of(file) not in _READERS
    with reading(file), file.open("rb") as opened:
        return b"\0" in opened.read(2**20) or bool(beside(file, ".dap", ".head", ".lay", ".vhdr"))


def find_recordings(path: Path) -> dict[str, Path]:
    """One file, or those of a folder or of a pattern with `*`, in order of relative name."""
    (folder, names), suffix = find_files(path, whole=_MNE_FOLDERS), suffix_of(path)
    is_known = folder != path and suffix in (*_READERS, *_MNE, *_MNE_BY_NAME)
    if folder != path and path.exists():
        if not is_known or (suffix != ".tsv" and is_side_file(path)):
            raise InputError(f"By its name, {path} is no recording. Name {_KINDS}.")
        return {path.name: path}
    found = {
        name: file
        for name, file in zip(names, map(folder.joinpath, names), strict=True)
        if suffix_of(file) in ({suffix} if is_known else _IN_A_FOLDER)
        and file.is_dir() == (suffix_of(file) in _MNE_FOLDERS)
        and not (re.search(_A_PART, name) or is_side_file(file))
    }
    if not found:
        raise InputError(f"No recording matches {path}. Set `path` to {_KINDS}, or to its folder.")
    return _of_one_kind(found, path) if folder == path else found


def _of_one_kind(found: dict[str, Path], folder: Path) -> dict[str, Path]:
    """Tables beside other formats may be made from them, or list them, so the user must choose."""
    if all(suffix_of(file) in _PLAIN for file in found.values()):
        return found
    is_bids = (folder / "dataset_description.json").exists()
    no_source = r"^(?!sub-)|_beh\.tsv$" if is_bids else "(^|/)(derivatives|sourcedata)/"
    found = {name: file for name, file in found.items() if not re.search(no_source, name)} or found
    plain = [name for name, file in found.items() if suffix_of(file) in _PLAIN]
    if plain and (others := [name for name in found if name not in plain]):
        raise InputError(
            f"{folder} has files of several kinds: {listed(plain, 2)}, and {listed(others, 2)}. "
            f"Give `path` as a pattern, such as '{folder}/**/*{suffix_of(Path(others[0]))}'."
        )
    return found
