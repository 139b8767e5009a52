"""Opening stored episodes: Minari data sets, HDF5 and `.npz` files, and videos."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.files import find_files, load_numpy, reading
from lightning_atlas.data.names import as_unicode, is_subject, listed, natural_order
from lightning_atlas.data.recordings.formats.array_files import as_stated
from lightning_atlas.data.trajectories.arrays import Episode, by_group, episodes_of, stated_breaks
from lightning_atlas.data.trajectories.labels import flattened
from lightning_atlas.data.trajectories.tables import TABLES, labels_beside
from lightning_atlas.data.trajectories.video import VIDEOS, video_frames
from lightning_atlas.errors import InputError, optional_import

_HDF5 = (".h5", ".hdf5")
_SUFFIXES = (".npz", *_HDF5, *VIDEOS)


def read_episodes(path: Path, key: str | None, warn: Callable[[str], None]) -> Iterator[Episode]:
    """The episodes of a file, a folder, a pattern or a Minari data set."""
    with reading(path):
        if (dataset := _minari_dataset(path)) is not None:
            yield from _minari_episodes(dataset, "episode ", key)
            return
    for name, file in _find_files(path, warn).items():
        with reading(file):
            for episode in _episodes_in(file, name, key):
                images = {camera: _read(file, frames) for camera, frames in episode.images.items()}
                yield episode._replace(images=images, file=name, origin=episode.origin or name)


def _episodes_in(file: Path, name: str, key: str | None) -> Iterator[Episode]:
    labels = labels_beside(file)
    if file.suffix.lower() in VIDEOS:
        breaks = stated_breaks(name, labels, max(map(len, labels.values()), default=1))
        rates: list[float] = []
        images = {"video": video_frames(file, breaks, rates)}
        yield Episode(name, images, {}, labels, breaks, rates=rates)
    elif (dataset := _minari_dataset(file)) is not None:  # Its images may be stored as JPEG.
        yield from _minari_episodes(dataset, f"{name}#episode_", key)
    elif file.suffix.lower() in _HDF5:
        h5py = optional_import("h5py", "hdf5", f"Reading {file}")
        with h5py.File(file, "r") as root:
            found = ((n, a) for n, a in flattened(root) if isinstance(a, h5py.Dataset))
            arrays = {n: as_stated(a) if a.dtype.kind in "iuf" and a.shape else a for n, a in found}
            for group, own in (by_group(arrays, key) or {"": arrays}).items():
                stated = ChainMap(root.get(f"/{group}", root).attrs, root.attrs)
                own = {n: stated[n] for n in stated if is_subject(n)} | labels | own
                for episode in episodes_of(f"{name}#{group}" if group else name, own, key):
                    yield episode._replace(origin=f"{name}/{group}".rstrip("/"))
    else:
        archive = load_numpy(file, "Save it as HDF5, which is read in pieces.")
        yield from episodes_of(name, labels | dict(flattened(archive)), key)


def _find_files(path: Path, warn: Callable[[str], None]) -> dict[str, Path]:
    folder, names = find_files(path)
    found = {as_unicode(name): folder / name for name in sorted(names, key=natural_order)}
    files = {name: file for name, file in found.items() if file.suffix.lower() in _SUFFIXES}
    if not files:
        raise InputError(
            f"{path} holds no episodes. Give a Minari data set, or files that end in "
            f"{', '.join(_SUFFIXES)}."
        )
    used = {file.with_suffix(end) for file in files.values() for end in (file.suffix, *TABLES)}
    if others := [name for name, file in found.items() if file not in used]:
        warn(f"These files in {path} are no episodes, and are left out: {listed(others)}.")
    return files


def _minari_dataset(path: Path) -> Any:
    """By its folder, its data folder, a file in that, or its id. None if `path` is none of them."""
    folders = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    described = filter(Path.is_file, (folder / "metadata.json" for folder in folders))
    folder = next((f.parent for f in described if b'"minari_version"' in f.read_bytes()), None)
    is_id = not path.exists() and not path.is_absolute() and re.search(r"-v\d+$", path.name)
    if not (folder or is_id):
        return None
    minari = optional_import("minari", "minari", f"Reading {path} as a Minari data set")
    return minari.MinariDataset(folder) if folder else minari.load_dataset(path.as_posix())


def _minari_episodes(dataset: Any, prefix: str, key: str | None) -> Iterator[Episode]:
    space = [name for name, _ in flattened(dataset.observation_space.sample(), "observations")]
    for data in dataset.iterate_episodes():
        parts = {n: getattr(data, n) for n in ("observations", "actions", "rewards", "infos")}
        arrays = {name: np.asarray(part) for name, part in flattened(parts)}
        for episode in episodes_of(f"{prefix}{data.id}", arrays, key):
            yield episode._replace(space=space)


def _read(file: Path, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    with reading(file):
        yield from frames
