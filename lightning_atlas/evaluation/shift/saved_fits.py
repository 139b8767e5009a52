"""Which saved probe or basis belongs to a model, and when a file may be replaced."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Trainer

from lightning_atlas import distributed
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.fingerprints import has_weights, parameter_norms
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.measurement import Measurement
from lightning_atlas.randomness import run_seed
from lightning_atlas.reporting.provenance import UNKNOWN_DATA, other_data
from lightning_atlas.storage import check_format, load_tensors, save_tensors

Content = dict[str, Any]

_CURE = "The DistributionShift callback can fit one on the training data, and score it here."


class _Plan(NamedTuple):
    source: Path | None = None
    """The folder whose file was fitted with these weights, on other data."""
    doubt: str | None = None
    """Why there is no such folder, although the data is other data."""
    keeps_file: bool = False
    """Whether the file in our own folder must stay as it is."""
    is_of_training: bool = False
    """Whether what is saved now is the training run's, and so the one to keep and compare with."""


class SavedFit:
    """One file of a run's folder, such as a probe, with the control's under `untrained/`.

    Besides its content, the file records the weights and the data that it was fitted to. Every
    process makes the same calls, and only the first touches files.

    Args:
        callback: Its folder is written to, and it gets the notes and warnings.
        file: The path within a run's folder.
        newest_format: The latest format of the content that can be read.
        kind: What messages call it, such as "probe".
    """

    def __init__(self, callback: Measurement, file: str, newest_format: int, kind: str) -> None:
        self.callback, self.file, self.kind = callback, file, kind
        self.newest_format = newest_format
        self._training_folder: Path | None = None
        self._plan = _Plan()

    def exchange(self, subject: Subject, data: str, content: Content) -> Content | None:
        """Save what was just fitted. If that was on other data, return what training saved.

        Call it for the model first, and then for its control. `data` is the data's fingerprint.
        """
        folder, earlier = self.callback.folder, None
        is_fit = subject.trainer.state.fn == "fit"
        if folder is not None:
            if is_fit:
                self._training_folder, self._plan = folder, _Plan(is_of_training=True)
            elif not subject.is_control:
                try:
                    self._plan = self._make_plan(subject, data, folder)
                except InputError as error:  # The refitted scores stand without the file.
                    self._plan = _Plan(None, str(error), (folder / self.file).exists())
            if self._plan.source is not None:
                earlier = self._read(self._plan.source, subject)
            if not self._plan.keeps_file:
                stamp = {
                    "parameter_norms": parameter_norms(subject.module),
                    "data": data,
                    "seed": run_seed(),
                    "is_of_training": self._plan.is_of_training,
                }
                save_tensors(content | stamp, self._path(folder, subject))
        if is_fit:
            return None
        self._plan, earlier = distributed.first_value((self._plan, earlier))
        if not subject.is_control:
            self._explain()
        return earlier

    def _make_plan(self, subject: Subject, data: str, folder: Path) -> _Plan:
        trainer, recorded_as_other = subject.trainer, _recorded_as_other(subject.trainer)
        run = self._folder_of_checkpoint(trainer)

        def of_training(place: Path) -> Content | None:
            stored = self._load(place, subject)
            is_of_run = run is not None and place.resolve() == run.resolve()
            return stored if stored and (is_of_run or stored.get("is_of_training", True)) else None

        def is_other(stored: Content) -> bool:
            if stored.get("data") == data:
                return False
            # Another seed draws other samples of the same data, and older files record no data.
            return stored.get("seed") == run_seed() or recorded_as_other is not False

        home, ours = run or self._training_folder or folder, of_training(folder)
        saved = ours if home == folder else of_training(home)
        has_just_trained = trainer.global_step > 0 and not (trainer.ckpt_path or recorded_as_other)
        plan = _Plan(
            # Scoring the best checkpoint on the training data does replace the last one's file.
            keeps_file=ours is not None and (_fits(ours, subject) or is_other(ours)),
            is_of_training=ours is not None or has_just_trained,
        )
        if saved is None and recorded_as_other:
            cause = f"The training run saved no {self.kind}, or its checkpoint has left its folder."
            return plan._replace(doubt=f"{cause} {_CURE}")
        if saved is None or not is_other(saved):
            return plan
        if not _fits(saved, subject):
            return plan._replace(doubt=f"The one in {home} is of other weights. {_CURE}")
        return plan._replace(source=home)

    def _folder_of_checkpoint(self, trainer: Trainer) -> Path | None:
        if not trainer.ckpt_path:
            return None
        folder = Path(trainer.ckpt_path).absolute().parent.parent
        return folder if any((folder / f).exists() for f in (self.file, "config.yaml")) else None

    def _explain(self) -> None:
        if self._plan.source is not None:
            self.callback.findings.notes.append(
                f"The transfer/ scores of a {self.kind} are of the one saved in "
                f"{self._plan.source}, from other data. The plain scores are of a refitted one."
            )
        elif self._plan.doubt is not None:
            self.callback.warn(
                f"The {self.kind} was refitted on this data, and has no transfer/ score to show "
                f"how the training run's would do. {self._plan.doubt}"
            )

    def _path(self, folder: Path, subject: Subject) -> Path:
        return folder / "untrained" / self.file if subject.is_control else folder / self.file

    def _load(self, folder: Path, subject: Subject) -> Content | None:
        if not (path := self._path(folder, subject)).is_file():
            return None
        content = load_tensors(path)
        check_format(content.get("format"), self.newest_format, path)
        if "parameter_norms" not in content:
            raise InputError(f"{path} is not what a run saves under that name. Remove it.")
        return content

    def _read(self, folder: Path, subject: Subject) -> Content | None:
        with suppress(InputError):  # Only a control's file can be damaged by now.
            if (content := self._load(folder, subject)) and _fits(content, subject):
                return content
        return None


def _fits(content: Content, subject: Subject) -> bool:
    return has_weights(subject.module, content["parameter_norms"])


def _recorded_as_other(trainer: Trainer) -> bool | None:
    """Whether the run's record says that training ended on other data. None if it cannot tell."""
    for callback in getattr(trainer, "callbacks", []):
        record: Any = getattr(callback, "record", None)
        stages = getattr(record, "training", {}).get("stages")
        if stages and stages[-1]["data"] != UNKNOWN_DATA:
            if other_data(stages[-1], record.scored_on):
                return True
            return False if record.commands else None  # From Python, arrays have no name.
    return None
