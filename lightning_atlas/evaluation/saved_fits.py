"""The files of a run's probes and bases, and finding those that belong to a model.

Besides its content, a file records the weights and the data that it was fitted to. The control's
are under `untrained/`. Only the first process touches files.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.digests import has_weights, weight_norms
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.storage import check_format, load_tensors, save_tensors

Content = dict[str, Any]
_NEWEST_FORMAT = 1


class Saved(NamedTuple):
    """What a training run left."""

    contents: dict[str, Content]
    """By file, the fits of the model's present weights."""
    data: str | None
    """The digest of the training data. None if there is no file, or it is too old to say."""


def save_fits(
    contents: Mapping[str, Content], folder: Path, subject: Subject, data: str, is_of_training: bool
) -> None:
    """Once training has ended, its files give way only to other weights on the same data."""
    is_fitting = subject.trainer.state.fn == "fit"
    stamp = weight_norms(subject.module) | {"data": data}
    for file, content in contents.items():
        path = _path(folder, file, subject)
        old = None if is_fitting else _of_training(path)
        if not old or (old.get("data") == data and not _fits(old, subject)):
            save_tensors(content | stamp | {"is_of_training": is_of_training or bool(old)}, path)


def saved_fits(
    files: list[str], runs: Iterable[Path], others: Iterable[Path], subject: Subject
) -> Saved:
    """`runs` are known to be the model's. In `others`, only files of its weights count."""
    data = None
    for folder, is_run in [*((run, True) for run in runs), *((other, False) for other in others)]:
        load = _load if is_run else _of_training
        found = {file: own for file in files if (own := load(_path(folder, file, subject)))}
        fitting = {file: content for file, content in found.items() if _fits(content, subject)}
        for content in (fitting or (found if is_run else {})).values():
            data = content.get("data")
        if fitting:
            return Saved(fitting, data)
    return Saved({}, data)


def _path(folder: Path, file: str, subject: Subject) -> Path:
    return folder / "untrained" / file if subject.is_control else folder / file


def _load(path: Path) -> Content | None:
    if not path.is_file():
        return None
    content = load_tensors(path)
    check_format(content.get("format"), _NEWEST_FORMAT, path)
    if "parameter_norms" not in content:
        raise InputError(f"{path} is not what a run saves under that name. Remove it.")
    return content


def _of_training(path: Path) -> Content | None:
    content = _load(path)
    return content if content and content.get("is_of_training", True) else None


def _fits(content: Content, subject: Subject) -> bool:
    """A model whose BatchNorm statistics were adapted to other data keeps its run's fits."""
    return has_weights(subject.module, content["parameter_norms"])
