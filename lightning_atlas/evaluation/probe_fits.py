"""Fitted probes, kept for as long as the model and the data stay the same."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.evaluation.fingerprints import Fingerprint, data_fingerprint, model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, count_batches, encode
from lightning_atlas.limits import require_room_for_probe
from lightning_atlas.probing.probe import Probe, Protocol, constant_guesses, fit_probe
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import Scores, score_variables
from lightning_atlas.randomness import run_seed


@dataclass(frozen=True)
class Outcome:
    """One probe's result on one split. Each list has an entry for each variable."""

    probe: Probe
    scores: list[Scores]
    guess_scores: list[Scores]
    """The scores of the majority class, or of the mean."""


@dataclass(frozen=True)
class _Fit:
    key: object
    probes: dict[str, Probe]
    guesses: list[Tensor]
    validation: dict[str, Outcome]


class ProbeFits:
    """Encodes each sample once, and fits again only when something that matters has changed."""

    def __init__(self, splits: LabelledSplits) -> None:
        self._splits = splits
        self._fits: dict[tuple[str, ...], _Fit] = {}
        self._data: Fingerprint | None = None

    def expect_other_data(self) -> None:
        self._data = None

    def outcomes(
        self,
        subject: Subject,
        protocols: Mapping[str, Protocol],
        variables: list[Variable],
        split: Split,
    ) -> dict[str, Outcome]:
        """The result of each named protocol on the subject's features."""
        trainer = subject.trainer
        example = subject.features(self._splits.first_batch(trainer, "train")[0])
        train, val = self._splits.batches(trainer, "train"), self._splits.batches(trainer, "val")
        whiten = any(own.whiten for own in protocols.values())
        require_room_for_probe(count_batches(train) * len(example), example.shape[1], whiten)
        self._data = self._data or data_fingerprint(train, val)
        key = (self._data, model_fingerprint(subject, example), variables, protocols, run_seed())

        slot = ("untrained" if subject.is_control else "trained", *protocols)
        if slot not in self._fits or self._fits[slot].key != key:
            self._fits.pop(slot, None)
            encoded = encode(subject, train, variables), encode(subject, val, variables)
            probes = {
                name: fit_probe(*encoded, variables, protocol, run_seed())
                for name, protocol in protocols.items()
            }
            guesses = constant_guesses(encoded[0].labels, variables)
            validation = _score(probes, guesses, encoded[1], variables)
            self._fits[slot] = _Fit(key, probes, guesses, validation)
            del encoded

        fit = self._fits[slot]
        if split == "val":
            return fit.validation
        test = encode(subject, self._splits.batches(trainer, split), variables)
        return _score(fit.probes, fit.guesses, test, variables)


def _score(
    probes: dict[str, Probe], guesses: list[Tensor], data: Labelled, variables: list[Variable]
) -> dict[str, Outcome]:
    guess_scores = score_variables(guesses, data.labels, variables)
    outcomes = {}
    for name, probe in probes.items():
        scores = score_variables(probe.predict(data.features), data.labels, variables)
        outcomes[name] = Outcome(probe, scores, guess_scores)
    return outcomes
