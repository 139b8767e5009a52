"""The record of what a model was trained on."""

import copy
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.data.history.hashes import Runs, fingerprint
from lightning_atlas.data.source import Source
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
    sample = sampled_runs(source, limit).drop_duplicates("hashes")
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
        "path": path_key(source),
        "largest_hash": f"{limit:x}",
        "hashes": torch.tensor(sample["hashes"].to_numpy().view(np.int64)),
        "rows": torch.tensor(sample["starts"].to_numpy()),
    }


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
    return json.loads(unpack(packed).tobytes())


def unpack(packed: Tensor) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed.cpu().numpy().tobytes()), np.uint8)


def sampled_runs(source: Source, limit: int) -> pd.DataFrame:
    chosen = source.runs.hashes <= np.uint64(limit)
    return source.distinctive(Runs(*(column[chosen] for column in source.runs)))


def path_key(source: Source) -> str:
    return fingerprint(bytes(source.path.resolve())) if source.path else ""
