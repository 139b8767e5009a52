"""Finding what a model was trained on in the data at hand: by its hashes, or else by its names."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.history.record import Entry, path_key, sampled_runs, unpack, unpack_list
from lightning_atlas.data.names import listed, without_splits
from lightning_atlas.data.source import Source, Starts
from lightning_atlas.errors import InputError


def places_in(entry: Entry, source: Source, kind: str) -> np.ndarray:
    """For each row, the places that it had in `entry`, as bits. 0 if it is new."""
    found = np.zeros(source.num_rows, np.uint8)
    if entry.get("kind") != kind:
        return found
    places, lengths = unpack(entry["places"]), np.array(unpack_list(entry["lengths"]))
    old = pd.DataFrame({"key": entry["keys"].cpu().numpy(), "size": lengths})
    old["first"] = lengths.cumsum() - lengths
    new = source.blocks().assign(key=source.units["key"])
    if np.array_equal(old["key"], new["key"]) and np.array_equal(lengths, source.lengths):
        return places.copy()
    old["place"] = np.bitwise_or.reduceat(places, old["first"].to_numpy())
    decoded = entry.get("decoded_keys", ())
    old["decoded"] = decoded.cpu().numpy() if len(decoded) else old["key"]
    new["decoded"] = source.units.get("decoded_key", new["key"])
    earliest = old.sort_values("place", kind="stable")
    for key in ("key", "decoded"):
        _carry(found, places, new.merge(earliest.drop_duplicates(key), on=key))
    has_names = "names" in entry  # What comes with bare weights has none.
    if not found.all() and ("hashes" in entry or has_names):
        line_up = _by_runs if "hashes" in entry else _by_positions
        found = np.where(found, found, line_up(entry, source, places, lengths))
    is_gone = ~(earliest["key"].isin(new["key"]) | earliest["decoded"].isin(new["decoded"]))
    is_new = np.bitwise_or.reduceat(found, source.starts) == 0
    if has_names and is_gone.any() and is_new.any():
        _carry(found, places, _by_names(entry, source, earliest[is_gone], new[is_new]))
    return found


def _carry(found: np.ndarray, places: np.ndarray, pairs: pd.DataFrame) -> None:
    """Give new units the places of old ones, row by row. Further rows get that of the last."""
    start, stop, first, size = pairs[["start", "stop", "first", "size"]].to_numpy(np.int64).T
    counts = stop - start
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    old_rows = first.repeat(counts) + np.minimum(within, (size - 1).repeat(counts))
    found[start.repeat(counts) + within] = places[old_rows]


def _by_runs(entry: Entry, source: Source, places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A sampled run lines two units up, as far as the next sampled run on either side."""
    sample = sampled_runs(source, int(entry["largest_hash"], 16))
    hashes, rows = (entry[name].cpu().numpy() for name in ("hashes", "rows"))
    matches = pd.Index(hashes.view(np.uint64)).get_indexer(sample["hashes"])
    starts, units = sample["starts"].to_numpy(), sample["unit"].to_numpy()
    lows = np.maximum(np.append(0, starts[:-1] + 1), source.starts[units])
    ends = np.append(sample["stops"].to_numpy()[1:] - 1, source.num_rows)
    highs = np.minimum(ends, (source.starts + source.lengths)[units])
    edges, found = np.append(0, lengths.cumsum()), np.zeros(source.num_rows, np.uint8)
    for index in np.flatnonzero(matches >= 0):
        row = rows[matches[index]]
        shift, unit = starts[index] - row, edges.searchsorted(row, "right")
        low = max(lows[index], edges[unit - 1] + shift)
        high = min(highs[index], edges[unit] + shift)
        found[low:high] |= places[low - shift : high - shift]
    return found


def _by_positions(
    entry: Entry, source: Source, places: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Format 1's files are now cut at more places, such as gaps. Their rows are where they were."""
    found, firsts = np.zeros(source.num_rows, np.uint8), lengths.cumsum() - lengths
    if source.positions is None:
        return found
    before, now = (_by_file(names) for names in (unpack_list(entry["names"]), source.units["name"]))
    for file in before.keys() & now.keys():
        rows, sizes = Starts(source.blocks(now[file]))[:], lengths[before[file]]
        positions = source.positions[rows]
        is_same_file = positions[-1] + 1 == sizes.sum() and (np.diff(positions) > 0).all()
        if is_same_file and len(now[file]) > len(sizes):
            found[rows] = places[firsts[before[file][0]] + positions]
    return found


def _by_file(names: Iterable[str]) -> dict[Any, np.ndarray]:
    files = pd.Series([name.partition("#")[0] for name in names])
    return files.groupby(files).indices


def _by_names(entry: Entry, source: Source, gone: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """A file that was converted, rounded or edited has no hash in common with what it was."""
    stems = _stems(pd.Series(unpack_list(entry["names"])), source.units["name"])
    gone = gone.assign(stem=stems[0][gone.index])
    gone["last_place"] = gone.groupby("stem")["place"].transform("max")
    new = new.assign(stem=stems[1][new.index])[source.units["file"][new.index].notna()]
    edited = new.merge(gone.drop_duplicates("stem"), on="stem")
    before, now = map(_count_epochs, stems)
    files = (stem.partition("#")[0] for stem in edited["stem"])
    is_renumbered = np.array([before[file] != now[file] for file in files], bool)
    is_resized = edited["size"] != edited["stop"] - edited["start"]
    was_split = (edited["place"] & (edited["place"] - 1)) > 0
    is_lost = (was_split & is_resized) | is_renumbered
    if entry.get("path", path_key(source)) != path_key(source):
        # Elsewhere, only a whole file that was in one split is known by its name alone.
        is_part = edited["stem"].str.contains("#") | (edited["last_place"] != edited["place"])
        edited = edited[~(is_resized & (was_split | is_part))]
    elif "hashes" not in entry:
        _refuse_other_cuts(set(gone["stem"]), set(new["stem"]))
    if len(lost := edited[is_lost[edited.index]]):
        raise InputError(
            f"{listed(source.units['name'][lost['unit']])} has changed since the model was trained "
            "on it, so its held-out rows are unknown. Restore it, or give new data a new name."
        )
    return edited


def _stems(*names: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The old names' and the new ones'. Files may have been sorted into `train/` and `test/`."""
    before, now = (own.map(_stem) for own in names)
    unsorted = now.map(_without_split_folders)
    was_unsorted = before.map(_without_split_folders).equals(before)
    return before, unsorted if was_unsorted and unsorted.nunique() == now.nunique() else now


def _without_split_folders(stem: str) -> str:
    folders, _, file = stem.rpartition("/")
    return f"{without_splits(folders)}/{file}".lstrip("/")


def _stem(name: str) -> str:
    """Without the file's suffix. A numbered part, such as an epoch or an episode, follows a #."""
    file, mark, part = re.sub(r"^([^#]+) episode (\d+)$", r"\1#\2", name).partition("#")
    return file.rsplit(".", 1)[0] + mark + part


def _count_epochs(stems: Iterable[str]) -> Counter[str]:
    """By file. They are named by their position, so dropping one renames the rest."""
    parts = (stem.partition("#") for stem in set(stems))
    return Counter(file for file, _, part in parts if part.isdecimal())


def _refuse_other_cuts(gone: set[str], new: set[str]) -> None:
    """Without a sample of runs, the new parts of a table that was trained on would pass for new."""
    gone, new = ({re.sub("=[^,]*", "", stem) for stem in own} for own in (gone, new))  # Columns.
    before, now = ({stem.partition("#")[0] for stem in own} for own in (gone - new, new - gone))
    if files := sorted(before & now):
        raise InputError(
            f"{listed(files)} is cut into other recordings than in training, so its held-out rows "
            "are unknown. Set recording_columns to the columns that cut it then, or to [] if none "
            "did. Give new data a new name."
        )
