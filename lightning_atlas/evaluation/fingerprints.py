"""Hashes that tell whether a cached result is still valid. Every process gets the same hash."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.loaders import inputs_and_labels
from lightning_atlas.randomness import run_seed, seeded


def data_fingerprint(*splits: Iterable[Any]) -> tuple[str, ...]:
    """A hash of every input and label of the splits."""
    with seeded(run_seed()):
        batches = chain.from_iterable(distributed.share(split) for split in splits)
        return _fingerprint(chain.from_iterable(map(inputs_and_labels, batches)))


def model_fingerprint(subject: Subject, example_features: Tensor) -> tuple[str, ...]:
    """A hash of the weights, the buffers and an output, which reflects settings like precision."""
    module = subject.module
    return _fingerprint(chain(module.parameters(), module.buffers(), [example_features]))


def _fingerprint(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    digest = sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        flat = tensor.detach().to_dense().cpu().flatten()
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return tuple(distributed.gather_objects(digest.hexdigest()))
