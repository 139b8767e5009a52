from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_atlas.errors import InputError
from lightning_atlas.networks import PatchEncoder, distinct_windows
from lightning_atlas.networks.distinct_windows import convolve, convolve_pixels
from lightning_atlas.networks.patch_encoder import convolve_folded, patch_encoder_for
from tests.networks.sprites import sprite_frames


def flops(encoder, frames):
    with FlopCounterMode(display=False) as counter:
        encoder(frames)
    return counter.get_total_flops()


def test_the_default_is_the_papers_encoder():
    encoder = PatchEncoder()
    patches, trunk = encoder(sprite_frames(2))
    assert patches.shape == (2, 128, 11, 8)
    assert trunk.shape == (2, 3456)
    for layer in encoder.convolutions:
        rows = layer.weight.detach().flatten(1)
        torch.testing.assert_close(rows @ rows.T, 2 * torch.eye(len(rows)), atol=1e-5, rtol=0)
        assert not layer.bias.any()


@given(
    st.tuples(st.integers(1, 8), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2)),
    st.tuples(st.integers(1, 3), st.integers(16, 25), st.sampled_from([16, 18, 21, 24])),
    st.sampled_from([0.0, 0.02, 1.0]),
    st.integers(0, 99),
)
def test_distinct_windows_give_the_convolution_and_its_gradients(sizes, shape, density, seed):
    torch.manual_seed(seed)
    first, second = nn.Conv2d(1, 3, *sizes[:2]).double(), nn.Conv2d(3, 2, *sizes[2:]).double()
    frames = torch.randint(256, shape, dtype=torch.uint8) * (torch.rand(shape) < density)
    frames = frames[:, None]
    with patch.object(distinct_windows, "_WINDOWS_AT_ONCE", 7):
        ours = convolve(convolve_pixels(frames, first, max_share=1), second).dense()
        weights, upstream = [*first.parameters(), *second.parameters()], torch.randn_like(ours)
        gradients = torch.autograd.grad(ours, weights, upstream)
    plain = second(first(frames.double() / 255).relu()).relu()
    torch.testing.assert_close(ours, plain, atol=1e-12, rtol=0)
    expected = torch.autograd.grad(plain, weights, upstream)
    torch.testing.assert_close(gradients, expected, atol=1e-10, rtol=0)


def test_every_change_of_one_pixel_gets_its_own_row():
    frames = torch.zeros(64, 255, 64, dtype=torch.uint8)
    frames.diagonal(dim1=0, dim2=2).copy_(torch.arange(1, 256)[:, None])
    found = convolve_pixels(frames.view(-1, 1, 8, 8), nn.Conv2d(1, 1, 8, 4), max_share=1)
    assert len(found.table) == 64 * 255


def test_repeated_windows_save_work_and_noise_takes_the_plain_way():
    encoder, dense = PatchEncoder(), PatchEncoder(reuse_windows=False)
    dense.load_state_dict(encoder.state_dict())
    frames, noise = sprite_frames(8), torch.randint(256, (8, 1, 210, 160), dtype=torch.uint8)
    assert flops(encoder, frames) < flops(dense, frames) / 3
    assert flops(encoder, noise) == flops(dense, noise)
    torch.testing.assert_close(encoder(frames), dense(frames))
    torch.testing.assert_close(encoder(frames), encoder(frames / 255))


def test_a_crop_of_a_larger_array_is_encoded_like_its_copy():
    crop = sprite_frames(4, (100, 100))[1:, :, 3:99, 1:97]
    encoder = PatchEncoder()
    torch.testing.assert_close(encoder(crop), encoder(crop / 255))


@pytest.mark.parametrize("shape", [(1, 20, 20), (3, 32, 32), (1, 83, 200), (4, 84, 84)])
def test_the_default_encoder_follows_the_shape(shape):
    patches, trunk = patch_encoder_for(shape)(torch.rand(2, *shape))
    assert min(patches.shape[2:]) > 1
    assert trunk.shape[1] >= 64


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (3, 8, 8)])
def test_data_without_patches_is_refused(shape):
    with pytest.raises(InputError, match="KernelContrastive"):
        patch_encoder_for(shape)


@pytest.mark.parametrize(
    ("shape", "size", "stride"), [((1, 210, 160), 8, 4), ((3, 21, 23), 4, 2), ((2, 9, 9), 3, 3)]
)
def test_folding_the_stride_into_channels_changes_nothing(shape, size, stride):
    layer = torch.nn.Conv2d(shape[0], 5, size, stride).double()
    frames = torch.rand(2, *shape, dtype=torch.float64)
    outputs = layer(frames), convolve_folded(frames, layer)
    gradients = [torch.autograd.grad(out.square().sum(), layer.weight) for out in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)
