"""CPU time and peak memory at one and ten times the short recipes' amounts of data.

    python experiments/growth.py

Writes docs/results/growth.csv. Each row is measured in a fresh process on one thread, and rows that
exist are not run again. The encoders are narrow, so that our handling of the data is what shows.
"""

import csv
import json
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import psutil
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from torch import nn

from lightning_atlas.callbacks import KernelPCA, LinearProbe
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.data import AtariARIDataModule, RegionsDataModule, SequenceDataModule
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.storage import atomic_path

TABLE = Path(__file__).parent.parent / "docs" / "results" / "growth.csv"
Job = Callable[[], object]


def pong(steps: int, folder: Path) -> AtariARIDataModule:
    return AtariARIDataModule("Pong", folder, 64, 1_000, probe_steps=steps, num_workers=0)


def score(model: LightningModule, data: LightningDataModule, callback: Callback, at: Path) -> Job:
    trainer = Trainer(
        accelerator="cpu",
        default_root_dir=at,
        callbacks=[callback],
        limit_test_batches=1,
        logger=False,
        enable_progress_bar=False,
    )
    return lambda: trainer.test(model, data, verbose=False)


def frames(steps: int, folder: Path) -> Job:
    """Play Pong, fill the cache, and read every frame of the probe's training split back."""
    data = pong(steps, folder)
    return lambda: sum(len(batch) for batch, _ in data.labelled_batches("train"))


def probe_samples(steps: int, folder: Path) -> Job:
    """Both probes of 256 features for two epochs, with their controls, on the frames above."""
    data = pong(steps, folder)
    data.prepare_data()
    encoder = nn.Sequential(nn.AvgPool2d(2, 10), nn.Flatten(), nn.Linear(21 * 16, 256))
    return score(KernelContrastive(encoder), data, LinearProbe(max_epochs=2), folder)


def pairs(count: int, folder: Path) -> Job:
    """Rayleigh-Ritz with its control on the regions task, judged on a quarter as many pairs."""
    spectrum = KernelPCA("rayleigh_ritz", 32, num_pairs=count, num_held_out_pairs=count // 4)
    return score(KernelContrastive(), RegionsDataModule(), spectrum, folder)


def nystrom_pairs(count: int, folder: Path) -> Job:
    """The same with Nyström's method and 256 landmarks."""
    spectrum = KernelPCA("nystrom", 32, (), count, count // 4, num_landmarks=256)
    return score(KernelContrastive(), RegionsDataModule(), spectrum, folder)


def recording_rows(rows: int, folder: Path) -> Job:
    """Read, check and scale a CSV file with four channels."""
    path = folder / "recording.csv"
    values = np.random.default_rng(0).standard_normal((rows // 100, 4))
    with path.open("w") as file:
        for _ in range(100):  # In parts, so that writing it does not set the peak.
            np.savetxt(file, values, "%.4f", ",")
    return SequenceDataModule(path).setup


USUAL = {
    frames: 20_000,
    probe_samples: 20_000,
    pairs: 16_000,
    nystrom_pairs: 16_000,
    recording_rows: 72_000,
}
CASES = {case.__name__: case for case in USUAL}


def measure(name: str, size: int, folder: Path) -> dict[str, object]:
    set_up_process()
    torch.set_num_threads(1)
    seed_everything(0, verbose=False)
    job = CASES[name](size, folder)
    before, start = psutil.Process().memory_info().rss, process_time()
    job()
    seconds = process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {
        "case": name,
        "size": size,
        "cpu_seconds": round(seconds, 2),
        "peak_rss_mb": round(peak / 1e6),
        "rss_before_mb": round(before / 1e6),
    }


def main() -> None:
    rows = list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []
    done = {(row["case"], int(row["size"])) for row in rows}
    wanted = [(case.__name__, times * size) for case, size in USUAL.items() for times in (1, 10)]
    with TemporaryDirectory() as folder:
        for name, size in (job for job in wanted if job not in done):
            command = [sys.executable, __file__, name, str(size), folder]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
            rows.append(json.loads(output.splitlines()[-1]))
            print(rows[-1], flush=True)
            with atomic_path(TABLE) as temporary, temporary.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))))
    else:
        main()
