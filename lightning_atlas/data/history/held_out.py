"""The one rule: nothing that is in an earlier split, or that a model has seen, is held out."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pandas as pd

from lightning_atlas.data.groups import Groups
from lightning_atlas.data.history import record
from lightning_atlas.data.history.matching import places_in
from lightning_atlas.data.history.record import ON_ALL_KEY, Entry
from lightning_atlas.data.names import listed
from lightning_atlas.data.source import Source, Starts
from lightning_atlas.data.splits import Plan
from lightning_atlas.errors import InputError

TRAIN, VAL, TEST, LEFT_OUT = 1, 2, 4, 8
"""One bit for each place that a row can have, so that a row with copies can have several."""
PLACES = {"train": TRAIN, "val": VAL, "test": TEST}

_PRETRAINED = {
    TEST: "pretrained without labels on all recordings, the test split's too",
    VAL: "pretrained without labels on the validation split's recordings too",
}


class HeldOut:
    """The planned splits, less copies, and with all that a model has seen back in its old split.

    Args:
        source: The data.
        kind: What its rows are called.
        plan: The splits that the settings give.
        groups: Its groups, if it has any.
        span: The rows of a pair, which every planned split must keep.
        trains_on_all: Whether this run learns, without labels, from every split.
    """

    def __init__(
        self,
        source: Source,
        kind: str,
        plan: Plan,
        groups: Groups | None,
        span: int,
        trains_on_all: bool,
    ) -> None:
        self.source, self.kind, self.plan, self.groups = source, kind, plan, groups
        self.span, self.trains_on_all = span, trains_on_all
        self.blocks, self.places = plan.blocks, np.full(source.num_rows, LEFT_OUT, np.uint8)
        rows = Starts(plan.blocks)
        self.places[rows[:]] = plan.blocks["split"].map(PLACES).to_numpy("u1").repeat(rows.counts)
        self.warnings: list[str] = []
        self.pretrained = _PRETRAINED[TEST] if trains_on_all else None

    def leave_out_copies(self) -> None:
        """Splits that the files state stay as published, with a warning."""
        copied = self._copies()
        is_stated = self.source.units["split"].isin(["val", "test"]).to_numpy()
        stated = copied & is_stated.repeat(self.source.lengths)
        cause = "are held out, but are also in an earlier split (train before val before test)"
        if stated.any():
            self.warnings.append(f"{self._count(stated)} {cause}, so scores may be too good.")
        if (copied := copied & ~stated).any():
            cause = f"{self._count(copied)} {cause}."
            self._move(np.where(copied, LEFT_OUT, self.places), cause, "Remove the overlap.")
            self.warnings.append(f"{cause} They are left out.")

    def keep_history(self, history: Sequence[Entry], scores_test: bool) -> None:
        """A run that pretrained on everything moves no split. Its scores are labelled instead."""
        seen, leaked = np.zeros_like(self.places), np.zeros(len(self.places), bool)
        scored = self.places & (VAL | TEST * scores_test)
        for entry in history:
            if ON_ALL_KEY not in entry:
                earlier = self._with_owners(places_in(entry, self.source, self.kind))
                seen |= earlier
                # Validation must be new to training, and the test to both.
                leaked |= (scored > 0) & (earlier & (scored - 1) > 0)
        if leaked.any():
            cause = (
                f"The model was trained or validated on {self._count(leaked)} that this data and "
                "these settings would hold out, going by their contents or their names."
            )
            cure = "Use the data and the settings of the training run, or new data with new names."
            self._move(np.where(seen, _earliest(seen), self.places), cause, cure)
            self.warnings.append(
                f"{cause} So the {self.kind} of the training run keep the splits that they had, "
                "and only new ones follow the settings. To split afresh, train again."
            )
        for entry in history:
            self._note(entry)
        if self.pretrained:
            self.warnings.append(f"The model was {self.pretrained}, so that data is not new to it.")

    @cached_property
    def by_split(self) -> dict[str, pd.DataFrame]:
        return {split: self.blocks[self.blocks["split"] == split] for split in PLACES}

    @cached_property
    def entry(self) -> Entry:
        if self.trains_on_all:
            is_used = self._of_units(self.places & (TRAIN | VAL | TEST)) > 0
            places = np.where(is_used, TRAIN, LEFT_OUT).astype("u1").repeat(self.source.lengths)
            return record.entry_of(self.source, self.kind, places) | {ON_ALL_KEY: True}
        groups = {"groups": record.pack(list(self._of_groups().items()))}
        return record.entry_of(self.source, self.kind, self.places) | groups

    def _note(self, entry: Entry) -> None:
        if ON_ALL_KEY in entry:
            used = self.places[places_in(entry, self.source, self.kind) & TRAIN > 0]
            labels = (label for place, label in _PRETRAINED.items() if (used == place).any())
            self.pretrained = self.pretrained or next(labels, None)
        before = dict(record.unpack_list(entry["groups"])) if "groups" in entry else {}
        now = {group: places & (VAL | TEST) for group, places in self._of_groups().items()}
        if moved := [g for g in now if before.get(g, 0) & TRAIN and now[g] & ~before[g]]:
            self.warnings.append(
                f"The model was trained on other data of {listed(moved)}, which are held out here. "
                "Unless only the names are the same, their scores are not those of new groups."
            )

    def _copies(self) -> np.ndarray:
        """Which held-out rows an earlier split has too, in a copy or in an overlapping unit."""
        source, places = self.source, self.places
        of_units = pd.Series(_earliest(self._of_units(places)))
        is_copy = of_units > of_units.groupby(source.units["key"]).transform("min")
        copied = is_copy.to_numpy().repeat(source.lengths)
        if len(runs := source.shared_runs):
            starts, stops = runs["starts"].to_numpy(), runs["stops"].to_numpy()
            of_runs = pd.Series(_earliest(places[starts] | places[stops - 1]))
            later = of_runs > of_runs.groupby(runs["hashes"].to_numpy()).transform("min")
            count = partial(np.bincount, minlength=len(places) + 1)
            copied |= (count(starts[later]) - count(stops[later])).cumsum()[:-1] > 0
        return copied & (places & (VAL | TEST) > 0)

    def _with_owners(self, seen: np.ndarray) -> np.ndarray:
        """New rows of a group or a recording that is held out whole go where its old rows were."""
        if self.plan.by == "time" or seen.all() or not seen.any():
            return seen
        is_by_group = self.groups and self.plan.by == "group"
        owners = self.groups.names if self.groups and is_by_group else self.source.units["name"]
        of_units = pd.Series(_earliest(self._of_units(seen & (TRAIN | VAL | TEST))))
        of_owners = of_units.where(of_units > 0).groupby(owners).transform("min").fillna(0)
        return np.where(seen, seen, of_owners.to_numpy("u1").repeat(self.source.lengths))

    def _move(self, places: np.ndarray, cause: str, cure: str) -> None:
        """Make a block of each stretch with one place and one unit, in the plan's order."""
        starts = np.union1d(np.flatnonzero(np.diff(places)) + 1, self.source.starts)
        blocks = pd.DataFrame({"unit": self.source.units_of(starts), "start": starts})
        blocks["stop"] = np.append(starts[1:], len(places))
        blocks["split"] = pd.Series(places[starts]).map({bit: s for s, bit in PLACES.items()})
        order = pd.Index(self.plan.blocks["unit"].unique()).get_indexer(blocks["unit"])
        self.places, self.blocks = places, blocks.iloc[order.argsort(kind="stable")].dropna()
        usable = self.blocks["split"][self.blocks["stop"] - self.blocks["start"] >= self.span]
        if set(self.plan.blocks["split"].unique()) - set(usable.unique()):
            raise InputError(
                f"{cause} Without them, too little is left to fill every split. {cure}"
            )

    def _of_units(self, places: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduceat(places, self.source.starts)

    def _of_groups(self) -> dict[str, int]:
        names = self.groups.names if self.groups else ()
        found = dict.fromkeys(names, 0)
        for name, place in zip(names, self._of_units(self.places).tolist(), strict=False):
            found[name] |= place
        return found

    def _count(self, rows: np.ndarray) -> str:
        names = self.source.units["name"][self._of_units(rows)]
        noun = self.kind if len(rows) == len(self.source.units) else "rows"
        return f"{rows.sum():,} of the {noun} ({listed(names, 3)})"


def _earliest(places: np.ndarray) -> np.ndarray:
    return places & -places  # The lowest bit.
