"""The three measurements of docs/reference/shift.md. Each writes docs/results/shift_NAME.csv.

python examples/shift.py toy
python examples/shift.py eeg RUN                (a run of eeg.yaml that names its data.splits)
python examples/shift.py cifar10 RUN FOLDER     (any image run; FOLDER has train/ and test/)

Features are kept in RUN/shift_features/, so a command that was stopped goes on where it was.
"""

import argparse
import csv
import logging
import warnings
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml
from lightning import LightningDataModule, LightningModule, Trainer, seed_everything
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.stats import spearmanr
from torch import Tensor

from lightning_atlas import load_run
from lightning_atlas.callbacks import DistributionShift, KernelPCA, LinearProbe
from lightning_atlas.contracts import Variable
from lightning_atlas.data import RegionsDataModule, SequenceDataModule
from lightning_atlas.spectral import FiniteChain, alignment, orthonormality_error

Row = dict[str, Any]
Splits = dict[str, dict[str, Tensor]]
"""For each split: `features` and `labels`, and the features of pairs as `anchor` and `positive`."""

SPLITS = ("train", "val", "test")
# Each diagnostic is turned so that more means a larger shift.
DIAGNOSTICS = {
    "misalignment": lambda row: 1 - row["alignment"],
    "orthonormality_error": lambda row: row["orthonormality_error"],
    "fall_in_correlation": lambda row: row["source_correlation"] - row["correlation"],
}
LOSSES = {
    "source - saved": lambda row: row["source"] - row["saved"],
    "refitted - saved": lambda row: row["refitted"] - row["saved"],
    "worst_error": lambda row: row["worst_error"],  # Only the toy task knows it.
}


# The toy task: every number is an expectation under the exact distribution.


def toy(functions: int = 8, tasks: int = 100) -> Iterator[Row]:
    """Regions are reweighted. A task labels each cell by the nearest of four random points."""
    data = RegionsDataModule()
    source, regions = data.chain, torch.tensor(data.layout.rectangles).double()
    saved = source.leading_eigenfunctions(functions)
    generator = torch.Generator().manual_seed(0)
    cells = torch.cartesian_prod(torch.arange(30.0), torch.arange(30.0))
    points = 29 * torch.rand(tasks, 4, 2, generator=generator)
    labels = torch.cdist(cells.expand(tasks, -1, -1), points).argmin(2)
    targets = torch.nn.functional.one_hot(labels, 4).double()

    def probe(basis: Tensor, p_a: Tensor) -> Tensor:
        return basis.T @ (p_a[:, None] * targets)  # Least squares, since the basis is orthonormal.

    def accuracy(basis: Tensor, weights: Tensor, p_a: Tensor) -> float:
        return float((((basis @ weights).argmax(2) == labels).double() @ p_a).mean())

    def correlation(chain: FiniteChain) -> float:
        centred = (saved - chain.p_a @ saved)[:, 1:]
        return float((1 - chain.discrepancy(centred) / (2 * chain.p_a @ centred**2)).mean())

    middles = (regions[:, ::2] + regions[:, 1::2]) / 2
    from_centre = (middles - 15).norm(dim=1)
    distances = {
        "first row": regions[:, 0],
        "first column": regions[:, 2],
        "diagonal": middles.sum(1) / 2,
        "centre": from_centre,
        "edge": -from_centre,
        **{f"random {i}": 8 * torch.randn(36, generator=generator).double() for i in (1, 2, 3)},
    }
    weights = probe(saved, source.p_a)
    for name, distance in distances.items():
        for scale in (40, 20, 10, 5, 2.5):
            target = FiniteChain((-distance / scale).softmax(0), source.p_a_given_z)
            q, refitted = target.p_a, target.leading_eigenfunctions(functions)
            overlap = refitted.T @ (q[:, None] * saved)
            left, _, right = torch.linalg.svd(overlap[1:, 1:])
            rotation = torch.block_diag(torch.ones(1, 1), left @ right)
            minimax = source.minimax_basis(functions, q)
            yield {
                "shift": f"exp(-{name} / {scale})",
                "model": "exact",
                "source": accuracy(saved, weights, source.p_a),
                "saved": accuracy(saved, weights, q),
                "adapted_by_rotation": accuracy(refitted @ rotation, weights, q),
                "adapted_by_regression": accuracy(refitted @ overlap, weights, q),
                "refitted": accuracy(refitted, probe(refitted, q), q),
                "majority": accuracy(saved[:, :1], weights[:, :1], q),
                "alignment": alignment(saved, refitted, q),
                "orthonormality_error": orthonormality_error(saved, q),
                "correlation": correlation(target),
                "source_correlation": correlation(source),
                "worst_error": source.shifted_error(saved, q, 1),
                "worst_error_bound": source.shifted_error_bound(functions, q, 1),
                "minimax_error": source.shifted_error(minimax, q, 1),
            }


# Real data: each input is encoded once, and the callbacks then work on the features.


class Features(LightningModule):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs

    def test_step(self, *_: Any) -> None:
        pass


class Encoded(LightningDataModule):
    symmetric_pairs = True

    def __init__(self, splits: Splits) -> None:
        super().__init__()
        self.splits = splits

    def label_variables(self) -> list[Variable]:
        return [Variable("class")]

    def labelled_batches(self, split: str) -> list[tuple[Tensor, Tensor]]:
        return [(self.splits[split]["features"], self.splits[split]["labels"][:, None])]

    def pair_batches(self, split: str, num_pairs: int, part: tuple[int, int] = (0, 1)) -> list[Any]:
        views = (self.splits[split][view] for view in ("anchor", "positive"))
        return [tuple(view.tensor_split(part[1])[part[0]][:num_pairs] for view in views)]

    def test_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(self.splits["test"]["features"][:1])


def compare(source: Splits, targets: dict[str, Splits], functions: int) -> Iterator[Row]:
    callbacks = [
        KernelPCA("rayleigh_ritz", functions, max_features=64),
        LinearProbe("whitened", eigenfunctions=functions),
        *(
            DistributionShift(data=Encoded(target), align=align, name=f"{align}_{index}")
            for index, target in enumerate(targets.values())
            for align in ("rotation", "regression")
        ),
    ]
    seed_everything(0, verbose=False)
    # `Features` has no weights, so the callbacks warn that it has no control. We encode our own.
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
        trainer = Trainer(accelerator="cpu", callbacks=callbacks, **options)
        (found,) = trainer.test(Features(), Encoded(source), verbose=False)
    for index, name in enumerate(targets):
        start, probe = f"test/rotation_{index}", "eigenfunction_probe/accuracy"
        metrics = {
            "source": f"test/{probe}",
            "saved": f"{start}/transfer/{probe}",
            "adapted_by_rotation": f"{start}/adapted/{probe}",
            "adapted_by_regression": f"test/regression_{index}/adapted/{probe}",
            "refitted": f"{start}/refitted/{probe}",
            "majority": f"{start}/transfer/majority/accuracy",
            "alignment": f"{start}/shift/alignment",
            "orthonormality_error": f"{start}/shift/orthonormality_error",
            "correlation": f"{start}/transfer/spectrum/held_out_mean",
            "source_correlation": "test/spectrum/held_out_mean",
            "source_on_all_features": "test/whitened_probe/accuracy",
            "saved_on_all_features": f"{start}/transfer/whitened_probe/accuracy",
            "refitted_on_all_features": f"{start}/refitted/whitened_probe/accuracy",
        }
        yield {"shift": name} | {column: found[metric] for column, metric in metrics.items()}


def models(folder: Path, control: bool) -> Iterator[tuple[str, Any]]:
    """The run, and then the same with its untrained weights."""
    run = load_run(folder)
    yield "trained", run
    if control:
        run.model.for_prepared_inputs = run.model.for_prepared_inputs.untrained_copy().eval()
        yield "untrained", run


def kept(folder: Path, name: str, encode: Callable[[], Splits]) -> Splits:
    path = folder / "shift_features" / f"{name}.pt"
    if not path.exists():
        print(f"Encoding {name}", flush=True)
        path.parent.mkdir(exist_ok=True)
        torch.save(encode(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, weights_only=True)


def joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


# EEG: the shift is a new subject.


def eeg(run: Path, path: Path | None, functions: int, control: bool) -> Iterator[Row]:
    """Each session of an unseen subject is a target. Their other sessions adapt and refit."""
    settings = yaml.safe_load((run / "config.yaml").read_text())["data"]["init_args"]
    seen = (settings.get("splits") or {}).get("train")
    if not seen or settings["scale_by"] != "recording" or settings.get("pretrain_on_all"):
        raise SystemExit('Train with data.splits.train, scale_by "recording", no pretrain_on_all.')
    files = sorted((path or Path(settings["path"])).glob("*/*_raw.fif"))
    seen = [seen] if isinstance(seen, str) else seen
    subjects = {file.parent.name: [f for f in files if f.parent == file.parent] for file in files}
    sources = [name for name in subjects if any(fnmatch(name, pattern) for pattern in seen)]
    alone = dict.fromkeys(("group_by", "splits", "negatives_from")) | {"split_by": "time"}
    # Some sessions have no events near one end, so the DataModule's splits meet in the middle.
    alone |= {"val_fraction": 0.1, "test_fraction": 0.45, "stride": 8, "event_span": (2.5, 3.5)}

    @torch.no_grad()
    def encode(model: Any, file: Path) -> Splits:
        data = SequenceDataModule(**settings | alone | {"path": file})
        if [len(variable.classes) for variable in data.label_variables()] != [4]:
            raise SystemExit(f"{file} does not have the four classes of the other sessions.")
        labelled = [batch for split in SPLITS for batch in data.labelled_batches(split)]
        pairs = [
            b for s, n in zip(SPLITS, (450, 100, 450), strict=True) for b in data.pair_batches(s, n)
        ]
        whole = joined([{"features": model(x), "labels": labels[:, 0]} for x, labels in labelled])
        whole |= joined([{"anchor": model(x), "positive": model(y)} for x, y in pairs])
        shares = zip(SPLITS, (0, 0.7, 0.8), (0.7, 0.8, 1), strict=True)
        return {
            split: {name: v[int(start * len(v)) : int(stop * len(v))] for name, v in whole.items()}
            for split, start, stop in shares
        }

    def scored_on(test: list[Splits], others: list[Splits]) -> Splits:
        return {
            "train": joined([session["train"] for session in others]),
            "val": joined([session[split] for session in others for split in ("val", "test")]),
            "test": joined([session[split] for session in test for split in SPLITS]),
        }

    for label, loaded in models(run, control):
        model = loaded.model.for_prepared_inputs
        sessions = {
            name: [
                kept(run, f"{label} {name} {i}", partial(encode, model, file))
                for i, file in enumerate(own, 1)
            ]
            for name, own in subjects.items()
        }
        earlier = [session for name in sources for session in sessions[name][:-1]]
        source = scored_on([sessions[name][-1] for name in sources], earlier)
        targets = {
            f"{name} session {i + 1}": scored_on([own[i]], own[:i] + own[i + 1 :])
            for name, own in sessions.items()
            if name not in sources
            for i in range(len(own))
        }
        yield from ({"model": label} | row for row in compare(source, targets, functions))


# CIFAR-10: the shift is a corruption of images in [0, 1], `[images, 32, 32, 3]`.


def noise(images: np.ndarray, deviation: float) -> np.ndarray:
    return images + np.random.default_rng(0).normal(0, deviation, images.shape)


def blur(images: np.ndarray, pixels: float) -> np.ndarray:
    return gaussian_filter(images, (0, pixels, pixels, 0))


def fade(images: np.ndarray, lost: float) -> np.ndarray:
    return images + lost * (images.mean((1, 2), keepdims=True) - images)


def darken(images: np.ndarray, lost: float) -> np.ndarray:
    return images * (1 - lost)


CORRUPTIONS = {
    noise: (0.02, 0.05, 0.1),
    blur: (0.5, 1, 1.5),
    fade: (0.4, 0.7, 0.85),
    darken: (0.5, 0.75, 0.9),
}


def read_images(folder: Path, count: int) -> tuple[np.ndarray, Tensor]:
    files, classes = sorted(folder.glob("*/*.*")), sorted(p.name for p in folder.glob("*/"))
    chosen = [files[index] for index in np.random.default_rng(0).permutation(len(files))[:count]]
    images = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in chosen])
    return images / 255, torch.tensor([classes.index(file.parent.name) for file in chosen])


def cropped(images: np.ndarray) -> np.ndarray:
    """A random square of each image, with 30% to all of its area, mirrored half of the time."""
    rng, size, views = np.random.default_rng(1), images.shape[1], []
    for image in images:
        side = size * rng.uniform(0.3, 1) ** 0.5
        left, top = rng.uniform(0, size - side, 2)
        box = left, top, left + side, top + side
        view = np.asarray(Image.fromarray(image).resize((size, size), box=box))
        views.append(view[:, :: rng.choice([1, -1])])
    return np.stack(views)


def cifar10(run: Path, path: Path, images: int, functions: int, control: bool) -> Iterator[Row]:
    """A pair is an image and a crop of it. All targets corrupt the same test images."""
    training, testing = read_images(path / "train", 3 * images), read_images(path / "test", images)

    def encode(loaded: Any, data: Any, shares: dict[str, float], corrupt: Any = np.copy) -> Splits:
        pixels = (255 * corrupt(data[0])).round().clip(0, 255).astype(np.uint8)
        with warnings.catch_warnings(action="ignore"):  # That corrupted images are far is known.
            whole, crop = (torch.tensor(loaded.transform(x)) for x in (pixels, cropped(pixels)))
        rows = {"features": whole, "labels": data[1], "anchor": whole, "positive": crop}
        ends = np.cumsum([0, *shares.values()]) * len(whole)
        return {
            split: {name: values[round(start) : round(stop)] for name, values in rows.items()}
            for split, start, stop in zip(shares, ends, ends[1:], strict=False)
        }

    shares = {"train": 0.5, "val": 0.1, "test": 0.4}
    for label, loaded in models(run, control):
        start, of_test = f"{label} {images}", partial(encode, loaded, testing, shares)
        of_training = partial(encode, loaded, training, {"train": 0.85, "val": 0.15})
        source = kept(run, f"{start} clean", of_test) | kept(run, f"{start} source", of_training)
        targets = {}
        for corruption, strengths in CORRUPTIONS.items():
            for strength in strengths:
                name = f"{corruption.__name__} {strength}"
                corrupt = partial(lambda f, s, x: f(x, s), corruption, strength)
                targets[name] = kept(run, f"{start} {name}", partial(of_test, corrupt))
        yield from ({"model": label} | row for row in compare(source, targets, functions))


# Results


def rank_correlations(rows: list[Row]) -> list[Row]:
    rows = [row for row in rows if row["model"] != "untrained"]
    return [
        {"diagnostic": name, "shifts": len(rows)}
        | {
            title: spearmanr(list(map(diagnostic, rows)), list(map(loss, rows))).statistic
            for title, loss in LOSSES.items()
            if title != "worst_error" or title in rows[0]
        }
        for name, diagnostic in DIAGNOSTICS.items()
    ]


def rounded(row: Row) -> Row:
    return {name: round(v, 4) if isinstance(v, float) else v for name, v in row.items()}


def write(rows: list[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(rounded, rows))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Saved, adapted and refitted scores under shift.")
    parser.add_argument("--output", type=Path, default=Path("docs/results"))
    commands = parser.add_subparsers(required=True)
    commands.add_parser("toy", help=toy.__doc__).set_defaults(measure=toy)
    for measure, functions in ((eeg, 8), (cifar10, 17)):
        command = commands.add_parser(measure.__name__, help=measure.__doc__)
        command.add_argument("run", type=Path)
        command.add_argument("path", type=Path, nargs="?" if measure is eeg else None)
        command.add_argument("--functions", type=int, default=functions, help="With the constant.")
        command.add_argument("--control", action=argparse.BooleanOptionalAction, default=True)
        command.set_defaults(measure=measure)
    command.add_argument("--images", type=int, default=500, help="For each corruption.")
    options = vars(parser.parse_args(arguments))
    measure, folder = options.pop("measure"), options.pop("output")

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows = list(map(rounded, measure(**options)))
    write(rows, folder / f"shift_{measure.__name__}.csv")
    write(rank_correlations(rows), path := folder / f"shift_{measure.__name__}_ranks.csv")
    for model in dict.fromkeys(row["model"] for row in rows):
        own = [row for row in rows if row["model"] == model]
        names = [name for name in own[0] if name not in ("shift", "model")]
        print(
            f"Means, {model}:",
            *(f"{n} {np.mean([r[n] for r in own]):.3f}" for n in names),
            sep="\n  ",
        )
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
