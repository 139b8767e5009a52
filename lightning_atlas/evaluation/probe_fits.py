"""Fitted probes, kept for as long as the model and the data stay the same."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.fingerprints import data_fingerprint, model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, encode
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
class ProbeFits:
    """Encodes each sample once, and fits again only if the model, data or settings have changed."""

    splits: LabelledSplits
    variables: list[Variable]
    cache: Cache

    def outcomes(
        self, subject: Subject, protocols: Mapping[str, Protocol], split: Split
    ) -> dict[str, Outcome]:
        """The result of each named protocol on the subject's features."""
        trainer, variables = subject.trainer, self.variables
        example = subject.features(self.splits.first_batch(trainer, "train")[0])
        train, val = self.splits.batches(trainer, "train"), self.splits.batches(trainer, "val")
        whiten = any(protocol.whiten for protocol in protocols.values())
        require_room_for_probe((sized_len(train) or 0) * len(example), example.shape[1], whiten)

        def fit() -> tuple[dict[str, Probe], list[Tensor], dict[str, Outcome]]:
            encoded = encode(subject, train, variables), encode(subject, val, variables)
            probes = {
                name: fit_probe(*encoded, variables, protocol, run_seed())
                for name, protocol in protocols.items()
            }
            guesses = constant_guesses(encoded[0].labels, variables)
            return probes, guesses, self._score(probes, guesses, encoded[1])

        data = self.cache.fetch("data fingerprint", lambda: data_fingerprint(train, val))
        key = (data, model_fingerprint(subject, example), variables, protocols, run_seed())
        entry = ("probes", subject.is_control, *protocols)
        probes, guesses, validation = self.cache.fetch(entry, fit, key, lasting=True)
        if split == "val":
            return validation
        test = encode(subject, self.splits.batches(trainer, split), variables)
        return self._score(probes, guesses, test)

    def _score(
        self, probes: dict[str, Probe], guesses: list[Tensor], data: Labelled
    ) -> dict[str, Outcome]:
        guess_scores = score_variables(guesses, data.labels, self.variables)
        outcomes = {}
        for name, probe in probes.items():
            scores = score_variables(probe.predict(data.features), data.labels, self.variables)
            outcomes[name] = Outcome(probe, scores, guess_scores)
        return outcomes
