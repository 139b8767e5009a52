"""Feeds damaged files to every reader. Each must be read, or refused in two lines that name it."""

import argparse
import io
import random
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import NamedTuple

import edfio
import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image

from lightning_atlas.data import (
    ImageFolderDataModule,
    RegionsDataModule,
    SequenceDataModule,
    TrajectoryDataModule,
)
from lightning_atlas.data.atari.annotations import game_annotations
from lightning_atlas.data.episodes.rollout import Rollout
from lightning_atlas.data.mnist.files import _read_idx
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.config_files import config_text
from lightning_atlas.recipes.finding import shipped_configs
from lightning_atlas.storage import load_tensors

TOKENS = [
    *(bytes([byte]) for byte in b",;\t|\"'\n\r #:-.[]{}&*!?%\\\0\xff\xe9"),
    *b"0 -1 1e400 1e308 -1e308 1e-320 nan inf NA null true 0x 1,5 1_0 2024-13-45 12:61".split(),
    *b"&a *a <<: !!int !!set !!binary !!timestamp --- ${x} \xef\xbb\xbf \xff\xfe".split(),
    *(text.encode() for text in ("é", "−", "²", "٣", "\u2028", "\x85", "\xa0")),
    b"9" * 5000,
    b"[" * 2000,
]


def damaged(content, rng):
    """One to three edits of single bytes, stretches, words or lines."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        start = rng.randint(0, min(len(content), rng.choice([200, len(content)])))
        stop = start + rng.choice([0, 1, 1, 4, 40])
        new = rng.choice(TOKENS)
        match rng.choice(["token", "word", "word", "line", "bytes", "remove", "cut", "all"]):
            case "word" | "line" as unit:
                pattern = rb"[\w.-]+" if unit == "word" else rb".*\n"
                if found := list(re.finditer(pattern, content)):
                    chosen = rng.choice(found[: rng.choice([8, len(found)])])
                    start, stop = chosen.span()
                    new = rng.choice([new, new, b"", 2 * chosen[0], rng.choice(found)[0]])
            case "bytes":
                new = rng.randbytes(stop - start)
            case "remove":
                new = b""
            case "cut":
                stop, new = len(content), b""
            case "all":
                content, new = content.replace(content[start : start + 1] or b",", new[:8]), b""
        content = content[:start] + new + content[stop:]
    return content


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def read_recording(path):
    labels = ["state"] if path.suffix in (".csv", ".npz") else []
    data = SequenceDataModule(path, labels, window=2, batch_size=2)
    with redirect_stdout(io.StringIO()):
        data.setup("fit")
    for split in ("train", "val", "test"):
        batches = [*data.pair_batches(split, 100), *data.labelled_batches(split)]
        assert all(part.isfinite().all() for batch in batches for part in batch)


def read_episodes(path):
    data = TrajectoryDataModule(path=path, image_size=4, batch_size=2)
    with redirect_stdout(io.StringIO()):
        data.setup("fit")
    assert all(part.isfinite().all() for batch in data.pair_batches("test", 100) for part in batch)


def as_hdf5(file, arrays):
    with h5py.File(file, "w") as content:
        content.update(arrays)


def read_layout(path):
    assert abs(RegionsDataModule(path).true_eigenvalues()[0] - 1) < 1e-9


def read_annotations(path):
    assert all(0 <= row.address < 128 for row in game_annotations("Pong", path)[1])


def read_picture(path):
    assert ImageFolderDataModule(path.parent, 4).raw_batches(path)[0].shape == (1, 3, 4, 4)


class Reader(NamedTuple):
    sample: bytes
    read: Callable[[Path], object]


def readers():
    """By the name of the file that each reads. MAT is left out: damage can crash SciPy's reader."""
    signal = np.random.default_rng(0).normal(size=(60, 2)).round(2)
    states = np.array(["rest", "run"] * 30)
    rows = [f"{t / 2},{x},{y},{states[t]}\n" for t, (x, y) in enumerate(signal)]
    table = ("time,x,y,state\n" + "".join(rows)).encode()
    pixels = np.random.default_rng(0).integers(256, size=(6, 5, 3), dtype=np.uint8)
    colour, deep = Image.fromarray(pixels), Image.fromarray(pixels[..., 0].astype(np.uint16) * 200)
    annotations = b"game,variable,address,categories\npong,ball_x,49,small\npong,score,0x0e,\n"
    notes = [edfio.EdfAnnotation(second, 1, state) for second, state in enumerate(states[:6])]
    edf = edfio.Edf([edfio.EdfSignal(signal[:, 0], 10, label="Cz")], annotations=notes)
    episodes = {"observations": signal, "actions": signal[:, 0], "step": np.arange(60) % 12}
    rollout = Path(__file__).parents[2] / "data" / "atari" / "format1.rollout"
    return {
        "config.yaml": Reader(shipped_configs()["mnist_spectral.yaml"].read_bytes(), config_text),
        "layout.json": Reader(
            b'{"grid_size": [4, 5],\n"rectangles": [[0, 3, 0, 3],\n[1, 4, 2, 5]]}\n', read_layout
        ),
        "annotations.csv": Reader(annotations, read_annotations),
        "commas.csv": Reader(table, read_recording),
        "semicolons.csv": Reader(table.replace(b",", b";").replace(b".", b","), read_recording),
        "array.npy": Reader(saved(lambda file: np.save(file, signal)), read_recording),
        "arrays.npz": Reader(
            saved(lambda file: np.savez(file, signal=signal, state=states)), read_recording
        ),
        "titled.tsv": Reader(b"# subject: ann\n" + table.replace(b",", b"\t"), read_recording),
        "table.parquet": Reader(pd.DataFrame(signal).to_parquet(), read_recording),
        "signal.edf": Reader(edf.to_bytes(), read_recording),
        "signal.h5": Reader(saved(lambda file: as_hdf5(file, {"x": signal})), read_recording),
        "episodes.npz": Reader(saved(lambda file: np.savez(file, **episodes)), read_episodes),
        "episodes.h5": Reader(saved(lambda file: as_hdf5(file, episodes)), read_episodes),
        "image.png": Reader(saved(lambda file: colour.save(file, "png")), read_picture),
        "image.jpg": Reader(saved(lambda file: colour.save(file, "jpeg")), read_picture),
        "image.tif": Reader(saved(lambda file: deep.save(file, "tiff")), read_picture),
        "mnist-labels": Reader(b"\0\0\x08\x01\0\0\0\x03\1\2\3", lambda path: _read_idx(path, ())),
        "frames.rollout": Reader(rollout.read_bytes(), lambda path: Rollout(path, {})),
        "weights.ckpt": Reader(
            saved(lambda file: torch.save({"weight": torch.ones(2)}, file)), load_tensors
        ),
    }


def trial(reader, path, seed):
    """Whether the damaged file was read. Raises if the reader broke the rule."""
    path.write_bytes(damaged(reader.sample, random.Random(seed)))
    try:
        with warnings.catch_warnings(action="ignore"):
            reader.read(path)
    except InputError as error:
        message = str(error)
    else:
        return True
    assert path.name in message, message
    assert len(message.splitlines()) <= 2, message
    return False


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="CPU time for each reader")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=list(readers()), default=list(readers()))
    options = parser.parse_args()
    torch.set_num_threads(1)
    faults = set()
    with TemporaryDirectory() as folder:
        for name in options.only:
            reader, outcomes, end = readers()[name], [], process_time() + options.seconds
            for seed in count(options.first_seed):
                try:
                    outcomes.append(trial(reader, Path(folder, name), seed))
                except Exception as error:
                    fault = name, type(error), traceback.extract_tb(error.__traceback__)[-1][:2]
                    if fault not in faults:
                        print(f"FAULT with --only {name} --first-seed {seed}")
                        print("".join(traceback.format_exception(error, limit=-3))[:2000])
                    faults.add(fault)
                if process_time() > end:
                    break
            print(f"{name}: {sum(outcomes):,} read, {outcomes.count(False):,} refused", flush=True)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
