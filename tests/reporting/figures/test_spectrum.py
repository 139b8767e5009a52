import torch

from lightning_atlas.reporting.figures.spectrum import extremes_figure


def test_windows_are_drawn_as_the_mean_of_each_tail():
    windows = torch.randn(3, 2, 5, 2, 16)
    figure = extremes_figure(windows, torch.tensor([0.9, 0.8, 0.7]))
    drawn = torch.tensor([[line.get_ydata().tolist() for line in a.lines] for a in figure.axes])
    torch.testing.assert_close(drawn.view(3, 2, 2, 16).transpose(1, 2), windows[:, :, 0])
    assert "0.800" in figure.axes[2].get_ylabel()
