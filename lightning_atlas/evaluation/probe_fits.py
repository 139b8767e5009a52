"""Fitted probes, kept for as long as the model and the data stay the same."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.fingerprints import data_fingerprint, model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, encode
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.measurement import Measurement
from lightning_atlas.evaluation.shift.saved_probe import SavedProbe
from lightning_atlas.limits import require_room_for_probe
from lightning_atlas.probing.jackknife import Units
from lightning_atlas.probing.labels import has_label, label_doubts, require_labels, unseen_share
from lightning_atlas.probing.probe import Probe, Protocol, constant_guesses, fit_probe
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import Scores, average_scores, score_probe, score_variables
from lightning_atlas.randomness import run_seed

_MOST_KEPT_VALUES = 2**27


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
        self, subject: Subject, protocols: Mapping[str, Protocol], split: Split, keep: bool = False
    ) -> dict[str, Outcome]:
        """The result of each named protocol on the subject's features, which `keep` holds on to."""
        trainer, variables = subject.trainer, self.variables
        example = self._example(subject)
        train = self.splits.batches(trainer, "train")
        whiten = any(protocol.whiten for protocol in protocols.values())
        require_room_for_probe((sized_len(train) or 0) * len(example), example.shape[1], whiten)
        state = self._state(subject, example)

        def encoded(part: Split) -> Labelled:
            data = self._encoded(subject, part)
            if keep and data.features.numel() <= _MOST_KEPT_VALUES:
                rows = Labelled(data.features.cpu(), data.labels.cpu())
                name = "features", subject.is_control, part
                self.cache.fetch(name, lambda: (state, rows), state, lasting=part == "train")
            return data

        def fit() -> tuple[dict[str, Probe], dict[Split, Tensor], dict[str, Outcome]]:
            fitting, tuning = encoded("train"), encoded("val")
            probes = {
                name: fit_probe(fitting, tuning, variables, protocol, run_seed(), self.ignore_label)
                for name, protocol in protocols.items()
            }
            labels: dict[Split, Tensor] = {"train": fitting.labels, "val": tuning.labels}
            score = partial(self._score, probes, labels)
            return probes, labels, self._with_groups(trainer, "val", tuning, score)

        settings = variables, protocols, self.ignore_label, run_seed()
        members = self.splits.groups(trainer, "val"), self.splits.episodes(trainer, "val")
        key = (state, members, settings)
        entry = ("probes", subject.is_control, *protocols)
        probes, labels, validation = self.cache.fetch(entry, fit, key, lasting=True)
        if split == "val":
            return validation
        test = encoded(split)
        score = partial(self._score, probes, labels | {split: test.labels})
        return self._with_groups(trainer, split, test, score)

    def kept(self, subject: Subject, split: Split) -> Labelled | None:
        """A split's features on the CPU, if `outcomes` has kept them for this model and data."""
        state, rows = self.cache.get(("features", subject.is_control, split), (None, None))
        return rows if state and state == self._state(subject, self._example(subject)) else None

    def transferred(
        self, subject: Subject, probes: Mapping[str, SavedProbe], split: Split
    ) -> dict[str, Outcome]:
        """The result of probes of other data, as they are. One that knows no variable has none."""
        outcomes: dict[str, Outcome] = {}
        encoded: dict[object, Labelled] = {}
        for name, saved in probes.items():
            columns, saved = saved.for_variables(self.variables)
            if not columns:
                continue
            if (reads := (saved.basis, saved.per_chart)) not in encoded:
                reader = Subject(saved.reader(subject.module), subject.trainer, subject.is_control)
                encoded[reads] = self._encoded(reader, split)
            score = partial(self._score_saved, name, saved, columns, split)
            outcomes |= self._with_groups(subject.trainer, split, encoded[reads], score)
        return outcomes

    def fingerprint(self, trainer: Trainer) -> str:
        """A hash of what the probes are fitted and tuned on."""
        train, val = self.splits.batches(trainer, "train"), self.splits.batches(trainer, "val")
        return self.cache.fetch("data fingerprint", lambda: data_fingerprint(train, val))

    def _example(self, subject: Subject) -> Tensor:
        return subject.features(self.splits.first_batch(subject.trainer, "train")[0])

    def _state(self, subject: Subject, example: Tensor) -> tuple[object, ...]:
        return self.fingerprint(subject.trainer), model_fingerprint(subject, example)

    def _encoded(self, subject: Subject, split: Split) -> Labelled:
        data = encode(subject, self.splits.batches(subject.trainer, split), self.variables)
        require_labels(data.labels, split, self.variables, self.ignore_label)
        return data

    def _with_groups(
        self,
        trainer: Trainer,
        split: Split,
        data: Labelled,
        score: Callable[[Labelled, Tensor | None, Units | None], dict[str, Outcome]],
    ) -> dict[str, Outcome]:
        """The result on the whole split, and on each of its groups."""
        episodes = self._episodes(trainer, split, len(data.labels))
        units = self.splits.units(trainer, split, range(len(data.labels)), len(data.labels))
        outcomes, groups = score(data, episodes, units), self.splits.groups(trainer, split)
        if groups and (count := sum(map(len, groups.values()))) != len(data.labels):
            raise InputError(
                f"label_groups gives {count:,} groups for the {len(data.labels):,} labelled rows "
                f"of the {split} split. Give one for each row."
            )
        for group, rows in groups.items():
            part = Labelled(data.features[rows], data.labels[rows])
            if has_label(part.labels, self.ignore_label).any(0).all():
                for name, outcome in score(part, None, None).items():
                    outcomes[name].by_group[group] = outcome
        return outcomes

    def _episodes(self, trainer: Trainer, split: Split, num_rows: int) -> Tensor | None:
        episodes = self.splits.episodes(trainer, split)
        if len(episodes) == num_rows:
            return torch.tensor(episodes)
        if episodes:  # No error: a subclass that changes only `labelled_batches` must still run.
            message = (
                f"There are no scores by episode: label_episodes gives {len(episodes):,} episodes "
                f"for the {num_rows:,} labelled rows of the {split} split. Give one for each row."
            )
            warnings.warn(message, AtlasWarning, stacklevel=2)
        return None

    def _score(
        self,
        probes: dict[str, Probe],
        labels: dict[Split, Tensor],
        data: Labelled,
        episodes: Tensor | None,
        units: Units | None,
    ) -> dict[str, Outcome]:
        guesses = constant_guesses(labels["train"], self.variables, self.ignore_label)
        options = self.variables, self.ignore_label, episodes
        guess_scores = score_variables(guesses, data.labels, *options)
        return {
            name: Outcome(probe, score_probe(probe, data, *options, units), guess_scores, labels)
            for name, probe in probes.items()
        }

    def _score_saved(
        self,
        name: str,
        saved: SavedProbe,
        columns: list[int],
        split: Split,
        data: Labelled,
        episodes: Tensor | None,
        units: Units | None,
    ) -> dict[str, Outcome]:
        def spread(scores: list[Scores]) -> list[Scores]:
            by_column = dict(zip(columns, scores, strict=True))
            return [by_column.get(column, {}) for column in range(len(self.variables))]

        known, options = data.columns(columns), (saved.variables, self.ignore_label, episodes)
        scores = spread(score_probe(saved.probe, known, *options, units))
        guess_scores = spread(score_variables(saved.guesses, known.labels, *options))
        return {name: Outcome(saved.probe, scores, guess_scores, {split: known.labels})}


def whitening_doubt(
    whitened: Outcome, plain: Outcome | None, variables: Sequence[Variable], split: Split
) -> str | None:
    """With few rows for each feature, whitening enlarges noise that a classifier then fits."""
    rows, width = len(whitened.labels["train"]), whitened.probe.readouts[0].weight.shape[1]
    accuracy = average_scores(whitened.scores, variables).get("accuracy")
    if accuracy is None or rows >= 10 * width:
        return None
    is_doubtful = rows < width
    if plain is not None:
        shortfall = average_scores(plain.scores, variables)["accuracy"] - accuracy
        is_doubtful = shortfall > max(0.05, len(whitened.labels[split]) ** -0.5)
    if not is_doubtful:
        return None
    return (
        f"may understate the features: with {rows:,} training rows for {width:,} of them, "
        "whitening enlarges noise. Give it more rows, or set LinearProbe's `whitened_ridge` to 10."
    )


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
