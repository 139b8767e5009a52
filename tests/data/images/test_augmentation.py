from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from lightning_atlas.data.images.augmentation import Augmentation, augment
from lightning_atlas.errors import InputError

ADJUSTMENTS = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)


def with_torchvision(image, parameters, size):
    view = F.resized_crop(image / 255, *parameters.box.tolist(), [size, size], antialias=True)
    if parameters.flip:
        view = F.horizontal_flip(view)
    if parameters.jitter:
        for kind in parameters.order:
            view = ADJUSTMENTS[kind](view.clamp(0, 1), float(parameters.amounts[kind]))
    if parameters.greyscale:
        view = F.rgb_to_grayscale(view, len(view))
    return view * 255


@pytest.mark.parametrize(("channels", "side", "size"), [(3, 32, 32), (1, 32, 32), (3, 45, 16)])
def test_views_are_torchvisions_for_the_same_parameters(channels, side, size):
    images = torch.randint(256, (72, channels, side, side), dtype=torch.uint8)
    images[:3] = torch.tensor([0, 128, 255]).view(3, 1, 1, 1)  # Pixels without a hue.
    before = images.clone()
    parameters = Augmentation(colour_strength=1).draw(np.random.default_rng(0), 72, side)
    parameters.order[:] = list(permutations(range(4))) * 3
    parameters.jitter[:24] = True

    views = augment(images, parameters, size)

    expected = [with_torchvision(x, parameters.rows(i), size) for i, x in enumerate(images)]
    assert views.dtype == torch.uint8
    assert (views - torch.stack(expected)).abs().max() < 0.52  # Rounding to whole levels.
    assert torch.equal(images, before)


def test_parameters_have_torchvisions_distributions():
    count = 1500
    ours = Augmentation().draw(np.random.default_rng(0), count, 32)
    crop, jitter = v2.RandomResizedCrop(32), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
    crops = [crop.make_params([torch.zeros(3, 32, 32)]) for _ in range(count)]
    jitters = [jitter.make_params([]) for _ in range(count)]

    for name, column in zip(("top", "left", "height", "width"), ours.box.T, strict=True):
        assert ks_2samp(column, [own[name] for own in crops]).pvalue > 1e-3, name
    adjustments = ("brightness", "contrast", "saturation", "hue")
    for name, column in zip(adjustments, ours.amounts.T, strict=True):
        assert ks_2samp(column, [own[f"{name}_factor"] for own in jitters]).pvalue > 1e-3, name
    assert len(np.unique(ours.order, axis=0)) == 24
    rates = [ours.flip.mean(), ours.jitter.mean(), ours.greyscale.mean()]
    assert rates == pytest.approx([0.5, 0.8, 0.2], abs=0.04)


@pytest.mark.parametrize("side", [1, 2, 7])
def test_crops_stay_inside_tiny_images(side):
    box = Augmentation(min_crop_area=0).draw(np.random.default_rng(0), 200, side).box
    assert (box[:, :2] >= 0).all()
    assert (box[:, 2:] >= 1).all()
    assert (box[:, :2] + box[:, 2:] <= side).all()


def test_everything_can_be_turned_off():
    images = torch.randint(256, (8, 3, 4, 4), dtype=torch.uint8)
    parameters = Augmentation(1, 0, 0, 0).draw(np.random.default_rng(0), 8, 4)
    assert torch.equal(augment(images, parameters, 4), images)


def test_a_setting_out_of_range_is_named():
    with pytest.raises(InputError, match="flip_probability must be between 0 and 1"):
        Augmentation(flip_probability=50)


@pytest.mark.gpu
def test_a_gpu_makes_the_same_views():
    images = torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)
    parameters = Augmentation().draw(np.random.default_rng(0), 64, 32)
    views = augment(images.cuda(), parameters, 32)
    assert views.is_cuda
    assert (views.cpu().float() - augment(images, parameters, 32)).abs().max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
def test_the_fixed_shapes_of_a_gpu_give_the_same_views(channels, monkeypatch):
    images = torch.randint(256, (96, channels, 32, 32), dtype=torch.uint8)
    parameters = Augmentation(colour_strength=1).draw(np.random.default_rng(0), 96, 32)
    expected = augment(images, parameters, 32)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.equal(augment(images, parameters, 32), expected)
