import numpy as np
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from lightning_atlas import methods
from lightning_atlas.commands.estimates import activation_bytes
from lightning_atlas.data import AtariARIDataModule, RegionsDataModule, SequenceDataModule
from lightning_atlas.data.shape_and_size import Outline

SMALL = {
    "STDIM": {"feature_dim": 8},
    "DIMUA": {"chart_dim": 8, "uniform_prior_weight": 1.0},
    **{name: {"backbone": "small"} for name in ("SimCLR", "SimCLRUA", "MSimCLR")},
    **{name: {} for name in ("KernelContrastive", "NeuralEF", "SpIN", "VICReg")},
}


@pytest.mark.parametrize("name", SMALL)
def test_the_estimate_is_what_a_real_step_keeps(name):
    shape, batch_size = (3, 20, 20), 24
    model = getattr(methods, name)(**SMALL[name], input_shape=list(shape))
    sizes = {}

    def keep(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with saved_tensors_hooks(keep, lambda tensor: tensor):
        terms = model.loss_terms(*torch.rand(2, batch_size, *shape))
    weights = {weight.data_ptr() for weight in model.parameters()}
    real = sum(size for address, size in sizes.items() if address not in weights)
    assert terms
    estimate = activation_bytes(model, Outline(shape, torch.float32, 100), batch_size)
    assert estimate == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: RegionsDataModule(),
        lambda _: SequenceDataModule.from_arrays(
            np.sin(np.arange(1500.0)).reshape(500, 3), batch_size=4, window=8
        ),
        lambda folder: AtariARIDataModule("Boxing", folder, 4, 560, 560, num_workers=0),
    ],
    ids=["regions", "recording", "atari"],
)
def test_an_outline_describes_the_real_data(make, tmp_path):
    data = make(tmp_path)
    outline, source = data.outline(), data.pair_source("train")
    anchor = next(iter(data.train_dataloader())).anchor
    assert (outline.input_shape, outline.dtype) == (anchor.shape[1:], anchor.dtype)
    assert len(source) <= outline.training_items < 2 * len(source)
    assert outline.random_views == source.random_views
