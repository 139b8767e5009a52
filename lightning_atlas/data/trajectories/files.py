"""Reading stored episodes: Minari data sets, D4RL-style HDF5 and `.npz` files, and videos."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_atlas.data.trajectories.labels import Notes, flattened, usual_name, within
from lightning_atlas.errors import AtlasError, AtlasWarning, InputError, optional_import
from lightning_atlas.playing.observations import looks_like_image
from lightning_atlas.playing.true_state import MOST_LABEL_VALUES

_VIDEOS = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm")
_HDF5 = (".h5", ".hdf5")
_SUFFIXES = (".npz", *_HDF5, *_VIDEOS)
_OBSERVATIONS = ("observations", "observation", "obs", "pixels", "images", "image", "frames")
_ENDS = (
    *("terminals", "terminations", "terminated", "dones", "done"),
    *("timeouts", "truncations", "truncated"),
)
_ROWS_AT_ONCE = 256
_READ_ERRORS = OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile, zlib.error


class Episode(NamedTuple):
    name: str
    images: Mapping[str, Iterable[Any]]
    """Each camera's frames. They can be read only until the next episode is asked for."""
    vectors: Mapping[str, Any]
    """The other observations."""
    notes: Notes


def read_episodes(path: Path, observation_key: str | None) -> Iterator[Episode]:
    """The episodes of a file, of the files in a folder, or of a Minari data set."""
    if (dataset := _minari_dataset(path)) is not None:
        with _reading(path):
            for data in dataset.iterate_episodes():
                names = ("observations", "actions", "rewards", "infos")
                arrays = dict(flattened({name: _by_key(getattr(data, name)) for name in names}))
                yield from _episodes_of(f"episode {data.id}", arrays, observation_key)
        return
    for name, file in _find_files(path).items():
        with _reading(file):
            if file.suffix.lower() in _VIDEOS:
                yield Episode(name, {"video": _video_frames(file)}, {}, {})
            elif file.suffix.lower() in _HDF5:
                h5py = optional_import("h5py", "hdf5", f"Reading {file}")
                with h5py.File(file, "r") as groups:
                    yield from _episodes_of(name, dict(flattened(groups)), observation_key)
            else:
                with np.load(file, allow_pickle=False) as archive:
                    yield from _episodes_of(name, dict(flattened(archive)), observation_key)


def _find_files(path: Path) -> dict[str, Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    found = {path.name: path}
    if path.is_dir():
        names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        visible = (name for name in names if not re.search(r"(^|/)\.", name))
        found = {name: path / name for name in sorted(visible, key=_natural_order)}
    files = {name: file for name, file in found.items() if file.suffix.lower() in _SUFFIXES}
    if not files:
        raise InputError(
            f"{path} holds no episodes. Give a Minari data set, or files that end in "
            f"{', '.join(_SUFFIXES)}."
        )
    if others := [name for name in found if name not in files]:
        message = f"{len(others):,} file(s) in {path} are no episodes, and are not read"
        warnings.warn(f"{message}: {', '.join(others[:3])}.", AtlasWarning, stacklevel=1)
    return files


def _natural_order(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except AtlasError:
        raise
    except _READ_ERRORS as error:
        cure = "Check that it is whole, and of the format that its name says."
        if "allow_pickle" in str(error):
            cause = "it holds Python objects or is no archive, and pickles are not loaded"
            cure = "Save plain arrays with numpy.savez, or use TrajectoryDataModule.from_episodes."
        else:
            cause = str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. {cure}") from error


def _minari_dataset(path: Path) -> Any:
    """By its folder, its data folder, a file in that, or its id. None if `path` is none of them."""
    folders = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    folder = next((f for f in folders if _is_minari_data(f)), None)
    is_id = not path.exists() and not path.is_absolute() and re.search(r"-v\d+$", path.name)
    if not (folder or is_id):
        return None
    minari = optional_import("minari", "minari", f"Reading {path} as a Minari data set")
    with _reading(path):
        try:
            return minari.MinariDataset(folder) if folder else minari.load_dataset(path.as_posix())
        except FileNotFoundError:
            raise InputError(
                f"{path} is no file, folder or downloaded Minari data set. To download it, run: "
                f"minari download {path.as_posix()}"
            ) from None
        except ImportError as error:  # Its storage format needs another library.
            raise InputError(f"Cannot read {path}: {error}") from error


def _is_minari_data(folder: Path) -> bool:
    metadata = folder / "metadata.json"
    return metadata.is_file() and b'"minari_version"' in metadata.read_bytes()


def _by_key(values: Any) -> Any:
    """Minari gives a Tuple space as a tuple of arrays, and a Text space as a list."""
    if isinstance(values, tuple | dict):
        parts = values.items() if isinstance(values, dict) else enumerate(values)
        return {key: _by_key(part) for key, part in parts}
    return None if values is None else np.asarray(values)


def _video_frames(file: Path) -> Iterator[np.ndarray]:
    av = optional_import("av", "video", f"Reading {file}")
    with _reading(file):
        try:
            with file.open("rb") as stream, av.open(stream) as container:
                for frame in container.decode(video=0):
                    yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error


def _episodes_of(
    source: str, arrays: Mapping[str, Any], observation_key: str | None
) -> Iterator[Episode]:
    """Cut arrays with a row for each step into episodes. Images are read only when needed."""
    arrays = {name: array for name, array in arrays.items() if getattr(array, "shape", None)}
    groups = [usual_name(observation_key)] if observation_key else _OBSERVATIONS
    observed = {n: a for n, a in arrays.items() if any(within(n, group) for group in groups)}
    if not observed:
        raise InputError(
            f"{source} has no array named {groups[0]!r}, only: {', '.join(list(arrays)[:12])}. "
            "Name the observations with observation_key."
        )
    if len(lengths := {len(array) for array in observed.values()}) > 1:
        raise InputError(
            f"{', '.join(observed)} differ in length in {source}. Set observation_key."
        )
    (length,) = lengths
    edges = _episode_edges(source, arrays, length)
    images = {name: array for name, array in observed.items() if looks_like_image(array.shape[1:])}
    vectors = {n: a[:] for n, a in observed.items() if n not in images and a.dtype.kind in "buif"}
    notes = {
        name: array[:]
        for name, array in arrays.items()
        if name not in (*observed, *_ENDS)
        and not (name.startswith(("next_", "metadata/")) or looks_like_image(array.shape[1:]))
        and prod(array.shape[1:]) <= MOST_LABEL_VALUES
    }
    for number, (start, stop) in enumerate(pairwise(edges)):
        is_whole = len(edges) == 2
        yield Episode(
            source if is_whole else f"{source} episode {number}",
            {name: _rows(source, array, start, stop) for name, array in images.items()},
            {name: array[start:stop] for name, array in vectors.items()},
            # An array of another length stays whole, so that it is refused if it is asked for.
            {n: a[start:stop] if len(a) == length else a for n, a in notes.items()},
        )


def _episode_edges(source: str, arrays: Mapping[str, Any], length: int) -> list[int]:
    edges = {0, length}
    for name in filter(arrays.__contains__, _ENDS):
        flags = arrays[name][:]
        is_flat = flags.size == len(flags) and np.isin(flags, (0, 1)).all()
        if is_flat and len(flags) == length - 1 and not flags[:-1].any():
            continue  # One episode, with its last observation.
        if not is_flat or len(flags) != length:
            raise InputError(
                f"{name} in {source} must be true or false for each of the {length:,} "
                f"observations, and it has shape {list(flags.shape)} of {flags.dtype}. Store the "
                "episodes one after another, with one row for each step."
            )
        edges.update((np.flatnonzero(flags) + 1).tolist())
    return sorted(edges) if length else [0, 0]


def _rows(source: str, array: Any, start: int, stop: int) -> Iterator[np.ndarray]:
    with _reading(source):
        for first in range(start, stop, _ROWS_AT_ONCE):
            yield from array[first : min(first + _ROWS_AT_ONCE, stop)]
