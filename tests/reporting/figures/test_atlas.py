import pytest
import torch

from lightning_atlas.reporting.figures.atlas import chart_usage_figure


@pytest.mark.parametrize(
    ("sample", "images", "lines"),
    [
        (torch.ones(1, 21, 16, dtype=torch.uint8), 2, 0),
        (torch.ones(3, 8, 8).cumsum(1), 2, 0),
        (torch.ones(3, 50), 0, 6),
        (torch.ones(7), 0, 2),
    ],
)
def test_bars_show_usage_beside_images_or_lines(sample, images, lines):
    samples = torch.stack([sample, sample])
    figure = chart_usage_figure(torch.tensor([1, 0]), torch.tensor([0.75, 0.25]), [samples, []])
    assert [bar.get_width() for axes in figure.axes for bar in axes.patches] == [100, 75, 0, 25]
    assert sum(len(axes.images) for axes in figure.axes) == images
    assert sum(len(axes.lines) for axes in figure.axes) == lines
