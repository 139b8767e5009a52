import sys
import threading

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from torch import nn

from lightning_atlas.copies import copy_of
from lightning_atlas.errors import InputError


class Configurable(LightningModule):
    def __init__(self, optimizer: OptimizerCallable = torch.optim.Adam):
        super().__init__()
        self.optimizer, self.layer = optimizer, nn.Linear(2, 2)


def test_a_factory_from_lightning_cli_and_a_kept_activation(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--model.optimizer=SGD"])
    cli = LightningCLI(Configurable, run=False, seed_everything_default=False)
    cli.trainer.batches = (batch for batch in ())  # A running Trainer cannot be copied.
    cli.model.latest = cli.model.layer(torch.ones(2))
    twin = copy_of(cli.model)
    assert type(twin.optimizer(twin.parameters())) is torch.optim.SGD
    assert twin.layer.weight.equal(cli.model.layer.weight)
    assert twin.layer.weight.data_ptr() != cli.model.layer.weight.data_ptr()


def test_what_cannot_be_copied_gets_a_cure():
    module = nn.Linear(2, 2)
    module.lock = threading.Lock()
    with pytest.raises(InputError, match="untrained_copy"):
        copy_of(module)


@pytest.mark.parametrize("holds_the_module", [True, False])
def test_a_forward_hook_of_the_copy_writes_to_the_copy(holds_the_module):
    module = nn.Sequential(nn.Linear(2, 2))
    module.taps = taps = {}
    hooks = lambda *a: taps.update(last=a[2]), lambda *a: module.taps.update(last=a[2])
    module[0].register_forward_hook(hooks[holds_the_module])
    twin = copy_of(module)
    outputs = twin(torch.ones(3, 2))
    assert twin.taps["last"] is outputs
    assert not module.taps
