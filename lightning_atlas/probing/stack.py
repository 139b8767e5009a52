"""Many softmax classifiers on the same features, stacked into one weight matrix."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_atlas.probing.readout import brier_scores

# Smaller values are set to 0: they cannot move a weight, and would decay into slow denormals.
_NEGLIGIBLE_PROBABILITY = 1e-12
_NEGLIGIBLE_MOMENT = 1e-24
_ROWS = 1024
_STEPS_BETWEEN_FLUSHES = 256  # A moment shrinks by at most 0.9²⁵⁶ = 2e-12 in that time.
_fused_adam = partial(
    adam, fused=True, amsgrad=False, beta1=0.9, beta2=0.999, weight_decay=0.0, maximize=False
)


class ClassifierStack:
    """Variable v owns `sizes[v]` consecutive rows, and none affects another.

    The weights start at zero, and so do the biases unless `bias [rows]` is given.
    A step is one product forward, one product backward and a fused Adam update.
    """

    def __init__(self, sizes: Sequence[int], features: Tensor, bias: Tensor | None = None) -> None:
        self.sizes = list(sizes)
        self.steps = 0
        # Along the first axis: the values, their gradient, and Adam's two moments.
        self._weight = features.new_zeros(4, sum(sizes), features.shape[1])
        self._bias = features.new_zeros(4, sum(sizes))
        if bias is not None:
            self._bias[0].copy_(bias)

    def on_device(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        """A copy on the weights' device, made without waiting for the device."""
        return torch.as_tensor(numbers).to(self._weight.device, non_blocking=True)

    def parameters(self, variable: int) -> tuple[Tensor, Tensor]:
        """Copies of one variable's `(weight, bias)`."""
        weights, biases = self._weight[0].split(self.sizes), self._bias[0].split(self.sizes)
        return weights[variable].clone(), biases[variable].clone()

    def keep(self, kept: Sequence[bool]) -> None:
        """Drop the other variables from all later work."""
        rows = self.on_device(np.flatnonzero(np.repeat(kept, self.sizes)))
        self._weight, self._bias = (s.index_select(1, rows) for s in (self._weight, self._bias))
        self.sizes = [size for size, keep in zip(self.sizes, kept, strict=True) if keep]

    def predict(self, features: Tensor) -> Tensor:
        """`[samples, variables]`: the index of each variable's largest output."""
        chunks = ([block.argmax(1) for block in blocks] for blocks in self._logits(features))
        return torch.cat([torch.stack(chunk, dim=1) for chunk in chunks])

    def brier_sums(self, features: Tensor, targets: Tensor) -> Tensor:
        """`[variables]`: the sum of `brier_scores` over `targets [samples, variables]`."""
        total = features.new_zeros(len(self.sizes))
        for blocks, rows in zip(self._logits(features), targets.split(_ROWS), strict=True):
            total += torch.stack([scores.sum() for scores in map(brier_scores, blocks, rows.T)])
        return total

    def _logits(self, features: Tensor) -> Iterator[Sequence[Tensor]]:
        for rows in features.split(_ROWS):
            yield torch.addmm(self._bias[0], rows, self._weight[0].T).split(self.sizes, dim=1)

    def train(
        self,
        features: Tensor,
        targets: Tensor,
        batches: Tensor,
        rates: Sequence[float],
        eps: float,
        penalty: float = 0.0,
        anneal: bool = False,
    ) -> None:
        """One Adam step on the mean cross-entropy for each row of `batches [steps, batch]`.

        `targets [samples, variables]` holds class indices, and `rates` each variable's rate.
        The loss includes `penalty × ‖W‖² / 2`. `anneal` lowers the rates linearly towards zero.
        """
        batch_size, widest = batches.shape[1], max(self.sizes)
        weight, bias = self._weight[0], self._bias[0]
        updates = self._updates(rates)
        batch = features.new_empty(batch_size, features.shape[1])
        # Padding every variable to the widest one lets a single softmax serve them all.
        padded = features.new_full((len(self.sizes), widest, batch_size), -torch.inf)
        slots = self.on_device(np.flatnonzero(np.arange(widest) < np.array(self.sizes)[:, None]))
        minus_one = features.new_full((len(self.sizes), 1, batch_size), -1)

        for step, indices in enumerate(batches):
            torch.index_select(features, 0, indices, out=batch)
            logits = torch.addmm(bias[:, None], weight, batch.T)
            padded.view(-1, batch_size).index_copy_(0, slots, logits)
            # The gradient at the logits is (softmax − one-hot) / batch.
            errors = torch.threshold_(padded.softmax(1), _NEGLIGIBLE_PROBABILITY, 0)
            errors.scatter_add_(1, targets[indices].T[:, None], minus_one)
            errors = errors.view(-1, batch_size).index_select(0, slots).div_(batch_size)
            torch.addmm(weight, errors, batch, beta=penalty, out=self._weight[1])
            torch.sum(errors, 1, out=self._bias[1])
            share = 1 - step / len(batches) if anneal else 1
            for rate, (values, gradients, first, second, counts) in updates.items():
                _fused_adam(values, gradients, first, second, [], counts, lr=share * rate, eps=eps)
            self.steps += 1
            if self.steps % _STEPS_BETWEEN_FLUSHES == 0:
                for moments in (self._weight[2:], self._bias[2:]):
                    torch.hardshrink(moments, _NEGLIGIBLE_MOMENT, out=moments)

    def _updates(self, rates: Sequence[float]) -> dict[float, list[list[Tensor]]]:
        """For each rate, views of its rows: values, gradients, both moments and step counts."""
        starts = [0, *accumulate(self.sizes)]
        views: dict[float, list[tuple[Tensor, ...]]] = {}
        for rate, neighbours in groupby(range(len(rates)), rates.__getitem__):
            variables = list(neighbours)
            rows = slice(starts[variables[0]], starts[variables[-1] + 1])
            for state in (self._weight, self._bias):
                count = state.new_full((), self.steps, dtype=torch.float32)
                views.setdefault(rate, []).append((*state[:, rows], count))
        return {rate: list(map(list, zip(*blocks, strict=True))) for rate, blocks in views.items()}
