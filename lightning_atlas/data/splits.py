"""Splits, as one table of blocks of rows: `unit`, `start`, `stop` and `split`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.contracts import Split
from lightning_atlas.data.groups import Groups, suggested_columns, suggested_group
from lightning_atlas.data.labels import Labels
from lightning_atlas.data.names import composed, listed, matching, splits_named_in, without_splits
from lightning_atlas.data.source import Lengths, Source
from lightning_atlas.errors import InputError, nearest, require_choice, require_positive

SPLITS: tuple[Split, ...] = ("train", "val", "test")
Names = Sequence[str | int] | str | int


class Plan(NamedTuple):
    by: str
    """"group", "time", what a unit is called, or "name" if every held-out split was given."""
    blocks: pd.DataFrame


@dataclass(frozen=True)
class SplitRule:
    """How units are split. No seed enters, so all runs on the same data are comparable.

    Args:
        noun: What a unit is called, in `split_by` and in messages.
        group_by: What makes units one group.
        split_by: "group", `noun` or "time". None is the first of these with enough to split.
        val_fraction: The share for validation.
        test_fraction: The share for testing.
        named: The groups or files of each split, with `*` as a wildcard.
        in_order: Hold out the last groups or units, however short, and not a random choice.
    """

    noun: str = "recording"
    group_by: str | None = None
    split_by: str | None = None
    val_fraction: float = 0.1
    test_fraction: float = 0.2
    named: Mapping[str, Names] | None = None
    in_order: bool = False

    def __post_init__(self) -> None:
        if self.split_by is not None:
            require_choice("split_by", self.split_by, (self.noun, "time", "group"))
        require_positive(val_fraction=self.val_fraction, test_fraction=self.test_fraction)
        if self.val_fraction + self.test_fraction >= 1:
            raise InputError("val_fraction and test_fraction leave no training data. Lower them.")
        if not isinstance(self.named, Mapping | None):
            raise InputError("splits must give names by split, as in {'test': ['sub-01']}.")
        for split, names in (self.named or {}).items():
            require_choice("A key of splits", split, SPLITS)
            if not _patterns(names):
                raise InputError(f"splits names nothing for {split}. Name some, or leave it out.")

    def plan(self, source: Source, groups: Groups | None, lengths: Lengths, labels: Labels) -> Plan:
        """A split that neither the user nor the files give is taken from the training units."""
        splits = self._given(source, groups)
        is_labelled = np.logical_or.reduceat(labels.any_present(), source.starts)
        is_labelled |= not is_labelled.any()
        shares = {"val": self.val_fraction, "test": self.test_fraction}
        shares = {split: share for split, share in shares.items() if split not in splits}
        shortest = 1 if self.in_order else lengths.span
        splits[source.lengths < shortest] = None
        pool, by = np.flatnonzero(splits == "train"), "name"
        if shares and len(pool):
            fewest = len(shares) + 1
            by, owners, is_chain = self._owners(source, groups, pool, fewest, is_labelled, labels)
            if by != "time":
                splits[pool] = self._dealt(owners, is_labelled[pool], shares, is_chain)
        blocks = source.blocks().assign(split=splits).dropna()
        if by == "time":
            parts = _by_time(source, pool, shares, lengths.gap)
            blocks = pd.concat([blocks[blocks["split"] != "train"], *parts], ignore_index=True)
        sizes = blocks["stop"] - blocks["start"]
        if empty := [s for s in SPLITS if not (sizes[blocks["split"] == s] >= lengths.span).any()]:
            settings = "window and lag" if lengths.window > 1 else "lag"
            raise InputError(
                f"{source.title}: the {empty[0]} split is too short for a pair, which covers "
                f"{lengths.span:,} unbroken rows. The longest {self.noun} has "
                f"{source.lengths.max():,}. Lower {settings}, or give more data."
            )
        return Plan(by, blocks[sizes >= shortest])

    def keeps_groups(
        self, source: Source, groups: Groups | None, units: np.ndarray, fewest: int
    ) -> bool:
        """Whether `units` are split by group. It refuses to split a group by default."""
        if self.split_by not in (None, "group"):
            return False
        if (count := len(set(groups.names[units])) if groups else 0) >= fewest:
            return True
        is_one_file = self.group_by == "folder" and source.units["file"].nunique() == 1
        if self.split_by or ((count > 1 or self.group_by) and not (self.named or is_one_file)):
            found = f": {listed(groups.names[units])}" if groups and count > 1 else ""
            folder = "" if self.group_by == "folder" else ", 'folder'"
            raise InputError(
                f"{source.title}: holding out whole groups needs {fewest}, and there are {count}"
                f"{found}. Set group_by to a column{folder} or a pattern that tells the subjects "
                f"apart. To score on subjects that were trained on, set split_by={self.noun!r}."
            )
        return False

    def refuse_shared_groups(self, title: str, splits: pd.Series, groups: Groups | None) -> None:
        """`splits` is indexed by unit."""
        if groups and (counts := splits.groupby(groups.names[splits.index]).nunique()).max() > 1:
            raise InputError(
                f"{title} has {self.noun}s of {listed(counts.index[counts > 1])} in several "
                "splits. Move each group into one. To keep these splits, set "
                f"split_by={self.noun!r}."
            )

    def _refuse_suggested_groups(self, title: str, files: Sequence[str]) -> None:
        if not (self.split_by or self.named) and (alike := suggested_group(files)):
            raise InputError(
                f"{title}: the names suggest groups, such as {listed(alike, 3)}. If they are of "
                "one subject, set group_by to 'folder', or to a pattern that matches only the "
                "subject's part of a name, as 'S[0-9]+' does in S01R02. If each may be held out "
                f"alone, set split_by={self.noun!r}."
            )

    def refuse_suggested_columns(self, source: Source, labels: Sequence[str]) -> None:
        owners = source.owners.drop(columns=list(labels), errors="ignore")
        if self.group_by or self.split_by or self.named or owners.empty:
            return
        for name in suggested_columns(owners, source.units):
            raise InputError(
                f"{source.title}: some {self.noun}s share their {name!r}, which suggests groups. "
                f"To keep those in one split, set group_by={name!r}. If each may be held out "
                f"alone, set split_by={self.noun!r}."
            )

    def _owners(
        self,
        source: Source,
        groups: Groups | None,
        pool: np.ndarray,
        fewest: int,
        is_labelled: np.ndarray,
        labels: Labels,
    ) -> tuple[str, np.ndarray, bool]:
        """What is held out whole, a number for each unit's, and whether neighbours overlap."""
        if self.keeps_groups(source, groups, pool, fewest) and groups:
            return "group", pd.factorize(groups.names[pool])[0], False
        if self.split_by == "time":
            return "time", pool, False
        units, levels = source.units.iloc[pool], ["session", "name"]
        if not (self.in_order or _are_classes(source, labels, pool)):
            levels.insert(0, "origin")
        for level in levels:
            # Exact copies have the same sum of keys, and so count as one.
            owners = pd.factorize(units["key"].groupby(units[level]).transform("sum"))[0]
            if len(set(owners if self.split_by else owners[is_labelled[pool]])) >= fewest:
                return self.noun, owners, level == "name" and not source.shared_runs.empty
        if self.split_by == self.noun:
            raise InputError(
                f"{source.title}: split_by={self.noun!r} needs {fewest} different {self.noun}s "
                f"that are long enough for a pair, and there are {owners.max() + 1}. "
                "Use split_by='time'."
            )
        return "time", pool, False

    def _dealt(
        self, owners: np.ndarray, is_labelled: np.ndarray, shares: dict[str, float], is_chain: bool
    ) -> np.ndarray:
        """Each unit's split. Owners without labels only train, since no probe could score them."""
        candidates = np.unique(owners[is_labelled])
        if len(candidates) <= len(shares):
            candidates = np.unique(owners)
        count, sizes = len(candidates), list[int]()
        for later, share in zip(reversed(range(len(shares))), shares.values(), strict=True):
            sizes.append(min(max(round(share * count), 1), count - 1 - later - sum(sizes)))
        if self.in_order and len(shares) == 2:  # Rounded as in AtariARI.
            test = int(np.ceil(round(self.test_fraction * count, 6)))
            sizes = [max(int(np.ceil(round(sum(shares.values()) * count, 6))) - test, 1), test]
        if not (self.in_order or is_chain):
            candidates = candidates[np.random.default_rng(0).permutation(count)]
        splits = np.full(owners.max() + 1, "train", object)
        splits[candidates[count - sum(sizes) :]] = np.repeat(list(shares), sizes).tolist()
        return splits[owners]

    def _given(self, source: Source, groups: Groups | None) -> np.ndarray:
        """Each unit's split by `named`, or else by the files. None leaves a unit out."""
        named, paths = self.named or {}, source.units["origin"][source.units["file"].notna()]
        by_path = {} if "train" in named else _stated(paths.unique(), named)
        stated = source.units["split"].astype(object).fillna(paths.map(by_path)).fillna("train")
        splits = np.full(len(source.units), None, object)
        aliases = _aliases(source, groups) if named else []
        for split, names in named.items():
            for pattern in _patterns(names):
                units = _matching(pattern, aliases, source.title)
                if set(splits[units]) - {None, split}:
                    raise InputError(
                        f"splits puts {pattern!r} in more than one split. Name it once."
                    )
                splits[units] = split
        if groups is None or set(groups.names) == set(paths):  # Whole names group nothing.
            unsplit = list(map(without_splits, by_path))  # A split's name would suggest a group.
            self._refuse_suggested_groups(source.title, unsplit or [*paths])
        elif self.split_by in (None, "group"):
            if named and stated.groupby(groups.names).nunique().max() > 1:
                stated[:] = "train"  # The files divide each group, and the user wants otherwise.
            self.refuse_shared_groups(source.title, stated, groups)
        if "train" not in named:
            splits = np.where(pd.isna(splits), stated, splits)
        if named and self.split_by == "group":
            self.refuse_shared_groups(source.title, pd.Series(splits), groups)
        return splits


def _are_classes(source: Source, labels: Labels, pool: np.ndarray) -> bool:
    """Whether each file has a class of its own, which would be held out with it."""
    files = source.units["origin"].to_numpy()

    def files_with_their_own(values: np.ndarray) -> set[str]:
        by_unit = np.split(values, source.starts[1:])
        pairs = {(files[unit], value) for unit in pool for value in pd.unique(by_unit[unit])}
        found = pd.DataFrame(list(pairs), columns=["file", "class"]).dropna()
        return set(found.drop_duplicates("class", keep=False)["file"])

    columns = [i for i, variable in enumerate(labels.variables) if variable.task != "regression"]
    return {files_with_their_own(labels.values[:, i]) == {*files[pool]} for i in columns} == {True}


def _stated(paths: Sequence[str], named: Mapping[str, Names]) -> dict[str, str]:
    """The split of each path, if they lie in `train/` and `test/`, or are so named."""
    levels = zip(*(path.split("/") for path in paths), strict=False)
    tops = next((names for names in levels if len(set(names)) > 1), ())
    if not (meanings := splits_named_in({*tops})):
        return {}
    if not (named or "test" in meanings.values()) and (others := sorted({*tops} - {*meanings})):
        raise InputError(f"{listed(others)} could be for training or for testing. Set `splits`.")
    meanings = {top: split for top, split in meanings.items() if split not in named}
    return {path: meanings.get(top, "train") for path, top in zip(paths, tops, strict=True)}


def _by_time(
    source: Source, pool: np.ndarray, shares: dict[str, float], gap: int
) -> Iterable[pd.DataFrame]:
    """The end of each recording is held out. Its stretches count as one, end to end."""
    whole, lengths = source.blocks(pool), source.lengths[pool]
    recordings = pd.Series(lengths).groupby(source.units["name"].to_numpy()[pool])
    earlier = recordings.cumsum().to_numpy() - lengths
    usable = (recordings.transform("sum").to_numpy() - len(shares) * gap).clip(min=0)
    sizes = [(share * usable).astype(np.int64) for share in shares.values()]
    first = -earlier
    for split, size in zip(["train", *shares], [usable - sum(sizes), *sizes], strict=True):
        start, stop = (whole["start"] + end.clip(0, lengths) for end in (first, first + size))
        yield whole.assign(start=start, stop=stop, split=split)
        first = first + size + gap


def _patterns(names: Names) -> list[str]:
    return [composed(str(name)) for name in ([names] if isinstance(names, str | int) else names)]


def _aliases(source: Source, groups: Groups | None) -> list[dict[str, list[int]]]:
    """The units that each name stands for: first groups, and then files and their folders."""
    of_groups: dict[str, list[int]] = {}
    of_files: dict[str, list[int]] = {}
    for unit, (name, path) in enumerate(source.units[["name", "file"]].fillna("").to_numpy()):
        file = PurePosixPath(path or name.partition("#")[0] or name)
        for alias in name, file, file.with_suffix(""), file.name, file.stem, *file.parents[:-1]:
            of_files.setdefault(composed(str(alias)), []).append(unit)
        if groups:
            for alias in {groups.names[unit], groups.names[unit].removeprefix("sub-")}:
                of_groups.setdefault(alias, []).append(unit)
    return [of_groups, of_files]


def _matching(pattern: str, aliases: list[dict[str, list[int]]], title: str) -> list[int]:
    for choices in aliases:
        # Names may hold brackets, and Windows users write folders with backslashes.
        for wildcards in (pattern.replace("[", "[[]"), pattern, pattern.replace("\\", "/")):
            if names := matching(choices, wildcards.rstrip("/")):
                return [unit for name in names for unit in choices[name]]
    hint = nearest(pattern, [*aliases[0], *aliases[1]])
    hint = hint or f"There are {listed(aliases[0] or aliases[1], 8)}."
    hint += "" if aliases[0] else " To name groups, set group_by."
    raise InputError(f"splits names {pattern!r}, which {title} does not have. {hint}")
