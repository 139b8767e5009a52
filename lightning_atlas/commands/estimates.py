"""Lower bounds on a run's memory and disk, so that a job which fits is never refused."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lightning_atlas.callbacks import KernelPCA, LinearProbe
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.limits import (
    require_disk,
    require_memory,
    require_room,
    require_room_for_probe,
)
from lightning_atlas.methods.base import PairMethod

BYTES_PER_PROCESS = 400e6
"""Python with torch and Lightning."""


def require_room_to_measure(
    callbacks: Iterable[Callback], model: PairMethod, outline: Outline
) -> None:
    for callback in callbacks:
        if (
            isinstance(callback, LinearProbe)
            and outline.probe_samples
            and callback.protocols_by_name
        ):
            with torch.no_grad():
                width = model.eval()(_inputs(outline, 2, "cpu")).shape[1]
            whiten = any(protocol.whiten for protocol in callback.protocols_by_name.values())
            require_room_for_probe(outline.probe_samples, width, whiten)
        # Without random views, the data set's size already limits the number of pairs.
        if isinstance(callback, KernelPCA) and outline.random_views:
            # Both views in float64: the model's, its control's, and a copy to join them.
            require_memory(
                48 * callback.num_held_out_pairs * callback.num_components,
                f"KernelPCA with num_held_out_pairs={callback.num_held_out_pairs}",
                "Lower it.",
            )


def require_room_to_train(
    trainer: Trainer, model: PairMethod, outline: Outline, batch_size: int
) -> None:
    """Check the disk and the memory. This discards the weights of `model`, so pass a copy."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    if trainer.checkpoint_callbacks:
        # A checkpoint holds Adam's two moments, and the old one stays until the new is written.
        root = Path(trainer.default_root_dir)
        cure = "Free some space, or choose another trainer.default_root_dir."
        require_disk(2 * (weights + 2 * trained), root, "Saving checkpoints", cure)

    activations = activation_bytes(model, outline, batch_size)
    activations //= 2 if "16" in trainer.precision else 1
    needed = weights + 3 * trained + activations
    job = f"Training {type(model).__name__} with data.batch_size={batch_size}"
    cure = "Lower it." if activations > needed / 2 else "Use a smaller model."
    device, processes = trainer.strategy.root_device, trainer.num_devices
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
        require_room(needed, room, "of GPU memory", job, cure)
    elif device.type == "cpu":
        if processes > 1:
            job, cure = f"{job} and trainer.devices={processes}", "Lower one of them."
        require_memory(processes * (BYTES_PER_PROCESS + needed), job, cure)


def activation_bytes(model: PairMethod, outline: Outline, batch_size: int) -> int:
    """The bytes that one step saves for its backward pass. It moves `model` to the meta device.

    Tensors there have shapes and no values, so any batch takes no time and no memory. A model
    that cannot run there gets 0.
    """
    kept: set[torch.UntypedStorage] = set()

    def keep(tensor: Tensor) -> Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    with suppress(Exception), saved_tensors_hooks(keep, lambda tensor: tensor):
        model.to("meta").train()
        model.loss_terms(*_inputs(outline, 2 * batch_size, "meta").chunk(2))
    kept -= {weight.untyped_storage() for weight in model.parameters()}
    return sum(storage.nbytes() for storage in kept)


def _inputs(outline: Outline, count: int, device: str) -> Tensor:
    return torch.zeros(count, *outline.input_shape, dtype=outline.dtype, device=device)
