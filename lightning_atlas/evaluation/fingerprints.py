"""Hashes that tell whether a cached result is still valid. Every process gets the same hash."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.loaders import inputs_and_labels
from lightning_atlas.randomness import run_seed, seeded


def data_fingerprint(*splits: Iterable[Any]) -> str:
    """A hash of every input and label of the splits, the same on any number of processes."""
    digests: list[str] = []
    with seeded(run_seed()):
        for split in splits:
            ours = [digest_of(inputs_and_labels(batch)) for batch in distributed.share(split)]
            digests += chain.from_iterable(distributed.gather_objects(ours))
    return sha256("".join(digests).encode()).hexdigest()


def model_fingerprint(subject: Subject, example_features: Tensor) -> tuple[str, ...]:
    """A hash of the weights, the buffers and an output, which reflects settings like precision."""
    module = subject.module
    digest = digest_of(chain(module.parameters(), module.buffers(), [example_features]))
    return tuple(distributed.gather_objects(digest))


def parameter_norms(model: nn.Module) -> Tensor:
    """Each parameter's norm. Norms identify a checkpoint and, unlike a hash, survive a cast."""
    norms = [
        sum(float(part.double().square().sum()) for part in p.detach().flatten().split(2**20))
        for p in model.parameters()
    ]
    return torch.tensor(norms, dtype=torch.float64).sqrt()


def has_weights(model: nn.Module, saved_norms: Tensor) -> bool:
    norms = parameter_norms(model)
    return norms.shape == saved_norms.shape and norms.allclose(saved_norms, rtol=1e-4)


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        flat = tensor.detach().to_dense().cpu().flatten()
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
