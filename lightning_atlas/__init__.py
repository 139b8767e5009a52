"""Lightning modules that learn from positive pairs, and callbacks that show what was learned."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_atlas.runs.loading import load_run

__version__ = "0.2.0"
__all__ = ["load_run"]


def __getattr__(name: str) -> Any:
    if name != "load_run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_atlas.runs.loading import load_run  # Only now, since it imports torch.

    return load_run
