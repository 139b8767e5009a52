"""Reading from a Trainer what belongs in its run's record."""

import os
import platform
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from lightning_atlas import __version__
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import HasBenchmark, HasBudget, Split
from lightning_atlas.errors import warnings_of
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.gpu.fast_path import fast_path_of
from lightning_atlas.plain_values import plain_value
from lightning_atlas.results import BASELINE, CONTROL, HasResults, Result, Score
from lightning_atlas.runs.checkpoints import LatestCheckpoint, is_last_step
from lightning_atlas.runs.observed import plain
from lightning_atlas.runs.record import OWN_HEADLINE, OWN_METRICS, RunRecord
from lightning_atlas.storage import local_path


def add_losses(record: RunRecord, trainer: Any, outputs: Any) -> None:
    """Extend the training curves. `outputs` is what `training_step` returned."""
    step, interval = trainer.global_step, trainer.log_every_n_steps or 50
    if step > interval and step % interval:  # Reading a number from a GPU waits for it.
        return
    losses = {k: v for k, v in trainer.callback_metrics.items() if k.startswith("train/")}
    if (returned := outputs.get("loss") if isinstance(outputs, dict) else outputs) is not None:
        losses["train/loss"] = returned * trainer.accumulate_grad_batches  # Lightning divided it.
    for name, value in _finite(_numbers(losses)).items():
        record.curves.setdefault(name, {})[step] = value


def add_scores(record: RunRecord, trainer: Any, logged_before: Mapping[str, Any]) -> None:
    """Keep the validation or the test that has just ended, in place of the one before."""
    split: Split = "test" if trainer.testing else "val"
    record.results[split] = {}
    add_findings(record, trainer)
    measured = record.scores(split)
    # Lightning makes a new tensor for each metric that is logged again.
    new = {k: v for k, v in trainer.callback_metrics.items() if v is not logged_before.get(k)}
    logged, scores = _finite(_numbers(new)), {}
    short = {whole: whole.removeprefix(f"{split}/").removeprefix(f"{split}_") for whole in logged}
    counts = Counter(short.values())
    for whole, name in short.items():
        if name.removeprefix(f"{CONTROL}/").removeprefix(f"{BASELINE}/") not in measured:
            headline = None if "/" in name.split("/dataloader_idx_")[0] else OWN_HEADLINE
            scores[whole if counts[name] > 1 else name] = Score(logged[whole], headline=headline)
    record.results[split][OWN_METRICS] = Result(scores)


def add_validation_points(record: RunRecord, step: int) -> None:
    for name, score in record.scores("val").items():
        if score.headline is not None:
            points = {f"val/{rival}/{name}": own for rival, (own, _) in score.rivals().items()}
            points[f"val/{name}"] = score.value
            for curve, value in _finite(points).items():
                record.curves.setdefault(curve, {})[step] = value


def note_last_validation(record: RunRecord, last_step: int) -> None:
    """Say so if the validation scores are not those of the weights that a fit ends with."""
    steps = [max(curve) for name, curve in record.curves.items() if name.startswith("val/")]
    if "val" in record.results and (step := max(steps, default=last_step)) < last_step:
        note = f"The validation scores are of step {step:,}, and training went on after it."
        record.results["val"][OWN_METRICS].notes.append(note)


def add_findings(record: RunRecord, trainer: Any) -> None:
    """Gather the metrics, each measurement's results, and the warnings of every part."""
    seen: Counter[str] = Counter()
    for callback in (c for c in trainer.callbacks if isinstance(c, HasResults)):
        seen[kind := type(callback).__name__] += 1
        name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
        for split, result in _results_of(callback).items():
            scores = {k: score for k, score in result.scores.items() if isfinite(score.value)}
            record.results.setdefault(split, {})[name] = replace(result, scores=scores)
    metrics = record.metrics | _numbers(trainer.callback_metrics)
    record.metrics = dict(sorted(_finite(metrics).items()))
    module, data = trainer.lightning_module, datamodule_of(trainer)
    parts = [data, *module.modules(), trainer, trainer.precision_plugin, *trainer.callbacks]
    parts += [getattr(callback, "other", None) for callback in trainer.callbacks]  # Shifted data.
    warnings = [message for part in parts for message in warnings_of(part)]
    record.run_warnings = list(dict.fromkeys(record.run_warnings + warnings))
    record.run_notes = list(dict.fromkeys([*record.run_notes, *notes_of(module)]))


def notes_of(module: Any) -> list[str]:
    """What a module says of itself, such as how it differs from its paper."""
    notes = getattr(module, "notes", None)
    return list(map(str, notes)) if isinstance(notes, list) else []


def add_facts(record: RunRecord, trainer: Any) -> None:
    """Describe the model, the data, the libraries and the machine."""
    module, data = trainer.lightning_module, datamodule_of(trainer)
    record.method, record.model = type(module).__name__, plain(dict(module.hparams))
    record.data_module = record.scored_on.settings["data"]
    facts = data.budget() if isinstance(data, HasBudget) else {}
    record.data = {name: plain_value(fact) for name, fact in facts.items()}
    record.benchmark = data.benchmark() if isinstance(data, HasBenchmark) else None
    record.versions = {"lightning-atlas": __version__, "python": platform.python_version()}
    record.versions |= {name: version(name) for name in ("torch", "lightning", "numpy", "ale-py")}
    device = trainer.strategy.root_device
    record.hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": trainer.world_size,
        "precision": trainer.precision,
        "cpu_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }
    if fast_path := fast_path_of(trainer):
        record.hardware["fast_path"] = ", ".join(sorted(fast_path.in_use)) or "none"


def warn_of_missing_metrics(record: RunRecord, trainer: Any) -> None:
    if missing := sorted(_numbers(trainer.callback_metrics).keys() - record.metrics.keys()):
        names = ", ".join(missing)
        record.run_warnings.append(f"Not finite, and left out of the summary: {names}.")


def saves_result(trainer: Any) -> bool:
    """Whether a checkpoint saved now is the last, or the one that a validation score chooses."""
    saver = trainer.checkpoint_callbacks[-1] if trainer.checkpoint_callbacks else None
    keeps_best = getattr(saver, "monitor", None) and getattr(saver, "save_top_k", None) == 1
    return bool(keeps_best or trainer.should_stop or is_last_step(trainer))


def scores_best(trainer: Any) -> bool:
    """Whether the loaded checkpoint is one that a validation score chose, among any number."""
    savers = (saver for saver in trainer.checkpoint_callbacks if getattr(saver, "monitor", None))
    return str(trainer.ckpt_path) in (getattr(saver, "best_model_path", "") for saver in savers)


def file_of_weights(trainer: Any) -> Path | None:
    """The checkpoint that was scored: a command's last, or the one that `ModelCheckpoint` kept."""
    saver = trainer.checkpoint_callback
    kept = getattr(saver, "last_model_path", None) or getattr(saver, "best_model_path", None)
    kept = next((own.path for own in callbacks_of(trainer, LatestCheckpoint)), kept)
    path = kept if trainer.state.fn == "fit" else trainer.ckpt_path
    return local_path(path).absolute() if path else None


def global_batch_size(trainer: Any) -> int | None:
    for source in (trainer.train_dataloader, datamodule_of(trainer)):
        if type(size := getattr(source, "batch_size", None)) is int:
            return size * trainer.world_size * trainer.accumulate_grad_batches
    return None


def _results_of(callback: HasResults) -> dict[Split, Result]:
    """A user's callback may keep anything under that name."""
    found = callback.results if isinstance(callback.results, dict) else {}
    return {split: result for split, result in found.items() if isinstance(result, Result)}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(value.detach() if torch.is_tensor(value) else value)
        for name, value in metrics.items()
        if isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
    }


def _finite(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None and isfinite(value)}
