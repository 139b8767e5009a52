"""Splits as blocks of rows. Rows are numbered through all recordings, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_atlas.errors import InputError, require_at_least, require_choice, require_positive

Blocks = dict[str, list[range]]


def window_starts(blocks: Sequence[range], span: int, stride: int) -> np.ndarray:
    """The first row of every `stride`-th run of `span` rows that lies within one block."""
    return np.concatenate([np.arange(rows.start, rows.stop - span + 1, stride) for rows in blocks])


@dataclass(frozen=True)
class SplitRule:
    """How recordings are split. No seed enters, so all runs on the same data are comparable."""

    split_by: str | None
    val_fraction: float
    test_fraction: float
    gap: int
    span: int
    """The rows that one pair covers. Shorter recordings are left out."""

    def __post_init__(self) -> None:
        if self.split_by is not None:
            require_choice("split_by", self.split_by, ("recording", "time"))
        require_at_least(0, gap=self.gap)
        require_positive(val_fraction=self.val_fraction, test_fraction=self.test_fraction)
        if self.val_fraction + self.test_fraction >= 1:
            raise InputError("val_fraction and test_fraction leave no training data. Lower them.")

    def kind(self, recordings: Sequence[range]) -> str:
        return self.split_by or ("recording" if len(self._usable(recordings)) >= 3 else "time")

    def can_split(self, recordings: Sequence[range]) -> bool:
        return all(self._blocks(recordings).values())

    def split(self, recordings: Sequence[range], source: str) -> Blocks:
        if self.can_split(recordings):
            return self._blocks(recordings)
        if self.kind(recordings) == "recording":
            raise InputError(
                f"{source}: split_by='recording' needs three recordings of at least {self.span} "
                f"rows, and there are {len(self._usable(recordings))}. Use split_by='time'."
            )
        raise InputError(
            f"{source}: {max(map(len, recordings)):,} rows are too few to give every split a pair, "
            f"which covers window + lag = {self.span} rows. Lower those, or give more data."
        )

    def _usable(self, blocks: Sequence[range]) -> list[range]:
        return [rows for rows in blocks if len(rows) >= self.span]

    def _blocks(self, recordings: Sequence[range]) -> Blocks:
        method = self._by_time if self.kind(recordings) == "time" else self._by_recording
        parts = map(self._usable, method(self._usable(recordings)))
        return dict(zip(("train", "val", "test"), parts, strict=True))

    def _by_recording(self, recordings: list[range]) -> list[list[range]]:
        count = len(recordings)
        if count < 3:
            return [recordings, [], []]
        num_val = min(max(round(self.val_fraction * count), 1), count - 2)
        num_test = min(max(round(self.test_fraction * count), 1), count - 1 - num_val)
        order = np.random.default_rng(0).permutation(count)
        parts = np.split(order, [count - num_val - num_test, count - num_test])
        return [[recordings[index] for index in sorted(part)] for part in parts]

    def _by_time(self, recordings: list[range]) -> list[list[range]]:
        train, val, test = [], [], []
        for rows in recordings:
            usable = max(len(rows) - 2 * self.gap, 0)
            num_val, num_test = int(self.val_fraction * usable), int(self.test_fraction * usable)
            num_train = usable - num_val - num_test
            train.append(rows[:num_train])
            val.append(rows[num_train + self.gap :][:num_val])
            test.append(rows[len(rows) - num_test :])
        return [train, val, test]
