"""The eigenfunctions, and the bases that they are compared with, on a sample of labelled rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.nn.functional import pad

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, encode
from lightning_atlas.evaluation.loaders import datamodule_of, inputs_and_labels
from lightning_atlas.evaluation.probe_fits import ProbeFits
from lightning_atlas.evaluation.representations import KernelEmbedding
from lightning_atlas.evaluation.spectrum.fit import Fit
from lightning_atlas.probing.labels import has_label, require_labels
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.randomness import run_seed, seeded

RANDOM_DRAWS = 3
_CHUNK = 4096


@dataclass(frozen=True)
class LabelSource:
    splits: LabelledSplits
    variables: list[Variable]
    ignore_label: int | None = None
    probe: ProbeFits | None = None
    """A probe that reads these labels too. It has warned of their faults, and encoded the rows."""


class LabelledSample:
    """Up to `limit` rows that have a label, drawn evenly from all over a split."""

    def __init__(self, source: LabelSource, trainer: Trainer, split: Split, limit: int) -> None:
        self.source, self.split, self.limit = source, split, limit
        self.batches = partial(source.splits.batches, trainer, split)
        data = source.splits if source.splits.loaders else datamodule_of(trainer)
        self.origin = data, source.variables, source.ignore_label
        """Equal for samples of the same data."""

    @cached_property
    def _chosen(self) -> tuple[Tensor, ...]:
        """A mask of each batch's rows."""
        with seeded(run_seed()):
            labels = (inputs_and_labels(batch)[1] for batch in self.batches())
            present = [has_label(rows, self.source.ignore_label).any(1).cpu() for rows in labels]
            if not present:
                return ()
            chosen = torch.cat(present)
            chosen[chosen.clone()] = torch.randperm(int(chosen.sum())) < self.limit
        return chosen.split([len(mask) for mask in present])

    def __len__(self) -> int:
        return sum(bool(mask.any()) for mask in self._chosen)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for mask, batch in zip(self._chosen, self.batches(), strict=True):
            if mask.any():
                inputs, labels = inputs_and_labels(batch)
                yield inputs[mask], labels[mask]

    def features(self, subject: Subject, fit: Fit) -> Labelled:
        """What the eigenfunctions of `fit` are computed from. The processes split the work."""
        if fit.plan.features == "kernel_embedding":
            subject = Subject(KernelEmbedding(subject.module), subject.trainer, subject.is_control)
        elif self.source.probe and (kept := self.source.probe.kept(subject, self.split)):
            chosen = torch.cat(self._chosen)
            return Labelled(*(values[chosen].to(subject.device) for values in kept))
        rows = encode(subject, self, self.source.variables)
        require_labels(rows.labels, self.split, self.source.variables, self.source.ignore_label)
        return rows


class Bases:
    """Three kinds of functions of the same features, equally many of each, without the constant.

    Args:
        fit: The eigenfunctions.
        train: Features of the training split, whose principal components are taken.
        kernel: The model's kernel, if the eigenfunctions are made of one.
    """

    def __init__(self, fit: Fit, train: Labelled, kernel: Any = None) -> None:
        self.spectrum = fit.spectrum
        count, (rows, width) = len(fit.spectrum.eigenvalues) - 1, train.features.shape
        self.mean = train.features.mean(0)
        with seeded(run_seed()):
            random = torch.randn(RANDOM_DRAWS, width, count).to(self.mean)
            # Exact for narrow features. For wide ones, the spare directions keep it accurate.
            rank = min(2 * count + 32, rows, width)
            principal = torch.pca_lowrank(train.features, rank, niter=4)[2][:, :count]
        principal = pad(principal, (0, count - principal.shape[1]))
        self.directions = torch.cat([principal[None], random])
        self.train = self.values(train, kernel)

    def values(self, rows: Labelled, kernel: Any = None) -> dict[str, list[Labelled]]:
        """The values of each kind of function, on the CPU, with an entry for each draw."""
        chunks, labels = rows.features.split(_CHUNK), rows.labels.cpu()
        functions = torch.cat([self.spectrum.functions(chunk, kernel)[:, 1:] for chunk in chunks])
        projected = torch.cat([(chunk - self.mean) @ self.directions for chunk in chunks], dim=1)
        principal, *random = (Labelled(values, labels) for values in projected.cpu())
        return {
            "eigenfunctions": [Labelled(functions.cpu(), labels)],
            "principal_components": [principal],
            "random_projections": random,
        }
