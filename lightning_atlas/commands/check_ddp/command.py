"""`lightning-atlas check-ddp`: do many processes learn what one learns from their joint batch?"""

import warnings
from argparse import ArgumentParser
from math import inf
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas import distributed
from lightning_atlas.commands.check_ddp.cases import CASES, GPU_CASES, INPUT_SHAPE, Case
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.errors import InputError, did_you_mean, require_at_least
from lightning_atlas.randomness import seeded

TOLERANCE = 1e-9
_STEPS, _BATCH_SIZE = 3, 4
_MOST_CPU_PROCESSES = 64
_QUANTITIES = ("loss", "gradients", "weights")

Trace = dict[str, dict[str, Tensor]]
"""For each quantity, its tensors by name and step."""


class Verdict(NamedTuple):
    """The largest differences from one process, over all steps and processes."""

    loss: float
    gradients: float
    weights: float
    error: str = ""

    @property
    def passed(self) -> bool:
        return max(self.loss, self.gradients, self.weights) <= TOLERANCE


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments[1:])
    accelerator, devices = _hardware(options.accelerator, options.devices)
    names = _chosen(options.method, accelerator)
    set_up_process()
    where = "GPU(s) with NCCL" if accelerator == "cuda" else "CPU process(es) with gloo"
    print(
        f"{devices} {where} and batches of {_BATCH_SIZE}, against one process and batches of "
        f"{devices * _BATCH_SIZE}: {_STEPS} steps in float64.\n",
        flush=True,
    )
    verdicts = check(names, devices, accelerator)
    print(_table(verdicts))
    failed = sum(not verdict.passed for verdict in verdicts.values())
    outcome = f"{failed} of {len(verdicts)} did not agree" if failed else "All agree"
    print(f"\n{outcome} to {TOLERANCE:g}.")
    return 1 if failed else 0


def check(names: list[str], devices: int, accelerator: str) -> dict[str, Verdict]:
    """Train each named case, or class by its import path, on one process and on `devices`."""
    alone = _traces(names, devices, accelerator, together=False)
    for name, trace in alone.items():
        if isinstance(trace, str):
            raise InputError(f"{name} does not train on one process either: {trace}")
    by_rank = on_processes(
        devices, _traces, names, devices, accelerator, True, accelerator=accelerator
    )
    return {name: _compare(alone[name], [traces[name] for traces in by_rank]) for name in names}


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="lightning-atlas check-ddp",
        description="Check that several processes give the loss, gradients and weights of one "
        "process with their joint batch. The exit status is 1 if they do not.",
    )
    parser.add_argument(
        "--accelerator",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="auto takes the GPUs if there are at least two.",
    )
    parser.add_argument("--devices", type=int, help="Default: every GPU, or 2 CPU processes.")
    parser.add_argument(
        "--method",
        action="append",
        help="Only this method, such as DIMUA, or your own, as package.module.Class. Yours is "
        "built with no arguments, and gets pairs of random inputs. May be repeated.",
    )
    return parser


def _hardware(accelerator: str, devices: int | None) -> tuple[str, int]:
    gpus = torch.cuda.device_count()
    if accelerator == "auto":
        accelerator = "cuda" if gpus >= 2 else "cpu"
    if accelerator == "cpu":
        devices = 2 if devices is None else devices
        if not 2 <= devices <= _MOST_CPU_PROCESSES:
            raise InputError(f"--devices must be from 2 to {_MOST_CPU_PROCESSES}, not {devices}.")
        return accelerator, devices
    devices = max(gpus, 1) if devices is None else devices
    require_at_least(1, devices=devices)
    if devices > gpus:
        raise InputError(
            f"The check needs {devices} GPU(s), and this machine has {gpus}. Lower --devices, or "
            "use --accelerator cpu."
        )
    return accelerator, devices


def _chosen(wanted: list[str] | None, accelerator: str) -> list[str]:
    known = [*CASES, *(GPU_CASES if accelerator == "cuda" else ())]
    names = []
    trainable = {name.partition(",")[0] for name in CASES}
    for method in wanted or ():
        if method in trainable:
            names += [name for name in known if name.partition(",")[0] == method]
        elif "." in method:
            _case(method)
            names.append(method)
        else:
            hint = did_you_mean(method, sorted(trainable))
            raise InputError(f"There is no method {method!r} to train. {hint}")
    return list(dict.fromkeys(names)) or known


def _case(name: str) -> Case:
    if case := (CASES | GPU_CASES).get(name):
        return case
    try:
        kind = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name}: {error}. Put its folder in PYTHONPATH.") from None
    if not (isinstance(kind, type) and issubclass(kind, LightningModule)):
        raise InputError(f"{name} is not a LightningModule. Name your method's class.")
    return kind  # type: ignore[return-value]


class _Tracer(Callback):
    def __init__(self) -> None:
        self.trace: Trace = {quantity: {} for quantity in _QUANTITIES}

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._keep("loss", trainer, {"loss": distributed.mean_across(loss)})

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        named = module.named_parameters()
        self._keep("gradients", trainer, {n: p.grad for n, p in named if p.grad is not None})

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._keep("weights", trainer, module.state_dict())

    def _keep(self, quantity: str, trainer: Trainer, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            copy = tensor.detach().to("cpu", torch.float64, copy=True)
            self.trace[quantity][f"{name} at step {trainer.global_step}"] = copy


def _traces(names: list[str], devices: int, accelerator: str, together: bool) -> dict[str, Any]:
    """Each case's trace, or else the first line of its error."""
    set_up_process()
    traces: dict[str, Any] = {}
    for name in names:
        try:
            with warnings.catch_warnings(action="ignore"), seeded(0):
                traces[name] = _train(_case(name)(), devices, accelerator, together)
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
    return tracer.trace


def _compare(alone: Trace, by_rank: list[Trace | str]) -> Verdict:
    if errors := [trace for trace in by_rank if isinstance(trace, str)]:
        return Verdict(inf, inf, inf, errors[0])
    traces = cast(list[Trace], by_rank)
    loss, gradients, weights = (
        max(_difference(alone[quantity], trace[quantity]) for trace in traces)
        for quantity in _QUANTITIES
    )
    return Verdict(loss, gradients, weights)


def _difference(expected: dict[str, Tensor], found: dict[str, Tensor]) -> float:
    if not expected or expected.keys() != found.keys():
        return inf
    gaps = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return float(gaps.abs().nan_to_num(inf, inf).max())


def _table(verdicts: dict[str, Verdict]) -> str:
    width = max(map(len, ["Largest difference", *verdicts]))
    lines = ["Largest difference".ljust(width) + "".join(f"{name:>11}" for name in _QUANTITIES)]
    for name, verdict in verdicts.items():
        numbers = "".join(f"{getattr(verdict, quantity):>11.1e}" for quantity in _QUANTITIES)
        outcome = "ok" if verdict.passed else f"FAILED {verdict.error}".strip()
        lines.append(f"{name:<{width}}{numbers}  {outcome}")
    return "\n".join(lines)
