"""The figure of a learned filter bank."""

from typing import Any

import torch

from lightning_atlas.probing.patterns import Bands
from lightning_atlas.reporting.style import CONTROL, LEARNED, Figure, as_text, as_tick, new_figure

_MOST_CHANNELS = 32
_POINTS = 2000


def filters_figure(bands: Bands, control: Bands | None, channels: list[str]) -> Figure:
    """Above, the bands' weight over frequency. Below, the patterns of the leading bands."""
    leading = sorted(bands.leading, key=lambda band: float(bands.centres[band]))
    strength = bands.patterns[leading].abs().amax(0)
    shown = sorted(strength.argsort(descending=True, stable=True)[:_MOST_CHANNELS].tolist())
    heights = 2.1, 0.4 + 0.16 * max(len(shown), 4)
    size = 8.0, 1.7 + sum(heights)
    figure, (above, below) = new_figure(2, 1, size, height_ratios=heights)
    _draw_weight(above, bands, control, leading)

    # The patterns share one axes, in a column each.
    for place, band in enumerate(leading):
        values = 0.44 * bands.patterns[band, shown].numpy()
        below.axvspan(place - 0.47, place + 0.47, color="whitesmoke", zorder=0)
        below.barh(range(len(shown)), values, 0.72, left=place, color=LEARNED)
        below.axvline(place, color="grey", linewidth=0.6)
    unit = "Hz" if bands.unit == "Hz" else ""
    titles = [
        f"{_letter(place)}: {bands.centres[band]:#.3g} {unit}".rstrip()
        for place, band in enumerate(leading)
    ]
    below.set_xticks(range(len(leading)), titles, fontsize="small")
    below.set_yticks(range(len(shown)), [as_tick(channels[i]) for i in shown], fontsize="small")
    below.set(xlim=(-0.5, len(leading) - 0.5), ylim=(len(shown) - 0.4, -0.6), ylabel="Channel")
    below.tick_params(length=0, labeltop=True, labelbottom=False)
    below.spines[:].set_visible(False)
    some = f", on {len(shown)} of {len(channels)} channels" if len(shown) < len(channels) else ""
    title = f"Spatial patterns of the {len(leading)} leading bands{some}"
    below.set_title(title, loc="left", fontsize="medium")
    below.set_xlabel("Covariance × filter, from −1 to 1 in each column")
    return figure


def _draw_weight(axes: Any, bands: Bands, control: Bands | None, leading: list[int]) -> None:
    models = [model for model in (bands, control) if model is not None]
    centres = torch.cat([model.centres for model in models])
    end = float(centres.max() + 3 * bands.widths.median())
    # With the centres among the points, no narrow peak falls between two of them.
    frequencies = torch.cat([torch.linspace(0, end, _POINTS), centres]).sort().values
    weight = 100 * bands.density(frequencies).numpy()
    axes.fill_between(frequencies.numpy(), weight, color=LEARNED, alpha=0.2, linewidth=0)
    axes.plot(frequencies.numpy(), weight, color=LEARNED, linewidth=1.3, label="Trained")
    if control is not None:
        untrained = 100 * control.density(frequencies).numpy()
        axes.plot(frequencies.numpy(), untrained, color=CONTROL, linewidth=1, label="Control")

    # Bands that have met at one frequency share a label.
    marks: list[list[int]] = []
    for place, band in enumerate(leading):
        is_near = place and bands.centres[band] - bands.centres[leading[place - 1]] < end / 40
        marks = [*marks[:-1], [*marks[-1], place]] if is_near else [*marks, [place]]
    for places in marks:
        at = bands.centres[[leading[place] for place in places]]
        spot = float(at.mean()), 100 * float(bands.density(at).max())
        text = " ".join(map(_letter, places))
        axes.annotate(text, spot, (0, 3), textcoords="offset points", ha="center", size="small")
    unit = as_text(bands.unit)
    axes.set(xlabel=f"Frequency ({unit})", xlim=(0, end), ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.set_ylabel("Weight (% per Hz)" if unit == "Hz" else "Weight (% per unit)")
    axes.set_title("Where the bands' weight lies", loc="left", fontsize="medium")
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _letter(place: int) -> str:
    return chr(ord("A") + place)
