"""Views of an image as the counts of k pixels drawn from it, and the way back."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lightning_atlas.errors import InputError
from lightning_atlas.networks.blur import blur_matrix
from lightning_atlas.precision import without_autocast


def pixel_probabilities(images: Tensor, blur_sigma: float, epsilon: float) -> Tensor:
    """(1 − ε) normalise(blur(image)) + ε / pixels: `[n, side, side]` to `[n, pixels]`."""
    blur = blur_matrix(images.shape[-1], blur_sigma)
    ink = (blur @ images.to(blur) @ blur).flatten(1) + 1e-12  # A blank image becomes uniform.
    return ink.mul_((1 - epsilon) / ink.sum(1, keepdim=True)).add_(epsilon / ink.shape[1])


def draw_counts(probabilities: Tensor, k: int, num_views: int, rng: np.random.Generator) -> Tensor:
    """`[num_views, n, pixels]` multinomial counts, in float32, for `[n, pixels]` probabilities."""
    n, pixels = probabilities.shape
    if k > pixels:  # A binomial for each pixel is then cheaper than a search for each draw.
        exact = probabilities.double().numpy()
        counts = rng.multinomial(k, exact / exact.sum(1, keepdims=True), size=(num_views, n))
        return torch.from_numpy(counts).float()
    return search_counts(probabilities.cumsum(1), k, num_views, rng)


def search_counts(cumulative: Tensor, k: int, num_views: int, rng: np.random.Generator) -> Tensor:
    """The same from cumulative probabilities. Nothing is summed, so any device gives the same."""
    n, pixels = cumulative.shape
    levels = torch.from_numpy(rng.random((n, num_views * k), dtype=np.float32))
    levels = levels.to(cumulative.device, non_blocking=True) * cumulative.narrow(1, -1, 1)
    drawn = torch.searchsorted(cumulative, levels).view(n, num_views, k).transpose(0, 1)
    empty = cumulative.new_zeros(num_views, n, pixels, dtype=torch.float32)
    return empty.scatter_add_(2, drawn, empty.new_ones(()).expand(drawn.shape))


def are_views(arrays: np.ndarray, k: int) -> bool:
    """Whether these are counts of k pixels, and not images. Counts of another k are refused."""
    counts = arrays.reshape(len(arrays), -1).astype(np.float64)
    totals = np.unique(counts.sum(1))
    if len(totals) > 1 or (counts % 1).any() or counts.min() < 0 or not totals[0]:
        return False
    if totals[0] != k and counts.max() < 64:  # Ink is brighter than that.
        raise InputError(
            f"The input looks like views of {totals[0]:,.0f} pixels, and the model was trained "
            f"with k = {k}. Give views of {k} pixels, or digits with values from 0 to 255."
        )
    return bool(totals[0] == k)


class Posterior:
    """p(z|a) over equally likely images z, for count views a. It runs on the CPU."""

    def __init__(self, probabilities: Tensor) -> None:
        self._log_probabilities = probabilities.float().log().T.contiguous()
        self.rows_at_once = max(2**20 // max(probabilities.shape), 1)
        """How many views have posteriors that fit in a few megabytes."""

    def __call__(self, counts: Tensor) -> Tensor:
        """`[views, pixels]` to `[views, images]`."""
        views, pixels = counts.nonzero(as_tuple=True)
        starts = torch.searchsorted(views.contiguous(), torch.arange(len(counts)))
        log_likelihood = embedding_bag(
            pixels,
            self._log_probabilities,
            starts,
            mode="sum",
            per_sample_weights=counts[views, pixels].float(),
        )
        # The floor keeps out subnormal numbers, which are slow.
        odds = log_likelihood.sub_(log_likelihood.amax(1, keepdim=True)).clamp_(min=-40).exp_()
        return odds.div_(odds.sum(1, keepdim=True))

    def mean(self, values: Tensor, counts: Tensor) -> Tensor:
        """E[values(z) | a], `[views, d]` in float64, for `[images, d]` values."""
        with without_autocast("cpu"):
            means = [self(part) @ values.float() for part in counts.split(self.rows_at_once)]
        return torch.cat(means).double()
