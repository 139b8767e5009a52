"""`load_run`: from a run's folder to its model, its preprocessing and its basis.

A folder may come from anyone. Only this package's methods and DataModules are built from it, since
a file that could name any class could run any code.
"""

import inspect
import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from torch import nn

from lightning_atlas.contracts import CHECKPOINT_FORMAT, CHECKPOINT_KEY
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.shift.far_inputs import FarInputs
from lightning_atlas.evaluation.spectrum.eigenbasis import basis_file
from lightning_atlas.evaluation.unscaled import TrainingUnits
from lightning_atlas.randomness import seeded
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.walker import walk
from lightning_atlas.reporting.summary import SUMMARY_NAME, read_summary
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT
from lightning_atlas.runs.restoring import matching_basis, restore_data, restore_model
from lightning_atlas.runs.resume import RUN_FORMAT, RUN_KEY
from lightning_atlas.runs.saved_run import SavedRun, quiet_trainer
from lightning_atlas.storage import check_format, load_tensors

_MODEL_CURE = "Build the module as you did for training, and pass it as `model=`."
_DATA_CURE = "Build the DataModule as you did for training, and pass it to load_run as `data=`."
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
) -> SavedRun:
    """Open a run, to apply it to raw data. See docs/reference/reuse.md.

    Args:
        folder: The folder of a command's run, or the log folder of a Trainer with `RunReport`.
        model: Your own module, if the run trained one. The weights are loaded into it.
        encoder: Your own encoder, if one of our methods was given one.
        data: Your own DataModule, if the run used one. Its saved state is loaded into it.
        checkpoint: The weights to load. None is `checkpoints/last.ckpt`, or the only file there.
        device: Where to compute.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Name a run's folder, such as runs/NAME.")
    if model is not None and encoder is not None:
        raise InputError("Pass `model=` or `encoder=`, not both: a model has its encoder already.")
    config = load_config(folder / "config.yaml") if (folder / "config.yaml").is_file() else {}
    summary = read_summary(folder) if (folder / SUMMARY_NAME).is_file() else {}
    path = _find_checkpoint(folder, config) if checkpoint is None else Path(checkpoint).expanduser()
    content = load_tensors(path)
    if record := content.get(RUN_KEY, {}):
        check_format(record.get("format"), RUN_FORMAT, path)
    config = config or record.get("settings", {})
    precision = _entry(config, "trainer", "precision") or _entry(summary, "hardware", "precision")

    with seeded(0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* again to train on", AtlasWarning)
        trainer = quiet_trainer(torch.device(device), precision)
        model = _rebuilt_model(content, encoder, path) if model is None else model
        restore_model(model, content, trainer, path, _MODEL_CURE)
        prepares = _rebuilt_data(config, record, path) if data is None else data
        restore_data(prepares, content)

    scored_step, step = _entry(summary, "budget", "steps"), content.get("global_step")
    if None not in (scored_step, step) and scored_step != step:
        message = (
            f"The metrics of {folder} are of step {scored_step}, and {path} is of step {step}. "
            "Pass the scored weights as `checkpoint=`, or run `test` on these."
        )
        warnings.warn(message, AtlasWarning, stacklevel=2)
    basis_path = _find_basis(folder, config)
    basis = matching_basis(basis_path, model, "The run gets no basis.") if basis_path else None
    metrics, units = summary.get("metrics", {}), TrainingUnits.in_checkpoint(content)
    far = FarInputs(path, model, basis)
    return SavedRun(folder, model.eval(), basis, metrics, prepares, precision, units, far)


def _find_checkpoint(folder: Path, config: Mapping[str, Any]) -> Path:
    if (folder / LAST_CHECKPOINT).is_file():
        return folder / LAST_CHECKPOINT
    found = sorted((folder / LAST_CHECKPOINT.parent).glob("[!.]*.ckpt"))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"{folder} has several checkpoints: {names}. Pass one as `checkpoint=`.")
    if found:
        return found[0]
    if scored := config.get("ckpt_path"):  # `test` and `validate` keep no copy of the weights.
        if Path(str(scored)).is_file():
            return Path(scored)
        raise InputError(f"{folder} scored {scored}, which is not there. Pass it as `checkpoint=`.")
    inner = sorted(folder.glob(f"*/{LAST_CHECKPOINT.parent}"))
    cure = "Name a run's folder, or pass weights that were saved elsewhere as `checkpoint=`."
    if inner:
        cure = f"Name one of the runs in it, such as {inner[-1].parent}."
    raise InputError(f"{folder} has no checkpoint. {cure}")


def _find_basis(folder: Path, config: Mapping[str, Any]) -> Path | None:
    """The first KernelPCA's file. A run from Python does not say which that is."""
    names = [
        str(_entry(callback.value, "init_args", "name"))
        for callback in walk(_entry(config, "trainer", "callbacks"))
        if str(_entry(callback.value, "class_path")).endswith(".KernelPCA")
    ]
    paths = [folder / basis_file(name) for name in (*names[:1], "spectrum")]
    named = list(folder.glob(basis_file("*")))
    return next(filter(Path.is_file, paths + named * (len(named) == 1)), None)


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


def _rebuilt_data(config: Mapping[str, Any], record: Mapping[str, Any], path: Path) -> Any:
    """The DataModule, or None for plain loaders. An error is kept until raw data needs it."""
    described = config.get("data") or _entry(record, "scored_on", "data_module")
    if not described and _entry(record, "scored_on", "data") == "DataLoader":
        return None
    described = described or _data_of_older_python_run(record)
    class_path, arguments = _entry(described, "class_path"), _entry(described, "init_args")
    kind = _our_class(class_path, "data", LightningDataModule)
    if kind is None or not isinstance(arguments, dict):
        problem = f"{class_path} is not rebuilt from a file"
        if class_path is None:
            problem = f"{path} does not record how its inputs were prepared"
        return InputError(f"{problem}. {_DATA_CURE}")
    arguments = {name: value for name, value in arguments.items() if name not in _READ_WHEN_BUILT}
    if arguments.get("seed") is None and "seed" in inspect.signature(kind).parameters:
        seed = config.get("seed_everything")
        arguments["seed"] = seed if type(seed) is int else 0
    try:
        return _built(kind, arguments, _DATA_CURE)
    except InputError as error:
        return error


def _data_of_older_python_run(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """It kept only numbers readable. Of the other settings, one changed how inputs are prepared."""
    observed, given = _entry(record, "observed", "data"), _entry(record, "scored_on", "arguments")
    if not observed or not given or "data.intensity_range" in given:
        return None
    arguments = {k: v for k, v in observed.items() if f"data.{k}" in given or k == "seed"}
    return {"class_path": observed["class_path"], "init_args": arguments}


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


def _entry(settings: Any, *keys: str) -> Any:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings
