"""Writing figures to files."""

from pathlib import Path

from lightning_atlas.reporting.style import Figure, figure_bytes
from lightning_atlas.storage import atomic_path


def save_figure(figure: Figure, folder: Path, name: str, figure_format: str | None = None) -> Path:
    """Save a run's figure as a PNG, whose path is returned, and in `figure_format` beside it."""
    path = folder / "figures" / f"{name}.png"
    write_figure(figure, path)
    if figure_format not in (None, "png"):
        write_figure(figure, path.with_suffix(f".{figure_format}"))
    return path


def write_figure(figure: Figure, path: Path) -> None:
    """In the format that the suffix names."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(figure_bytes(figure, path.suffix[1:]))
