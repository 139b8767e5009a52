"""Telling whether tensors, or a model's weights, are the ones that a result was made from."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(_bytes(tensor).data)
    return digest.hexdigest()


def row_hashes(inputs: Tensor, labels: Tensor) -> np.ndarray:
    """An int64 for each row, whatever batch it is in."""
    form = sha256(f"{inputs.shape[1:]}{inputs.dtype}{labels.dtype}".encode())
    hashes = bytearray()
    if len(inputs):
        for values, label in zip(row_bytes(inputs), row_bytes(labels), strict=False):
            (digest := form.copy()).update(values)
            digest.update(label)
            hashes += digest.digest()[:8]
    return np.frombuffer(hashes, np.int64)


def row_bytes(tensor: Tensor) -> np.ndarray:
    """`[rows, bytes]`, for hashing."""
    return _bytes(tensor).reshape(len(tensor), -1)


def _bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().to_dense().cpu().flatten()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def weights_digest(module: nn.Module) -> str:
    tensors = chain(module.parameters(), module.buffers())
    return digest_of(tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))


def weight_norms(model: nn.Module) -> dict[str, Tensor]:
    """What saved files hold of a model. Unlike a digest, norms survive a cast."""
    return {"parameter_norms": _norms(model.parameters()), "buffer_norms": _norms(_buffers(model))}


def has_weights(model: nn.Module, of_parameters: Tensor, of_buffers: Tensor | None = None) -> bool:
    """Whether these are its `weight_norms`."""
    return _agree(model.parameters(), of_parameters) and (
        of_buffers is None or _agree(_buffers(model), of_buffers)
    )


def _buffers(model: nn.Module) -> Iterable[Tensor]:
    state = nn.Module.state_dict(model, keep_vars=True).values()  # An override may lack keywords.
    return (t for t in state if type(t) is Tensor and t.is_floating_point())


def _agree(tensors: Iterable[Tensor], saved: Tensor) -> bool:
    own = _norms(tensors)
    return own.shape == saved.shape and own.allclose(saved, rtol=1e-4, equal_nan=True)


def _norms(tensors: Iterable[Tensor]) -> Tensor:
    parts = (tensor.detach().to_dense().cpu().flatten().split(2**20) for tensor in tensors)
    squares = [sum(float(part.double().square().sum()) for part in own) for own in parts]
    return torch.tensor(squares, dtype=torch.float64).sqrt()
