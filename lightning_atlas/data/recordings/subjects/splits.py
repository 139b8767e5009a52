"""Splits as blocks of rows. Rows are numbered through all recordings, laid end to end."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from lightning_atlas.data.recordings.collection import Recordings, gather
from lightning_atlas.data.recordings.subjects.groups import in_several
from lightning_atlas.data.recordings.table import listed
from lightning_atlas.data.recordings.windows.lengths import Lengths
from lightning_atlas.errors import InputError, nearest, require_choice, require_positive

Blocks = dict[str, list[range]]
Names = Sequence[str | int] | str | int
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class SplitRule:
    """How recordings are split. No seed enters, so all runs on the same data are comparable."""

    split_by: str | None
    val_fraction: float
    test_fraction: float
    named: Mapping[str, Names] | None = None

    def __post_init__(self) -> None:
        if self.split_by is not None:
            require_choice("split_by", self.split_by, ("recording", "time", "group"))
        require_positive(val_fraction=self.val_fraction, test_fraction=self.test_fraction)
        if self.val_fraction + self.test_fraction >= 1:
            raise InputError("val_fraction and test_fraction leave no training data. Lower them.")
        if not isinstance(self.named, Mapping | None):
            raise InputError("splits must give names by split, as in {'test': ['sub-01']}.")
        for split in self.named or ():
            require_choice("A key of splits", split, SPLITS)
            if not self.patterns(split):
                raise InputError(f"splits names nothing for {split}. Name some, or leave it out.")

    def patterns(self, split: str) -> list[str]:
        names = (self.named or {}).get(split, ())
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        return [str(names)] if is_one else list(map(str, names))  # type: ignore[arg-type]


class Plan(NamedTuple):
    kind: str
    """"group", "recording", "time", or "name" if the user has named every held-out split."""
    blocks: Blocks
    unnamed: list[str]
    """The recordings that are left out because `splits` does not name them."""


@dataclass
class Splitter:
    """Applies a rule. Recordings are known by their indices, and too short ones are left out."""

    rule: SplitRule
    recordings: Recordings
    lengths: Lengths
    groups: Sequence[str]
    """Of each recording. Empty when there are none."""
    has_labels: Sequence[bool]
    source: str

    def plan(self) -> Plan:
        rows, span = self.recordings.rows, self.lengths.span
        if self.rule.split_by == "group" and not self.groups:
            raise InputError("split_by='group' needs group_by: 'folder', 'sub' or a column.")
        usable = [index for index in range(len(rows)) if len(rows[index]) >= span]
        if not usable and len(rows) > 1:
            longest = max(map(len, rows))
            raise InputError(
                f"{self.source}: the longest recording or epoch has {longest:,} rows, and a pair "
                f"must lie within one and covers window + lag = {span:,} rows. Lower those, for "
                f"example each to {max(longest // 4, 1)}." + self.recordings.how_to_keep_whole()
            )
        chosen = self._named(usable)
        unnamed = sorted(set(usable).difference(*chosen.values()))
        if "train" not in chosen:
            chosen["train"], unnamed = unnamed, []
        if self.rule.named and (empty := [split for split in chosen if not chosen[split]]):
            raise InputError(
                f"{self.source}: splits leaves {empty[0]} no recording of at least {span} rows, "
                "which a pair covers. Name others, or lower window and lag."
            )
        # What the user has not named is taken from the training recordings.
        shares = {"val": self.rule.val_fraction, "test": self.rule.test_fraction}
        shares = {split: share for split, share in shares.items() if split not in chosen}
        kind, units = self._units(chosen["train"], 1 + len(shares)) if shares else ("name", [])
        if units:
            chosen |= self._by_unit(units, shares)
        blocks = {split: [rows[index] for index in own] for split, own in chosen.items()}
        if kind == "time":
            blocks |= self._by_time(blocks["train"], shares)
        blocks = {split: [b for b in blocks[split] if len(b) >= span] for split in SPLITS}
        if not all(blocks.values()):
            raise InputError(
                f"{self.source}: {max(map(len, rows)):,} rows are too few to give every split a "
                f"pair, which covers window + lag = {span} rows. Lower those, or give more data."
                + self.recordings.how_to_keep_whole()
            )
        return Plan(kind, blocks, [self.recordings.names[index] for index in unnamed])

    def _units(self, pool: list[int], fewest: int) -> tuple[str, list[list[int]]]:
        """What is held out whole: groups, files or epochs, the first that there are enough of."""
        asked = self.rule.split_by
        ways = [("group", self.groups)] if self.groups else []
        ways += [("recording", self.recordings.sessions), ("recording", self.recordings.names)]
        found = [
            (kind, gather(pool, [keys[index] for index in pool]))
            for kind, keys in ways
            if asked in (None, kind)
        ]
        for kind, units in found:
            if len(self._labelled(units)) >= fewest:
                return kind, units
        if asked is None or asked == "time":
            return "time", []
        if len(units := found[-1][1]) < fewest:
            other = "Set group_by to what tells the subjects apart, or use"
            raise InputError(
                f"{self.source}: split_by={asked!r} needs {'three' if fewest == 3 else 'two'} "
                f"{asked}s of at least {self.lengths.span} rows, and there are {len(units)}. "
                f"{other if asked == 'group' else 'Use'} split_by='time'."
            )
        return asked, units

    def _labelled(self, units: list[list[int]]) -> list[list[int]]:
        return [unit for unit in units if any(self.has_labels[index] for index in unit)]

    def _by_unit(self, units: list[list[int]], shares: dict[str, float]) -> dict[str, list[int]]:
        """Units without labels only train, since a probe could not be scored on them."""
        everything = {index for unit in units for index in unit}
        if len(labelled := self._labelled(units)) > len(shares):
            units = labelled
        count, sizes = len(units), list[int]()
        for later, share in zip(reversed(range(len(shares))), shares.values(), strict=True):
            sizes.append(min(max(round(share * count), 1), count - 1 - later - sum(sizes)))
        order = np.random.default_rng(0).permutation(count)[count - sum(sizes) :]
        held_out = {
            split: sorted(index for number in numbers for index in units[number])
            for split, numbers in zip(shares, np.split(order, np.cumsum(sizes)[:-1]), strict=True)
        }
        return held_out | {"train": sorted(everything.difference(*held_out.values()))}

    def _by_time(self, recordings: list[range], shares: dict[str, float]) -> Blocks:
        gap = self.lengths.gap
        blocks: Blocks = {split: [] for split in ("train", *shares)}
        for rows in recordings:
            usable, start = max(len(rows) - len(shares) * gap, 0), 0
            sizes = [int(share * usable) for share in shares.values()]
            for split, size in zip(blocks, [usable - sum(sizes), *sizes], strict=True):
                blocks[split].append(rows[start : start + size])
                start += size + gap
        return blocks

    def _named(self, usable: list[int]) -> dict[str, list[int]]:
        if not self.rule.named:
            return {}
        aliases = [self._aliases(index) for index in range(len(self.recordings.names))]
        chosen = {}
        for split in self.rule.named:
            found = (self._matching(pattern, aliases) for pattern in self.rule.patterns(split))
            chosen[split] = set[int]().union(*found)
        for what, names in (("recordings", self.recordings.names), ("groups", self.groups)):
            must_stay_whole = what == "recordings" or self.rule.split_by == "group"
            parts = [*chosen.values()]
            parts += [set(usable).difference(*parts)] * ("train" not in chosen)
            if must_stay_whole and (twice := in_several([names[i] for i in p] for p in parts)):
                raise InputError(
                    f"splits puts these {what} in more than one split: {listed(twice, 3)}. Name "
                    "each once. If you leave out train, it gets all the rest."
                )
        return {split: sorted(own.intersection(usable)) for split, own in chosen.items()}

    def _aliases(self, index: int) -> set[str]:
        """All that names a recording: its name, its file, and the folders that hold it."""
        file = PurePosixPath(self.recordings.files[index])
        paths = [file, file.with_suffix(""), file.name, file.stem, *file.parents[:-1]]
        return {self.recordings.names[index], *map(str, paths)}

    def _matching(self, pattern: str, aliases: list[set[str]]) -> set[int]:
        """Groups come first, so that `1*` does not also mean the file 1.csv of another group."""
        groups = [{group, group.removeprefix("sub-")} for group in self.groups]
        for choices in (groups, aliases):
            for wildcards in (pattern.replace("[", "[[]"), pattern):  # Names may hold brackets.
                found = {
                    index
                    for index, names in enumerate(choices)
                    if any(fnmatchcase(name, wildcards.rstrip("/")) for name in names)
                }
                if found:
                    return found
        offered = list(dict.fromkeys(self.groups or self.recordings.names))
        hint = (
            nearest(pattern, sorted(set[str]().union(*groups, *aliases)))
            or f"There are {listed(offered)}."
        )
        hint += "" if self.groups else " To name groups, set group_by."
        raise InputError(f"splits names {pattern!r}, which {self.source} does not have. {hint}")
