"""Are the eigenfunctions of real data stable, across samples and across training seeds?

    python experiments/stability.py RUN_OF_ONE_SEED RUN_OF_ANOTHER_SEED

Fits both spectra as the first run's KernelPCA does, and with plain Nyström too where the model has
a kernel. Each is judged on its own test split. The recipe's rows of docs/results/stability.csv are
replaced.
"""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import yaml
from lightning import Trainer, seed_everything

from lightning_atlas.callbacks import Eigenbasis, KernelPCA
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.contracts import HasKernel
from lightning_atlas.evaluation.memory import memory_of
from lightning_atlas.evaluation.subject import held_still
from lightning_atlas.runs.record_files import load_record
from lightning_atlas.storage import atomic_path

TABLE = Path(__file__).parent.parent / "docs" / "results" / "stability.csv"
COMPARED_INPUTS = 4000


class Measured(NamedTuple):
    data: Any
    metrics: dict[str, float]
    bases: dict[tuple[str, str], Eigenbasis]
    """By solver, and by "trained" or "untrained"."""


def config_of(run: Path) -> dict[str, Any]:
    return yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))


def measure(run: Path, settings: dict[str, Any]) -> Measured:
    config = config_of(run)
    seed_everything(config["seed_everything"], verbose=False)
    method = resolve_name(config["model"]["class_path"])
    model = method.load_from_checkpoint(run / "checkpoints" / "last.ckpt").eval()
    data = resolve_name(config["data"]["class_path"])(**config["data"]["init_args"])
    solvers = ["rayleigh_ritz", "nystrom"] if isinstance(model, HasKernel) else ["rayleigh_ritz"]
    callbacks = [KernelPCA(**settings | {"solver": s, "name": s}) for s in solvers]
    with TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            default_root_dir=folder,
            logger=False,
            callbacks=list(callbacks),
            limit_test_batches=1,
            enable_progress_bar=False,
        )
        (metrics,) = trainer.test(model, data, verbose=False)
    bases = {}
    with held_still(model, trainer) as subject, memory_of(trainer).control_of(subject) as control:
        for callback in callbacks:
            bases[callback.name, "trained"] = callback.basis_of(subject)
            bases[callback.name, "untrained"] = callback.basis_of(control)
    return Measured(data, dict(metrics), bases)


def rows(runs: list[Path]) -> Iterator[dict[str, Any]]:
    callbacks = config_of(runs[0])["trainer"]["callbacks"]
    settings = next(c["init_args"] for c in callbacks if c["class_path"].endswith(".KernelPCA"))
    both = [measure(run, settings) for run in runs]
    for run, own, other in zip(runs, both, reversed(both), strict=True):
        record = load_record(run)
        inputs = [batch.anchor for batch in own.data.pair_batches("test", COMPARED_INPUTS)]
        for (solver, weights), basis in own.bases.items():
            prefix = f"test/{solver}" if weights == "trained" else f"test/untrained/{solver}"
            cut = round(own.metrics[f"{prefix}/gap/cut"])
            scores = {
                "agreement": own.metrics[f"{prefix}/gap/agreement"],
                "held_out_difference": own.metrics[f"{prefix}/gap/held_out_difference"],
                "held_out_mean": own.metrics[f"{prefix}/held_out_mean"],
                "other_seed_alignment": basis.alignment(other.bases[solver, weights], inputs, cut),
            }
            yield {
                "recipe": record.recipe,
                "steps": record.budget.steps,
                "seed": record.seed,
                "solver": solver,
                "weights": weights,
                "cut": cut,
            } | {name: f"{value:.4f}" for name, value in scores.items()}


def main(first: str, second: str) -> None:
    set_up_process()
    new = list(rows([Path(first), Path(second)]))
    old = csv.DictReader(TABLE.read_text().splitlines()) if TABLE.exists() else []
    with atomic_path(TABLE) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, new[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows([row for row in old if row["recipe"] != new[0]["recipe"]] + new)


if __name__ == "__main__":
    main(*sys.argv[1:])
