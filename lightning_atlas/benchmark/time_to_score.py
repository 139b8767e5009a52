"""The training time until DIM-UA passes the published ST-DIM on Boxing, on the validation split."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer

from lightning_atlas.benchmark.timing import Row, now
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.evaluation.memory import forget
from lightning_atlas.evaluation.probes import FittedProbe, Inputs
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import held_still
from lightning_atlas.evaluation.view import View
from lightning_atlas.methods import DIMUA
from lightning_atlas.probing.classifiers import Schedule
from lightning_atlas.probing.probe import Protocol
from lightning_atlas.probing.scores import average_scores
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.finding import find_config
from lightning_atlas.schedules import WarmupCosine

_PAPER_STEPS, _PAPER_INTERVAL, _PAPER_FRAMES = 125_000, 2_500, 100_000


@dataclass(eq=False)
class _UntilScore(Callback):
    """Fits the benchmark's whole probe every so many steps, and times only the training."""

    goal: float
    interval: int
    seconds: float = 0.0
    score: float = 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._since = now(module.device)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step % self.interval:
            return
        self.seconds += now(module.device) - self._since
        with held_still(module, trainer) as subject:
            view = View(subject, Splits(getattr(trainer, "datamodule", None)))
            probe = FittedProbe.fit(view, Inputs(), Protocol(False, Schedule()))
            scores = average_scores(probe.scores(view, "val"), view.data.variables)
        forget(trainer)
        self.score = float(scores["f1_by_episode"])
        trainer.should_stop, self._since = self.score >= self.goal, now(module.device)


def run(device: torch.device) -> list[Row]:
    recipe = load_config(find_config("dim_ua.yaml"))
    steps, sizes = recipe["trainer"]["max_steps"], recipe["data"]["init_args"] | {"game": "Boxing"}
    schedule = {"lr_scheduler": partial(WarmupCosine, T_max=steps)}
    model = DIMUA(**recipe["model"]["init_args"] | schedule)
    ours, our_text = _train(model, sizes, steps, steps // 2, device)
    sizes |= {"pretrain_steps": _PAPER_FRAMES}
    paper, paper_text = _train(DIMUA(), sizes, _PAPER_STEPS, _PAPER_INTERVAL, device)
    remark = f"dim_ua.yaml: {our_text}; the paper's settings (plain): {paper_text}"
    return [Row("DIM-UA to the published ST-DIM's F1 on Boxing", ours, paper, remark)]


def _train(
    model: DIMUA, sizes: dict[str, Any], steps: int, interval: int, device: torch.device
) -> tuple[float, str]:
    data = AtariARIDataModule(**sizes)
    watch = _UntilScore(data.benchmark().scores["ST-DIM"], interval)
    trainer = Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        max_steps=steps,
        limit_val_batches=0,
        callbacks=[watch],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    verdict = "" if watch.score >= watch.goal else f", short of {watch.goal}"
    return watch.seconds, f"{watch.score:.3f} after {trainer.global_step:,} steps{verdict}"
