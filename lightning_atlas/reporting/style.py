"""The look of every figure. Nothing here uses pyplot or leaves matplotlib's settings changed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any, Literal, get_args

from lightning_atlas.reporting.tables import shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Figure
else:
    Figure = Any  # Matplotlib is slow to import, and many programs never draw.

# Okabe and Ito's colour-blind-safe palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LEARNED, CONTROL, BASELINE, TRUTH = *COLOURS[:3], COLOURS[-1]
SEQUENTIAL, DIVERGING = "viridis", "RdBu_r"
DPI = 150
FigureFormat = Literal["pdf", "svg", "png"]
FIGURE_FORMATS = get_args(FigureFormat)
_LONGEST_TICK = 28
# Text stays text. Many publishers refuse matplotlib's default, Type 3 fonts.
_VECTOR_SETTINGS: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "0"}
_KEPT = ("font.family", "font.sans-serif", "font.serif", "backend", "interactive")
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@contextmanager
def own_style() -> Iterator[None]:
    """Of the user's settings, keep only the fonts. LaTeX or a dark theme would spoil a figure."""
    from matplotlib import rc_context, rcParamsDefault

    with rc_context({name: rcParamsDefault[name] for name in rcParamsDefault if name not in _KEPT}):
        yield


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 3.6), **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, as `pyplot.subplots` returns them. `size` is in inches."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    vars(figure)["_repr_png_"] = partial(png_bytes, figure)  # For a notebook without pyplot.
    axes = figure.subplots(rows, columns, **options)
    for panel in figure.axes:
        panel.set_prop_cycle(color=COLOURS)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_text(label: str) -> str:
    """A user's label, kept from being read as mathematics."""
    return label.replace("$", r"\$")


def as_tick(label: str) -> str:
    """A user's label, cut short enough to stand beside an axis."""
    return as_text(shortened(label, _LONGEST_TICK))


def png_bytes(figure: Figure) -> bytes:
    return figure_bytes(figure, "png")


def figure_bytes(figure: Figure, figure_format: str) -> bytes:
    """The figure in one of `FIGURE_FORMATS`, with the same bytes every time."""
    from matplotlib import rc_context

    buffer = BytesIO()
    with rc_context(_VECTOR_SETTINGS), warnings.catch_warnings():
        # A letter that the font lacks is drawn as a box, and the table beside it has the name.
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not supp"
        )
        figure.savefig(buffer, format=figure_format, metadata=_UNDATED.get(figure_format))
    return buffer.getvalue()
