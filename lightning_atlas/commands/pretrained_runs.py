"""Preparing a command whose model is pretrained: its saved weights, and the size of its images."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jsonargparse import Namespace

from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.data.images.archive import is_archive, read_archive
from lightning_atlas.data.images.files import find_images, image_sides
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods.base.pretrained_start import SAVED_START, blueprint_in
from lightning_atlas.methods.base.view_contrast import ViewContrast, is_pretrained
from lightning_atlas.methods.pretrained import NOTHING_TO_FIT, Pretrained
from lightning_atlas.networks.pretrained.encoder import Blueprint
from lightning_atlas.networks.pretrained.files import ModelFiles
from lightning_atlas.networks.pretrained.preprocessing import Preprocessing
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.recipes.sources import sources
from lightning_atlas.storage import load_tensors

_FILES_LOOKED_AT = 200


def refuse_to_fit_frozen(settings: Namespace) -> None:
    if _is_a(settings.model, Pretrained):
        raise InputError(NOTHING_TO_FIT)


def with_saved_start(settings: Namespace) -> Namespace:
    """The settings to build objects from. The checkpoint's pretrained model needs no download."""
    takes_it = SAVED_START in inspect.signature(resolve_name(settings.model.class_path)).parameters
    if not (takes_it and (saved := _saved_start(settings))):
        return settings
    result = settings.clone()
    result.model.dict_kwargs = {**result.model.get("dict_kwargs", {}), SAVED_START: saved}
    return result


def fit_images_to_model(settings: Namespace, line: CommandLine) -> None:
    """In place, read a folder's images as a pretrained model wants, unless the user chose a way.

    They get as much detail as the model can use and the files have, so small ones stay cheap.
    """
    wanted = _pretrained_model(settings.model)
    if not (wanted and _is_a(settings.get("data"), ImageFolderDataModule)):
        return
    data, saved = settings.data.init_args, blueprint_in(_saved_start(settings))
    if not {"path", "image_size", "square"} <= set(data.keys()):  # A subclass with other arguments.
        return
    preprocessing = (saved or Blueprint.read(ModelFiles(wanted[0]), wanted[1])).preprocessing
    useful = _useful_size(data, preprocessing) or data.image_size
    chosen = {key for source in sources(line) if not source.is_shipped for key in source.settings}
    if "data.square" not in chosen:
        data.square = "crop" if preprocessing.keeps_proportions else "stretch"
    if "data.image_size" not in chosen:
        data.image_size = useful
    elif data.image_size < min(useful, *preprocessing.crop):
        message = (
            f"data.image_size shrinks the images to {data.image_size} pixels, and {wanted[0]} then "
            f"enlarges them. To keep their detail, use --data.image_size {useful}."
        )
        warnings.warn(message, AtlasWarning, stacklevel=2)


def _is_a(settings: Namespace | None, kind: type) -> bool:
    found = resolve_name(settings.class_path) if settings else None
    return isinstance(found, type) and issubclass(found, kind)


def _pretrained_model(model: Namespace) -> tuple[str, int | None] | None:
    """Its name and its `image_size`."""
    given = model.get("init_args", {})
    if _is_a(model, Pretrained) and "name" in given:
        return given.name, given.get("image_size")
    has_backbone = _is_a(model, ViewContrast) and "backbone" in given and not given.get("encoder")
    if has_backbone and is_pretrained(given.backbone):
        return given.backbone, given.get("backbone_image_size")
    return None


def _saved_start(settings: Namespace) -> dict[str, Any] | None:
    checkpoint = load_tensors(settings.ckpt_path, mmap=True) if settings.ckpt_path else {}
    return checkpoint.get("hyper_parameters", {}).get(SAVED_START)


def _useful_size(data: Namespace, preprocessing: Preprocessing) -> int:
    """The model's size, or less if the images are smaller. 0 without any."""
    enough, largest = max(preprocessing.resize), 0
    side_of = min if preprocessing.keeps_proportions else max
    for sides in _sample_of_sides(data, enough):
        largest = max(largest, side_of(sides))
        if largest >= enough:
            return enough
    return largest


def _sample_of_sides(data: Namespace, enough: int) -> Iterator[Sequence[int]]:
    """The DataModule reports missing and damaged files, so they are passed over here."""
    path = Path(data.path).expanduser()
    if is_archive(path):
        yield read_archive(path, data.get("intensity_range"), False).image(0).size
    names = find_images(path) if path.is_dir() else []
    for name in names[:: len(names) // _FILES_LOOKED_AT + 1]:
        with suppress(InputError):
            yield image_sides(path / name, enough)
