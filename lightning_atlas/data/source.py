"""What every kind of stored data becomes: named units of rows, with labels."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.history.hashes import Runs, find_runs
from lightning_atlas.data.names import composed
from lightning_atlas.gpu.resident import Reader


class Lengths(NamedTuple):
    """In rows. The defaults are those of images, where both views come from one row."""

    window: int = 1
    lag: int = 0
    stride: int = 1
    gap: int = 0

    @property
    def span(self) -> int:
        """The rows that one pair covers."""
        return self.window + self.lag


@dataclass(eq=False)
class Source:
    """Unbroken stretches of recordings or episodes, or images, laid end to end.

    A gap, a pause or a reset ends a unit, so no window or pair crosses one.

    Args:
        title: What messages call the data.
        units: A row for each unit, with its `name`, its `length` and its `key`, a hash of its
            content. The stretches of one recording share their name. Optional columns: `file`,
            the path that the user gave the unit, within the data's folder; `origin`, which adds the
            path within a file of several arrays, and names a Python object too; `session`, shared
            by what was recorded in one go; `split`, where the files state it; `onset`, the
            unit's first row in the recording that its session was cut from; `on_disk`, the
            name as the file system spells it; and `decoded_key`, where `key` depends on the format.
        read: Gives the rows with some numbers, stacked into a tensor.
        labels: A row for each row of data. Any cell may be empty.
        owners: Text columns that `group_by` can name, with a row for each unit.
        positions: Each row's index in its file. None counts from the start of its unit.
        row_hashes: A uint64 for each row, by which cut and joined data is recognised.
        row_changes: How many values of each row differ from the row before. None counts one.
        path: The file or folder that was opened for training.
        facts: Whatever else the kind of data wants to keep of what it opened.
    """

    title: str
    units: pd.DataFrame
    read: Reader
    labels: pd.DataFrame = field(default_factory=pd.DataFrame)
    owners: pd.DataFrame = field(default_factory=pd.DataFrame)
    positions: np.ndarray | None = None
    row_hashes: np.ndarray | None = None
    row_changes: np.ndarray | None = None
    path: Path | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.lengths = self.units["length"].to_numpy(np.int64)
        self.starts, self.num_rows = self.lengths.cumsum() - self.lengths, int(self.lengths.sum())
        defaults = {"file": None, "session": self.units["name"].to_numpy(), "split": None}
        missing = {name: value for name, value in defaults.items() if name not in self.units}
        self.units = self.units.reset_index(drop=True).assign(**missing)
        for name in ("file", "origin"):
            self.units[name] = self.units.get(name, self.units["file"]).map(composed, "ignore")

    @cached_property
    def runs(self) -> Runs:
        return find_runs(self.row_hashes, self.row_changes, self.lengths)

    @cached_property
    def shared_runs(self) -> pd.DataFrame:
        """The runs that several units have, by their content or by their `onset`."""
        ordered = np.sort(self.runs.hashes)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        is_shared = pd.Index(self.runs.hashes, copy=False).isin(repeated)
        runs = Runs(*(column[is_shared] for column in self.runs))
        if "onset" in self.units:
            timed = self.units["onset"].notna().to_numpy()
            rows = Starts(self.blocks(np.flatnonzero(timed)))[:]
            origins = pd.factorize(self.units["session"])[0] * 2**40 + self.units["onset"].fillna(0)
            times = rows + (origins.to_numpy(np.int64) - self.starts)[self.units_of(rows)]
            timing = times.astype(np.uint64), rows, rows + 1
            runs = Runs(*map(np.concatenate, zip(runs, timing, strict=True)))
        found = self.distinctive(runs)
        return found[found.duplicated("hashes", keep=False)]

    def distinctive(self, runs: Runs) -> pd.DataFrame:
        """Without the runs that recur in their own unit, which could have come from anywhere."""
        found = pd.DataFrame(runs._asdict()).assign(unit=self.units_of(runs.starts))
        return found.drop_duplicates(["hashes", "unit"], keep=False)

    def units_of(self, rows: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(rows, side="right") - 1

    def blocks(self, units: np.ndarray | None = None) -> pd.DataFrame:
        """These units, or all, as a table of `unit`, `start` and `stop`, in the order given."""
        units = np.arange(len(self.units)) if units is None else units
        starts = self.starts[units]
        return pd.DataFrame({"unit": units, "start": starts, "stop": starts + self.lengths[units]})

    def locate(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's recording, episode or image, and its index there."""
        units = self.units_of(rows)
        within = rows - self.starts[units] if self.positions is None else self.positions[rows]
        return self.units.get("on_disk", self.units["name"]).iloc[units].tolist(), within


class Starts:
    """The first row of every `stride`-th run of `span` rows that lies within one block.

    They are worked out on demand, because hours of signal have millions.
    """

    def __init__(self, blocks: pd.DataFrame, span: int = 1, stride: int = 1) -> None:
        firsts, stops = (blocks[end].to_numpy(np.int64) for end in ("start", "stop"))
        self.counts = ((stops - firsts - span) // stride + 1).clip(min=0)
        self._ends, self._stride = self.counts.cumsum(), stride
        self._offsets = firsts - stride * (self._ends - self.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getitem__(self, items: slice | np.ndarray) -> np.ndarray:
        if isinstance(items, slice) and items == slice(None):
            rows = self._offsets.repeat(self.counts)
            rows += np.arange(0, self._stride * len(rows), self._stride)
            return rows
        numbers = np.arange(*items.indices(len(self))) if isinstance(items, slice) else items
        return self._offsets[self._ends.searchsorted(numbers, "right")] + self._stride * numbers


def at_most(rows: np.ndarray, most: int | None) -> np.ndarray:
    """In order, and drawn at random: a fixed step could match a rhythm."""
    if most is None or len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
