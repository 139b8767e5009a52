"""Which folder a run's results go to. Those of an earlier run are never written over."""

import json
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count, product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import yaml
from filelock import BaseFileLock, FileLock
from lightning import Callback, LightningModule, Trainer

from lightning_atlas.compat import callbacks_of
from lightning_atlas.errors import InputError, as_command, warn
from lightning_atlas.evaluation.digests import weights_digest
from lightning_atlas.runs import observed
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT
from lightning_atlas.runs.metrics_log import MetricsLog
from lightning_atlas.runs.provenance import Stage
from lightning_atlas.runs.record import REPORT_NAME, SUMMARY_NAME
from lightning_atlas.runs.resume import Origin
from lightning_atlas.storage import (
    STAMP_NAME,
    acquired,
    atomic_path,
    has_run_config,
    local_path,
    occupied,
    run_folder_of,
    save_text,
    writing,
)

_STAMP_FORMAT = 1
_TAKEN = (STAMP_NAME, SUMMARY_NAME, REPORT_NAME, "figures")
"""The last two may be the user's own: W&B's log folder is the working folder."""
_PROGRESS = {"fit": 0, "validate": 1, "test": 2}
"""A call adds to a folder only if it goes further than the calls that wrote there."""


@dataclass
class _Call:
    """One call of `fit`, `validate` or `test`."""

    log_dir: Path
    folder: Path | None = None
    needs_stamp: bool = False
    lock: BaseFileLock | None = None
    thread: int = field(default_factory=threading.get_ident)

    def claims(self, folder: Path, is_writer: bool) -> bool:
        """Whether `folder` has no results, and no other process is about to write some there."""
        if any((folder / name).exists() for name in _TAKEN):
            return False
        if self.needs_stamp and is_writer:
            self.lock = FileLock(folder / ".lock", is_singleton=True)
            with suppress(OSError):  # Writing the results reports it.
                return acquired(self.lock)
        return True


_calls: WeakKeyDictionary[Trainer, _Call] = WeakKeyDictionary()


def begin_call(trainer: Trainer) -> None:
    """Call it in `setup`, on every process, before `results_folder`."""
    threads = {own.ident for own in threading.enumerate()} - {threading.get_ident()}
    elsewhere = (other for other, call in list(_calls.items()) if call.thread in threads)
    if any(other is not trainer and not other.state.stopped for other in elsewhere):
        raise InputError(
            "Another thread is running a Trainer. Threads share one random stream, so seeds would "
            "repeat and controls could be wrong. Give each run its own process, or set n_jobs=1."
        )
    log_dir = local_path(given := str(trainer.log_dir or trainer.default_root_dir))
    if "://" in given and not given.startswith("file:") and trainer.is_global_zero:
        warn(
            trainer,
            f"Probes, figures and reports go to the local folder {log_dir.absolute()}, and not to "
            f"{given}. Copy them when the run ends.",
        )
    is_claimed = bool(callbacks_of(trainer, RunFolder))
    is_kept = _stage(trainer) in _PROGRESS and not getattr(trainer, "fast_dev_run", False)
    _calls[trainer] = _Call(log_dir, log_dir) if is_claimed else _Call(log_dir, needs_stamp=is_kept)


def results_folder(trainer: Trainer) -> Path:
    """Where this call's figures, fits and report go. Ask once its weights are loaded.

    That is the log folder, or else `test_2`, `fit_2` and so on within it: the first that has
    earlier stages of the same weights and data, or nothing.
    """
    call, stage = _calls[trainer], _stage(trainer)
    if call.folder is None:
        for folder, stamp in _stamps_of_weights(trainer):
            is_same_data = not Stage(**stamp["data"]).other_data(observed.data_stage(trainer))
            if is_same_data and stamp["progress"] < _PROGRESS.get(stage, 0):
                call.folder = folder
                return folder
        folders = (call.log_dir / f"{stage}_{n}" if n > 1 else call.log_dir for n in count(1))
        call.folder = next(f for f in folders if call.claims(f, trainer.is_global_zero))
    return call.folder


def folder_of_weights(trainer: Trainer) -> Path | None:
    """The folder with the first results of the module's weights, which a `fit` may have made."""
    return next((folder for folder, _ in _stamps_of_weights(trainer)), None)


def folders_nearby(trainer: Trainer) -> list[Path]:
    """Those that may hold the fit of the module's weights, as a logger's other versions do."""
    runs = [run_folder_of(trainer.ckpt_path)] if trainer.ckpt_path else []
    log_dir = _calls[trainer].log_dir
    return [*runs, log_dir, *[log_dir.parent] * (log_dir != local_path(trainer.default_root_dir))]


def folders_that_scored(module: LightningModule, runs: Iterable[Path]) -> list[Path]:
    """The tests of the module's weights in or beside these runs' folders. No other fit's."""
    places = dict.fromkeys(place for run in runs for place in (run, run.parent))
    weights, found = weights_digest(module)[:16].encode() if places else b"", []
    for place, name in product(places, (SUMMARY_NAME, STAMP_NAME)):
        for path in sorted(place.glob(f"*/{name}")):
            with suppress(OSError):
                is_fit = (path.parent / LAST_CHECKPOINT.parent).exists()
                if not is_fit and path.parent not in found and weights in path.read_bytes():
                    found.append(path.parent)
    return found


def end_call(trainer: Trainer) -> None:
    """Call it in `teardown`. It notes in the folder whose results are there."""
    call, stage = _calls[trainer], _stage(trainer)
    if not (call.folder and call.needs_stamp and trainer.is_global_zero):
        return
    call.needs_stamp = False
    has_validated = stage == "fit" and trainer.enable_validation
    stamp = {
        "format": _STAMP_FORMAT,
        "weights": weights_digest(trainer.lightning_module),
        "data": asdict(observed.data_stage(trainer)),
        "progress": _PROGRESS["validate" if has_validated else stage],
    }
    save_text(json.dumps(stamp), call.folder / STAMP_NAME)
    if call.lock:
        call.lock.release(force=True)
        Path(call.lock.lock_file).unlink(missing_ok=True)


def _stamps_of_weights(trainer: Trainer) -> Iterator[tuple[Path, dict[str, Any]]]:
    log_dir = _calls[trainer].log_dir
    patterns = [STAMP_NAME, *(f"{stage}_*/{STAMP_NAME}" for stage in _PROGRESS)]
    paths = [path for pattern in patterns for path in sorted(log_dir.glob(pattern))]
    weights = weights_digest(trainer.lightning_module) if paths else None
    for path in paths:
        with suppress(ValueError, LookupError):  # A damaged stamp still keeps its folder taken.
            if (stamp := json.loads(path.read_bytes()))["weights"] == weights:
                yield path.parent, stamp


def _stage(trainer: Trainer) -> str:
    return getattr(trainer.state.fn, "value", "")


# The command line gives each run a folder of its own.


def new_name(recipe: str) -> str:
    return f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def unfinished_folder(origin: Origin, root: str) -> Path | None:
    """The folder of the run that stopped at this checkpoint, unless `root` asks for another."""
    folder = origin.folder
    if not _is_last_checkpoint(origin.path, folder) or (folder / SUMMARY_NAME).exists():
        return None
    is_unchanged = root == origin.settings.get("trainer", {}).get("default_root_dir")
    is_inside = Path(root).expanduser().resolve() == folder.resolve().parent
    return folder if is_unchanged or is_inside else None


def has_settings(folder: Path, settings: dict[str, Any]) -> bool:
    with suppress(OSError, yaml.YAMLError):
        return bool(yaml.safe_load((folder / "config.yaml").read_bytes()) == settings)
    return False


def resume_command(checkpoint: Path) -> str:
    return as_command("fit", "--ckpt_path", checkpoint.as_posix())


class RunFolder(Callback):
    """Writes a run's config. An earlier run's files change only once its checkpoint has loaded.

    Args:
        origin: The checkpoint that `fit` resumes from.
        trains: If not, the same command may start again where it was stopped: nothing is lost.
    """

    def __init__(
        self, path: Path, settings: dict[str, Any], origin: Origin | None, trains: bool
    ) -> None:
        self.path, self.settings, self.origin, self.trains = path, settings, origin, trains
        self.metrics_log = MetricsLog(path)
        self.resumes_in_place = origin is not None and _is_last_checkpoint(origin.path, path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs. Call it on the first process only."""
        self._refuse_to_overwrite()
        with occupied(self.path, cure="Stop it, or choose another --run_name."):
            self._refuse_to_overwrite()  # The run that held the lock may have just ended.
            if not self.resumes_in_place:
                with writing(self.path):  # A start that saved no checkpoint may have left rows.
                    self.metrics_log.path.unlink(missing_ok=True)
                self._write_config()
            yield

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.origin is not None and trainer.is_global_zero:
            self.metrics_log.go_on_from(self.origin, getattr(trainer, "log_every_n_steps", 0))
            self._write_config()

    def adopt_checkpoint(self) -> None:
        """Copy the resumed checkpoint here, for a run that had no step left and so saved none."""
        if self.origin is not None and not self.resumes_in_place:
            with atomic_path(self.path / LAST_CHECKPOINT) as temporary:
                shutil.copyfile(self.origin.path, temporary)

    def _refuse_to_overwrite(self) -> None:
        if (self.path / SUMMARY_NAME).exists():
            raise InputError(f"{self.path} holds a finished run. Choose another --run_name.")
        is_repeated = not self.trains and has_settings(self.path, self.settings)
        if (last := self.path / LAST_CHECKPOINT).exists() and not (
            self.resumes_in_place or is_repeated
        ):
            raise InputError(
                f"{self.path} holds an unfinished run. Choose another --run_name, or resume it "
                f"with: {resume_command(last)}"
            )
        is_ours = has_run_config(self.path)  # From a start that failed.
        written = self.path / "config.yaml", self.metrics_log.path, self.path / REPORT_NAME
        if not (is_ours or self.resumes_in_place) and any(map(Path.exists, written)):
            raise InputError(f"{self.path} has files that a run replaces. Use another --run_name.")

    def _write_config(self) -> None:
        text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
        save_text(text, self.path / "config.yaml")


def _is_last_checkpoint(checkpoint: Path, folder: Path) -> bool:
    return checkpoint.resolve() == (folder / LAST_CHECKPOINT).resolve()
