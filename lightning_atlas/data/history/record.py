"""The record of what a model was trained on, and finding that in the data at hand."""

import copy
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.data.history.hashes import Runs, fingerprint
from lightning_atlas.data.names import listed, without_splits
from lightning_atlas.data.source import Source, Starts
from lightning_atlas.data.splits import SPLITS
from lightning_atlas.errors import InputError
from lightning_atlas.storage import load_tensors, run_folder_of

FORMAT = 2
"""Format 1 has no sample of runs, so it recognises whole units and file names only."""
HISTORY_KEY = "data_history"
ON_ALL_KEY = "pretrained_on_all"
"""Marks an entry whose run was asked to train, without labels, on its held-out splits too."""
_FEWEST_SAMPLES, _ROWS_A_SAMPLE = 4096, 128
_COUNTS = "train_rows", "train_recordings", "test_images", "validation_images", "probe_steps"

Entry = dict[str, Any]
"""One data set that a model was trained on, as plain values and tensors."""


def entry_of(source: Source, kind: str, places: np.ndarray) -> Entry:
    """Each unit's key, each row's place, and the runs with the smallest hashes.

    The content decides which runs those are, so a copy that was cut or joined has the same ones.
    """
    keys, runs = source.units["key"].to_numpy(np.int64), source.runs
    share = max(_FEWEST_SAMPLES / max(len(runs.hashes), 1), 1 / _ROWS_A_SAMPLE)
    limit = min(int(share * 2**64), 2**64 - 1)
    sample = _sample(source, limit).drop_duplicates("hashes")
    decoded = source.units.filter(["decoded_key"]).to_numpy(np.int64).ravel()
    return {
        "format": FORMAT,
        "kind": kind,
        "id": fingerprint(keys, places),
        "names": pack(source.units["name"].tolist()),
        "keys": torch.tensor(keys),
        "decoded_keys": torch.tensor(decoded),
        "lengths": pack(source.lengths.tolist()),
        "places": pack(places),
        "path": _path_key(source),
        "largest_hash": f"{limit:x}",
        "hashes": torch.tensor(sample["hashes"].to_numpy().view(np.int64)),
        "rows": torch.tensor(sample["starts"].to_numpy()),
    }


def places_in(entry: Entry, source: Source, kind: str) -> np.ndarray:
    """For each row, the places that it had in `entry`, as bits. 0 if it is new."""
    found = np.zeros(source.num_rows, np.uint8)
    if entry.get("kind") != kind:
        return found
    places, lengths = _unpack(entry["places"]), np.array(unpack_list(entry["lengths"]))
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
    if has_names:
        is_gone = ~(earliest["key"].isin(new["key"]) | earliest["decoded"].isin(new["decoded"]))
        is_new = np.bitwise_or.reduceat(found, source.starts) == 0
        _carry(found, places, _by_names(entry, source, earliest[is_gone], new[is_new]))
    return found


def history_in(path: str | Path | None) -> list[Entry]:
    """The record of any of our DataModules in a checkpoint, or else the counts of its run."""
    facts = {}
    if path is not None:
        with suppress(InputError):
            for state in load_tensors(path, mmap=True).values():
                if isinstance(state, dict) and state.get(HISTORY_KEY):
                    return copy.deepcopy(state[HISTORY_KEY])  # So that the file isn't held open.
        with suppress(OSError, ValueError, KeyError):
            summary = json.loads((run_folder_of(path) / "summary.json").read_bytes())
            facts = {"seed": summary["seed"]} | summary["data"]
    return [{"format": FORMAT, "id": fingerprint(json.dumps(facts).encode()), "facts": facts}]


def require_same_counts(facts: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A run without a record left only names and counts. On its data they must be unchanged."""
    before = {n for n in facts.get("train_recordings", ()) if not n.startswith("recording_")}
    is_there = any(before.intersection(now.get(f"{split}_recordings", ())) for split in SPLITS)
    is_same = [now.get(key, ...) == facts.get(key) for key in ("path", "game", "seed")]
    changed = [key for key in _COUNTS if facts.get(key) not in (None, now.get(key, facts.get(key)))]
    if changed and (is_there or is_same[0] or all(is_same[1:])):
        raise InputError(
            f"The splits are not those of the training run ({changed[0]} is {now[changed[0]]} and "
            f"was {facts[changed[0]]}), and its checkpoint has no record of what it was trained "
            "on. Use the run's data, settings and split_by, or train again."
        )


def pack(values: Any) -> Tensor:
    """Compress a uint8 array, or anything that JSON can hold."""
    content = values.tobytes() if isinstance(values, np.ndarray) else json.dumps(values).encode()
    return torch.frombuffer(bytearray(zlib.compress(content)), dtype=torch.uint8)


def unpack_list(packed: Tensor) -> list[Any]:
    return json.loads(_unpack(packed).tobytes())


def _unpack(packed: Tensor) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed.cpu().numpy().tobytes()), np.uint8)


def _sample(source: Source, limit: int) -> pd.DataFrame:
    chosen = source.runs.hashes <= np.uint64(limit)
    return source.distinctive(Runs(*(column[chosen] for column in source.runs)))


def _path_key(source: Source) -> str:
    return fingerprint(bytes(source.path.resolve())) if source.path else ""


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
    if entry.get("path", _path_key(source)) != _path_key(source):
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


def _carry(found: np.ndarray, places: np.ndarray, pairs: pd.DataFrame) -> None:
    """Give new units the places of old ones, row by row. Further rows get that of the last."""
    start, stop, first, size = pairs[["start", "stop", "first", "size"]].to_numpy(np.int64).T
    counts = stop - start
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    old_rows = first.repeat(counts) + np.minimum(within, (size - 1).repeat(counts))
    found[start.repeat(counts) + within] = places[old_rows]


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


def _by_runs(entry: Entry, source: Source, places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A sampled run lines two units up, as far as the next sampled run on either side."""
    sample = _sample(source, int(entry["largest_hash"], 16))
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
