"""DDP refuses SyncBatchNorm on a CPU, so these call the plugin as DDP does."""

import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from lightning_atlas import compat
from lightning_atlas.errors import InputError
from lightning_atlas.gpu import SyncBatchNorm
from lightning_atlas.methods import SimCLR


def norms(model):
    return [type(layer) for layer in model.modules() if compat.is_batch_norm(layer)]


def test_a_timm_encoder_computes_the_same_during_and_after_fit(make_trainer):
    timm = pytest.importorskip("timm")
    encoder = nn.Sequential(
        timm.create_model("test_efficientnet", num_classes=8), nn.BatchNorm1d(8)
    )
    model, images = SimCLR(4, encoder=encoder, input_shape=[3, 32, 32]), torch.rand(8, 3, 32, 32)
    before, kinds, names = model(images), norms(model), list(model.state_dict())

    model.trainer = trainer = make_trainer(strategy="ddp", sync_batchnorm=True)
    model.configure_model()
    plugin = compat.layer_sync(trainer)
    assert all(issubclass(kind, nn.SyncBatchNorm) for kind in norms(plugin.apply(model)))
    assert list(model.state_dict()) == names
    torch.testing.assert_close(model(images), before)
    assert norms(plugin.revert(model)) == kinds
    torch.testing.assert_close(model(images), before)

    assert not torch.allclose(TorchSyncBatchNorm().apply(model)(images), before, atol=1e-2)


def test_nothing_is_synchronised_unasked(make_trainer):
    model = SimCLR(4, backbone="small")
    model.trainer = trainer = make_trainer(strategy="ddp")
    model.configure_model()
    assert compat.layer_sync(trainer) is None


def test_a_forward_that_would_be_lost_is_refused():
    class Doubled(nn.BatchNorm1d):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = nn.Sequential(nn.BatchNorm1d(2), Doubled(2))
    with pytest.raises(InputError, match="Doubled is a BatchNorm with a forward of its own"):
        SyncBatchNorm().apply(model)
    assert norms(model) == [nn.BatchNorm1d, Doubled]
