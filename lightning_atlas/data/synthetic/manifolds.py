"""Synthetic data in separate pieces, whose number and dimensions are known."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.sampling import Batches, Draw, Pairs, independent_pairs
from lightning_atlas.errors import InputError, require_at_least, require_choice, require_positive
from lightning_atlas.limits import require_memory
from lightning_atlas.raw_inputs import as_samples
from lightning_atlas.storage import check_format

_LABELLED = {"train": 8192, "val": 2048, "test": 4096}
_SECTORS = 8
_BEND = 1.5  # Under π/2, so that the sine bends a sphere and never folds it.
_EMBEDDING_STREAM, _LABELLED_STREAM = 2, 3  # Random streams, numbered after the base class's.


class ManifoldsDataModule(PairDataModule):
    """Two nearby points on one of several bent spheres, each as likely as the others.

    Piece k is `sin(A_k u)` for the unit vectors u, with a random matrix A_k. All pieces have the
    same centre and about the same size, so no hyperplane parts them. The labels are the `piece`,
    and the `sector`: which eighth of a turn the first two coordinates of u are in.

    Args:
        dimensions: The dimension of each sphere. 1 is a circle.
        ambient_dim: The width of an input.
        step: About how far the positive is from the anchor, in radians.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch, and the matrices unless a checkpoint has some. None follows
            `seed_everything`.
    """

    independent_rows = state_is_data = True

    def __init__(
        self,
        dimensions: Sequence[int] = (1, 2, 3, 5),
        ambient_dim: int = 32,
        step: float = 0.5,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, seed)
        if not dimensions or min(dimensions) < 1:
            raise InputError(
                f"dimensions is {list(dimensions)}. List one for each piece, from 1 up, as [1, 3]."
            )
        require_at_least(max(dimensions) + 1, ambient_dim=ambient_dim)
        require_positive(step=step)
        size = 8 * ambient_dim * (len(dimensions) * (max(dimensions) + 1) + _LABELLED["train"])
        require_memory(size, f"Data with ambient_dim={ambient_dim}", "Lower it.")
        self.dimensions, self.ambient_dim, self.step = list(dimensions), ambient_dim, step

    def pair_source(self, split: Split) -> Pairs:
        return independent_pairs(split, self._draw_pairs)

    def label_variables(self) -> Sequence[Variable]:
        """Only the sector has a category, so it alone makes a probe's mean score."""
        return [Variable("piece"), Variable("sector", ("position",))]

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        require_choice("split", split, get_args(Split))
        rng = np.random.default_rng(self._key(_LABELLED_STREAM, split))
        pieces = rng.integers(len(self.dimensions), size=_LABELLED[split])
        points = _unit(self._noise(pieces, rng))
        turns = np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi)
        sectors = np.floor(_SECTORS * turns).astype(np.int64) % _SECTORS
        inputs, labels = self._embed(pieces, points), torch.from_numpy(np.c_[pieces, sectors])
        return Batches(
            len(inputs), self.measuring_batch_size, lambda i, j: (inputs[i:j], labels[i:j])
        )

    def raw_batches(self, raw: Any) -> Sequence[Tensor]:
        """Points, `[samples, ambient_dim]`."""
        points = as_samples(raw, [self.ambient_dim], "the coordinates of each point")
        return points.float().split(self.measuring_batch_size)

    def budget(self) -> dict[str, Any]:
        facts = {"dimensions": self.dimensions, "ambient_dim": self.ambient_dim}
        return facts | {"held_out": "new draws"}

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "key": self._key_of_matrices}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Under another seed, a model is still scored on the pieces that it learned."""
        check_format(state_dict.get("format"), 1, "The checkpoint's data state")
        self._key_of_matrices = state_dict["key"]
        vars(self).pop("_matrices", None)

    @cached_property
    def _key_of_matrices(self) -> list[int]:
        return self._key(_EMBEDDING_STREAM, "train")

    @cached_property
    def _matrices(self) -> np.ndarray:
        """`[pieces, ambient_dim, coordinates]`"""
        rng = np.random.default_rng(self._key_of_matrices)
        pieces = np.arange(len(self.dimensions))
        rows = _unit(self._noise(pieces.repeat(self.ambient_dim), rng))
        return _BEND * rows.reshape(len(pieces), self.ambient_dim, -1)

    def _noise(self, pieces: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gaussian in the coordinates that each row's sphere has, and 0 in the others."""
        coordinates = np.arange(max(self.dimensions) + 1)
        in_use = coordinates <= np.array(self.dimensions)[pieces, None]
        return rng.normal(size=in_use.shape) * in_use

    def _embed(self, pieces: np.ndarray, points: np.ndarray) -> Tensor:
        inputs = np.empty((len(points), self.ambient_dim), np.float32)
        for piece, matrix in enumerate(self._matrices):
            inputs[pieces == piece] = np.sin(points[pieces == piece] @ matrix.T)
        return torch.from_numpy(inputs)

    def _draw_pairs(self, draw: Draw) -> PairBatch:
        pieces = draw.rng.integers(len(self.dimensions), size=len(draw.indices))
        anchors = _unit(self._noise(pieces, draw.rng))
        spread = self.step / np.sqrt(self.dimensions)[pieces, None]
        positives = _unit(anchors + spread * self._noise(pieces, draw.rng))
        views = anchors[draw.share], positives[draw.share]
        return PairBatch(*(self._embed(pieces[draw.share], view) for view in views))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
