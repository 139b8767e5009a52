"""Which frequencies and channels a learned filter bank listens to."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.callbacks.base import Metrics, Subject
from lightning_atlas.contracts import HasBudget, HasFilters, PairData, Split, inputs_of
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.evaluation.end_of_run import ConcludingMeasurement
from lightning_atlas.evaluation.loaders import check_loader, datamodule_of
from lightning_atlas.evaluation.samples import input_batches
from lightning_atlas.probing.patterns import Bands
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.reporting.figures.filters import filters_figure

_WINDOWS_AT_ONCE = 16
"""A window of 64 channels needs megabytes for its covariances."""


class FilterMonitor(ConcludingMeasurement):
    """Draws the frequencies and spatial patterns of a filter bank, and lists its bands.

    It reads the module's first layer that is a `contracts.HasFilters`, such as
    `networks.FilterBank`. Without one it only leaves a note. See docs/reference/signal-encoders.md.

    Args:
        num_samples: How many held-out inputs the channels' covariance is estimated from.
        loader: Batches that start with inputs, in place of the DataModule's pairs. It serves
            both validation and test.
        name: The name of its figure, and the start of its tables' names.
    """

    def __init__(
        self, num_samples: int = 1024, loader: Iterable[Any] | None = None, name: str = "filters"
    ) -> None:
        super().__init__(name)
        require_at_least(1, num_samples=num_samples)
        check_loader("loader", loader)
        self.num_samples, self.loader = num_samples, loader

    def _measures_the_datamodule(self) -> bool:
        return self.loader is None

    def measure(self, subject: Subject, split: Split) -> Metrics:
        learned = self._bands(subject, split)
        if learned is None:
            model = type(subject.module).__name__
            self.findings.notes.append(f"{model} uses no filter bank, so no filters were drawn.")
            return {}
        control = self.control(subject, split, partial(self._bands, split=split))
        control = control if self.has_control(subject, split) else None
        channels = self._channel_names(subject.trainer, learned.patterns.shape[1])
        self.findings.tables[self.name] = _band_table(learned, control, channels)
        self.findings.tables[f"{self.name}_patterns"] = _pattern_table(learned, channels)
        self._result_cache["to draw"] = learned, control, channels
        self.conclude_later({})
        return {}

    def draw_figures(self, trainer: Trainer) -> None:
        self.draw(trainer, self.name, partial(filters_figure, *self._result_cache["to draw"]))

    def _bands(self, subject: Subject, split: Split) -> Bands | None:
        layer = next((m for m in subject.module.modules() if isinstance(m, HasFilters)), None)
        if layer is None:
            return None
        if self.loader is None and not isinstance(datamodule_of(subject.trainer), PairData):
            raise InputError(
                "FilterMonitor found no inputs. Pass it a loader, or use a DataModule with "
                "pair_batches."
            )
        with seeded(run_seed()):
            batches = input_batches(self, subject.trainer, self.loader, split, self.num_samples)
            sums = (
                layer.band_covariances(part).sum(0, keepdim=True).cpu().double()
                for batch in distributed.share(batches)
                for inputs in _reaching(layer, subject, inputs_of(batch))
                for part in inputs.split(_WINDOWS_AT_ONCE)
            )
            # A list of them would fragment the heap: 64 channels then need gigabytes.
            total = next(sums, None)
            if total is not None:
                for addend in sums:
                    total += addend
        all_sums = distributed.gather_rows(total)
        return None if all_sums is None else Bands.of(layer.filters(), all_sums.sum(0))

    def _channel_names(self, trainer: Trainer, count: int) -> list[str]:
        data = datamodule_of(trainer) if self.loader is None else None
        names = data.budget().get("feature_columns", ()) if isinstance(data, HasBudget) else ()
        return list(map(str, names)) if len(names) == count else [str(i) for i in range(count)]


def _reaching(layer: nn.Module, subject: Subject, inputs: Tensor) -> list[Tensor]:
    """What `layer` is called with when the module encodes `inputs`, after any earlier layers."""
    calls: list[Tensor] = []
    with (
        layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0])),
        torch.compiler.set_stance("force_eager"),  # Compiled code would skip a new hook.
    ):
        subject.features(inputs)
    return calls


def _band_table(bands: Bands, control: Bands | None, channels: list[str]) -> list[dict[str, Any]]:
    rows = []
    for band in bands.ranking:
        row: dict[str, Any] = {
            "band": band,
            "peak_channel": channels[bands.patterns[band].argmax()],
        }
        for prefix, model in {"": bands, "untrained_": control}.items():
            if model is not None:
                values = {"centre": model.centres, "width": model.widths, "share": model.shares}
                row |= {prefix + name: float(value[band]) for name, value in values.items()}
        rows.append(row | {"unit": bands.unit})
    return rows


def _pattern_table(bands: Bands, channels: list[str]) -> list[dict[str, Any]]:
    return [
        {"channel": channel} | {f"band_{band}": values[band] for band in bands.leading}
        for channel, values in zip(channels, bands.patterns.T.tolist(), strict=True)
    ]
