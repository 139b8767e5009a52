"""The overlapping-regions task, whose positive-pair chain is known exactly."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.history.hashes import fingerprint
from lightning_atlas.data.sampling import Draw, Pairs, independent_pairs
from lightning_atlas.data.synthetic.region_layout import DEFAULT_LAYOUT, read_layout
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory
from lightning_atlas.raw_inputs import as_samples
from lightning_atlas.spectral.chain import FiniteChain


class RegionsDataModule(PairDataModule):
    """Two cells of a grid, drawn uniformly from one uniformly drawn rectangle.

    The toy task of Johnson, El Hanchi and Maddison (2023). A view is its cell's one-hot row and
    one-hot column, `[rows + columns]`, so it tells a network nothing about which cells are near.

    Args:
        layout: A JSON file with `grid_size`, as [rows, columns], and `rectangles`, each as
            [row0, row1, col0, col1] and half-open. None is 36 regions on a 30×30 grid.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch. None follows `seed_everything`.
    """

    def __init__(
        self, layout: str | Path | None = None, batch_size: int = 256, seed: int | None = None
    ) -> None:
        super().__init__(batch_size, seed)
        path = DEFAULT_LAYOUT if layout is None else Path(layout).expanduser()
        self.layout = read_layout(path)
        table_bytes = 8 * len(self.layout.rectangles) * self.layout.rows * self.layout.columns
        require_memory(10 * table_bytes, f"The spectrum of {path}", "Use fewer cells or regions.")

    @cached_property
    def chain(self) -> FiniteChain:
        """The exact chain. Its views are the cells, row by row."""
        table = self.layout.view_probabilities()
        return FiniteChain(np.full(len(table), 1 / len(table)), table)

    def pair_source(self, split: Split) -> Pairs:
        return independent_pairs(split, self._draw_pairs)

    def grid_inputs(self) -> tuple[Tensor, Tensor]:
        shape = self.layout.rows, self.layout.columns
        cells = np.indices(shape).reshape(2, -1).T
        return self._one_hot(cells), self.chain.p_a.reshape(shape)

    def raw_batches(self, raw: Any) -> Sequence[Tensor]:
        """Views, `[samples, rows + columns]`. It needs no layout, whose file may be gone."""
        meaning = "each cell's one-hot row and one-hot column, side by side"
        views = torch.atleast_2d(as_samples(raw, None, meaning)).float()
        if views.ndim > 2 or ((views != 0) & (views != 1)).any() or (views.sum(1) != 2).any():
            raise InputError(
                f"The input is not made of cells. Give {meaning}, as grid_inputs does."
            )
        return views.split(self.measuring_batch_size)

    def true_eigenvalues(self) -> Tensor:
        """The leading ones, as many as there are regions or covered cells. The rest are 0."""
        return self.chain.eigenvalues[: len(self.layout.rectangles)]

    def true_eigenfunctions(self, inputs: Tensor) -> Tensor:
        """`[batch, components]`. All are 0 at a cell that no region covers."""
        rows, columns = inputs.cpu().split([self.layout.rows, self.layout.columns], dim=1)
        cells = rows.argmax(1) * self.layout.columns + columns.argmax(1)
        return self._eigenfunctions[cells].to(inputs.device)

    def budget(self) -> dict[str, Any]:
        size = [self.layout.rows, self.layout.columns]
        content = fingerprint(np.array(size), np.array(self.layout.rectangles))
        facts = {"grid_size": size, "regions": len(self.layout.rectangles), "fingerprint": content}
        return facts | {"held_out": "new draws"}

    @cached_property
    def _eigenfunctions(self) -> Tensor:
        return self.chain.leading_eigenfunctions(len(self.true_eigenvalues()))

    def _draw_pairs(self, draw: Draw) -> PairBatch:
        regions = draw.rng.choice(self.layout.rectangles, len(draw.indices))
        cells = draw.rng.integers(regions[:, ::2], regions[:, 1::2], size=(2, len(regions), 2))
        return PairBatch(*self._one_hot(cells[:, draw.share]))

    def _one_hot(self, cells: np.ndarray) -> Tensor:
        """`[..., 2]` rows and columns as `[..., rows + columns]` inputs."""
        inputs = torch.zeros(*cells.shape[:-1], self.layout.rows + self.layout.columns)
        return inputs.scatter_(-1, torch.from_numpy(cells + np.array([0, self.layout.rows])), 1)
