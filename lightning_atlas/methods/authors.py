"""Reading the encoder files that the ST-DIM and DIM-UA authors' code saves."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.patch_contrast import PatchContrast
from lightning_atlas.methods.dim_ua import DIMUA
from lightning_atlas.methods.st_dim import STDIM
from lightning_atlas.storage import load_tensors

_FRAME = (210, 160)
_PARTS = ("weight", "bias")


def load_authors_weights(path: str | Path) -> PatchContrast:
    """A `DIMUA` or an `STDIM`, in evaluation mode, whose output is that of the authors' encoder.

    Their files hold no score maps, so those are new, and the loss means nothing until they are
    trained. Probes, the spectrum and the atlas need only what the file holds.

    Args:
        path: The `encoder.pt` or `<game>.pt` of a run with their default Nature encoder.
    """
    theirs = load_tensors(path)
    theirs.pop("mask_token", None)  # Used only when inputs are masked.
    try:
        ours = _renamed(theirs)
        shape = [ours["encoder.convolutions.0.weight"].shape[1], *_FRAME]
        *charts, width, _ = ours["head.weight"].shape
        model = (
            DIMUA(charts[0], width, input_shape=shape)
            if charts
            else STDIM(width, input_shape=shape)
        )
        model.load_state_dict(model.state_dict() | ours)
    except (KeyError, IndexError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{path} is not the Nature encoder of the ST-DIM or DIM-UA authors' code, for 210×160 "
            "frames. Use their encoder.pt, or load_from_checkpoint for a checkpoint of ours."
        ) from error
    return model.eval()


def _renamed(theirs: dict[str, Any]) -> dict[str, Tensor]:
    """Their tensors under our names. Raises KeyError if one is missing or left over."""
    left, ours = dict(theirs), {}
    num_charts = sum(name.startswith("coords.") for name in left) // len(_PARTS)
    for part in _PARTS:
        for layer in range(4):  # A ReLU follows each convolution in their `main`.
            ours[f"encoder.convolutions.{layer}.{part}"] = left.pop(f"main.{2 * layer}.{part}")
        if num_charts:
            charts = [left.pop(f"coords.{chart}.{part}") for chart in range(num_charts)]
            ours[f"head.{part}"] = torch.stack(charts)
            ours[f"head.gate.{part}"] = left.pop(f"q.0.{part}")
        else:  # ST-DIM's last layer, as the DIM-UA code or the original code names it.
            head = "output" if "output.weight" in theirs else "main.9"
            ours[f"head.{part}"] = left.pop(f"{head}.{part}")
    if left:
        raise KeyError(next(iter(left)))
    return ours
