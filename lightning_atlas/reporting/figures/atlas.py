"""Figures of an atlas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.reporting.style import COLOURS, CONTROL, LEARNED, Figure, as_tick, new_figure
from lightning_atlas.results import Row

SAMPLES_PER_CHART = 6
_MOST_CHARTS, _MOST_CHANNELS, _MOST_GROUPS = 16, 4, 60


def chart_usage_figure(usage: Tensor, control: Tensor | None, samples: Sequence[Tensor]) -> Figure:
    """A row for each chart: its share of the inputs, and `samples[chart]`, some of those inputs."""
    charts = sorted(usage.argsort(descending=True, stable=True)[:_MOST_CHARTS].tolist())
    figure, axes = new_figure(
        len(charts),
        1 + SAMPLES_PER_CHART,
        size=(8.5, 1.1 + 0.95 * len(charts)),
        width_ratios=[3] + [1] * SAMPLES_PER_CHART,
        squeeze=False,
    )
    models = [(0.2, usage, LEARNED, "Trained")]
    models += [] if control is None else [(-0.2, control, CONTROL, "Control")]
    for chart, (bars, *panels) in zip(charts, axes, strict=True):
        for height, shares, colour, label in models:
            share = 100 * float(shares[chart])
            bar = bars.barh(height, share, height=0.36, color=colour, label=label)
            bars.bar_label(bar, [f"{share:.1f}%"], padding=3, fontsize="small")
        bars.set(xlim=(0, 128), ylim=(-0.6, 0.6), xticks=[], yticks=[0])
        bars.set_yticklabels([f"Chart {chart}"])
        bars.spines["bottom"].set_visible(False)
        for panel in panels:
            panel.set_axis_off()
        for panel, sample in zip(panels, samples[chart], strict=False):
            _draw_input(panel, sample)
        if not len(samples[chart]):
            panels[0].text(0, 0.5, "No input", color="grey", va="center", in_layout=False)

    bottom = axes[-1, 0]
    bottom.spines["bottom"].set(visible=True, bounds=(0, 100))
    bottom.set(xticks=range(0, 101, 25), xlabel="Share of inputs (%)")
    handles = bottom.get_legend_handles_labels()
    figure.legend(*handles, frameon=False, loc="outside lower left", ncols=2)
    busiest = "" if len(charts) == len(usage) else f" ({len(charts)} busiest of {len(usage)})"
    figure.suptitle(f"Chart usage{busiest}, with inputs that the trained model sends to each chart")
    return figure


def charts_by_group_figure(rows: list[Row], control: list[Row] | None) -> Figure:
    """A heat map of groups by charts, beside the control's, from AtlasMonitor's table."""
    shown = rows[-_MOST_GROUPS:]  # The held-out groups are last.
    count = sum(name.startswith("chart_") for name in rows[0])
    models = {"Trained": rows} | ({"Control": control} if control else {})
    size = 2.8 + len(models) * min(0.9 + 0.2 * count, 3), 1.5 + 0.2 * max(len(shown), 6)
    figure, (panels,) = new_figure(1, len(models), size, sharey=True, squeeze=False)
    num_training = sum(row["split"] == "train" for row in shown)
    for axes, (title, own) in zip(panels, models.items(), strict=True):
        shares = [[100 * row[f"chart_{i}"] for i in range(count)] for row in own[-_MOST_GROUPS:]]
        image = axes.imshow(shares, "Blues", vmin=0, vmax=100, aspect="auto")
        axes.set(xlabel="Chart", xticks=range(0, count, 1 + (count - 1) // 12))
        axes.set_title(title, fontsize="medium")
        axes.spines[:].set(visible=True, color="lightgrey")
        if num_training:
            axes.axhline(num_training - 0.5, color="black", linewidth=1)
    labels = [
        as_tick(row["group"]) + (f" ({row['split']})" if num_training else "") for row in shown
    ]
    panels[0].set_yticks(range(len(shown)), labels, fontsize="small")
    figure.colorbar(image, ax=panels, label="Share of the group (%)")
    left_out = f" (last {len(shown)} of {len(rows)})" if len(rows) > len(shown) else ""
    figure.suptitle(f"The charts that each group's inputs go to{left_out}", fontsize="medium")
    return figure


def _draw_input(panel: Any, sample: Tensor) -> None:
    values = sample.float()
    if sample.ndim != 3:  # A vector, or a [channels, time] window.
        lines = torch.atleast_2d(values).flatten(0, -2)[:_MOST_CHANNELS]
        panel.set_prop_cycle(color=COLOURS[:1:-1])  # Skip the colours of the model and its control.
        panel.plot(lines.T.numpy(), linewidth=0.8)
        return
    if sample.dtype == torch.uint8 and len(sample) == 3:
        values = values / 255
    else:
        values = (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)
    image = values.permute(1, 2, 0) if len(values) == 3 else values[0]
    panel.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1)
