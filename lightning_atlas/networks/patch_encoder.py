"""ST-DIM's encoder, which returns local patches beside its trunk features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.networks.distinct_windows import convolve, convolve_pixels
from lightning_atlas.networks.encoders import MLP
from lightning_atlas.networks.foreground import Foreground
from lightning_atlas.networks.initialisation import orthogonal
from lightning_atlas.networks.temporal import TemporalConvNet

ATARI_LAYERS = ((32, 8, 4), (64, 4, 2), (128, 4, 2), (64, 3, 1))
SMALL_IMAGE_LAYERS = ((32, 4, 2), (64, 3, 1), (128, 3, 2), (64, 3, 1))

# With more distinct first-layer windows than this, nearly all deeper windows are distinct.
_MAX_DISTINCT_SHARE = 0.1


class PatchEncoder(nn.Module):
    """Convolutions with ReLU. The last but one gives the patches, and the last the trunk.

    On a 210×160 frame the default layers return `[batch, 128, 11, 8]` and `[batch, 3456]`.
    Inputs are uint8, or floats in [0, 1].

    Args:
        in_channels: The channels of an input.
        layers: (channels, kernel size, stride) of each convolution.
        reuse_windows: On the CPU, compute repeated windows of uint8 frames once, and in a compiled
            step fold the first stride into channels. The result is the same to rounding, but hooks
            on the convolutions are not called.
        foreground_shape: A frame's `[channels, height, width]`, to read only its `Foreground`.
            A method fits the background before it trains. None reads the raw frame.
    """

    def __init__(
        self,
        in_channels: int = 1,
        layers: Sequence[Sequence[int]] = ATARI_LAYERS,
        reuse_windows: bool = True,
        foreground_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if len(layers) < 2 or any(len(layer) != 3 for layer in layers):
            raise InputError("layers must list two or more (channels, kernel size, stride).")
        require_at_least(1, in_channels=in_channels, layers=min(map(min, layers)))
        self.in_channels, self.reuse_windows = in_channels, reuse_windows
        self.layers = [list(layer) for layer in layers]
        self.foreground_shape = foreground_shape and list(foreground_shape)
        self.foreground = Foreground(foreground_shape) if foreground_shape else None
        fan_ins = [in_channels, *(layer[0] for layer in layers[:-1])]
        self.convolutions = nn.ModuleList(
            orthogonal(nn.Conv2d(fan_in, channels, size, stride))
            for fan_in, (channels, size, stride) in zip(fan_ins, layers, strict=True)
        )

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        frames = frames if self.foreground is None else self.foreground(frames)
        maps = self._distinct_maps(frames) if self._can_reuse_windows(frames) else None
        patches, last = maps or self._dense_maps(frames)
        return patches, last.flatten(1)

    def _dense_maps(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self._layers()
        if self.foreground is not None:
            frames = self.foreground.shades[frames.long()]
        elif frames.dtype == torch.uint8:
            frames = frames.to(first.weight.dtype).div_(255)
        size, stride = self.layers[0][1:]
        if self.reuse_windows and torch.compiler.is_compiling() and size % stride == 0:
            patches = last = convolve_folded(frames, first).relu_()
        else:
            # `to` sets channels-last strides even for one channel, where `contiguous` does not.
            patches = last = first(frames.to(memory_format=torch.channels_last)).relu_()
        for layer in others:
            patches, last = last, layer(last).relu_()
        return patches, last

    def _distinct_maps(self, frames: Tensor) -> tuple[Tensor, Tensor] | None:
        first, *others = self._layers()
        shades = None if self.foreground is None else self.foreground.shades
        patches = last = convolve_pixels(frames, first, _MAX_DISTINCT_SHARE, shades)
        if patches is None or last is None:
            return None
        for layer in others:
            patches, last = last, convolve(last, layer)
        return patches.dense(), last.dense()

    def _can_reuse_windows(self, frames: Tensor) -> bool:
        # Data-dependent shapes would stall a GPU or break a trace, and summing thousands of
        # gradients into one row needs full precision.
        return (
            self.reuse_windows
            and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            and frames.is_cpu
            and frames.dtype == torch.uint8
            and frames.shape[1] == self.in_channels == 1
            and len(frames) > 0
            and not torch.is_autocast_enabled("cpu")
            and self._layers()[0].weight.dtype in (torch.float32, torch.float64)
        )

    def _layers(self) -> list[nn.Conv2d]:
        return list(self.convolutions)  # type: ignore[arg-type]


class VectorPatchEncoder(nn.Module):
    """An MLP for vectors. Its hidden layer is the only patch, and its last layer the trunk."""

    def __init__(self, in_features: int, width: int = 256) -> None:
        super().__init__()
        require_at_least(1, in_features=in_features, width=width)
        self.in_features, self.width = in_features, width
        self.hidden, self.last = MLP(in_features, [width, width]), MLP(width, [width])

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(vectors)
        return hidden[:, :, None, None], self.last(hidden)


class WindowPatchEncoder(nn.Module):
    """For `[channels, time]`: a `TemporalConvNet` whose last map but one gives the patches."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels, self.network = channels, TemporalConvNet(channels, kernel_size=5)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.network.layers[:-3](windows)
        return patches, self.network.layers[-3:](patches).flatten(1)


def convolve_folded(frames: Tensor, layer: nn.Conv2d) -> Tensor:
    """`layer(frames)` after space-to-depth, for a kernel whose size is a multiple of its stride.

    The paper's 8×8 kernel on one channel becomes 2×2 on 16 channels, which suits tensor cores.
    """
    stride = layer.stride[0]
    height, width = (side - side % stride for side in frames.shape[2:])
    folded = F.pixel_unshuffle(frames[:, :, :height, :width], stride)
    folded = folded.contiguous(memory_format=torch.channels_last)
    return F.conv2d(folded, F.pixel_unshuffle(layer.weight, stride), layer.bias)


def patch_encoder_for(input_shape: Sequence[int], foreground: bool = False) -> nn.Module:
    """The paper's encoder for Atari-sized images, and others for small ones, windows or vectors."""
    if foreground and len(input_shape) != 3:
        raise InputError(
            f"foreground needs frames, and the data has shape {list(input_shape)}. Set it to false."
        )
    if len(input_shape) == 1:
        return VectorPatchEncoder(input_shape[0])
    if len(input_shape) == 2:
        return WindowPatchEncoder(input_shape[0])
    if len(input_shape) != 3 or min(input_shape[1:]) < 20:
        raise InputError(
            "The default patch encoder needs vectors, windows, or [channels, height, width] images "
            f"of at least 20×20, and the data has shape {list(input_shape)}. Pass `encoder`, or "
            "use KernelContrastive."
        )
    is_large = min(input_shape[1:]) >= 84
    layers = ATARI_LAYERS if is_large else SMALL_IMAGE_LAYERS
    return PatchEncoder(
        input_shape[0], layers, foreground_shape=input_shape if foreground else None
    )
