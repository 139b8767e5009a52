"""Preparing a command whose model is pretrained: its saved weights, and the size of its images."""

import inspect
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace

from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.data.images.folder import USUAL_SIZE
from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.pretrained_start import SAVED_START, blueprint_in
from lightning_atlas.methods.base.view_contrast import ViewContrast, is_pretrained
from lightning_atlas.methods.pretrained import NOTHING_TO_FIT, Pretrained
from lightning_atlas.networks.pretrained.encoder import Blueprint
from lightning_atlas.networks.pretrained.files import ModelFiles
from lightning_atlas.recipes.command_line import Option
from lightning_atlas.storage import load_tensors


def prepare(settings: Namespace, options: list[Option], trains: bool) -> list[str]:
    """In place, read a folder's images as a pretrained model wants, unless the user chose a way.

    They get as much detail as the model can use and the files have, so small ones stay cheap.
    Returns the warnings for the run.
    """
    if trains and _is_a(settings.model, Pretrained):
        raise InputError(NOTHING_TO_FIT)
    name, size = _pretrained_model(settings.model)
    if not (name and _is_a(settings.get("data"), ImageFolderDataModule)):
        return []
    data, saved = settings.data.init_args, blueprint_in(_saved_start(settings))
    if not {"path", "image_size", "square"} <= set(data.keys()):  # A subclass with other arguments.
        return []
    wanted = (saved or Blueprint.read(ModelFiles(name), size)).preprocessing
    enough, side_of = max(wanted.resize), min if wanted.keeps_proportions else max
    largest = 0
    for sides in ImageFolderDataModule(data.path).image_sides(enough):
        if (largest := max(largest, side_of(sides))) >= enough:
            break
    useful = min(largest, enough) or data.image_size or USUAL_SIZE
    chosen = {key for option in options if not option.is_shipped for key in option.settings}
    if "data.square" not in chosen:
        data.square = "crop" if wanted.keeps_proportions else "stretch"
    if "data.image_size" not in chosen or data.image_size is None:
        data.image_size = useful
    advice = (
        f"data.image_size shrinks the images to {data.image_size} pixels, and {name} then "
        f"enlarges them. To keep their detail, use --data.image_size {useful}."
    )
    return [advice] if data.image_size < min(useful, *wanted.crop) else []


def add_saved_start(settings: Namespace) -> None:
    """In place, hand the model the checkpoint's pretrained start, so that it needs no download."""
    model = settings.model
    takes_it = SAVED_START in inspect.signature(resolve_name(model.class_path)).parameters
    if takes_it and (saved := _saved_start(settings)):
        model.dict_kwargs = {**model.get("dict_kwargs", {}), SAVED_START: saved}


def _is_a(settings: Namespace | None, kind: type) -> bool:
    found = resolve_name(settings.class_path) if settings else None
    return isinstance(found, type) and issubclass(found, kind)


def _pretrained_model(model: Namespace) -> tuple[str | None, int | None]:
    """Its name and its `image_size`."""
    given = model.get("init_args", {})
    if _is_a(model, Pretrained):
        return given.get("name"), given.get("image_size")
    has_backbone = _is_a(model, ViewContrast) and "backbone" in given and not given.get("encoder")
    if has_backbone and is_pretrained(given.backbone):
        return given.backbone, given.get("backbone_image_size")
    return None, None


def _saved_start(settings: Namespace) -> dict[str, Any] | None:
    checkpoint = load_tensors(settings.ckpt_path, mmap=True) if settings.ckpt_path else {}
    return checkpoint.get("hyper_parameters", {}).get(SAVED_START)
