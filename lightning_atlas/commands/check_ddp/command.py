"""`lightning-atlas check-ddp`: do many processes learn what one learns from their joint batch?"""

import warnings
from argparse import ArgumentParser
from collections.abc import Iterable
from math import inf
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas import distributed
from lightning_atlas.commands.check_ddp.cases import CASES, GPU_CASES, INPUT_SHAPE
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.randomness import seeded

TOLERANCE = 1e-9
_STEPS, _BATCH_SIZE = 3, 4
_QUANTITIES = ("loss", "gradients", "weights")

Trace = dict[str, Tensor] | str
"""Each quantity's values at all steps, or the error that ended the training."""


def main(arguments: list[str]) -> int:
    parser = ArgumentParser("lightning-atlas check-ddp", description=__doc__)
    parser.add_argument("--accelerator", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--devices", type=int, help="default: every GPU, or 2 CPU processes")
    parser.add_argument("--method", action="append", help="only DIMUA, say, or package.YourClass")
    options = parser.parse_args(arguments[1:])
    accelerator, devices = _hardware(options.accelerator, options.devices)
    names = _chosen(options.method or [], accelerator)
    print(f"One process against {devices} ({accelerator}): {_STEPS} steps in float64.\n")
    alone = _traces(names, devices, accelerator, together=False)
    for name, trace in alone.items():
        if isinstance(trace, str):
            raise InputError(f"{name} does not train on one process either: {trace}")
    job = names, devices, accelerator, True
    by_rank = on_processes(devices, _traces, *job, accelerator=accelerator)

    width, failed = max(map(len, ["Largest difference", *names])), 0
    print("Largest difference".ljust(width) + "".join(f"{name:>11}" for name in _QUANTITIES))
    for name in names:
        traces = [own[name] for own in by_rank]
        gaps = [max(_gap(alone[name], own, quantity) for own in traces) for quantity in _QUANTITIES]
        error = next((trace for trace in traces if isinstance(trace, str)), "")
        outcome = "ok" if max(gaps) <= TOLERANCE else f"FAILED {error}".strip()
        print(f"{name:<{width}}{''.join(f'{gap:>11.1e}' for gap in gaps)}  {outcome}")
        failed += outcome != "ok"
    verdict = f"{failed} of {len(names)} did not agree" if failed else "All agree"
    print(f"\n{verdict} to {TOLERANCE:g}.")
    return 1 if failed else 0


def _hardware(accelerator: str, devices: int | None) -> tuple[str, int]:
    gpus = torch.cuda.device_count()
    on_gpus = accelerator == "cuda" or (accelerator == "auto" and gpus >= 2)
    fewest, usual, most = (1, gpus, gpus) if on_gpus else (2, 2, 64)
    devices = usual if devices is None else devices
    if not fewest <= devices <= most:
        cure = f"This machine has {gpus} GPU(s), and --accelerator cpu needs none." * on_gpus
        raise InputError(f"--devices must be from {fewest} to {most}, not {devices}. {cure}")
    return "cuda" if on_gpus else "cpu", devices


def _chosen(methods: list[str], accelerator: str) -> list[str]:
    """The cases of our methods, and users' own classes by their paths."""
    cases = [*CASES, *(GPU_CASES if accelerator == "cuda" else ())]
    method_of = {name: name.partition(",")[0] for name in cases}
    names = []
    for method in dict.fromkeys(methods):
        if "." not in method:
            require_choice("--method", method, dict.fromkeys(method_of.values()))
        names += [name for name in cases if method_of[name] == method] or [method]
    return names or cases


class _Tracer(Callback):
    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = {quantity: [] for quantity in _QUANTITIES}

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._keep("loss", [distributed.mean_across(loss)])

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        self._keep("gradients", (p.grad for p in module.parameters() if p.grad is not None))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._keep("weights", module.state_dict().values())

    def _keep(self, quantity: str, tensors: Iterable[Tensor]) -> None:
        self.values[quantity] += [own.detach().cpu().double().flatten().clone() for own in tensors]


def _traces(names: list[str], devices: int, accelerator: str, together: bool) -> dict[str, Trace]:
    set_up_process()
    traces: dict[str, Trace] = {}
    for name in names:
        try:
            with warnings.catch_warnings(action="ignore"), seeded(0):
                make = (CASES | GPU_CASES).get(name) or resolve_name(name)
                traces[name] = _train(make(), devices, accelerator, together)
        except Exception as error:  # Such as DDP's, about a parameter that got no gradient.
            traces[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    return traces


def _train(model: LightningModule, devices: int, accelerator: str, together: bool) -> Trace:
    shape = getattr(model, "input_shape", None) or INPUT_SHAPE
    generator = torch.Generator().manual_seed(0)
    views = torch.rand(_STEPS, 2, devices * _BATCH_SIZE, *shape, generator=generator).double()
    if together:
        views = views.chunk(devices, dim=2)[distributed.rank()]
    tracer = _Tracer()
    trainer = Trainer(
        accelerator=accelerator,
        devices=devices if together else 1,
        strategy="ddp" if together else "auto",
        plugins=[LightningEnvironment()],  # Ignore SLURM: we started these processes.
        sync_batchnorm=accelerator == "cuda",
        precision="64-true",
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[tracer],
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(model, DataLoader(TensorDataset(*views.unbind(1)), batch_size=None))
    return {quantity: torch.cat(values) for quantity, values in tracer.values.items()}


def _gap(expected: Any, found: Trace, quantity: str) -> float:
    if isinstance(found, str) or found[quantity].shape != expected[quantity].shape:
        return inf
    return float((found[quantity] - expected[quantity]).abs().nan_to_num(inf, inf).max())
