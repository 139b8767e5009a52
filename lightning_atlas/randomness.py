"""Random numbers that leave the user's random streams alone."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def run_seed(seed: int | None = None) -> int:
    """`seed`, else the one given to Lightning's `seed_everything`, else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators inside the block, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def torch_streams(device: torch.device) -> dict[str, Tensor]:
    """The state of the generators that a layer such as dropout draws from, by kind of device."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_torch_streams(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"].cpu())
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].cpu(), device)


def branch_torch_streams(*key: int) -> None:
    """Seed torch differently in each process. `seed_everything` seeds them all alike."""
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def hashed_uniform(key: Tensor, count: int) -> Tensor:
    """`count` float32 draws from the open interval (0, 1), as a pure function of an int64 `key`.

    This is SplitMix64 (Steele, Lea and Flood, 2014). Unlike a `torch.Generator`, it gives the same
    numbers on every device, and `torch.compile` can trace it.
    """
    # Adding a zero that is data stops the compiler from folding the 64-bit product below into a
    # 32-bit index, which Triton refuses.
    steps = torch.arange(1, count + 1, device=key.device) + (key & 0)
    bits = _mix(_mix(key) + steps * _signed(0x9E3779B97F4A7C15))
    return (_shift_right(bits, 41) + 0.5).float() / 2**23


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (64 - places) - 1)


def _signed(constant: int) -> int:
    return constant - 2**64
