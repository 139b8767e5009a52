"""Refusing a head that could not be trained on this machine, before it is allocated."""

from math import prod

from lightning_atlas.errors import InputError
from lightning_atlas.storage import require_memory

MAX_CHARTS = 4_096
BYTES_PER_WEIGHT = 16
"""A weight, its gradient and Adam's two moments, in float32."""


def require_room_for_layer(in_features: int, **sizes: int) -> None:
    """`sizes` are the arguments whose product is the layer's width."""
    given = " and ".join(f"{name}={size}" for name, size in sizes.items())
    needed = BYTES_PER_WEIGHT * in_features * prod(sizes.values())
    require_memory(needed, f"A head with {given}", f"Lower {' or '.join(sizes)}.")


def require_room_for_atlas(in_features: int, num_charts: int, chart_dim: int) -> None:
    require_room_for_layer(in_features, num_charts=num_charts, chart_dim=chart_dim)
    if num_charts > MAX_CHARTS:
        raise InputError(f"num_charts must be at most {MAX_CHARTS:,}, but it is {num_charts}.")
