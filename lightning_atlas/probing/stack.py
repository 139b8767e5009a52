"""Many softmax classifiers on the same features, stacked into one weight matrix."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_atlas.probing.readout import brier_scores
from lightning_atlas.products import linear, product, transposed_linear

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
        # Along the first axis: the values, and Adam's two moments.
        self._weight = features.new_zeros(3, sum(sizes), features.shape[1])
        self._bias = features.new_zeros(3, sum(sizes))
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
            yield linear(rows, self._weight[0], self._bias[0]).split(self.sizes, dim=1)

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
        updates = {
            rate: (blocks, self._adam_state(blocks))
            for rate, blocks in self._rows_by_rate(rates).items()
        }
        batch = features.new_empty(batch_size, features.shape[1])
        # Padding every variable to the widest one lets a single softmax serve them all.
        padded = features.new_full((len(self.sizes), widest, batch_size), -torch.inf)
        slots = self.on_device(np.flatnonzero(np.arange(widest) < np.array(self.sizes)[:, None]))
        minus_one = features.new_full((len(self.sizes), 1, batch_size), -1)

        for step, indices in enumerate(batches):
            torch.index_select(features, 0, indices, out=batch)
            logits = transposed_linear(batch, weight, bias)
            padded.view(-1, batch_size).index_copy_(0, slots, logits)
            # The gradient at the logits is (softmax − one-hot) / batch.
            errors = torch.threshold_(padded.softmax(1), _NEGLIGIBLE_PROBABILITY, 0)
            errors.scatter_add_(1, targets[indices].T[:, None], minus_one)
            errors = errors.view(-1, batch_size).index_select(0, slots).div_(batch_size)
            of_weight, of_bias = product(errors, batch), errors.sum(1)
            if penalty:
                of_weight.add_(weight, alpha=penalty)
            share = 1 - step / len(batches) if anneal else 1
            for rate, (blocks, (values, first, second, counts)) in updates.items():
                gradients = [own[rows] for own in (of_weight, of_bias) for rows in blocks]
                _fused_adam(values, gradients, first, second, [], counts, lr=share * rate, eps=eps)
            self.steps += 1
            if self.steps % _STEPS_BETWEEN_FLUSHES == 0:
                for moments in (self._weight[1:], self._bias[1:]):
                    torch.hardshrink(moments, _NEGLIGIBLE_MOMENT, out=moments)

    def _rows_by_rate(self, rates: Sequence[float]) -> dict[float, list[slice]]:
        starts = [0, *accumulate(self.sizes)]
        blocks: dict[float, list[slice]] = {}
        for rate, neighbours in groupby(range(len(rates)), rates.__getitem__):
            variables = list(neighbours)
            rows = slice(starts[variables[0]], starts[variables[-1] + 1])
            blocks.setdefault(rate, []).append(rows)
        return blocks

    def _adam_state(self, blocks: list[slice]) -> list[list[Tensor]]:
        """Views of these rows of the weight and then the bias: values, moments and step counts."""
        views = [
            (*state[:, rows], state.new_full((), self.steps, dtype=torch.float32))
            for state in (self._weight, self._bias)
            for rows in blocks
        ]
        return list(map(list, zip(*views, strict=True)))
