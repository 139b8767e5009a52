"""Episodes from files or from Python, as frames in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_atlas.data.episodes.frames import Frames, frames_in_memory
from lightning_atlas.data.episodes.inputs import is_list
from lightning_atlas.data.trajectories.arrays import Episode
from lightning_atlas.data.trajectories.labels import usual_name, within
from lightning_atlas.errors import InputError
from lightning_atlas.playing.observations import as_pixels, as_vectors, looks_like_image

_LARGE = 1e5
"""Below this, float32 loses under 0.004, and a value that rests may differ by as little."""


def episodes_of_lists(episodes: Any, labels: Mapping[str, Any]) -> Iterator[Episode]:
    for name, values in {"episodes": episodes, **labels}.items():
        if not (is_list(values) and all(map(is_list, values)) and len(values) == len(episodes)):
            raise InputError(f"{name} must be a list with one array for each episode.")
    for number, episode in enumerate(episodes):
        own = {usual_name(name): values[number] for name, values in labels.items()}
        notes = {name: v if isinstance(v, list) else np.asarray(v) for name, v in own.items()}
        observed = {"observations": episode}
        is_image = len(episode) and looks_like_image(np.shape(episode[0]))
        images, vectors = (observed, {}) if is_image else ({}, observed)
        yield Episode(f"episode {number}", images, vectors, notes, [])


def store(
    episodes: Iterable[Episode], observation: str | None, image_shape: Sequence[int]
) -> tuple[Frames, list[Episode]]:
    """Resize and compress episodes as they are read. No `observation` means pixels, if any.

    Of their `vectors`, which are joined in order of name, the episodes keep only the widths.
    """
    kept: list[Episode] = []
    merged: dict[int, str] = {}

    def frames_of(episode: Episode) -> tuple[str, Iterable[np.ndarray]]:
        nonlocal observation
        name, images, vectors, notes = episode[:4]
        observation = observation or ("pixels" if images else "vectors")
        if not (images if observation == "pixels" else vectors):
            raise InputError(
                f"The observations of {name} are not {observation}. Give episodes of one kind, "
                "and set observation to that kind or leave it out."
            )
        if observation == "pixels" and not any(within(key, "state") for key in notes):
            # Vectors that were stored beside the images are the state behind them.
            state = {"state" + "".join(key.partition("/")[1:]): v for key, v in vectors.items()}
            notes = {**notes, **state}
        names = sorted(vectors) if observation == "vectors" else ()
        widths = {key: np.size(vectors[key][:1]) for key in names}
        kept.append(episode._replace(images={}, vectors=widths, notes=notes))
        if observation == "vectors":
            given = [vectors[key] for key in names if len(vectors[key])]
            parts = [as_vectors(values, name) for values in given]
            for values, part in zip(given, parts, strict=True):
                merged.update((len(kept), f"In {name}, {own}") for own in _merged(values, part))
            return name, np.hstack(parts) if parts else []
        if len(images) > 1:
            raise InputError(
                f"{name} has several images at each step: {', '.join(images)}. "
                "Choose one with observation_key."
            )
        frames = enumerate(next(iter(images.values())))
        return name, (as_pixels(x, image_shape, f"Frame {i} of {name}") for i, x in frames)

    frames = frames_in_memory(map(frames_of, episodes))
    if 2 * len(merged) > len(kept):  # In a few episodes, a value may simply rest.
        raise InputError(merged[min(merged)])
    return frames, kept


def _merged(values: Any, vectors: np.ndarray) -> Iterator[str]:
    """Each large value, such as a map coordinate, whose steps the float32 `vectors` merge."""
    if not (is_large := np.abs(vectors).max(0) > _LARGE).any():
        return
    large = np.asarray(values).reshape(vectors.shape)[:, is_large].astype(float)
    for exact, error in zip(large.T, np.abs(large - vectors[:, is_large]).max(0), strict=True):
        if 1e-12 * abs(exact[0]) < (span := np.ptp(exact)) < 100 * error:
            yield (
                f"a value near {exact[0]:.7g} changes by only {span:.3g}, which is "
                "too fine for float32. Subtract one constant from it in all episodes."
            )
