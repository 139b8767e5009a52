"""Small stand-ins for every kind of data, and the flags that shrink a recipe to seconds."""

import struct

import numpy as np
import torch
from PIL import Image

FEW_STEPS = [
    "--trainer.accelerator=cpu",
    "--trainer.max_steps=4",
    "--trainer.val_check_interval=4",
    "--trainer.log_every_n_steps=2",
    "--trainer.limit_val_batches=1",
    "--trainer.limit_test_batches=1",
]
# Boxing's episodes give every split some frames even when they are this short.
BOXING = {"game": "Boxing", "pretrain_steps": 560, "probe_steps": 560, "num_workers": 0}


def small_dim_ua(data_dir):
    data = BOXING | {"data_dir": data_dir, "batch_size": 8}
    return ["--model.chart_dim=64", *(f"--data.{name}={value}" for name, value in data.items())]


def write_images(folder, names=("a", "b"), count=40):
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(folder / name / f"{number}.png")
    return folder


def write_mnist(data_dir):
    folder = data_dir / "MNIST" / "raw"
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for prefix, count in (("train", 120), ("t10k", 30)):
        pixels = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        header = struct.pack(">4I", 0x803, count, 28, 28)
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        digits = np.arange(count, dtype=np.uint8) % 10
        header = struct.pack(">2I", 0x801, count)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(header + digits.tobytes())
    return data_dir


def write_heartbeats(path, rows=3000):
    """A periodic signal with the columns of the tutorial's ECG."""
    time = np.arange(rows) / 120
    phase = (1.3 * time) % 1
    leads = np.sin(2 * np.pi * phase[:, None] * [1, 2])
    leads += 0.1 * np.random.default_rng(0).normal(size=leads.shape)
    table = np.column_stack([time, leads, 8 * phase])
    formats = ["%.4f", "%.3f", "%.3f", "%d"]
    np.savetxt(path, table, formats, ",", header="time_s,MLII,V5,beat_phase", comments="")
    return path


def write_episodes(path, count=10, length=12):
    """A dot that moves along a row, in D4RL's layout. The reward is its column."""
    rng = np.random.default_rng(0)
    columns = (rng.integers(20, size=(count, 1)) + np.arange(length)).ravel()
    frames = rng.integers(30, size=(len(columns), 24, 32, 3), dtype=np.uint8)
    frames[np.arange(len(columns)), 8:16, columns] = 255
    ends = np.arange(len(columns)) % length == length - 1
    np.savez(path, observations=frames, rewards=columns + 0.5, terminals=ends)
    return path


def authors_state(head, channels=1, width=16):
    """Random weights under the authors' names. `head` is a layer's name, or a number of charts."""
    shapes = {
        "main.0": (32, channels, 8, 8),
        "main.2": (64, 32, 4, 4),
        "main.4": (128, 64, 4, 4),
        "main.6": (64, 128, 3, 3),
    }
    if isinstance(head, str):
        shapes[head] = width, 3456
    else:
        shapes |= {f"coords.{chart}": (width, 3456) for chart in range(head)}
        shapes["q.0"] = head, 3456
    state = {}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = torch.nn.init.kaiming_normal_(torch.empty(shape))
        state[f"{name}.bias"] = 0.01 * torch.randn(shape[0])
    return state
