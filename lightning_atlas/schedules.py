"""A schedule of the learning rate that torch lacks as a single class, which a config can name."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_atlas.errors import require_at_least


class WarmupCosine(LRScheduler):
    """A cosine decay to 0, times a linear rise from 0.

    Adam's first steps move every weight by the whole rate, which can kill most of a ReLU network.

    Args:
        T_max: The steps after which the rate is 0.
        warmup_steps: The steps that the rise takes.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        warmup_steps: int = 200,
        last_epoch: int = -1,
    ) -> None:
        require_at_least(1, T_max=T_max, warmup_steps=warmup_steps)
        self.T_max, self.warmup_steps = T_max, warmup_steps
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        rise = min(1, (self.last_epoch + 1) / self.warmup_steps)
        decay = (1 + math.cos(math.pi * min(1, self.last_epoch / self.T_max))) / 2
        return [rate * rise * decay for rate in self.base_lrs]
