"""Published AtariARI figures that need no training, measured at the paper's 50,000 probe steps.

    python experiments/atari_baselines.py

Writes docs/results/atari_baselines.csv: the majority F1 of 22 games, and on four of them the
untrained 256-unit encoder under the benchmark's full probe. Rows that exist are not run again.
As in the published scores, the first weights frames and the second episodes.
"""

import csv
from pathlib import Path
from statistics import fmean

import torch
from lightning import Trainer, seed_everything

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.data.atari.published import published_f1, published_games
from lightning_atlas.methods import STDIM
from lightning_atlas.probing.scores import average_scores, score_variables
from lightning_atlas.storage import atomic_path

TABLE = Path(__file__).parent.parent / "docs" / "results" / "atari_baselines.csv"
ENCODER_GAMES = ("pong", "boxing", "breakout", "freeway")
SEED = 0


def majority(data: AtariARIDataModule) -> float:
    variables = data.label_variables()
    commonest = list(torch.mode(data.labels("train"), dim=0).values)
    scores = score_variables(commonest, data.labels("test"), variables)
    return average_scores(scores, variables)["f1"]


def random_cnn(data: AtariARIDataModule) -> float:
    probe = LinearProbe(protocols=["benchmark"])
    trainer = Trainer(
        devices=1, logger=False, callbacks=[probe], limit_test_batches=1, enable_progress_bar=False
    )
    (metrics,) = trainer.test(STDIM(feature_dim=256), data, verbose=False)
    return metrics["test/untrained/probe/f1_by_episode"]


def main() -> None:
    set_up_process()
    rows = list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []
    jobs = [(random_cnn, game, "episode") for game in ENCODER_GAMES]
    jobs += [(majority, game, "frame") for game in published_games()]
    for measure, game, weighting in jobs:
        baseline = measure.__name__
        job = {"baseline": baseline, "game": game, "weighting": weighting}
        if any(row.items() >= job.items() for row in rows):
            continue
        seed_everything(SEED, verbose=False)
        data = AtariARIDataModule(game, pretrain_steps=4_000, probe_steps=50_000)
        scores = {"f1": f"{measure(data):.4f}", "published_f1": published_f1(game)[baseline]}
        rows.append({**job, "seed": SEED, **scores})
        with atomic_path(TABLE) as temporary, temporary.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    for column in ("f1", "published_f1"):
        mean = fmean(float(row[column]) for row in rows if row["baseline"] == "majority")
        print(f"Mean majority {column}: {mean:.3f}")


if __name__ == "__main__":
    main()
