"""Every collective in the package. Each function is the identity in a single process."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

T = TypeVar("T")

# Kept open, since other processes may still be reading. The process group shares their port.
_early_stores: list[Any] = []


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _for_collective(tensor: Tensor) -> Tensor:
    """A contiguous copy on the device that the backend needs: NCCL rejects CPU tensors."""
    device = _collective_device(tensor)
    return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)


def _collective_device(tensor: Tensor) -> torch.device:
    # Lightning makes the strategy's device the current one before it starts the process group.
    return torch.device("cuda") if "nccl" in dist.get_backend() else tensor.device


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def sum_across(tensor: Tensor) -> Tensor:
    """The sum over processes, without a gradient."""
    if not _is_distributed():
        return tensor.detach()
    total = _for_collective(tensor)
    dist.all_reduce(total)
    return total.to(tensor.device)


def mean_across(tensor: Tensor) -> Tensor:
    """The mean over processes, without a gradient."""
    return sum_across(tensor) / world_size() if _is_distributed() else tensor.detach()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        local = _for_collective(tensor)
        parts = [torch.empty_like(local) for _ in range(world_size())]
        dist.all_gather(parts, local)
        return torch.cat(parts).to(tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Our rows appear in every process's loss, so their gradient is the sum over processes.
        parts = list(_for_collective(gradient).chunk(world_size()))
        total = torch.empty_like(parts[0])
        dist.reduce_scatter(total, parts)
        return total.to(gradient.device)


def gather(tensor: Tensor) -> Tensor:
    """Every process's rows in rank order, with gradients. All must hold equally many.

    DDP then gives the gradient of the global batch if each process returns either the whole
    global loss, or the mean loss of its own rows.
    """
    return _Gather.apply(tensor) if _is_distributed() else tensor


def first_row(batch_size: int) -> int:
    """Where this process's rows start in a gathered batch."""
    return rank() * batch_size


def gather_objects(value: T) -> list[T]:
    """Every process's small Python value, in rank order."""
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def first_value(value: T) -> T:
    """The first process's small Python value."""
    return gather_objects(value)[0]


def first_tensor(tensor: Tensor) -> Tensor:
    """The first process's tensor, without a gradient. All must have the same shape."""
    if not _is_distributed():
        return tensor.detach()
    first = _for_collective(tensor)
    dist.broadcast(first, 0)
    return first.to(tensor.device)


def first_text_before_start(text: str, index: int, count: int) -> str:
    """The text of the first of `count` processes, before Lightning has made their process group.

    They meet where that group will, at `MASTER_ADDR` and `MASTER_PORT`.
    """
    if _is_distributed():
        return first_value(text)
    store, *_ = next(dist.rendezvous("env://", index, count))
    # torchrun's store outlives the processes that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    key = f"lightning_atlas/{attempt}/{len(_early_stores)}"
    _early_stores.append(store)
    if index == 0:
        store.set(key, text)
    return store.get(key).decode()


def share(batches: Iterable[T]) -> Iterator[T]:
    """This process's contiguous part of `batches`, which may be empty. Nothing is padded."""
    if world_size() == 1:
        return iter(batches)
    sized: Any = batches if sized_len(batches) is not None else list(batches)
    start, stop = (len(sized) * part // world_size() for part in (rank(), rank() + 1))
    if isinstance(sized, Sequence):
        return (sized[index] for index in range(start, stop))
    return islice(sized, start, stop)


def gather_rows(rows: Tensor | None) -> Tensor | None:
    """Undo `share`: every process's rows in rank order, however many each has.

    A process without rows passes None. The result is on the CPU, and None if no process has any.
    """
    if not _is_distributed():
        return None if rows is None else rows.cpu()
    parts = []
    layouts = gather_objects(None if rows is None else (rows.shape, rows.dtype))
    for source, layout in enumerate(layouts):
        if layout is not None:
            ours = rows is not None and source == rank()
            part = _for_collective(rows if ours else torch.empty(layout[0], dtype=layout[1]))  # type: ignore[arg-type]
            dist.broadcast(part.view(-1).view(torch.uint8), source)  # No backend takes every dtype.
            parts.append(part.cpu())
    return torch.cat(parts) if parts else None


@contextmanager
def local_group(
    meeting_file: Path, index: int, count: int, accelerator: str, timeout: timedelta
) -> Iterator[None]:
    """Be one of `count` processes of this machine: gloo for "cpu", and NCCL for "cuda"."""
    if accelerator == "cuda":
        torch.cuda.set_device(index)
    backend = "nccl" if accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, meeting_file.as_uri(), timeout, count, index)
    try:
        yield
    finally:
        dist.destroy_process_group()
