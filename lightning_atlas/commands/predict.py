"""`lightning-atlas predict`: a checkpoint's outputs for a data set, in one `.npz` file."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.callbacks.prediction_writer import write_predictions
from lightning_atlas.contracts import LabelledData, inputs_of
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.sampling import Batches
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.frozen_model import held_still
from lightning_atlas.evaluation.shift.far_inputs import FarInputs
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis, basis_file
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.runs.restoring import matching_basis, restore_data, restore_model
from lightning_atlas.storage import load_tensors


def predict(
    trainer: Trainer,
    model: LightningModule,
    datamodule: LightningDataModule,
    ckpt_path: str | None,
    output: Path,
) -> Path:
    """Load the checkpoint into `model` and `datamodule`, and write `output`.

    The trainer gives the device and the precision. One process does all the work, so no others
    are started, and any that a launcher started return at once.
    """
    if ckpt_path is None:
        raise InputError(
            "predict needs trained weights. Add --ckpt_path RUN/checkpoints/last.ckpt."
        )
    if output.suffix != ".npz" or output.is_dir():
        raise InputError(f"--output must name a .npz file, not {output}.")
    source = getattr(datamodule, "path", None)
    if source is not None and Path(source).resolve() == output.resolve():
        raise InputError(
            f"{output} is the input, and would be overwritten. Choose another --output."
        )
    if not trainer.is_global_zero:
        return output

    checkpoint = load_tensors(ckpt_path, mmap=True)
    trainer.accelerator.setup_device(trainer.strategy.root_device)  # type: ignore[union-attr]
    restore_model(model, checkpoint, trainer, ckpt_path, "Leave out --config to use the run's own.")
    _set_up_data(datamodule, checkpoint, ckpt_path)
    batches = _batches(datamodule)
    if isinstance(model, PairMethod) and isinstance(batches, Sequence) and batches:
        model.check_fits(tuple(batches[0][0].shape[1:]))
    basis = _saved_basis(trainer, model, Path(ckpt_path))
    with held_still(model, trainer, datamodule) as subject:
        write_predictions(subject, batches, output, basis, FarInputs(Path(ckpt_path), model, basis))
    return output


def _set_up_data(datamodule: LightningDataModule, checkpoint: dict[str, Any], source: str) -> None:
    is_restored = restore_data(datamodule, checkpoint)
    datamodule.prepare_data()
    datamodule.setup("predict" if hasattr(datamodule, "prediction_batches") else "test")
    if not is_restored and datamodule.state_dict():
        message = (
            f"{source} was not trained with a {type(datamodule).__name__}, so what that fits, such "
            "as its scaling, comes from this data. Check that it matches the training data's."
        )
        warnings.warn(message, AtlasWarning, stacklevel=2)


def _batches(datamodule: Any) -> Iterable[Any]:
    """The DataModule's named inputs, or else the inputs of its test split."""
    if hasattr(datamodule, "prediction_batches"):
        return datamodule.prediction_batches()
    if isinstance(datamodule, LabelledData) and datamodule.label_variables():
        batches: Any = datamodule.labelled_batches("test")
    elif isinstance(datamodule, PairDataModule):
        batches = datamodule.pair_batches("test", len(datamodule.pair_source("test")))
    else:
        batches = datamodule.test_dataloader()
    if isinstance(batches, Sequence):  # Keep the length, from which the disk space is estimated.
        return Batches(len(batches), 1, lambda index, _: (inputs_of(batches[index]),))
    return ((inputs_of(batch),) for batch in batches)


def _saved_basis(trainer: Trainer, model: LightningModule, ckpt_path: Path) -> Eigenbasis | None:
    """The first KernelPCA's basis from the checkpoint's run, if it belongs to these weights."""
    callbacks = getattr(trainer, "callbacks", [])
    names = [callback.name for callback in callbacks if isinstance(callback, KernelPCA)]
    path = ckpt_path.absolute().parent.parent / basis_file(names[0] if names else "spectrum")
    if not names and not path.exists():
        return None
    return matching_basis(path, model, "No eigenfunctions are written.")
