"""`load_run`: from a run's folder to its model, its preprocessing and its basis.

A folder may come from anyone. Only this package's methods and DataModules are built from it, since
a file that could name any class could run any code.
"""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn

from lightning_atlas.contracts import CHECKPOINT_FORMAT, CHECKPOINT_KEY
from lightning_atlas.copies import copy_of
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.control import make_control
from lightning_atlas.evaluation.digests import digest_of, weights_digest
from lightning_atlas.evaluation.eigenbasis import Eigenbasis, basis_file
from lightning_atlas.randomness import seeded
from lightning_atlas.results import CONTROL, Result
from lightning_atlas.runs import restoring
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT
from lightning_atlas.runs.far_inputs import FarInputs
from lightning_atlas.runs.provenance import PLAIN_LOADERS, RELEASE
from lightning_atlas.runs.record import SUMMARY_NAME, RunRecord
from lightning_atlas.runs.record_files import load_record, record_in
from lightning_atlas.runs.saved_run import RawModel, SavedRun
from lightning_atlas.starts import load_start, start_of, written_start
from lightning_atlas.storage import check_format, load_tensors, run_folder_of

_MODEL_CURE = "Build the module as you did for training, and pass it as `model=`."
_DATA_CURE = "Build the DataModule as you did for training, and pass it to load_run as `data=`."
_REPLACED = "Another run may have replaced it, and have its results in a subfolder such as fit_2"
_READ_WHEN_BUILT = ("layout",)
"""Training files that a constructor would open, and that raw inputs don't need."""


def load_run(
    folder: str | Path,
    *,
    model: LightningModule | None = None,
    encoder: nn.Module | None = None,
    data: LightningDataModule | None = None,
    checkpoint: str | Path | None = None,
    device: str | torch.device = "cpu",
    untrained: bool = False,
) -> SavedRun:
    """Open a run, to apply it to raw data. See docs/reference/reuse.md.

    Args:
        folder: The folder of a command's run, or the log folder of a Trainer with `RunReport`.
        model: Your own module, if the run trained one. The weights are loaded into it, and the run
            keeps a copy.
        encoder: Your own encoder, if one of our methods was given one.
        data: Your own DataModule, if the run used one. Its saved state is loaded into it.
        checkpoint: The weights to load. None is the file that the run scored or kept.
        device: Where to compute.
        untrained: Open the run's control and its basis, to stand beside scores of your own.
    """
    folder = Path(folder).expanduser()
    if model is not None and encoder is not None:
        raise InputError("Pass `model=` or `encoder=`, not both: a model has its encoder already.")
    finished = load_record(folder) if (folder / SUMMARY_NAME).is_file() else RunRecord()
    path = Path(checkpoint or _find_checkpoint(folder, finished)).expanduser()
    content = load_tensors(path)
    saved = record_in(content, path)
    record, hardware = saved if saved.config else finished, finished.hardware | saved.hardware
    precision = hardware.get("precision", record.config.get("trainer", {}).get("precision"))
    if "fast_path" in hardware:  # Only its training steps had a lower precision.
        precision = "32-true"

    with seeded(0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* again to train on", AtlasWarning)
        is_shared = model is not None or encoder is not None
        model = _rebuilt_model(content, encoder, path) if model is None else model
        trainer = restoring.quiet_trainer(torch.device(device), precision)
        restoring.restore_model(model, content, trainer, path, _MODEL_CURE)
        is_recast = finished.hardware.get("precision") != hardware.get("precision")
        is_replaced = not is_recast and _holds_other_weights(content, model, finished)
        if untrained:
            load_start(model, content)
            if not start_of(model):  # A checkpoint of weights only has none.
                places = folder, folder.parent, run_folder_of(path)
                load_start(model, written_start(weights_digest(model), places))
            model = cast(LightningModule, make_control(model)[0]).to(device)
        elif is_shared:  # The caller may load the next run into the same module.
            with suppress(InputError):
                model = copy_of(model)
        prepares = _rebuilt_data(record, path) if data is None else data
        restoring.restore_data(prepares, content)

    metrics, scored_step, step = finished.metrics, finished.budget.steps, saved.budget.steps
    is_other_step = None not in (scored_step, step) and scored_step != step
    if is_other_step or is_replaced:
        cause = f"They are of step {step}, not {scored_step}" if is_other_step else _REPLACED
        problem = f"{path} holds other weights than those that {folder} scored. {cause}."
        if not checkpoint:
            cure = "Pass the scored weights as `checkpoint=`, or this file to use it anyway."
            raise InputError(f"{problem} {cure}")
        warnings.warn(f"The run gets no metrics. {problem}", AtlasWarning, stacklevel=2)
        metrics = {}
    raw_model = RawModel(model, prepares, precision, FarInputs(path)).eval()
    # A folder of scores on other data holds a refit, and the run's own basis is with its weights.
    of_basis = finished.measurements.get("KernelPCA", Result()).scores.values()
    is_other = finished.ended_on_other_data or any(score.origin for score in of_basis)
    basis_folder = run_folder_of(path) if is_other else folder
    basis_folder = basis_folder / CONTROL if untrained else basis_folder
    basis_path = _find_basis(basis_folder, finished if finished.config else saved)
    basis = basis_path and restoring.matching_basis(basis_path, model, "The run gets no basis.")
    raw_basis = Eigenbasis(raw_model, basis.spectrum, basis.features).eval() if basis else None
    return SavedRun(folder, raw_model, raw_basis, metrics)


def _find_checkpoint(folder: Path, record: RunRecord) -> Path:
    """The record's may be anywhere: a logger can choose its place, and `test` keeps no copy."""
    last = folder / LAST_CHECKPOINT
    if last.is_file() and (record.commands or not record.checkpoint):
        return last
    found = [folder / record.checkpoint] if record.checkpoint else [*last.parent.glob("[!.]*.ckpt")]
    if len(found) != 1 or not found[0].is_file():
        raise InputError(
            f"Cannot find the checkpoint of {folder} at {' or '.join(map(str, found or [last]))}. "
            "Name one run's folder, such as runs/NAME, or pass the file as `checkpoint=`."
        )
    return found[0]


def _holds_other_weights(content: Mapping[str, Any], model: nn.Module, record: RunRecord) -> bool:
    """False where unknown: a file may leave tensors out, and old digests are of another kind."""
    named = (*model.named_parameters(), *model.named_buffers())
    stored = [content["state_dict"].get(name) for name, _ in named]
    if not record.weights or RELEASE in record.scored_on.settings or any(t is None for t in stored):
        return False
    return not digest_of(stored).startswith(record.weights)


def _find_basis(folder: Path, record: RunRecord) -> Path | None:
    name = record.scored_on.settings.get("trainer.callbacks.KernelPCA.name", "spectrum")
    found = list(folder.glob(f"*{basis_file('spectrum')}"))
    if len(found) == 1:
        return found[0]
    return folder / basis_file(name) if folder / basis_file(name) in found else None


def _rebuilt_model(content: Mapping[str, Any], encoder: nn.Module | None, path: Path) -> Any:
    if record := content.get(CHECKPOINT_KEY, {}):
        check_format(record.get("format"), CHECKPOINT_FORMAT, path)
    kind = _our_class(record.get("class_path"), "methods", LightningModule)
    if kind is None:
        name = record.get("class_path", "a module of your own")
        raise InputError(f"{path} holds {name}, which is not rebuilt from a file. {_MODEL_CURE}")
    own_encoder = {} if encoder is None else {"encoder": encoder}
    if "encoder" in record.get("not_stored", ()) and encoder is None:
        raise InputError(
            f"{path} was trained with your own encoder, which is not rebuilt from a file. Build it "
            "as you did for training, and pass it as `encoder=`."
        )
    return _built(kind, dict(content.get("hyper_parameters", {})) | own_encoder, _MODEL_CURE)


def _rebuilt_data(record: RunRecord, path: Path) -> Any:
    """The DataModule, or None for plain loaders. An error is kept until raw data needs it."""
    if (record.training.stages or [record.scored_on])[-1].data == PLAIN_LOADERS:
        return None
    described = record.config.get("data") or {}
    class_path, arguments = described.get("class_path"), described.get("init_args")
    kind = _our_class(class_path, "data", LightningDataModule)
    if kind is None or not isinstance(arguments, dict):
        return InputError(f"{class_path or 'The data'} is not rebuilt from {path}. {_DATA_CURE}")
    arguments = {name: value for name, value in arguments.items() if name not in _READ_WHEN_BUILT}
    if arguments.get("seed") is None and "seed" in inspect.signature(kind).parameters:
        arguments["seed"] = record.seed or 0
    try:
        return _built(kind, arguments, _DATA_CURE)
    except InputError as error:
        return error


def _our_class(class_path: object, package: str, base: type) -> type | None:
    module, _, name = str(class_path).rpartition(".")
    if not f"{module}.".startswith(f"lightning_atlas.{package}."):
        return None
    try:
        kind = getattr(import_module(module), name)
    except (ImportError, AttributeError):
        return None
    return kind if isinstance(kind, type) and issubclass(kind, base) else None


def _built(kind: type, arguments: Mapping[str, Any], cure: str) -> Any:
    try:
        return kind(**arguments)
    except TypeError as error:
        raise InputError(
            f"The run's settings do not fit {kind.__name__} ({error}). {cure}"
        ) from error
