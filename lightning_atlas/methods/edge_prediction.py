"""Our own method for game frames: predict the next frame's edges through a narrow layer."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.copies import copy_of
from lightning_atlas.errors import require_at_least
from lightning_atlas.limits import require_room_for_layer
from lightning_atlas.losses.presence import presence_loss
from lightning_atlas.methods.base import OptimizerFactory, PairMethod, SchedulerFactory
from lightning_atlas.methods.base.statistics import Anchors, training_sample
from lightning_atlas.networks.edge_counts import EdgeCounts
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.foreground import BACKGROUND_FRAMES, background_of
from lightning_atlas.networks.running_whitening import RunningWhitening, moment_sums


class EdgePrediction(PairMethod):
    """Encodes a frame's edge counts so that a linear map tells which edges the next frame has.

    The representation is that encoding, whitened. It is made for flat colours on a still
    background, as in Atari games, and not for photographs. See docs/reference/edge-prediction.md.

    Args:
        feature_dim: The width of the default encoder, which is one linear layer.
        num_edges: How many kinds of edge are counted. The commonest are kept.
        num_fitted_frames: How many training frames choose those kinds, before the first step.
        encoder: Maps the standardised counts, `[batch, num_edges + num_shapes + num_cells]`,
            to `[batch, features]`.
        optimizer: Makes an optimizer from parameters. None is Adam.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        learning_rate: The rate of the default optimizer.
        input_shape: The shape of one input. None follows the data.
        num_shapes: How many kinds of corner are counted too, by the shape that starts there.
        num_cells: How many kinds of corner are counted too, by their place in both directions.
    """

    default_input_shape = (1, 210, 160)

    is_fitted: Tensor
    untrained_moments: Tensor
    """The whitening statistics of the untrained control, so that it needs no data."""

    def __init__(
        self,
        feature_dim: int = 256,
        *,
        num_edges: int = 6144,
        num_fitted_frames: int = 16_384,
        encoder: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        learning_rate: float = 3e-3,
        input_shape: Sequence[int] | None = None,
        num_shapes: int = 0,
        num_cells: int = 0,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        require_at_least(1, feature_dim=feature_dim, num_edges=num_edges)
        require_at_least(2, num_fitted_frames=num_fitted_frames)
        require_at_least(0, num_shapes=num_shapes, num_cells=num_cells)
        require_room_for_layer(2, feature_dim=feature_dim, num_edges=num_edges)
        require_room_for_layer(1, feature_dim=feature_dim, num_shapes=num_shapes)
        require_room_for_layer(1, feature_dim=feature_dim, num_cells=num_cells)
        self.num_shapes, self.num_cells = num_shapes, num_cells
        self.feature_dim, self.num_edges = feature_dim, num_edges
        self.num_fitted_frames = num_fitted_frames
        self.build(input_shape)

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        return nn.Linear(self.edges.num_counts, self.feature_dim, bias=False)

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        self.decoder = nn.Linear(width, self.num_edges)
        for parameter in self.decoder.parameters():
            nn.init.zeros_(parameter)  # The first prediction is each edge's frequency.
        self.whitening = RunningWhitening(width)
        self.register_buffer("untrained_moments", self.whitening.moments.average.clone())
        self.register_buffer("is_fitted", torch.tensor(False))

    def encode(self, inputs: Tensor) -> Tensor:
        self._get_ready(inputs)
        return self.encoder(self.edges.standardise(self.edges(inputs)))

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.encode(inputs)
        return self.whitening(features)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        features = self.encode(anchor)
        if self.training:
            self.whitening.update(distributed.sum_across(moment_sums(features)))
        logits = self.decoder(features) + self.edges.log_odds[: self.num_edges]
        return {"next_edges": presence_loss(logits, self.edges(positive, edges_only=True))}

    # What is fitted without labels or gradients

    def fit_statistics(self, anchors: Anchors) -> None:
        if not self.is_fitted:
            self._fit_edges(anchors)
            self.untrained_moments.copy_(self._moments(self.untrained_copy(), anchors))
            # Each control needs the whitening of its own weights: that copy's, or the start's.
            is_same = self.is_from_seed
            own = self.untrained_moments if is_same else self._moments(copy_of(self), anchors)
            self.whitening.moments.average.copy_(own)
            self.is_fitted.fill_(True)

    def _fit_edges(self, anchors: Anchors) -> None:
        self.edges.background.copy_(background_of(training_sample(anchors, BACKGROUND_FRAMES)))
        tally = self.edges.tally(anchors(self.num_fitted_frames))
        self.edges.keep_commonest(distributed.sum_across(tally))

    @torch.no_grad()
    def _moments(self, twin: Self, anchors: Anchors) -> Tensor:
        twin.to(self.device).eval()
        sums = torch.zeros_like(self.untrained_moments, dtype=torch.float64, device="cpu")
        for frames in anchors(self.num_fitted_frames):
            sums += moment_sums(twin.encode(frames.to(self.device))).cpu()
        sums = distributed.sum_across(sums)
        return sums / sums[0, 0]

    def untrained_copy(self) -> Self:
        """The random weights, with the same edges and with a whitening fitted to those weights."""
        twin = super().untrained_copy()
        if self.input_shape is not None:
            twin.edges.load_state_dict(self.edges.state_dict())
            twin.is_fitted.copy_(self.is_fitted)
            for moments in (twin.untrained_moments, twin.whitening.moments.average):
                moments.copy_(self.untrained_moments)
        return twin

    # The encoder reads edge counts, so only the edge counter depends on the data's shape.

    def _make_layers(self, input_shape: tuple[int, ...]) -> None:
        with torch.inference_mode(False):
            self.edges = EdgeCounts(input_shape, self.num_edges, self.num_shapes, self.num_cells)
        super()._make_layers(input_shape)

    def _encode_example(self, input_shape: tuple[int, ...]) -> Any:
        return super()._encode_example((self.edges.num_counts,))

    def check_fits(self, input_shape: tuple[int, ...]) -> None:
        if input_shape != self.input_shape:
            raise self._other_shape(input_shape)
