"""A trial set-up on stand-in data, so that bad settings fail before real data is collected."""

import copy
import warnings

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.commands.estimates import require_room_to_measure, require_room_to_train
from lightning_atlas.contracts import GridData, require_global_batch
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.shape_and_size import HasOutline, Outline, StandIn
from lightning_atlas.errors import InputError
from lightning_atlas.methods import Pretrained
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.randomness import seeded


def rehearse(trainer: Trainer, model: object, data: object, trains: bool) -> None:
    """Set up copies of the model and the callbacks, so that the real run is not affected."""
    # Skip the trial for user-defined modules: it could have side effects.
    if not (isinstance(model, PairMethod) and isinstance(data, PairDataModule)):
        return
    if isinstance(model, Pretrained):  # The trial is a `fit`, which a frozen model refuses.
        return
    # Skip it for a subclass that only inherits its outline, which may not describe its data.
    if not (isinstance(data, HasOutline) and "outline" in vars(type(data))):
        return
    outline = data.outline()
    if trains:
        _check_batch(trainer, data.batch_size, outline)
    callbacks = getattr(trainer, "callbacks", [])
    with seeded(0), warnings.catch_warnings(action="ignore"):  # The real run will warn.
        twin = copy.deepcopy(model)
        measurements = copy.deepcopy(list(filter(_is_our_measurement, callbacks)))
        # Grid data is free to make, and KernelPCA's exact solver needs the real grid.
        stand_in = data if isinstance(data, GridData) else StandIn(outline, data.symmetric_pairs)
        _trainer_of_no_steps(trainer, measurements).fit(twin, datamodule=stand_in)
        require_room_to_measure(measurements, twin, outline)
        if trains:
            require_room_to_train(trainer, twin, outline, data.batch_size)


def _is_our_measurement(callback: object) -> bool:
    is_ours = type(callback).__module__.startswith("lightning_atlas.")
    return is_ours and isinstance(callback, Measurement)


def _trainer_of_no_steps(real: Trainer, callbacks: list) -> Trainer:
    return Trainer(
        accelerator="cpu",
        devices=1,
        plugins=[LightningEnvironment()],  # Not SLURM's or torchrun's: this process acts alone.
        max_steps=0,
        limit_train_batches=0,
        callbacks=callbacks,
        gradient_clip_val=real.gradient_clip_val,
        gradient_clip_algorithm=real.gradient_clip_algorithm,
        barebones=True,
    )


def _check_batch(trainer: Trainer, batch_size: int, outline: Outline) -> None:
    global_batch = batch_size * trainer.num_devices * trainer.num_nodes
    require_global_batch(global_batch, outline.training_items, "train")
    interval, batches = trainer.val_check_interval, outline.training_items // global_batch
    within_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches != 0
    if within_epoch and isinstance(interval, int) and interval > batches:
        raise InputError(
            f"trainer.val_check_interval is {interval}, and an epoch has at most {batches} steps. "
            "Lower it, or set trainer.check_val_every_n_epoch to null."
        )
