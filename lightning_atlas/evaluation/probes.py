"""A probe with all that it needs on any data: fitting one, scoring one, and its file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, Self
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.loaders import inputs_and_labels
from lightning_atlas.evaluation.readers import READERS, chart_slots, representation
from lightning_atlas.evaluation.spectrum.fit import Basis, values_of
from lightning_atlas.evaluation.view import View
from lightning_atlas.limits import require_memory
from lightning_atlas.probing.jackknife import Units
from lightning_atlas.probing.labels import (
    by_trial,
    has_label,
    refuse_unlabelled_marks,
    truth_as_digit,
    unseen_share,
)
from lightning_atlas.probing.probe import Probe, Protocol, constant_guesses, fit_probe
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.scores import Scores, score_probe, score_variables
from lightning_atlas.randomness import run_seed

PROBE_FORMAT = 1


def probe_file(name: str) -> str:
    """Where in a run's folder the probe that logs `<name>/accuracy` is saved."""
    return f"probes/{quote(name, safe='')}.pt"


Centring = Literal["group", "recording"]


@dataclass(frozen=True, eq=False)
class Inputs:
    """What a probe reads: the representation, unless one of these is set."""

    per_chart: bool = False
    basis: Basis | None = None
    is_truth: bool = False
    """Whether it reads the data's true eigenfunctions."""
    count: int | None = None
    """How many of the leading functions or features."""
    centre_by: Centring | None = None

    def rows(self, view: View, split: Split) -> Labelled:
        features, labels = self._read(view, split)
        if self.centre_by is None:
            return Labelled(features, labels)
        owners = owners_to_centre(view, split, self.centre_by)
        sums = features.new_zeros(int(owners.max()) + 1, features.shape[1])
        sums.index_add_(0, owners, features)
        return Labelled(features - (sums / owners.bincount()[:, None])[owners], labels)

    def _read(self, view: View, split: Split) -> Labelled:
        if self.is_truth:
            true, batches = view.data.datamodule.true_eigenfunctions, view.data.labelled(split)[0]
            found = gathered(map(inputs_and_labels, batches), lambda b: (true(b[0]), b[1]))
            return Labelled(found[0][:, : self.count], found[1])
        if self.basis is None:
            read = chart_slots if self.per_chart else representation
            features, labels = view.labelled(split, read)
            return Labelled(features[:, : self.count], labels)
        features, labels = view.labelled(split, READERS[self.basis.features])
        return Labelled(values_of(self.basis.spectrum, features, view)[:, : self.count], labels)


@dataclass(frozen=True)
class FittedProbe:
    probe: Probe
    inputs: Inputs
    variables: Sequence[Variable]
    guesses: list[Tensor]
    """Each variable's commonest class, or its mean, where the probe was fitted."""

    @classmethod
    def fit(cls, view: View, inputs: Inputs, protocol: Protocol) -> Self:
        train, val = (inputs.rows(view, split) for split in ("train", "val"))
        variables, ignored = view.data.variables, view.data.ignore_label
        device = _device_with_room(view, len(train.features), train.features.shape[1], protocol)
        splits = (Labelled(*(part.to(device) for part in split)) for split in (train, val))
        probe = fit_probe(next(splits), next(splits), variables, protocol, run_seed(), ignored)
        guesses = constant_guesses(train.labels, variables, ignored)
        return cls(probe.cpu(), inputs, variables, guesses)

    def scores(
        self, view: View, split: Split, of_guesses: bool = False, rows: Tensor | None = None
    ) -> list[Scores]:
        """The scores of each of the data's variables, empty for one that it does not predict.

        `rows` chooses one group, which gets no standard errors and no scores by episode.
        """
        data, episodes, units = view.data, None, None
        if of_guesses:
            held_out = Labelled(labels := data.labels(split), labels)
        else:
            held_out = view.once((self.inputs, split), lambda: self.inputs.rows(view, split))
        trials = torch.as_tensor(data.by_row("trial", split))
        if rows is not None:
            held_out = Labelled(held_out.features[rows], held_out.labels[rows])
            trials = trials[rows] if len(trials) else trials
        else:
            numbers = data.by_row("episode", split)
            episodes = torch.as_tensor(numbers) if len(numbers) else None
            units = data.units(split, torch.arange(len(held_out.labels)))

        def score(rows: Labelled, episodes: Tensor | None, units: Units | None) -> list[Scores]:
            # A group may lack a label altogether, as trials do one that varies within them.
            present = has_label(rows.labels, data.ignore_label).any(0).nonzero()[:, 0].tolist()
            known, own = self._for_variables([data.variables[column] for column in present])
            rows = rows.columns(columns := [present[place] for place in known])
            options = own.variables, data.ignore_label, episodes
            if of_guesses:
                found = score_variables(own.guesses, rows.labels, *options)
            else:
                found = score_probe(own.probe, rows, *options, units)
            by_column = dict(zip(columns, found, strict=True))
            return [by_column.get(column, {}) for column in range(len(data.variables))]

        scores = score(held_out, episodes, units)
        if len(trials):
            pooled, firsts = by_trial(held_out, trials)
            of_trials = score(pooled, None, units and units.where(firsts.numpy()))
            for of_rows, more in zip(scores, of_trials, strict=True):
                of_rows |= {f"{k}_by_trial": v for k, v in more.items() if "accuracy" in more}
        return scores

    def mismatches(self, view: View, split: Split) -> Iterator[str]:
        """What other data's labels have that this probe cannot predict."""
        variables, ignored = view.data.variables, view.data.ignore_label
        refuse_unlabelled_marks({split: view.data.labels(split)}, variables, ignored)
        columns, own = self._for_variables(variables)
        if left_out := [v.name for column, v in enumerate(variables) if column not in columns]:
            known = ", ".join(f"{v.name} ({v.task})" for v in self.variables[:5])
            yield (
                f"The run's own probes predict other labels: {known}. Their scores leave out "
                f"{', '.join(left_out)}, so compare them with the refitted ones by variable."
            )
        labels = view.data.labels(split)[:, columns].T
        unseen = [
            f"{variable.name} ({share:.1%} of rows)"
            for variable, fit, column in zip(own.variables, own.probe.readouts, labels, strict=True)
            if fit.classes is not None
            and (share := unseen_share(fit.classes[:, None], column[:, None], ignored))
        ]
        if unseen:
            yield (
                f"Classes that the run's own probes never saw count as wrong: "
                f"{'; '.join(unseen[:5])}. Classes are matched by name, so check their spelling."
            )

    def content(self) -> dict[str, Any]:
        return {
            "format": PROBE_FORMAT,
            "variables": [asdict(variable) for variable in self.variables],
            "readouts": [dict(vars(readout)) for readout in self.probe.readouts],
            "centre": self.probe.centre,
            "guesses": self.guesses,
            "per_chart": self.inputs.per_chart,
            "centre_by": self.inputs.centre_by,
            "basis": self.inputs.basis and self.inputs.basis.content(),
        }

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        probe = Probe([Readout(**readout) for readout in content["readouts"]], content["centre"])
        basis, count = content["basis"] and Basis.of(content["basis"]), probe.readouts[0].width
        variables = [Variable(**variable) for variable in content["variables"]]
        inputs = Inputs(content["per_chart"], basis, False, count, content.get("centre_by"))
        return cls(probe, inputs, variables, content["guesses"])

    def _for_variables(self, variables: Sequence[Variable]) -> tuple[list[int], Self]:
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


def owners_to_centre(view: View, split: Split, by: Centring) -> Tensor:
    """The number of each labelled row's group or recording."""
    if not len(owners := view.data.by_row(by, split)):
        cure = "Set group_by, or leave it out." if by == "group" else "Leave it out."
        raise InputError(f"centre_by={by!r} needs data with {by}s. {cure}")
    return torch.from_numpy(np.unique(owners, return_inverse=True)[1])


def require_room_for_probe(rows: int, width: int, protocol: Protocol) -> int:
    """The bytes of the features, a copy of them, and the covariances that a solver needs."""
    needed = 12 * rows * width + (protocol.whiten or protocol.schedule is None) * 28 * width**2
    job = f"A probe of {width:,} features on {rows:,} samples"
    require_memory(needed, job, "Use fewer labelled samples or narrower features.")
    return needed


def _device_with_room(view: View, rows: int, width: int, protocol: Protocol) -> torch.device:
    """A GPU may be too full of resident data and the model. The host then does the fit."""
    needed, device = require_room_for_probe(rows, width, protocol), view.maths_device
    is_full = device.type == "cuda" and 1.5 * needed > torch.cuda.mem_get_info(device)[0]
    return torch.device("cpu") if is_full else device


def _identity(variable: Variable) -> tuple[str, str, bool]:
    """Classes with names cannot be matched to classes that have only numbers."""
    return variable.name, variable.task, bool(variable.classes)


def _renumbered(labels: Tensor, old: Variable, new: Variable) -> Tensor:
    """A class that the new data lacks gets a number that none of its labels has."""
    if not old.classes:
        return labels
    numbers = {name: number for number, name in enumerate(new.classes)}
    numbers = {truth_as_digit(name): number for name, number in numbers.items()} | numbers
    # A saved probe may spell the class 1 as "01", "1.0" or "True".
    plain = partial(re.sub, r"^0*(\d+)(\.0+)?$", r"\1")
    names = [name if name in numbers else plain(truth_as_digit(name)) for name in old.classes]
    table = [numbers.get(name, len(new.classes) + i) for i, name in enumerate(names)]
    is_named = (labels >= 0) & (labels < len(table))
    return torch.where(is_named, labels.new_tensor(table)[(labels * is_named).long()], labels)
