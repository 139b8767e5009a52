"""Recordings as an inventory, whose rows are recognised after cutting, joining or rounding."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_atlas.data.history.inventory import (
    LEFT_OUT,
    ON_ALL_KEY,
    PLACES,
    TEST,
    TRAIN,
    VAL,
    Entry,
    Inventory,
    key_of_all,
    pack,
    unpack_array,
    unpack_list,
)
from lightning_atlas.data.history.stretches import LEVELS_PER_NOISE, carry_over
from lightning_atlas.data.history.unrecorded import is_same_path, moved_splits, require_unchanged
from lightning_atlas.data.recordings.collection import centre_and_scale
from lightning_atlas.data.recordings.corpus import Corpus
from lightning_atlas.data.recordings.subjects.splits import Blocks
from lightning_atlas.data.recordings.table import Table, folded, listed

_SIXTH_TO_SECOND_DIFFERENCE = 12.4  # Their ratio in white noise.
_LEAST_NOISE = 1e-5  # In units of a channel's scale. It is above the rounding of float32.


class RowInventory(Inventory):
    """Only the features count, because labels and clocks don't train the model."""

    kind = "rows"

    def __init__(self, corpus: Corpus, trains_on_all: bool) -> None:
        self.recordings, self.planned = corpus.recordings, corpus.plan.blocks
        self.rule, self.span, self.groups = corpus.settings.rule, corpus.lengths.span, corpus.groups
        self.path, self.trained = corpus.settings.path, corpus.trained and corpus.trained.scaling
        self.trains_on_all = trains_on_all
        self.features = sorted(self.recordings.roles.features, key=folded)
        places = np.full(self.recordings.rows[-1].stop, LEFT_OUT, np.uint8)
        for split, place in PLACES.items():
            for block in self.planned[split]:
                places[block.start : block.stop] = place
        tables = self.recordings.tables
        keys = [key_of_all(_numbers(table, name) for name in self.features) for table in tables]
        super().__init__(self.recordings.names, keys, places, list(map(len, tables)))

    def entry(self, places: np.ndarray) -> Entry:
        if self.trains_on_all:
            is_used = self._places_by_recording(places) & (TRAIN | VAL | TEST) > 0
            trained = np.where(is_used, TRAIN, LEFT_OUT).astype(np.uint8).repeat(self.lengths)
            return super().entry(trained) | {ON_ALL_KEY: True}
        return super().entry(places) | {"groups": pack(list(self._places_by_group(places).items()))}

    def doubts(self, entry: Entry, places: np.ndarray) -> list[str]:
        """New rows of a group that was trained on don't show how the model does on new groups."""
        before = dict(unpack_list(entry["groups"])) if "groups" in entry else {}
        moved = [
            group
            for group, now in self._places_by_group(places).items()
            if before.get(group, 0) & TRAIN and now & (VAL | TEST) & ~before[group]
        ]
        doubt = (
            f"The model was trained on other recordings of {listed(moved)}, which are held out "
            "here. Unless only the names are the same, their scores are not those of new groups."
        )
        return [doubt] if moved else []

    def blocks(self, places: np.ndarray) -> Blocks:
        """The runs of rows with one place and one recording that are long enough for a pair."""
        changes = np.flatnonzero(np.diff(places)) + 1
        edges = np.union1d(changes, np.append(0, np.cumsum(self.lengths))).tolist()
        runs = [range(*ends) for ends in pairwise(edges) if ends[1] - ends[0] >= self.span]
        return {s: [run for run in runs if places[run.start] == p] for s, p in PLACES.items()}

    def can_use(self, places: np.ndarray) -> bool:
        return all(self.blocks(places).values())

    def sketch(self) -> dict[str, Any]:
        """A byte for each row: a mixture of the channels, in steps finer than its noise."""
        scales = np.array([centre_and_scale(channel)[1] for channel in self._channels()])
        weights = np.random.default_rng(0).uniform(0.5, 1, len(scales)) / len(scales) ** 0.5
        weights[1::2] *= -1  # Channels that sum to a constant must not cancel.
        weights /= scales
        roughness = np.abs(np.diff(self._mixture(weights), 6)) / _SIXTH_TO_SECOND_DIFFERENCE
        roughness = roughness[roughness > 1e-12]
        noise = max(np.median(roughness) if len(roughness) else 0, _LEAST_NOISE)
        weights *= LEVELS_PER_NOISE / noise
        return {"weights": weights.tolist(), "trace": pack(self._trace(weights))}

    def recognise(self, entry: Entry, unknown: np.ndarray) -> np.ndarray | int:
        if len(entry["weights"]) != len(self.features):
            return 0
        places, trace = unpack_array(entry["places"]), unpack_array(entry["trace"])
        ours = self._trace(np.array(entry["weights"]))
        return carry_over(places, trace, unpack_list(entry["lengths"]), ours, self.lengths)

    def infer(self, facts: Mapping[str, Any]) -> np.ndarray | int:
        if self.path is None:  # Arrays have no names of their own.
            return 0
        if "train_recordings" not in facts:
            if is_same_path(facts, self.path):
                fractions = ("val_fraction", "test_fraction")
                require_unchanged(facts, {name: getattr(self.rule, name) for name in fractions})
                refitted = self.recordings.fit_scaling(self.planned["train"])
                if self.trained and not np.allclose(refitted.scales, self.trained.scales, 1e-9, 0):
                    raise moved_splits(f"the training rows of {self.path} give another scaling")
            return 0
        by_name = {n: p for s, p in reversed(PLACES.items()) for n in facts[f"{s}_recordings"]}
        places = np.array([by_name.get(name, 0) for name in self.names], np.uint8)
        known = [rows for rows, place in zip(self.recordings.rows, places, strict=True) if place]
        places = places.repeat(self.lengths)
        gone = [name for name, p in by_name.items() if p != TEST and name not in self.names]
        if (
            gone
            and is_same_path(facts, self.path)
            and (self.places[places == 0] & (VAL | TEST)).any()
        ):
            raise moved_splits(f"{gone[0]} is gone, and may be there under another name")
        if facts["split_by"] == "recording" or not known:
            return places
        counts = {f"{s}_rows": int((self.places[places > 0] == p).sum()) for s, p in PLACES.items()}
        if len(by_name) > 1 or len(known[0]) <= facts["train_rows"]:
            require_unchanged(facts, counts)
        elif any(facts[name] != count for name, count in counts.items()):
            gap = facts["window"] if facts.get("gap") is None else facts["gap"]
            sizes = [facts["train_rows"], gap, facts["val_rows"], gap, facts["test_rows"]]
            stored = np.repeat([TRAIN, LEFT_OUT, VAL, LEFT_OUT, TEST, 0], [*sizes, len(known[0])])
            places[known[0].start : known[0].stop] = stored[: len(known[0])]
            return places
        return self.places * (places > 0)

    def _places_by_recording(self, places: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduceat(places, np.cumsum(self.lengths) - self.lengths)

    def _places_by_group(self, places: np.ndarray) -> dict[str, int]:
        found = dict.fromkeys(self.groups, 0)
        for group, place in zip(self.groups, self._places_by_recording(places), strict=False):
            found[group] |= int(place)
        return found

    def _channels(self) -> Iterator[np.ndarray]:
        return map(self.recordings.channel, self.features)

    def _mixture(self, weights: np.ndarray) -> np.ndarray:
        mixture = np.zeros(len(self.places))
        with np.errstate(over="ignore", invalid="ignore"):
            for weight, channel in zip(weights, self._channels(), strict=True):
                mixture += weight * channel
        return np.nan_to_num(mixture, posinf=0, neginf=0).clip(-1e300, 1e300)

    def _trace(self, weights: np.ndarray) -> np.ndarray:
        return (np.rint(self._mixture(weights)) % 256).astype(np.uint8)


def _numbers(table: Table, name: str) -> np.ndarray:
    return table.numbers(table.require(name, "a feature"))
