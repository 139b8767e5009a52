"""Which frequencies and channels a learned filter bank listens to."""

from collections.abc import Iterable
from functools import partial, reduce
from operator import iadd
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.callbacks.base.of_views import ViewMeasurement
from lightning_atlas.callbacks.base.outcome import Drawing, Outcome
from lightning_atlas.contracts import HasBudget, HasFilters, Split, inputs_of
from lightning_atlas.errors import InputError, require_counts
from lightning_atlas.evaluation.gathering import dealt
from lightning_atlas.evaluation.loaders import check_loader
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.patterns import Bands
from lightning_atlas.reporting.figures.filters import filters_figure
from lightning_atlas.results import Row

_CAPTION = (
    "Above, how much the features depend on each frequency. Below, how the source that each "
    "leading band extracts shows on the scaled channels, on held-out inputs (Haufe et al., 2014)."
)
_WINDOWS_AT_ONCE = 16
"""A window of 64 channels needs megabytes for its covariances."""


class FilterMonitor(ViewMeasurement):
    """Draws the frequencies and spatial patterns of a filter bank, and lists its bands.

    It reads the module's first layer that is a `contracts.HasFilters`, such as
    `networks.FilterBank`. Without one it only leaves a note. See docs/reference/signal-encoders.md.

    Args:
        num_samples: How many held-out inputs the channels' covariance is estimated from.
        loader: Batches that start with inputs, in place of the DataModule's pairs. It serves
            both validation and test.
        name: The name of its figure, and the start of its tables' names.
    """

    name: str

    def __init__(
        self, num_samples: int = 1024, loader: Iterable[Any] | None = None, name: str = "filters"
    ) -> None:
        check_loader("loader", loader)
        loaders = None if loader is None else dict.fromkeys(("val", "test"), loader)
        super().__init__(name, loaders)  # type: ignore[arg-type]
        require_counts(1, num_samples=num_samples)
        self.num_samples = num_samples

    def assess(self, view: View, split: Split) -> Outcome:
        if (bands := self._bands(view, split)) is None:
            model = type(view.module).__name__
            return Outcome(notes=[f"{model} uses no filter bank, so no filters were drawn."])
        data, count = view.data.datamodule, bands.patterns.shape[1]
        names = data.budget().get("feature_columns", ()) if isinstance(data, HasBudget) else ()
        channels = list(map(str, names if len(names) == count else range(count)))
        tables = {self.name: _band_table(bands)}
        if not view.subject.is_control:
            for row in tables[self.name]:
                row |= {"peak_channel": channels[bands.patterns[row["band"]].argmax()]}
                row |= {"unit": bands.unit}
            tables[f"{self.name}_patterns"] = _pattern_table(bands, channels)
        drawing = Drawing(partial(filters_figure, channels=channels), bands, _CAPTION)
        return Outcome(tables=tables, drawings={self.name: drawing})

    def _bands(self, view: View, split: Split) -> Bands | None:
        layer: Any = next((m for m in view.module.modules() if isinstance(m, HasFilters)), None)
        if layer is None:
            return None
        if not view.data.has_pairs:
            raise InputError(
                "FilterMonitor found no inputs. Pass it a loader, or use a DataModule with "
                "pair_batches."
            )
        sums = (
            layer.band_covariances(part).sum(0, keepdim=True).cpu().double()
            for _, batch in dealt(view.data.inputs(split, self.num_samples))
            for inputs in _reaching(layer, view.subject, inputs_of(batch))
            for part in inputs.split(_WINDOWS_AT_ONCE)
        )
        # A list of them would fragment the heap: 64 channels then need gigabytes.
        total = next(sums, None)
        all_sums = distributed.gather_rows(None if total is None else reduce(iadd, sums, total))
        return None if all_sums is None else Bands.of(layer.filters(), all_sums.sum(0))


def _reaching(layer: nn.Module, subject: Subject, inputs: Tensor) -> list[Tensor]:
    """What `layer` is called with when the module encodes `inputs`, after any earlier layers."""
    calls: list[Tensor] = []
    with (
        layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0])),
        torch.compiler.set_stance("force_eager"),  # Compiled code would skip a new hook.
    ):
        subject.features(inputs)
    return calls


def _band_table(bands: Bands) -> list[Row]:
    columns = {"centre": bands.centres, "width": bands.widths, "share": bands.shares}
    return [
        {"band": band} | {name: float(values[band]) for name, values in columns.items()}
        for band in bands.ranking
    ]


def _pattern_table(bands: Bands, channels: list[str]) -> list[Row]:
    return [
        {"channel": channel} | {f"band_{band}": values[band] for band in bands.leading}
        for channel, values in zip(channels, bands.patterns.T.tolist(), strict=True)
    ]
