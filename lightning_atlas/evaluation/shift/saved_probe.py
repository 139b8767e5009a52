"""A fitted probe with all that it needs on other data, and the content of its file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self
from urllib.parse import quote

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_atlas.contracts import Variable
from lightning_atlas.evaluation.representations import ChartSlots, Leading
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis
from lightning_atlas.probing.probe import Probe
from lightning_atlas.probing.readout import Readout

PROBE_FORMAT = 1


def probe_file(name: str) -> str:
    """Where in a run's folder the probe that logs `<name>/accuracy` is saved."""
    return f"probes/{quote(name, safe='')}.pt"


@dataclass(frozen=True)
class SavedProbe:
    probe: Probe
    variables: Sequence[Variable]
    guesses: list[Tensor]
    """Each variable's commonest class, or its mean, where the probe was fitted."""
    per_chart: bool = False
    basis: Eigenbasis | None = None
    """If there is one, the probe reads its leading functions in place of the features."""

    def reader(self, model: nn.Module) -> nn.Module:
        """The module that gives what the probe reads."""
        if self.basis is not None:
            return Leading(self.basis, self.probe.readouts[0].weight.shape[1])
        return ChartSlots(model) if self.per_chart else model

    def for_variables(self, variables: Sequence[Variable]) -> tuple[list[int], Self]:
        """Which of these variables it predicts, and their probe, with their class numbers."""
        rows = {_identity(variable): row for row, variable in enumerate(self.variables)}
        columns = [column for column, new in enumerate(variables) if _identity(new) in rows]
        readouts, guesses = [], []
        for new in (variables[column] for column in columns):
            row = rows[_identity(new)]
            old, readout = self.variables[row], self.probe.readouts[row]
            classes = None if readout.classes is None else _renumbered(readout.classes, old, new)
            readouts.append(replace(readout, classes=classes))
            guesses.append(_renumbered(self.guesses[row], old, new))
        probe, kept = replace(self.probe, readouts=readouts), [variables[c] for c in columns]
        return columns, replace(self, probe=probe, variables=kept, guesses=guesses)

    def content(self) -> dict[str, Any]:
        return {
            "format": PROBE_FORMAT,
            "variables": [asdict(variable) for variable in self.variables],
            "readouts": [_copied(vars(readout)) for readout in self.probe.readouts],
            **_copied({"centre": self.probe.centre, "guesses": self.guesses}),
            "per_chart": self.per_chart,
            "basis": None if self.basis is None else self.basis.content(),
        }

    @classmethod
    def of(cls, content: dict[str, Any], model: nn.Module, device: torch.device) -> Self:
        readouts, centre = move_data_to_device((content["readouts"], content["centre"]), device)
        return cls(
            Probe([Readout(**readout) for readout in readouts], centre),
            [Variable(**variable) for variable in content["variables"]],
            content["guesses"],
            content["per_chart"],
            content["basis"] and Eigenbasis.of(content["basis"], model),
        )


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    return move_data_to_device(values, torch.device("cpu"))


def _identity(variable: Variable) -> tuple[str, str, bool]:
    """Classes with names cannot be matched to classes that have only numbers."""
    return variable.name, variable.task, bool(variable.classes)


def _renumbered(labels: Tensor, old: Variable, new: Variable) -> Tensor:
    """A class that the new data lacks gets a number that none of its labels has."""
    if not old.classes:
        return labels
    numbers = {name: number for number, name in enumerate(new.classes)}
    table = [numbers.get(name, len(new.classes) + i) for i, name in enumerate(old.classes)]
    is_named = (labels >= 0) & (labels < len(table))
    return torch.where(is_named, labels.new_tensor(table)[(labels * is_named).long()], labels)
