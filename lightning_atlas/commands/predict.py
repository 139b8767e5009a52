"""`lightning-atlas predict`: a checkpoint's outputs for a data set, in one `.npz` file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import LightningModule

from lightning_atlas.callbacks import KernelPCA
from lightning_atlas.commands.prediction_writer import write_predictions
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import LabelledData, inputs_of
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.errors import InputError, warn
from lightning_atlas.evaluation.eigenbasis import basis_file
from lightning_atlas.evaluation.subject import held_still
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.runs.far_inputs import FarInputs
from lightning_atlas.runs.restoring import matching_basis, restore_data, restore_model
from lightning_atlas.storage import load_tensors, run_folder_of


def predict(
    trainer: Any, model: LightningModule, data: Any, ckpt_path: str | None, output: str | None
) -> None:
    """One process does all the work, on the Trainer's device and at its precision."""
    path = Path(output or "predictions.npz").expanduser()
    if ckpt_path is None:
        raise InputError("predict needs weights. Add --ckpt_path RUN/checkpoints/last.ckpt.")
    if path.suffix != ".npz" or path.is_dir():
        raise InputError(f"--output must name a .npz file, not {path}.")
    if not trainer.is_global_zero:
        return
    is_input = path.resolve() == Path(getattr(data, "path", None) or "").resolve()
    if is_input or (path.exists() and output is None):
        raise InputError(f"{path} would be overwritten. Name the file to write with --output.")

    checkpoint = load_tensors(ckpt_path, mmap=True)
    trainer.accelerator.setup_device(trainer.strategy.root_device)
    restore_model(model, checkpoint, trainer, ckpt_path, "Leave out --config to use the run's own.")
    is_restored = restore_data(data, checkpoint)
    data.prepare_data()
    data.setup("predict" if hasattr(data, "prediction_batches") else "test")
    if not is_restored and isinstance(data, SourceDataModule) and data.centres_inputs:
        raise InputError(
            f"The model was not trained with a {type(data).__name__}, so its scaling is unknown. "
            "Use the DataModule of training, or give prepared inputs to `load_run` in Python."
        )
    if isinstance(model, PairMethod) and (first := next(iter(_batches(data)), None)):
        model.check_fits(tuple(first[0].shape[1:]))
    names = [callback.name for callback in callbacks_of(trainer, KernelPCA)]
    saved = run_folder_of(ckpt_path) / basis_file(next(iter(names), "spectrum"))
    has_basis = names or saved.exists()
    basis = matching_basis(saved, model, "No eigenfunctions are written.") if has_basis else None
    far = FarInputs(Path(ckpt_path))
    with held_still(model, trainer, data) as subject:
        write_predictions(subject, _batches(data), path, basis, far.see)
    for doubt in far.doubts():
        warn(model, doubt)
    print(f"Wrote {path}")


def _batches(data: Any) -> Iterable[Any]:
    """The DataModule's named inputs, or else the inputs of its test split."""
    if hasattr(data, "prediction_batches"):
        return data.prediction_batches()
    is_labelled = isinstance(data, LabelledData) and data.label_variables()
    batches = data.labelled_batches("test") if is_labelled else data.test_dataloader()
    return ((inputs_of(batch),) for batch in batches)
