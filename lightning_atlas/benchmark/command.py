"""`lightning-atlas benchmark`"""

import argparse
import warnings
from importlib import import_module

import torch

from lightning_atlas.commands.process import set_up_process
from lightning_atlas.errors import InputError

_JOBS = ("step", "overhead", "probe", "eigenfunctions", "estimator", "augmentation")
_SLOW_JOBS = ("time_to_score",)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "lightning-atlas benchmark", description="Time our code against plain code, in one run."
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ...")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_JOBS + _SLOW_JOBS,
        default=_JOBS,
        help="jobs to time. time_to_score is slow, and runs only when named",
    )
    options = parser.parse_args(arguments[1:])
    device = _usable_device(options.device)
    set_up_process()
    warnings.filterwarnings("ignore", ".*`validation_step`|GPU available but not used")

    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads")
    print(f"{'':<52}{'ours, ms':>12}{'plain, ms':>12}{'speed-up':>10}")
    for job in options.only:
        torch.manual_seed(0)
        for row in import_module(f"lightning_atlas.benchmark.{job}").run(device):
            times = f"{1e3 * row.our_seconds:>12.3f}{1e3 * row.plain_seconds:>12.3f}"
            print(f"{row.job:<52}{times}{row.speedup:>9.1f}×", flush=True)
            if row.remark:
                print(f"    {row.remark}", flush=True)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device {name!r} here. Use --device cpu.") from error
