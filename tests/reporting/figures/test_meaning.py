import numpy as np

from lightning_atlas.reporting.figures.meaning import curve_figure, shares_figure


def test_a_control_with_fewer_functions_is_drawn_as_far_as_it_goes():
    curve = [{"score": "r2", "functions": n, "eigenfunctions": n / 4} for n in (0, 1, 2)]
    shares = [{"label": "x", "explained": 0.5} for _ in range(3)]
    for point, share in zip(curve[:2], shares, strict=False):
        point["untrained_eigenfunctions"] = share["untrained_explained"] = 0.1
    control = curve_figure(curve).axes[0].lines[1]
    np.testing.assert_equal(control.get_ydata(), [0.1, np.nan])
    panels = shares_figure(shares, "explained").axes[:2]
    assert [axes.images[0].get_extent()[1] for axes in panels] == [4.5, 3.5]
