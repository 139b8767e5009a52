"""Paired differences: each run against its own control, or against another recipe's run."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lightning_atlas.errors import AtlasWarning
from lightning_atlas.probing.intervals import Interval, mean_interval
from lightning_atlas.reporting.compare.groups import Group, Run


@dataclass(frozen=True)
class Difference:
    group: Group
    by_game: dict[str, list[float]]
    """For each game, a difference for each seed that has both scores."""

    @property
    def data(self) -> str:
        return f"mean of {len(self.by_game)} games" if self.group.is_pooled else self.group.data

    @property
    def pairs(self) -> int:
        return sum(map(len, self.by_game.values()))

    @property
    def mean(self) -> float:
        return fmean(map(fmean, self.by_game.values()))

    @cached_property
    def interval(self) -> Interval | None:
        return mean_interval(self.by_game.values())


class Contrast(NamedTuple):
    """One score of several rows, minus that of `against`."""

    metric: str
    against: str
    pairing: str
    """A sentence that says which scores were subtracted."""
    differences: list[Difference]

    @property
    def title(self) -> str:
        return f"{self.metric} minus {self.against}"


def against_untrained(groups: Sequence[Group], metric: str) -> Contrast:
    controls = {run.folder: run.scores.get(f"untrained/{metric}") for g in groups for run in g.runs}
    pairing = "Each run is paired with its own model before training."
    return Contrast(metric, "untrained", pairing, _differences(groups, metric, controls))


def against_row(groups: Sequence[Group], metric: str, label: str) -> Contrast:
    """Runs pair up by game and seed."""

    def key(run: Run) -> tuple[object, ...]:
        # The first release's whitened probe is another measurement.
        return run.data, run.seed, "whitened_probe/" in metric and run.is_of_first_release

    theirs = {key(r): r.scores.get(metric) for g in groups if g.label == label for r in g.runs}
    others = [group for group in groups if group.label != label and group.spread(metric)]
    controls = {run.folder: theirs.get(key(run)) for group in others for run in group.runs}
    differences = _differences(others, metric, controls)
    paired = {(found.group.label, found.group.data) for found in differences}
    if alone := [g for g in others if not g.is_pooled and (g.label, g.data) not in paired]:
        rows = ", ".join(f"{group.label} on {group.data}" for group in alone)
        message = f"No run of {label} has a comparable {metric} with the data and seed of: {rows}."
        warnings.warn(message, AtlasWarning, stacklevel=2)
    pairing = "Runs are paired by data and seed. Those of either side with no partner are left out."
    return Contrast(metric, label, pairing, differences)


def _differences(
    groups: Sequence[Group], metric: str, controls: dict[Path, float | None]
) -> list[Difference]:
    differences = []
    for group in groups:
        by_game: dict[str, list[float]] = {}
        for run in group.runs:
            if metric in run.scores and (control := controls[run.folder]) is not None:
                by_game.setdefault(run.data, []).append(run.scores[metric] - control)
        if len(by_game) >= (2 if group.is_pooled else 1):
            differences.append(Difference(group, by_game))
    return differences
