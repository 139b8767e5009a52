"""Following a run that was started from Python, which has no command, config or `metrics.csv`."""

import copy
import os
import re
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.fingerprints import model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.reporting.result_tables import main_metrics
from lightning_atlas.reporting.summary import read_summary
from lightning_atlas.runs.python_settings import (
    described,
    loader_digest,
    model_settings,
    plain,
    training_settings,
)
from lightning_atlas.runs.record import RunRecord, numbers_in

_EVERY_STEP_UNTIL = 50  # So that a run shorter than the logging interval has a curve too.
_MOST_POINTS = 2000


class PythonRun:
    """One call of `fit`, `validate` or `test`, and what it inherits from earlier calls.

    It inherits through the checkpoint, or through a summary of the same weights in the log folder.
    Memory would not do: `ddp_spawn` runs each call in new processes, and a new Trainer may test.
    """

    def __init__(self, trainer: Trainer, callbacks: list[dict[str, Any]]) -> None:
        self.folder = Path(trainer.log_dir or trainer.default_root_dir)  # Every process must ask.
        self.callbacks = callbacks
        self.settings: dict[str, Any] = {}
        self.checkpoint: dict[str, Any] | None = None
        """What `RunRecord.saved` put into the checkpoint that this call loads."""
        self.earlier: dict[str, Any] = {}
        """The summary that the folder held before this call."""
        self.is_continued = self.has_started = False
        self._figures = self._figure_times()
        with suppress(InputError):
            self.earlier = read_summary(self.folder)

    def describe_training(self, trainer: Trainer) -> None:
        """Call it before training, or a checkpoint, has changed the optimizers."""
        self.settings = {"model": model_settings(trainer.lightning_module)}
        self.settings |= training_settings(trainer)

    def start(self, trainer: Trainer, loaded: RunRecord, loaders: object) -> RunRecord:
        """The record to go on with. `loaded` has the budget in the checkpoint, if there is one."""
        self.has_started = True
        is_fit = trainer.state.fn == "fit"
        self.settings = self.settings or {"model": model_settings(trainer.lightning_module)}
        is_new = is_fit and not trainer.global_step and not trainer.ckpt_path
        weights = None if is_new else weights_digest(trainer)
        has_same_weights = weights is not None and weights == self.earlier.get("weights")
        self.is_continued = has_same_weights or bool(trainer.ckpt_path and self._has_same_model())
        seed = int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None
        if has_same_weights:
            record = _continuing(self.earlier, loaded)
            record.started -= self.earlier["budget"]["seconds"]
        elif self.checkpoint is not None:
            record = _continuing(self.checkpoint, loaded)
        elif self.is_continued:  # A checkpoint of weights alone does not say their step.
            record = _continuing(self.earlier | {"budget": {}}, loaded)
            record.notes.append(
                f"{trainer.ckpt_path} does not record its training. Earlier metrics in this folder "
                "are kept, and may be of other weights."
            )
        else:
            record = replace(loaded, seed=None if trainer.ckpt_path else seed)
        if is_fit:
            record.steps = trainer.global_step
        if is_fit or not has_same_weights:  # The scores of the test split are out of date.
            for name in record.splits.pop("test", {}):
                for prefix in ("test/", "test_"):
                    record.metrics.pop(prefix + name, None)
        self._add_settings(record, trainer, loaders)
        if record.steps is None or "train_loader" not in record.observed:
            record.observed["weights"] = weights  # Never pool weights whose training is unknown.
        return record

    def _has_same_model(self) -> bool:
        earlier = self.earlier.get("observed", {}).get("model", {})
        return all(earlier.get(k) == self.settings["model"][k] for k in ("class_path", "layers"))

    def _add_settings(self, record: RunRecord, trainer: Trainer, loaders: object) -> None:
        observed, data = record.observed, getattr(trainer, "datamodule", None)
        if trainer.state.fn == "fit":
            observed |= self.settings | {"train_loader": loader_digest(loaders)}
        else:
            observed.setdefault("model", self.settings["model"])
            observed[f"{trainer.state.fn.value}_loader"] = loader_digest(loaders)  # type: ignore[union-attr]
        if data is not None:
            named = {key: plain(getattr(data, key, None)) for key in ("game", "path", "seed")}
            observed.setdefault("data", described(data) | named)
        observed.setdefault("trainer", {})["callbacks"] = self.callbacks

    def add_training_step(self, record: RunRecord, trainer: Trainer, outputs: Any) -> None:
        step, interval = trainer.global_step, getattr(trainer, "log_every_n_steps", 0) or 50
        if step > _EVERY_STEP_UNTIL and step % interval:
            return
        logged = numbers_in(trainer.callback_metrics, r"train/loss/.*|(train[/_])?loss")
        returned = numbers_in(outputs if isinstance(outputs, dict) else {"loss": outputs}, "loss")
        points = {name: value for name, value in logged.items() if name.startswith("train/loss/")}
        if returned:  # Lightning has divided it by the number of accumulated batches.
            points["train/loss"] = returned["loss"] * trainer.accumulate_grad_batches
        elif name := next((n for n in ("train/loss", "train_loss", "loss") if n in logged), None):
            points["train/loss"] = logged[name]
        _add_points(record, step, points)

    def add_scores(self, record: RunRecord, trainer: Trainer, scores: dict[str, float]) -> None:
        """Keep what a validation or a test logged, whether or not its names say the split."""
        split = "test" if trainer.testing else "val"
        scores = {re.sub(f"^{split}[/_]", "", n): v for n, v in scores.items() if isfinite(v)}
        record.splits[split] = scores
        if trainer.state.fn == "fit":
            drawn = {"loss", *main_metrics(scores, True), *main_metrics(scores, False)}
            points = {
                f"val/{n}": v for n, v in scores.items() if n.removeprefix("untrained/") in drawn
            }
            _add_points(record, trainer.global_step, points)

    def figures_of_other_runs(self) -> list[str]:
        """Without a logger that numbers its folders, earlier runs leave their figures here."""
        old = [
            name for name, time in self._figure_times().items() if self._figures.get(name) == time
        ]
        if self.is_continued:
            return [name for name in old if name in self.earlier.get("other_figures", ())]
        return old

    def _figure_times(self) -> dict[str, int]:
        return {
            path.stem: path.stat().st_mtime_ns for path in self.folder.glob("figures/[!.]*.png")
        }


def weights_digest(trainer: Trainer) -> str | None:
    """Every process must call this. None if a lazy layer has no weights yet."""
    module = trainer.lightning_module
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        return None
    return model_fingerprint(Subject(module, trainer), torch.zeros(1))[0][:16]


def _continuing(earlier: dict[str, Any], loaded: RunRecord) -> RunRecord:
    """`earlier` is a summary, or a checkpoint's record, which has some of the same keys."""
    kept = copy.deepcopy(
        {k: earlier[k] for k in ("seed", "metrics", "splits", "curves") if k in earlier}
    )
    record = replace(loaded, observed=copy.deepcopy(earlier.get("observed", {})), **kept)
    record.load_budget(earlier.get("budget", {}))
    return record


def _add_points(record: RunRecord, step: int, points: dict[str, float]) -> None:
    for name, value in points.items():
        curve = record.curves.setdefault(name, {})
        if isfinite(value):
            curve[str(step)] = value
        if len(curve) > _MOST_POINTS:
            width = 2 * step // _MOST_POINTS  # Keep one point from each stretch of this many steps.
            kept = {int(at) // max(width, 1): at for at in curve}.values()
            record.curves[name] = {at: curve[at] for at in kept}
