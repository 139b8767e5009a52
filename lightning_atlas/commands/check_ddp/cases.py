"""A small model for every method, and for every option that changes its loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import SGD

from lightning_atlas import methods
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.networks.encoders import MLP
from lightning_atlas.networks.patch_encoder import PatchEncoder

Case = Callable[..., PairMethod]

INPUT_SHAPE = (1, 20, 20)
# Not Adam: it would scale a gradient that is only rounding error up to a full step.
_SGD = partial(SGD, lr=0.01)


def _small(kind: type[PairMethod], **options: Any) -> PairMethod:
    if issubclass(kind, methods.STDIM | methods.DIMUA):
        options.setdefault("encoder", PatchEncoder(1, [(4, 4, 4), (6, 2, 1), (4, 2, 2)]))
    else:
        options.setdefault("encoder", MLP(400, [16]))
    options.setdefault("optimizer", _SGD)
    options.setdefault("input_shape", list(INPUT_SHAPE))
    return kind(**options)


_ATLAS = {"num_charts": 3, "chart_dim": 5}
_dim_ua = partial(_small, methods.DIMUA, **_ATLAS)
_simclr_ua = partial(_small, methods.SimCLRUA, projection_dim=4, **_ATLAS)
_kernel = partial(_small, methods.KernelContrastive, embedding_dim=4)
_sphere = partial(_kernel, head="hypersphere", temperature=1.0)

CASES: dict[str, Case] = {
    "STDIM": partial(_small, methods.STDIM, feature_dim=5),
    "DIMUA": _dim_ua,
    "DIMUA, charts trained apart": partial(_dim_ua, optimizer=partial(_SGD, weight_decay=0.1)),
    "DIMUA, no dilation": partial(_dim_ua, dilated_targets=False),
    "DIMUA, no membership term": partial(_dim_ua, membership_weight=0.0),
    "DIMUA, uniform prior": partial(_dim_ua, uniform_prior_weight=2.0),
    "DIMUA, specialised": partial(_dim_ua, specialise=True),
    "SimCLR": partial(_small, methods.SimCLR, feature_dim=8, projection_dim=4),
    "SimCLRUA": _simclr_ua,
    "SimCLRUA, no dilation": partial(_simclr_ua, dilated_targets=False, membership_weight=0.0),
    "SimCLRUA, specialised": partial(_simclr_ua, specialise=True),
    "MSimCLR": partial(_small, methods.MSimCLR, projection_dim=4, **_ATLAS),
    "KernelContrastive, linear": _kernel,
    "KernelContrastive, fixed norm": partial(_kernel, head="fixed_norm"),
    "KernelContrastive, hypersphere": partial(_sphere, bias="none", learn_temperature=False),
    "KernelContrastive, NT-Xent": partial(_sphere, loss="nt_xent"),
    "KernelContrastive, logistic": partial(_sphere, loss="nt_logistic", bias="global"),
    "KernelContrastive, both losses": partial(_sphere, loss="nt_xent_logistic"),
    "NeuralEF": partial(_small, methods.NeuralEF, num_eigenfunctions=3, momentum=0.6),
    "SpIN": partial(
        _small, methods.SpIN, num_eigenfunctions=3, momentum=0.6, covariance_momentum=0.5
    ),
    "VICReg": partial(_small, methods.VICReg, hidden_widths=[6], embedding_dim=4),
    "EdgePrediction": partial(_small, methods.EdgePrediction, num_edges=400),
    "EdgePrediction, corners": partial(
        _small, methods.EdgePrediction, num_edges=200, num_shapes=120, num_cells=80
    ),
}
GPU_CASES: dict[str, Case] = {
    "SimCLR, SyncBatchNorm": partial(CASES["SimCLR"], encoder=None, backbone="small"),
}
