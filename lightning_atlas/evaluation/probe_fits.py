"""Fitted probes, kept for as long as the model and the data stay the same."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.fingerprints import data_fingerprint, model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, encode
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.measurement import Measurement
from lightning_atlas.limits import require_room_for_probe
from lightning_atlas.probing.labels import has_label, label_doubts, require_labels, unseen_share
from lightning_atlas.probing.probe import Probe, Protocol, constant_guesses, fit_probe
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import Scores, score_probe, score_variables
from lightning_atlas.randomness import run_seed


@dataclass(frozen=True)
class Outcome:
    """One probe's result on one split. Each list has an entry for each variable."""

    probe: Probe
    scores: list[Scores]
    guess_scores: list[Scores]
    """The scores of the majority class, or of the mean."""
    labels: dict[Split, Tensor]
    """The labels of every split that was fitted, tuned or scored on."""
    by_group: dict[str, "Outcome"] = field(default_factory=dict)
    """The result on each group's rows alone. A group that lacks some variable's labels has none."""


@dataclass(frozen=True)
class ProbeFits:
    """Encodes each sample once, and fits again only if the model, data or settings have changed."""

    splits: LabelledSplits
    variables: list[Variable]
    cache: Cache
    ignore_label: int | None = None

    def outcomes(
        self, subject: Subject, protocols: Mapping[str, Protocol], split: Split
    ) -> dict[str, Outcome]:
        """The result of each named protocol on the subject's features."""
        trainer, variables = subject.trainer, self.variables
        example = subject.features(self.splits.first_batch(trainer, "train")[0])
        train, val = self.splits.batches(trainer, "train"), self.splits.batches(trainer, "val")
        whiten = any(protocol.whiten for protocol in protocols.values())
        require_room_for_probe((sized_len(train) or 0) * len(example), example.shape[1], whiten)

        def encoded(split: Split, batches: Iterable[Any]) -> Labelled:
            data = encode(subject, batches, variables)
            require_labels(data.labels, split, variables, self.ignore_label)
            return data

        def fit() -> tuple[dict[str, Probe], dict[Split, Tensor], dict[str, Outcome]]:
            fitting, tuning = encoded("train", train), encoded("val", val)
            probes = {
                name: fit_probe(fitting, tuning, variables, protocol, run_seed(), self.ignore_label)
                for name, protocol in protocols.items()
            }
            labels: dict[Split, Tensor] = {"train": fitting.labels, "val": tuning.labels}
            return probes, labels, self._score_split(trainer, "val", probes, tuning, labels)

        data = self.cache.fetch("data fingerprint", lambda: data_fingerprint(train, val))
        settings = variables, protocols, self.ignore_label, run_seed()
        groups = self.splits.groups(trainer, "val")
        key = (data, groups, model_fingerprint(subject, example), settings)
        entry = ("probes", subject.is_control, *protocols)
        probes, labels, validation = self.cache.fetch(entry, fit, key, lasting=True)
        if split == "val":
            return validation
        test = encoded(split, self.splits.batches(trainer, split))
        return self._score_split(trainer, split, probes, test, labels | {split: test.labels})

    def _score_split(
        self,
        trainer: Trainer,
        split: Split,
        probes: dict[str, Probe],
        data: Labelled,
        labels: dict[Split, Tensor],
    ) -> dict[str, Outcome]:
        """The result on the whole split, and on each of its groups."""
        outcomes, groups = self._score(probes, data, labels), self.splits.groups(trainer, split)
        if groups and (count := sum(map(len, groups.values()))) != len(data.labels):
            raise InputError(
                f"label_groups gives {count:,} groups for the {len(data.labels):,} labelled rows "
                f"of the {split} split. Give one for each row."
            )
        for group, rows in groups.items():
            part = Labelled(data.features[rows], data.labels[rows])
            if has_label(part.labels, self.ignore_label).any(0).all():
                for name, outcome in self._score(probes, part, labels).items():
                    outcomes[name].by_group[group] = outcome
        return outcomes

    def _score(
        self, probes: dict[str, Probe], data: Labelled, labels: dict[Split, Tensor]
    ) -> dict[str, Outcome]:
        variables, ignored = self.variables, self.ignore_label
        guesses = constant_guesses(labels["train"], variables, ignored)
        guess_scores = score_variables(guesses, data.labels, variables, ignored)
        return {
            name: Outcome(probe, score_probe(probe, data, variables, ignored), guess_scores, labels)
            for name, probe in probes.items()
        }


def report_label_doubts(
    callback: Measurement,
    trainer: Trainer,
    splits: LabelledSplits,
    labels: Mapping[Split, Tensor],
    variables: Sequence[Variable],
    ignore_label: int | None,
    remark: str = "",
) -> None:
    """Warn of labels that would make the callback's scores misleading."""
    name = type(callback).__name__
    if splits.loaders or not hasattr(datamodule_of(trainer), "game"):
        for doubt in label_doubts(labels, variables, ignore_label):
            callback.warn(f"{name}: {doubt}{remark}")
        return
    # A game reaches new scores and positions in most episodes, and the benchmark accepts that.
    split: Split = "test" if "test" in labels else "val"
    if share := unseen_share(labels["train"], labels[split], ignore_label):
        callback.findings.notes.append(
            f"{name}: on average, {share:.1%} of {split} rows have a RAM value with no training "
            "rows. They count as wrong, which is normal on Atari."
        )
