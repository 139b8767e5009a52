"""From the estimator's `method` and `encoder`, names or instances, to a model of its own."""

import inspect
from collections.abc import Iterable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import methods, networks
from lightning_atlas.contracts import AdaptsToData
from lightning_atlas.copies import copy_of
from lightning_atlas.errors import InputError, did_you_mean
from lightning_atlas.losses.kernel import spectral_loss
from lightning_atlas.methods.base import OptimizerFactory, PairMethod
from lightning_atlas.methods.base.eigenfunction_method import EigenfunctionMethod
from lightning_atlas.methods.base.patch_contrast import PatchContrast
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.patch_encoder import PatchEncoder, patch_encoder_for

_SPARE_OUTPUTS = 4
_WIDTH = 64
_RATE, _RATE_FOR_IMAGES = 1e-2, 2e-3


class DirectedContrast(PairMethod):
    """The spectral loss on K = f(anchor) · g(positive), whose minimum spans the singular functions.

    Our other kernel methods give both views one head, so they learn nothing of a cycle.
    """

    compares_pairs = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        embedding_dim: int = 64,
        optimizer: OptimizerFactory | None = None,
        input_shape: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, None, _RATE)
        self.embedding_dim = embedding_dim
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        self.anchor_head = nn.Linear(feature_width(encoded), self.embedding_dim)
        self.positive_head = nn.Linear(feature_width(encoded), self.embedding_dim)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        now, later = self.encode(torch.cat([anchor, positive])).chunk(2)
        return {"spectral": spectral_loss(self.anchor_head(now) @ self.positive_head(later).T)}


class PatchAdapter(nn.Module):
    """Drops an encoder's patches, or offers its features as a single patch."""

    def __init__(self, encoder: nn.Module, with_patches: bool) -> None:
        super().__init__()
        self.encoder, self.with_patches = encoder, with_patches

    def forward(self, inputs: Tensor) -> Any:
        encoded = self.encoder(inputs)
        if not self.with_patches:
            return encoded[1]
        return (encoded[..., None, None], encoded) if torch.is_tensor(encoded) else encoded


def make_model(settings: Any, shape: tuple[int, ...]) -> PairMethod:
    """The model that a `PairEigenfunctions` describes. New weights come from torch's generator."""
    method, rate = settings.method, settings.learning_rate
    outputs = settings.n_components + _SPARE_OUTPUTS
    if isinstance(method, PairMethod):
        if rate is not None:
            raise InputError("method is an instance, so give it the learning_rate itself.")
        method, encoder = copy_of(method), _encoder(settings, type(method), shape)
        if encoder is None:
            _adapt(getattr(method, "encoder", None), shape, settings.sampling_rate)
        return method.copy_for(shape, encoder, seed=int(torch.randint(2**31, ())))

    arguments: dict[str, Any] = {} if rate is None else {"learning_rate": rate}
    kind: Any
    if method is None:
        kind = DirectedContrast if settings.cca else methods.KernelContrastive
        rate = rate or (_RATE_FOR_IMAGES if len(shape) == 3 else _RATE)
        optimizer = partial(torch.optim.AdamW, lr=rate, betas=(0.9, 0.95), weight_decay=0.1)
        arguments = {"embedding_dim": outputs, "optimizer": optimizer}
    else:
        kind = getattr(methods, _exported_name("method", method, methods.__all__))
        if "name" in inspect.signature(kind).parameters:
            raise InputError(f"{method} needs a model's name. Pass method={kind.__name__}(name).")
        if issubclass(kind, EigenfunctionMethod):
            arguments["num_eigenfunctions"] = outputs
    return kind(encoder=_encoder(settings, kind, shape), input_shape=shape, **arguments)


def linear_model(shape: tuple[int, ...]) -> PairMethod:
    """A model whose features are its inputs."""
    return methods.KernelContrastive(nn.Flatten(), input_shape=shape)


def _encoder(settings: Any, kind: type, shape: tuple[int, ...]) -> nn.Module | None:
    """An encoder whose output suits methods of this kind, or None to keep the method's."""
    needs_patches = issubclass(kind, PatchContrast)
    is_for_images = isinstance(getattr(settings.method, "encoder", None), PatchEncoder | None)
    if isinstance(settings.encoder, nn.Module):
        encoder = copy_of(settings.encoder)
    elif settings.encoder is not None:
        encoder = _named_encoder(settings.encoder, shape)
    elif len(shape) < 3 and (settings.method is None or (needs_patches and is_for_images)):
        widths, is_window = [max(_WIDTH, 4 * settings.n_components)] * 2, len(shape) == 2
        encoder = (
            networks.WindowEncoder(widths=widths) if is_window else networks.MLP(shape[0], widths)
        )
    else:
        return None
    _adapt(encoder, shape, settings.sampling_rate)
    fits = needs_patches == isinstance(encoder, PatchEncoder)
    return encoder if fits else PatchAdapter(encoder, needs_patches)


def _adapt(encoder: object, shape: tuple[int, ...], sampling_rate: float | None) -> None:
    if isinstance(encoder, AdaptsToData):
        if len(shape) == 1:
            raise InputError(
                f"{type(encoder).__name__} looks at many rows at once, and window is 1. Set both "
                "window and lag, as in window=64, lag=64."
            )
        encoder.adapt(shape, sampling_rate)


def _named_encoder(name: Any, shape: tuple[int, ...]) -> nn.Module:
    names = [each for each in networks.__all__ if not each.endswith("Head")]
    kind = getattr(networks, _exported_name("encoder", name, names))
    if kind is PatchEncoder:
        return patch_encoder_for(shape)
    sizes = {"in_features": prod(shape), "in_channels": shape[0], "size": shape[-1]}
    return kind(**{n: sizes[n] for n in inspect.signature(kind).parameters if n in sizes})


def _exported_name(argument: str, name: Any, exported: Iterable[str]) -> str:
    """`st_dim`, `ST-DIM` and `STDIM` are one name."""
    if not isinstance(name, str):
        raise InputError(f"{argument} must be a name or an instance, but it is {name!r}.")
    for choice in exported:
        if choice.lower() == name.lower().replace("_", "").replace("-", ""):
            return choice
    raise InputError(f"{argument} cannot be {name!r}. {did_you_mean(name, exported)}")
