"""Judging a basis on pairs of other data than it was fitted on. No labels are needed."""

from collections.abc import Iterator

from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.measurement import Metrics
from lightning_atlas.evaluation.pairs import LazyBatch, collect
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis
from lightning_atlas.spectral.comparison import alignment, orthonormality_error
from lightning_atlas.spectral.discrepancy import pair_eigenvalues
from lightning_atlas.spectral.spectrum import require_finite

_MOST_LOGGED = 10


def pair_values(
    subject: Subject, basis: Eigenbasis, batches: Iterator[LazyBatch]
) -> tuple[Tensor, Tensor]:
    """`[pairs, components]` values at the anchors, and at the positives."""

    def evaluate(batch: LazyBatch) -> dict[str, Tensor]:
        anchor, positive = batch.make()
        return {
            "anchor": subject.call(basis, anchor),
            "positive": subject.call(basis.positive_functions, positive),
        }

    found = collect(batches, evaluate)
    if len(found.get("anchor", [])) < 2:
        raise InputError("The other data has fewer than 2 held-out pairs. Give it more.")
    return require_finite(found["anchor"].double()), require_finite(found["positive"].double())


def correlation_metrics(name: str, anchor: Tensor, positive: Tensor) -> Metrics:
    """The functions' correlations within a pair, named as `KernelPCA` names them."""
    values = pair_eigenvalues(anchor, positive)
    first = enumerate(values[:_MOST_LOGGED].tolist(), 1)
    metrics = {f"{name}/held_out_eigenvalue_{i:02}": value for i, value in first}
    return metrics | {f"{name}/held_out_mean": float(values[1:].mean())}


def shift_metrics(name: str, saved: Eigenbasis, values: Tensor, refitted: Tensor | None) -> Metrics:
    """`values` and `refitted` are two bases' values at the same held-out inputs."""
    prefix = "shift" if name == "spectrum" else f"shift/{name}"
    values = values[:, : max(saved.spectrum.num_found, 1)]
    metrics = {f"{prefix}/orthonormality_error": orthonormality_error(values)}
    if refitted is not None:
        top = min(values.shape[1], refitted.shape[1])
        metrics[f"{prefix}/alignment"] = alignment(values[:, :top], refitted[:, :top])
    return metrics


def transfer_metrics(
    subject: Subject, name: str, saved: Eigenbasis, batches: Iterator[LazyBatch], refitted: Tensor
) -> Metrics:
    """`refitted` holds the values of a basis of this data, at the anchors of `batches`."""
    anchor, positive = pair_values(subject, saved, batches)
    metrics = correlation_metrics(f"transfer/{name}", anchor, positive)
    return metrics | shift_metrics(name, saved, anchor, refitted)
