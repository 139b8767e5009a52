"""Finding and reading the recordings that a path names."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lightning_atlas.data.recordings.formats.eeg import later_parts, read_eeg
from lightning_atlas.data.recordings.formats.events import add_events, read_bids_events
from lightning_atlas.data.recordings.formats.frames import read_parquet
from lightning_atlas.data.recordings.formats.hdf5 import read_hdf5
from lightning_atlas.data.recordings.formats.matlab import read_matlab
from lightning_atlas.data.recordings.formats.numpy_files import read_numpy
from lightning_atlas.data.recordings.formats.nwb import read_nwb
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.side_files import beside, is_side_file, suffix_of
from lightning_atlas.data.recordings.formats.text import read_text
from lightning_atlas.data.recordings.table import Table, listed
from lightning_atlas.errors import AtlasWarning, InputError, did_you_mean

_TEXT = (".csv", ".tsv")
_NUMPY = (".npy", ".npz")
_MNE_FOLDERS = (".ds", ".mff", ".mefd")
_MNE = (
    *(".edf", ".bdf", ".gdf", ".fif", ".fif.gz", ".vhdr", ".ahdr", ".set", ".cnt", ".nxe"),
    *(".snirf", ".sqd", ".con", ".cdt", ".nedf", ".ns3", ".lay", *_MNE_FOLDERS),
)
# Many programs use these suffixes, so in a folder they count only beside their format's other file.
_MNE_BY_COMPANION = {".eeg": ".21e", ".data": ".head", ".dat": ".dap", ".hdr": ".wl1"}
_MNE_ONLY_BY_NAME = (".bin", ".asc", ".dap", ".rs3", ".cef", ".dpa")
_HEADER_OF = {".vmrk": ".vhdr", ".eeg": ".vhdr", ".amrk": ".ahdr", ".fdt": ".set"}
_LATER_PART = re.compile(r"-\d+(?=\.fif(\.gz)?$)|(?<=_split-)(?!0*1_)\d+(?=_.*\.fif(\.gz)?$)")
_FOLDERS_OF_OTHER_FILES = {"derivatives", "sourcedata"}
_MOST_LINES_OF_A_LISTING = 100
_KINDS = "a CSV, TSV, NumPy, EDF, BDF, FIF, BrainVision, EEGLAB, NWB, HDF5, MAT or Parquet file"

Reader = Callable[[Path, ReadOptions], dict[str, Table]]


def _read_text(path: Path, options: ReadOptions) -> dict[str, Table]:
    rows, marks = options.row_numbers, options.marks or ()
    try:
        return {"": read_text(path, options.decimal, rows, options.comment, marks)}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


_READERS: dict[str, Reader] = {
    **dict.fromkeys((*_TEXT, ".txt"), _read_text),
    **dict.fromkeys(_NUMPY, read_numpy),
    **dict.fromkeys((*_MNE, *_MNE_BY_COMPANION, *_MNE_ONLY_BY_NAME), read_eeg),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), read_hdf5),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    ".mat": read_matlab,
    ".nwb": read_nwb,
}


def find_recordings(path: Path) -> dict[str, Path]:
    """One file, or those of a folder or of a pattern with `*`, in order of relative name."""
    if path.is_dir() and suffix_of(path) not in _MNE_FOLDERS:
        found = _choose_one_kind(_recordings_among(path.rglob("*"), path), path)
        if not found:
            raise InputError(f"The folder {path} has no recording. Put {_KINDS} in it.")
        return found
    if not path.exists() and "*" in str(path):
        folder = next(parent for parent in path.parents if "*" not in str(parent))
        pattern = path.relative_to(folder).as_posix().replace("[", "[[]")
        by_suffix = "*" not in path.suffix and suffix_of(path) in _READERS
        try:
            found = _recordings_among(folder.glob(pattern), folder, by_suffix)
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from error
        if not found:
            raise InputError(f"No recording matches {path}. Check `path`.")
        return found
    if not path.exists():
        hint = did_you_mean(path.name, [file.name for file in path.parent.glob("*")])
        raise InputError(
            f"There is no file or folder {path}. "
            + (hint if hint.startswith("Did") else "Check `path`.")
        )
    if (suffix := _HEADER_OF.get(suffix_of(path))) and (header := beside(path, suffix)):
        raise InputError(f"{path} is one part of a recording. Name {header} instead.")
    if suffix_of(path) not in _READERS:
        raise InputError(f"{path} is not {_KINDS}. Export it as one.")
    if suffix_of(path) != ".tsv" and is_side_file(path):
        raise InputError(
            f"By its name, {path} holds events or results. Name the recording itself: the events "
            "beside it are found."
        )
    return {path.name: path}


def _recordings_among(
    paths: Iterable[Path], folder: Path, any_reader: bool = False
) -> dict[str, Path]:
    named = {file.relative_to(folder).as_posix(): file for file in paths}
    found = {
        name: file
        for name, file in sorted(named.items())
        if (any_reader or _has_suffix_of_a_recording(file))
        and file.is_dir() == (suffix_of(file) in _MNE_FOLDERS)
        and not any(part.startswith((".", "~$")) for part in name.split("/"))
    }
    # Tables that only look like side files, with nothing to accompany, are recordings.
    found = {name: file for name, file in found.items() if not is_side_file(file)} or {
        name: file for name, file in found.items() if suffix_of(file) in _TEXT
    }
    parts = _later_parts(set(found.values()))
    return {name: file for name, file in found.items() if file not in parts}


def _has_suffix_of_a_recording(file: Path) -> bool:
    suffix = suffix_of(file)
    if companion := _MNE_BY_COMPANION.get(suffix):
        return beside(file, companion, companion.upper()) is not None
    return suffix in _READERS and suffix not in (".txt", *_MNE_ONLY_BY_NAME)


def _later_parts(files: set[Path]) -> set[Path]:
    """MNE reads `a_raw-1.fif` with `a_raw.fif`, but `run-1.fif` may be a recording of its own."""

    def first_part(match: re.Match[str]) -> str:
        return "" if match[0].startswith("-") else "1".zfill(len(match[0]))

    firsts = {file: file.with_name(_LATER_PART.sub(first_part, file.name)) for file in files}
    firsts = {file: first for file, first in firsts.items() if first != file and first in files}
    of_epochs = {file for file, first in firsts.items() if re.search(r"[-_]epo\.", first.name)}
    return of_epochs.union(*map(later_parts, set(firsts.values())))


def _choose_one_kind(found: dict[str, Path], folder: Path) -> dict[str, Path]:
    """Text and NumPy recordings come first, since the rest are often what they were made from."""
    plain = {name: file for name, file in found.items() if suffix_of(file) in _TEXT + _NUMPY}
    others = {name: file for name, file in found.items() if name not in plain}
    if not others:
        return plain
    is_bids = (folder / "dataset_description.json").exists()

    def is_primary(name: str) -> bool:
        parents = Path(name).parents
        is_part = any(suffix_of(parent) in _MNE_FOLDERS for parent in parents)
        if is_bids:
            return name.startswith("sub-") and not is_part and not name.endswith("_beh.tsv")
        return not (is_part or _FOLDERS_OF_OTHER_FILES & {parent.name for parent in parents})

    rivals = [name for name in plain if is_primary(name)]
    primary = {name: file for name, file in others.items() if is_primary(name)}
    if len(rivals) > 2 or not all(_is_listing(plain[name]) for name in rivals):
        chosen, left_out = plain, list(primary)
    elif primary:
        chosen, left_out = primary, rivals
    else:
        return plain or others
    if left_out:
        warnings.warn(
            f"{folder} has files of several kinds. Not read: {listed(left_out, 3)}. To choose "
            f"others, give `path` as a pattern, such as '{folder}/**/*{Path(left_out[0]).suffix}'.",
            AtlasWarning,
            stacklevel=2,
        )
    return chosen


def _is_listing(file: Path) -> bool:
    """Whether a table is too short to be split and trained on, as a list of subjects is."""
    with suppress(OSError), file.open(encoding="latin-1") as lines:
        is_short = not list(islice(lines, _MOST_LINES_OF_A_LISTING, _MOST_LINES_OF_A_LISTING + 1))
        return is_short and suffix_of(file) in _TEXT
    return False


def memory_to_read(path: Path) -> float:
    """About how many bytes reading a file takes at its peak. What is read then waits on disk."""
    with suppress(Exception):  # Reading the file will say what is wrong with it.
        if suffix_of(path) == ".npz":
            with ZipFile(path) as archive:
                return sum(member.file_size for member in archive.infolist())
        if suffix_of(path) in (".mat", ".set"):
            with path.open("rb") as file:
                is_read_in_pieces = suffix_of(path) == ".mat" and b"MATLAB 7.3" in file.read(20)
            return 0 if is_read_in_pieces else 2 * path.stat().st_size
    return 0


def read_recordings(path: Path, options: ReadOptions) -> dict[str, Table]:
    """The recordings of one file, by what to append to its name. That is "" for the only one."""
    reader = _READERS.get(suffix_of(path), _read_text)
    tables = reader(path, options)
    for table in tables.values():
        options.apply_to(table)
    if reader is not read_eeg and (events := beside(path, "_events.tsv")):
        table = next(iter(tables.values()))
        if not is_side_file(events):
            table.doubts.append(
                f"{events} gives no labels. As a table of events it needs tabs between its cells, "
                "and a first row with the name 'onset'."
            )
        elif not table.sampling_rate:
            table.notes.append("the _events.tsv file is not used without a sampling_rate")
        elif len(tables) > 1 or table.sparse_labels:
            table.notes.append("the _events.tsv file is not used beside a file with its own trials")
        else:
            add_events(table, read_bids_events(events), options.event_span)
    return tables


def read_recording(path: Path, *options: Any, **named_options: Any) -> Table:
    """A file that holds one recording."""
    return read_recordings(path, ReadOptions(*options, **named_options))[""]
