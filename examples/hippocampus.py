"""Decode a rat's position from spike counts, on the splits of CEBRA (Schneider et al., 2023).

python examples/hippocampus.py table rat_buddy.npz rat.csv
python examples/hippocampus.py score rat_buddy.npz --seeds 0 1 2
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor

from lightning_atlas import cli, load_run

NEIGHBOURS = (1, 4, 16, 36, 64, 100)
Stretches = dict[str, list[np.ndarray]]
"""By split, the row numbers of each run of consecutive trials."""


def trials_of(position: np.ndarray) -> np.ndarray:
    """Each row's round trip."""
    turns = np.flatnonzero(np.diff(position[:, 1]))
    return turns[1::2].searchsorted(np.arange(len(position)), "right")


def stretches_of(trials: np.ndarray, fold: int) -> Stretches:
    """In each third of the trials, one fold is held out, and halved into test and validation."""
    chosen: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    for third in np.array_split(np.unique(trials), 3):
        train, rest = list(KFold(3).split(third))[fold]
        for split, part in zip(
            ("train", "test", "val"), (train, *np.array_split(rest, 2)), strict=True
        ):
            chosen[split] += third[part].tolist()
    rows = {split: np.flatnonzero(np.isin(trials, own)) for split, own in chosen.items()}
    return {split: np.split(r, np.flatnonzero(np.diff(r) > 1) + 1) for split, r in rows.items()}


def windows_of(spikes: np.ndarray, stretches: list[np.ndarray], window: int) -> np.ndarray:
    """`[rows, neurons, window]`. A row near an end gets its stretch's nearest whole window."""
    found = []
    for rows in stretches:
        starts = (np.arange(len(rows)) - window // 2).clip(0, len(rows) - window)
        found.append(sliding_window_view(spikes[rows], window, axis=0)[starts])
    return np.concatenate(found).astype(np.float32)


def median_errors(embedded: dict[str, np.ndarray], metres: dict[str, np.ndarray]) -> np.ndarray:
    """On validation and on test, in cm, with as many neighbours as do best on validation."""

    def errors(count: int) -> list[float]:
        decoder = KNeighborsRegressor(count, metric="cosine")
        decoder.fit(embedded["train"], metres["train"])
        return [np.median(abs(decoder.predict(embedded[s]) - metres[s])) for s in ("val", "test")]

    return 100 * np.array(min(map(errors, NEIGHBOURS)))


def trained(spikes: np.ndarray, stretches: Stretches, folder: Path, flags: list[str]) -> Path:
    """Fit `sequence.yaml` on files of spikes alone."""
    for split, own in stretches.items():
        (folder / "spikes" / split).mkdir(parents=True)
        for rows in own:
            np.save(folder / "spikes" / split / f"{rows[0]}.npy", spikes[rows])
    splits = json.dumps({split: split for split in stretches})
    data = [f"--data.path={folder / 'spikes'}", f"--data.splits={splits}"]
    place = [f"--trainer.default_root_dir={folder}", "--run_name=run"]
    if status := cli.main(["fit", "--config=sequence.yaml", *data, *place, *flags]):
        raise SystemExit(status)
    return folder / "run"


def embeddings(run: Path, training: np.ndarray, count: int) -> dict[str, Callable]:
    """The first `count` functions that vary, of the model, its control and the baseline."""
    saved, control = load_run(run), load_run(run, untrained=True)
    components = PCA(count, random_state=0).fit(training.reshape(len(training), -1))
    return {
        "trained": lambda x: saved.eigenfunctions(x)[:, 1 : count + 1],
        "untrained": lambda x: control.eigenfunctions(x)[:, 1 : count + 1],
        "baseline": lambda x: components.transform(x.reshape(len(x), -1)),
    }


def score(file: Path, seeds: list[int], window: int, functions: int, csv: Path | None) -> None:
    """Print the median error in cm, as the mean over the three folds and the seeds."""
    spikes, position = (np.load(file)[name] for name in ("spikes", "position"))
    table = []
    for seed in seeds:
        for fold in range(3):
            stretches = stretches_of(trials_of(position), fold)
            windows = {s: windows_of(spikes, own, window) for s, own in stretches.items()}
            metres = {s: position[np.concatenate(own), 0] for s, own in stretches.items()}
            with TemporaryDirectory() as folder:
                flags = [f"--seed_everything={seed}", f"--data.window={window}"]
                start = perf_counter()
                run = trained(spikes, stretches, Path(folder), flags)
                seconds = round(perf_counter() - start, 1)
                table.append({"window": window, "functions": functions, "seed": seed, "fold": fold})
                for name, embed in embeddings(run, windows["train"], functions).items():
                    errors = median_errors({s: embed(x) for s, x in windows.items()}, metres)
                    table[-1] |= dict(zip((f"val_{name}", name), errors.round(2), strict=True))
                table[-1]["seconds"] = seconds
    print(pd.DataFrame(table).iloc[:, 4:].mean().round(1).to_string())
    if csv is not None:
        pd.DataFrame(table).to_csv(csv, index=False)


def table(file: Path, csv: Path) -> None:
    """Write the spikes as one table, with the position in cm and the direction."""
    spikes, position = (np.load(file)[name] for name in ("spikes", "position"))
    counts = pd.DataFrame(spikes).add_prefix("neuron_")
    direction = np.where(position[:, 1], "right", "left")
    counts.assign(position=(100 * position[:, 0]).round(1), direction=direction).to_csv(
        csv, index=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    writing, scoring = (commands.add_parser(f.__name__, help=f.__doc__) for f in (table, score))
    for command, function in ((writing, table), (scoring, score)):
        command.add_argument("file", type=Path, help="an .npz file of `spikes` and `position`")
        command.set_defaults(function=function)
    writing.add_argument("csv", type=Path)
    scoring.add_argument("--seeds", type=int, nargs="+", default=[0])
    scoring.add_argument("--window", type=int, default=32)
    scoring.add_argument("--functions", type=int, choices=range(1, 8), default=7)
    scoring.add_argument("--csv", type=Path, help="Write each run's errors.")
    options = vars(parser.parse_args())
    options.pop("function")(**options)


if __name__ == "__main__":
    main()
