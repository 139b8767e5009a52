"""The atlas head: several linear charts, and a membership that says which one an input is in."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import AtlasView
from lightning_atlas.errors import require_at_least
from lightning_atlas.networks.initialisation import orthogonal
from lightning_atlas.precision import at_least_float32
from lightning_atlas.products import linear, live_columns, product, sparse_linear

_LEAST_SQUARE = 1e-4  # Keeps the gradient of a gate near 0 within half precision.


class AtlasHead(nn.Module):
    """`num_charts` linear maps of `[batch, in_features]`, and a softmax over them.

    Calling it gives the most probable chart alone, `[batch, chart_dim]`. Train it through
    `mean_chart` (dilated targets) or `weighted_chart`.

    Args:
        in_features: The width of the input.
        num_charts: The number of charts.
        chart_dim: The width of each chart.
        initialise: Gives each new linear layer its weights. None keeps torch's default.
    """

    shared_weight: nn.Parameter | None
    shared_bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        num_charts: int,
        chart_dim: int,
        initialise: Callable[[nn.Linear], Any] | None = orthogonal,
    ) -> None:
        super().__init__()
        require_at_least(1, in_features=in_features, num_charts=num_charts, chart_dim=chart_dim)
        self.in_features, self.num_charts, self.chart_dim = in_features, num_charts, chart_dim
        charts = [nn.Linear(in_features, chart_dim) for _ in range(num_charts)]
        self.gate = nn.Linear(in_features, num_charts)
        if initialise is not None:
            for layer in (*charts, self.gate):
                initialise(layer)
        self.weight = nn.Parameter(torch.stack([chart.weight.detach() for chart in charts]))
        self.bias = nn.Parameter(torch.stack([chart.bias.detach() for chart in charts]))
        self.register_parameter("shared_weight", None)
        self.register_parameter("shared_bias", None)
        self.register_load_state_dict_pre_hook(_match_stored_form)

    def membership(self, features: Tensor) -> Tensor:
        """`[batch, num_charts]` probabilities."""
        return at_least_float32(self.gate(features)).softmax(dim=1)

    def charts(self, features: Tensor) -> Tensor:
        """`[batch, num_charts, chart_dim]`: the coordinates in every chart."""
        charts = sparse_linear(features, self.weight.flatten(0, 1), self.bias.flatten())
        charts = charts.unflatten(1, self.bias.shape)
        return charts + self.mean_chart(features)[:, None] if self.shares_updates else charts

    def mean_chart(self, features: Tensor) -> Tensor:
        """The dilated target: the mean of the charts, `[batch, chart_dim]`."""
        if self.shared_weight is None:
            return linear(features, self.weight.mean(dim=0), self.bias.mean(dim=0))
        # The shared part must get one chart's gradient, 1/n of the mean's. The scaling is done on
        # the activations and undone for the input, because the weight is far larger than both.
        features = _scale_gradient(features, self.num_charts)
        mean = sparse_linear(features, self.shared_weight, self.shared_bias)
        return _scale_gradient(mean, 1 / self.num_charts)

    def weighted_chart(self, features: Tensor) -> Tensor:
        """Σ_k q_k chart_k, `[batch, chart_dim]`."""
        return weighted_sum(self.membership(features), self.charts(features))

    def view(self, features: Tensor) -> AtlasView:
        return AtlasView(features, self.membership(features), self.charts(features))

    def choose(self, features: Tensor) -> Tensor:
        """`[batch]`: the most probable chart."""
        return self.gate(features).argmax(dim=1)

    def forward(self, features: Tensor) -> Tensor:
        # Keep the shapes fixed.
        if not features.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            index = self.choose(features)[:, None, None].expand(-1, 1, self.chart_dim)
            return self.charts(features).gather(1, index).squeeze(1)
        # Indexing the weight would give each chart a gradient as large as all charts together.
        weights, biases = self.weight.unbind(), self.bias.unbind()

        def through(chart: int, rows: Tensor) -> Tensor:
            live = live_columns(rows, weights[chart])  # So that only those columns are added up.
            return linear(live(rows), *self._with_shared(weights[chart], biases[chart], live))

        return self._by_chart(through, self.chart_dim, features)

    def projected(self, directions: Tensor) -> Callable[[Tensor], Tensor]:
        """Gives `self(features) @ directions`. A chart is projected when it is first needed."""

        @cache
        def narrow(chart: int) -> tuple[Tensor, Tensor]:
            weight, bias = self.chart_parameters(chart)
            return product(directions.T, weight), bias @ directions

        return partial(
            self._by_chart, lambda k, rows: sparse_linear(rows, *narrow(k)), directions.shape[1]
        )

    def _by_chart(
        self, through: Callable[[int, Tensor], Tensor], width: int, features: Tensor
    ) -> Tensor:
        """Each row through its most probable chart."""
        chosen, output = self.choose(features), features.new_empty(len(features), width)
        for chart in chosen.unique().tolist():
            rows = chosen == chart
            output[rows] = through(chart, features[rows]).to(output.dtype)
        return output

    def chart_parameters(self, chart: int) -> tuple[Tensor, Tensor]:
        """One chart's whole weight and bias, however they are stored."""
        return self._with_shared(self.weight[chart], self.bias[chart])

    def _with_shared(
        self, weight: Tensor, bias: Tensor, columns: Callable[[Tensor], Tensor] = lambda own: own
    ) -> tuple[Tensor, Tensor]:
        if self.shared_weight is None or self.shared_bias is None:
            return columns(weight), bias
        return columns(weight) + columns(self.shared_weight), bias + self.shared_bias

    @property
    def shares_updates(self) -> bool:
        return self.shared_weight is not None

    def share_updates(self, share: bool) -> None:
        """Store each chart as one trained, shared part plus a fixed offset, or undo that.

        When only `mean_chart` is trained, every chart gets the same gradient. An elementwise
        optimizer without weight decay then moves all charts alike, so training the shared part
        alone gives the same model for 1/n of the work. In every other case it does not.
        Call this before making the optimizer.
        """
        if share == self.shares_updates:
            return
        with torch.inference_mode(False), torch.no_grad():
            for name in ("weight", "bias"):
                charts, shared = getattr(self, name), getattr(self, f"shared_{name}")
                if share:
                    shared = nn.Parameter(charts.mean(dim=0), charts.requires_grad)
                    charts.sub_(shared).requires_grad_(False)
                else:
                    charts.add_(shared).requires_grad_(shared.requires_grad)
                setattr(self, f"shared_{name}", shared if share else None)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.num_charts} x {self.chart_dim}"


class SpecialisedAtlasHead(AtlasHead):
    """An atlas whose membership is `q_k = g_k² / Σ g²`, for the gate's outputs g.

    Fit g to the pairs' slowest functions. On data in n separate pieces, those are a rotation of the
    pieces' indicators, and the membership's spread is largest where that rotation is undone.
    Train the charts by calling the head, so that each learns from its own inputs.
    """

    def membership(self, features: Tensor) -> Tensor:
        squares = at_least_float32(self.gate(features)).square() + _LEAST_SQUARE
        return squares / squares.sum(dim=1, keepdim=True)

    def choose(self, features: Tensor) -> Tensor:
        return self.gate(features).abs().argmax(dim=1)


def weighted_sum(membership: Tensor, charts: Tensor) -> Tensor:
    return (membership[:, :, None] * charts).sum(dim=1).to(charts.dtype)


def _scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    return tensor.detach() + factor * (tensor - tensor.detach())


def _match_stored_form(head: AtlasHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in state:
        head.share_updates(f"{prefix}shared_weight" in state)
