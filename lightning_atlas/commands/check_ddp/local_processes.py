"""Running one function on several processes of this machine that form a process group."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import multiprocessing

from lightning_atlas import distributed
from lightning_atlas.storage import load_tensors, save_tensors

_PATIENCE = timedelta(minutes=10)
_SLOW_IMPORTS = ["torch._dynamo", "lightning_atlas.commands.train"]


def on_processes(
    count: int, function: Callable[..., Any], *arguments: Any, accelerator: str | None = "cpu"
) -> list[Any]:
    """Each process's `function(*arguments)`, which returns tensors and plain values.

    A DDP Trainer that `function` makes joins the group, and starts no processes of its own. With
    `accelerator=None` the processes form no group.
    """
    start = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    if start == "forkserver":  # Import once for all processes.
        multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with TemporaryDirectory() as name:
        folder = Path(name)
        job = count, accelerator, folder, function, arguments
        multiprocessing.start_processes(_run, job, count, start_method=start)
        return [load_tensors(folder / f"{rank}.pt")["result"] for rank in range(count)]


def _run(
    rank: int,
    count: int,
    accelerator: str | None,
    folder: Path,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", OMP_NUM_THREADS="1")
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if accelerator is None:
        result = function(*arguments)
    else:
        with distributed.local_group(folder / "store", rank, count, accelerator, _PATIENCE):
            result = function(*arguments)
    save_tensors({"result": result}, folder / f"{rank}.pt")
