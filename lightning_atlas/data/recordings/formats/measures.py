"""The rate, clocks, units and missing marks, in which recordings and a checkpoint must agree."""

import re
from collections import defaultdict
from collections.abc import Mapping
from math import isclose
from typing import Any

from lightning_atlas.data.names import folded
from lightning_atlas.data.recordings.formats.breaks import DRIFT_OF_A_CLOCK, require_same_rate
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError


class Measures:
    """Each as it was first stated, and by whom.

    Args:
        trained: What `stated` gave for the training data, and its `rate`.
    """

    def __init__(self, trained: Mapping[str, Any]) -> None:
        self._rate: tuple[float | None, str] = trained.get("rate"), "the checkpoint"
        self._steps, self._units = (
            {name: (value, "the checkpoint") for name, value in trained.get(kind, {}).items()}
            for kind in ("steps", "units")
        )
        self._marks: dict[str, list[str | float]] = {}
        self._kept_marks: dict[str, dict[str | float, bool]] = defaultdict(dict)

    def add(self, table: Table, features: list[str], labels: list[str]) -> None:
        require_same_rate(self._rate, (table.rate, table.source), 0.01)
        self._rate = self._rate if self._rate[0] else (table.rate, table.source)
        for name, step in table.steps.items():
            other, source = self._steps.setdefault(folded(name), (step, table.source))
            if not isclose(other, step, rel_tol=DRIFT_OF_A_CLOCK):
                raise InputError(
                    f"The sampling rates differ: {name!r} moves on by {other:.4g} a row in "
                    f"{source}, and by {step:.4g} in {table.source}. Resample the recordings to "
                    "one rate. If only the unit differs, set time_column to ''."
                )
        for name in features + labels:
            if unit := re.sub("[µμ]", "u", table.units.get(name, "").strip("[]() -")):
                other, source = self._units.setdefault(folded(name), (unit, table.source))
                if other != unit:
                    raise InputError(
                        f"The column {name!r} is in {other} in {source}, and in {unit} in "
                        f"{table.source}. Convert one of them, and spell the unit alike."
                    )
        self._marks = self._marks or {n: table.marks[n] for n in features if n in table.marks}
        for (name, mark), is_kept in table.kept_marks.items():
            if self._kept_marks[folded(name)].setdefault(mark, is_kept) != is_kept:
                raise InputError(
                    f"In {name!r}, {mark} looks like a value in some recordings and missing in "
                    f"others. Give missing_values by column, as in {{COLUMN: [{mark}]}}."
                )

    def stated(self) -> dict[str, Any]:
        kinds = {"steps": self._steps, "units": self._units}
        stated = {kind: {name: own[name][0] for name in own} for kind, own in kinds.items()}
        marks = {}
        for name, first in self._marks.items():  # The first file may lack a mark that others hold.
            is_kept = dict.fromkeys(first, False) | self._kept_marks[folded(name)]
            marks[name] = [mark for mark in is_kept if not is_kept[mark]]
        return stated | {"marks": marks}
