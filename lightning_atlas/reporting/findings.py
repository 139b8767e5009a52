"""What a callback has to show besides numbers, and how it reaches the run's folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from lightning_atlas.reporting.style import figure_bytes
from lightning_atlas.storage import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Findings:
    """The side results of one measurement. The run's summary keeps the latest."""

    notes: list[str] = field(default_factory=list)
    """Plain sentences for the closing table, such as a capped budget."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to distrust the numbers, each with its cure."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Rows of plain values, by the table's name."""
    difference_errors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By metric, the standard `error` of trained minus untrained, over `count` of some `unit`."""


@runtime_checkable
class HasFindings(Protocol):
    findings: Findings


def save_figure(
    figure: "Figure", folder: Path, name: str, figure_format: str | None = None
) -> Path:
    """Save a run's figure as a PNG, whose path is returned, and in `figure_format` beside it."""
    path = folder / "figures" / f"{name}.png"
    write_figure(figure, path)
    if figure_format not in (None, "png"):
        write_figure(figure, path.with_suffix(f".{figure_format}"))
    return path


def write_figure(figure: "Figure", path: Path) -> None:
    """In the format that the suffix names."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(figure_bytes(figure, path.suffix[1:]))
