"""MNIST with k-pixel views, whose positive-pair kernel is known."""

from collections.abc import Mapping
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.history.hashes import content_key
from lightning_atlas.data.images.base import sample_extents
from lightning_atlas.data.images.levels import Levels, fit_whites
from lightning_atlas.data.images.squares import as_square, raw_images
from lightning_atlas.data.mnist.files import SIDE, download_if_missing, read_mnist
from lightning_atlas.data.mnist.pixel_spectrum import Spectrum, cached_spectrum
from lightning_atlas.data.mnist.pixel_views import (
    Posterior,
    are_views,
    draw_counts,
    pixel_probabilities,
    search_counts,
)
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.data.sampling import Batches, Draw, Pairs, independent_pairs
from lightning_atlas.data.source import Source
from lightning_atlas.data.splits import SPLITS, Plan, SplitRule
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.gpu.resident import take_rows
from lightning_atlas.raw_inputs import as_numbers
from lightning_atlas.storage import data_folder

MAX_K = 1_000_000
MIN_IMAGES, MAX_IMAGES = 64, 60_000

_LABELLING = 2  # A random stream of its own, beside those of the base class.


class MNISTDataModule(SourceDataModule):
    """Two views of one image, each the counts of k pixels drawn from it: `[1, 28, 28]`, float32.

    The MNIST task of Johnson, El Hanchi and Maddison (2023). Pixels are drawn from
    (1 − ε) normalise(blur(image)) + ε/784. The pairs of every split are fresh views of the first
    `num_images` training images, because the known spectrum is that of their chain. Probes are
    validated on other training images, and tested on the test images.

    Args:
        data_dir: Holds `MNIST/raw`, which is downloaded if it is missing, and the cached spectra.
            None is the user's cache folder.
        k: Pixels drawn for a view. More pixels are a weaker augmentation.
        num_images: How many training images the chain has.
        blur_sigma: The standard deviation of the Gaussian blur, in pixels. 0 is no blur.
        epsilon: The chance that a pixel is drawn uniformly.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch. None follows `seed_everything`.
    """

    kind = "MNIST images"

    def __init__(
        self,
        data_dir: str | Path | None = None,
        k: int = 10,
        num_images: int = 10_000,
        blur_sigma: float = 2.0,
        epsilon: float = 0.1,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        super().__init__(None, SplitRule("image", split_by="image"), None, None, batch_size, seed)
        require_at_least(MIN_IMAGES, num_images=num_images)
        if num_images > MAX_IMAGES:
            raise InputError(
                f"num_images is {num_images:,}, but MNIST has {MAX_IMAGES:,} training images. "
                "Lower it."
            )
        require_at_least(0, blur_sigma=blur_sigma)
        if not 1 <= k <= MAX_K:
            raise InputError(f"k must be from 1 to {MAX_K:,}, but it is {k}.")
        if not 0 <= epsilon < 1:
            raise InputError(f"epsilon must be at least 0 and under 1, but it is {epsilon}.")
        self.data_dir = data_folder(data_dir)
        self.k, self.num_images = k, num_images
        self.blur_sigma, self.epsilon = float(blur_sigma), float(epsilon)

    def prepare_data(self) -> None:
        download_if_missing(self.data_dir)

    def open(self, raw: Any, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        """The images of the chain, the last 5,000 training images, and the test images."""
        train, test = self._training_set, read_mnist(self.data_dir, "test")
        rows = np.r_[: self.num_images, self._first_val : len(train[0])]
        images, digits = (torch.cat([a[rows], b]) for a, b in zip(train, test, strict=True))
        names = [*(f"train/{row}" for row in rows), *(f"test/{r}" for r in range(len(test[0])))]
        counts = self.num_images, len(rows) - self.num_images, len(test[0])
        units = pd.DataFrame({"name": names, "length": 1, "split": np.repeat(SPLITS, counts)})
        units["key"] = list(map(content_key, images.numpy()))
        return Source("MNIST", units, partial(take_rows, images), pd.DataFrame({"digit": digits}))

    def plan_splits(self) -> Plan:
        return Plan("name", self.source.blocks().assign(split=self.source.units["split"]))

    def budget(self) -> dict[str, Any]:
        settings = "k", "num_images", "blur_sigma", "epsilon"
        return {name: getattr(self, name) for name in settings} | super().budget()

    # Pairs

    def pair_source(self, split: Split) -> Pairs:
        return independent_pairs(split, self._draw_pairs)

    def _draw_pairs(self, draw: Draw) -> PairBatch:
        chosen = draw.rng.integers(self.num_images, size=len(draw.indices))
        if self.k > SIDE**2:
            counts = draw_counts(take_rows(self._probabilities, chosen), self.k, 2, draw.rng)
        else:
            read = self.resident(self, "images", self.num_images, self._cumulative)
            counts = search_counts(read(chosen), self.k, 2, draw.rng)
        return PairBatch(*counts[:, draw.share].unflatten(2, (1, SIDE, SIDE)))

    def _cumulative(self, images: np.ndarray) -> Tensor:
        return take_rows(self._probabilities, images).cumsum(1)

    @cached_property
    def _training_set(self) -> tuple[Tensor, Tensor]:
        images, digits = read_mnist(self.data_dir, "train")
        if self.num_images > len(images):
            raise InputError(
                f"num_images is {self.num_images:,}, but there are {len(images):,} training "
                "images. Lower it."
            )
        return images, digits

    @cached_property
    def _probabilities(self) -> Tensor:
        parts = self._training_set[0][: self.num_images].split(1024)
        return torch.cat([pixel_probabilities(p, self.blur_sigma, self.epsilon) for p in parts])

    # Labels

    def labelled_rows(self, split: Split) -> np.ndarray:
        """Probes are never fitted on the validation images, even if the chain reaches them."""
        return super().labelled_rows(split)[: self._first_val if split == "train" else None]

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        """One fixed view of each image of the split, with its digit."""
        rows, read, labels = self.labelled_rows(split), self.source.read, self.label_table

        def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
            views = self._fixed_views(read(rows[start:stop]), split, start)
            return views, labels.of_rows(rows[start:stop])

        return Batches(len(rows), self.measuring_batch_size, make)

    def prediction_batches(self) -> Batches[tuple[Any, ...]]:
        """One fixed view of each test image."""
        views = self._views_of(read_mnist(self.data_dir, "test")[0])
        return Batches(len(views), 1, lambda index, _: (views[index],))

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """Views, which add up to k, stay as they are. A digit gets one view, as in `predict`."""
        items = raw if isinstance(raw, list | tuple) else [raw]
        shapes = {tuple(getattr(item, "shape", ())) for item in items}
        if len(shapes) == 1 and _is_digit_sized(*shapes):
            raw = as_numbers(raw).reshape(-1, 1, SIDE, SIDE)
            if are_views(raw, self.k):
                views = torch.from_numpy(raw.astype(np.float32))
                return Batches(len(views), self.measuring_batch_size, lambda i, j: views[i:j])
        # A view depends only on each pixel's share of the ink, so any range will do.
        images = list(raw_images(raw))
        levels = Levels(fitted=fit_whites(list(sample_extents(images).values())))
        digits = np.concatenate([as_square(image, SIDE, 1, levels, False) for image in images])
        return self._views_of(torch.from_numpy(digits))

    def _views_of(self, digits: Tensor) -> Batches[Tensor]:
        size = self.measuring_batch_size
        return Batches(len(digits), size, lambda i, j: self._fixed_views(digits[i:j], "test", i))

    def _fixed_views(self, images: Tensor, split: Split, start: int) -> Tensor:
        rng = np.random.default_rng([*self._key(_LABELLING, split), start])
        probabilities = pixel_probabilities(images, self.blur_sigma, self.epsilon)
        return draw_counts(probabilities, self.k, 1, rng).view(-1, 1, SIDE, SIDE)

    @property
    def _first_val(self) -> int:
        count = len(self._training_set[0])
        return count - count // 12  # MNIST's last 5,000.

    # The known spectrum

    def true_eigenvalues(self) -> Tensor:
        """The top 32, from sampled views. They are computed at the first call, and cached."""
        return self._spectrum.eigenvalues

    def true_eigenfunctions(self, inputs: Tensor) -> Tensor:
        functions = self._posterior.mean(self._spectrum.coefficients, inputs.cpu().flatten(1))
        functions[:, 0] = 1  # Without float32's rounding.
        return functions.to(inputs.device)

    @cached_property
    def _posterior(self) -> Posterior:
        return Posterior(self._probabilities)

    @cached_property
    def _spectrum(self) -> Spectrum:
        images = sha256(self._training_set[0][: self.num_images].numpy().data).hexdigest()[:16]
        name = f"k{self.k}-n{self.num_images}-sigma{self.blur_sigma}-eps{self.epsilon}-{images}"
        return cached_spectrum(self._probabilities, self.k, self.data_dir, name)


def _is_digit_sized(shape: tuple[int, ...]) -> bool:
    """One or more grey images of 28×28, square or flat."""
    sides = [side for side in shape if side != 1]
    return (sides[-2:] == [SIDE, SIDE] and len(sides) <= 3) or sides[-1:] == [SIDE**2]
