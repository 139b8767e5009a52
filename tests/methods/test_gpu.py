"""A few steps of every method in bf16-mixed. On a GPU, no step may wait for the device."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import DoublePrecision
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.commands.check_ddp.cases import CASES, INPUT_SHAPE
from lightning_atlas.methods import KernelContrastive


class Watch(Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.on_gpu and index >= 2:  # The first steps set up cuDNN and the optimizer's state.
            torch.cuda.set_sync_debug_mode("error")

    def on_before_backward(self, trainer, module, loss):
        self.losses.append(loss.detach())

    def on_train_batch_end(self, trainer, *_):
        if trainer.lightning_module.on_gpu:
            torch.cuda.set_sync_debug_mode("default")

    on_exception = on_train_batch_end


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_steps_in_bf16_mixed(name, accelerator, make_trainer):
    watch, pairs = Watch(), TensorDataset(*torch.rand(2, 32, *INPUT_SHAPE))
    options = {"accelerator": accelerator, "devices": 1, "precision": "bf16-mixed"}
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, callbacks=[watch], **options)
    trainer.fit(CASES[name](optimizer=None), DataLoader(pairs, 8, pin_memory=accelerator == "cuda"))
    losses = torch.stack(watch.losses)
    assert (losses.shape, losses.dtype, losses.device.type) == ((4,), torch.float32, accelerator)
    assert losses.isfinite().all()


@pytest.mark.parametrize("default", [torch.device("meta"), DoublePrecision().module_init_context()])
def test_a_model_is_built_alike_under_any_device_and_precision(make_trainer, default):
    """Lightning calls `configure_model` under such defaults. Meta stands in for a GPU."""
    loader = DataLoader(TensorDataset(*torch.rand(2, 8, 5)), batch_size=4, shuffle=True)

    class Built(KernelContrastive):
        def configure_model(self):
            with default:
                super().configure_model()

    model = Built()
    make_trainer(max_steps=0, limit_val_batches=0).fit(model, loader)
    assert model.input_shape == (5,)
    control = model.untrained_copy()
    torch.testing.assert_close(model.state_dict(), control.state_dict(), rtol=0, atol=0)
