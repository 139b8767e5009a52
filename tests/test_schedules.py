from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.methods import STDIM
from lightning_atlas.schedules import WarmupCosine


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    scheduler = make(optimizer, T_max=20)
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def test_it_is_torchs_cosine_after_a_linear_rise_and_then_stays_at_zero():
    rise = [0.25, 0.5, 0.75, *[1] * 17]
    cosine = [rate * share for rate, share in zip(rates(CosineAnnealingLR, 20), rise, strict=True)]
    found = list(rates(partial(WarmupCosine, warmup_steps=4), 23))
    assert found == pytest.approx([*cosine, 0, 0, 0])


def test_a_checkpoint_rebuilds_it(make_trainer, tmp_path):
    model = STDIM(4, lr_scheduler=partial(WarmupCosine, T_max=9, warmup_steps=3))
    trainer = make_trainer(max_steps=2)
    trainer.fit(model, DataLoader(TensorDataset(*torch.randn(2, 16, 5)), batch_size=8))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    trainer = make_trainer(max_steps=1)
    loaded = STDIM.load_from_checkpoint(tmp_path / "model.ckpt")
    trainer.fit(loaded, DataLoader(TensorDataset(*torch.randn(2, 16, 5)), batch_size=8))
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    assert (type(scheduler), scheduler.T_max, scheduler.warmup_steps) == (WarmupCosine, 9, 3)
