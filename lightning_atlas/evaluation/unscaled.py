"""Noticing windows of a recording that reach a model without the scaling of its training."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_atlas.compat import trainer_of
from lightning_atlas.contracts import TakesRawInputs
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.storage import load_tensors

_NORMAL_IQR = 1.349
_CLIP = 20.0
"""By default, no scaled value is larger."""
_RAREST = 2e-4
"""Scaled windows that resemble raw ones less often than this are taken for raw."""
_FAINT = 0.03
"""Not even the quiet stretches of a scaled signal stay this near 0 for long."""
_MOST_WINDOWS = 512


@dataclass(frozen=True)
class TrainingUnits:
    """The centre and the scale that each channel had before it was scaled for training."""

    centres: tuple[float, ...]
    scales: tuple[float, ...]
    is_by_recording: bool = False
    """Whether each recording was scaled by itself, so that a new one may be in any units."""

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self | None:
        """From the state of whichever DataModule scaled windows."""
        for state in checkpoint.values():
            if isinstance(state, Mapping) and {"window", "centres", "scales"} <= state.keys():
                is_by_recording = state.get("is_by_recording", False)
                return cls(tuple(state["centres"]), tuple(state["scales"]), is_by_recording)
        return None

    @classmethod
    def of_basis(cls, path: Path, model: nn.Module) -> Self | None:
        """For a model that was not loaded with them: from its Trainer, or its run's checkpoint."""
        shape = getattr(model, "input_shape", None)
        trainer = trainer_of(model) if hasattr(model, "configure_model") else None  # type: ignore[arg-type]
        warns_by_itself = getattr(model, "training_units", None) and trainer is None
        if warns_by_itself or (isinstance(shape, tuple) and len(shape) != 2):
            return None
        if isinstance(data := getattr(trainer, "datamodule", None), TakesRawInputs):
            return cls.in_checkpoint({"data": data.state_dict()})  # type: ignore[attr-defined]
        for checkpoint in sorted(path.parent.glob("checkpoints/*.ckpt"))[-1:]:
            with suppress(InputError):
                return cls.in_checkpoint(load_tensors(checkpoint, mmap=True))
        return None

    def warn_if_raw(self, inputs: Tensor) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        if inputs.ndim != 3 or len(self.scales) != inputs.shape[1] or not inputs.numel():
            return
        try:
            windows = inputs.detach()[:: -(-len(inputs) // _MOST_WINDOWS)].cpu().double().numpy()
        except RuntimeError:  # Under `torch.func`, a tensor has no values to read.
            return
        if np.isfinite(windows).all() and self.look_raw(windows):
            message = (
                "These windows look like the raw recording, and the model was trained on scaled "
                "ones, so its outputs will be wrong. Give the recording to "
                "load_run(folder).transform or .eigenfunctions, which scale it."
            )
            warnings.warn(message, AtlasWarning, stacklevel=1)

    def look_raw(self, windows: np.ndarray) -> bool:
        """Whether, in most channels, `[windows, channels, time]` fit the raw units and not ours.

        It goes by quartiles, so that spikes don't count.
        """
        low, high = np.quantile(windows, [0.25, 0.75], axis=(0, 2))
        size, spread = np.maximum(abs(low), abs(high)), (high - low) / _NORMAL_IQR
        swings = _swings(np.median(windows, axis=2))
        if self.is_by_recording:  # Any units could be the raw ones, so a gross misfit counts too.
            is_faint = (size < _RAREST) | ((size < _FAINT) & (swings > 1))
            is_loud = (size > 3) & (np.quantile(abs(windows), 0.98, axis=(0, 2)) > _CLIP)
            if 2 * ((is_faint & (spread > 0)) | is_loud).sum() > (size > 0).sum():
                return True
        centres, scales = np.array(self.centres), np.array(self.scales)
        from_centre = np.maximum(abs(low - centres), abs(high - centres))
        is_large = (size > 3) & (from_centre / scales < np.minimum(size / 3, 10))
        if 2 * is_large.sum() > (size > 0).sum() and abs(windows).max() > _CLIP:
            return True

        is_ordinary = (spread > 0.4) & (abs(low + high) < 2)
        # Roughly the chance that a stretch of a scaled signal, with heavy tails, lies this near.
        chance = (np.maximum(from_centre, scales) / (1 + centres**2)).clip(max=1)
        # A quiet signal rests near 0 in all channels at once, so a centre there says less.
        is_off_zero = abs(centres) > 2 * scales
        slack = np.where(is_off_zero, 5, 2)
        is_alike = (from_centre < slack * scales) & (spread > scales / slack)
        # A slow signal can pass through the raw range, so count the swings in it, not the windows.
        stretches = np.where(is_alike, 1 + swings, 1)
        stretches *= np.where(is_off_zero, min(len(centres), 2), 1)
        surprise = np.where(is_ordinary, 0, -np.log(chance) * stretches)[spread > 0]
        return bool(surprise.size and np.median(surprise) > -np.log(_RAREST))


def are_flat_or_clipped(windows: Tensor) -> bool:
    """Whether scaling has wiped out most channels, as it does to a recording in other units."""
    low, high = np.quantile(windows.cpu().numpy(), [0.25, 0.75], axis=(0, 2))
    is_flat, is_clipped = (low < high) & (high - low < _FAINT / 5), np.maximum(-low, high) >= _CLIP
    return bool(2 * (is_flat | is_clipped).sum() > len(low))


def _swings(series: np.ndarray) -> np.ndarray:
    """How often each column goes from its lowest quarter to its highest and back."""
    low, high = np.quantile(series, [0.25, 0.75], axis=0)
    sides = (series > high).astype(int) - (series < low)
    return np.array([np.count_nonzero(np.diff(side[side != 0])) // 2 for side in sides.T])
