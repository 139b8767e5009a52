"""Training a method until its eigenfunctions stop improving on the validation pairs.

There is no Trainer here, since one logs, handles signals and loads SLURM's checkpoints.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_atlas.estimators.basis import HeldOut, Solver
from lightning_atlas.estimators.pairs import Pairs, Split
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.methods.base.divergence import require_finite_weights
from lightning_atlas.sizing.views import Variation

_EPOCHS_BETWEEN_CHECKS = 3
_STEPS_BETWEEN_CHECKS = 100, 250
_CHECKED_PAIRS = 4096
_CHECK_RIDGE = 1e-4
_SMALLEST_GAIN = 1e-3
_TIE = 0.5
_RATE_FACTOR = 0.4
_MOST_STALLS = 3


@dataclass(frozen=True)
class Training:
    """Each check that brings no gain lowers the learning rate, and the third ends training."""

    split: Split
    n_components: int
    cca: bool
    batch_size: int
    variation: Variation | None = None

    def anchors(self, count: int) -> Iterator[Tensor]:
        for starts in self.split.training.at_most(count).starts.split(self.batch_size):
            yield self.split.training.windows[starts]

    def run(self, model: PairMethod, max_steps: int) -> tuple[dict[int, float], bool]:
        """Leave `model` at its best. Returns the score at each check, and whether it settled."""
        if not max_steps or not any(weight.requires_grad for weight in model.parameters()):
            return {}, True
        configured = model.configure_optimizers()
        has_schedule = isinstance(configured, dict)
        optimizer = configured["optimizer"] if has_schedule else configured
        scheduler = configured["lr_scheduler"]["scheduler"] if has_schedule else None
        waits_for_plateau = isinstance(scheduler, ReduceLROnPlateau)

        scores, stalls = {0: self._validate(model).score}, 0
        best_weights = deepcopy(model.state_dict())
        batches = self._batches()
        epoch = len(self.split.training) // self.batch_size
        interval = int(np.clip(_EPOCHS_BETWEEN_CHECKS * epoch, *_STEPS_BETWEEN_CHECKS))
        for first in range(0, max_steps, interval):
            last = min(first + interval, max_steps)
            model.train()
            for step in range(first, last):
                views = next(batches).views(self.variation)
                anchor, positive = (view.to(model.device) for view in views)
                optimizer.zero_grad()
                model.loss_at(step, anchor, positive).backward()
                optimizer.step()
                if scheduler and not waits_for_plateau:
                    scheduler.step()
            require_finite_weights(model, last)

            validation = self._validate(model)
            best_score, scores[last] = max(scores.values()), validation.score
            # An early score may be the best by luck, so later weights win unless clearly worse.
            if scores[last] >= best_score - _TIE * float(validation.standard_errors.norm()):
                best_weights = deepcopy(model.state_dict())
            if scheduler and waits_for_plateau:
                scheduler.step(-scores[last])
            if scores[last] < best_score + _SMALLEST_GAIN:
                stalls += 1
                if stalls == _MOST_STALLS:
                    break
                for group in () if scheduler else optimizer.param_groups:
                    group["lr"] *= _RATE_FACTOR
        model.load_state_dict(best_weights)
        optimizer.zero_grad()
        return scores, stalls > 0

    def _batches(self) -> Iterator[Pairs]:
        size = min(self.batch_size, len(self.split.training))
        while True:
            for chosen in torch.randperm(len(self.split.training)).split(size):
                if len(chosen) == size:
                    yield self.split.training[chosen]

    def _validate(self, model: PairMethod) -> HeldOut:
        training, validation = (pairs.at_most(_CHECKED_PAIRS) for pairs in self.split[:2])
        solver = Solver(model, training, validation, self.n_components)
        return solver.validate(self.cca, _CHECK_RIDGE)
