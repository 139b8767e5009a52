"""Episodes from files or from Python, as frames in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_atlas.data.episodes.frames import Frames, GivenFrames
from lightning_atlas.data.episodes.raw import is_list
from lightning_atlas.data.trajectories.files import Episode
from lightning_atlas.data.trajectories.labels import Notes, usual_name, within
from lightning_atlas.errors import InputError
from lightning_atlas.playing.observations import as_pixels, as_vectors, looks_like_image


class Trajectories(NamedTuple):
    frames: Frames
    names: list[str]
    notes: list[Notes]


def episodes_of_lists(episodes: Any, labels: Mapping[str, Any]) -> Iterator[Episode]:
    for name, values in {"episodes": episodes, **labels}.items():
        if not (is_list(values) and all(map(is_list, values)) and len(values) == len(episodes)):
            raise InputError(f"{name} must be a list with one array for each episode.")
    for number, episode in enumerate(episodes):
        notes = {usual_name(name): _listed(values[number]) for name, values in labels.items()}
        observed = {"observations": episode}
        is_image = len(episode) and looks_like_image(np.shape(episode[0]))
        images, vectors = (observed, {}) if is_image else ({}, observed)
        yield Episode(f"episode {number}", images, vectors, notes)


def store(
    episodes: Iterable[Episode], observation: str | None, image_shape: Sequence[int]
) -> Trajectories:
    """Resize and compress episodes as they are read. No `observation` means pixels, if any."""
    names: list[str] = []
    notes: list[Notes] = []

    def frames_of(episode: Episode) -> tuple[str, Iterable[np.ndarray]]:
        nonlocal observation
        name, images, vectors, noted = episode
        observation = observation or ("pixels" if images else "vectors")
        _require_observations(episode, observation)
        if observation == "pixels" and not any(within(key, "state") for key in noted):
            noted = {**noted, **{_state_name(key): values for key, values in vectors.items()}}
        names.append(name)
        notes.append(noted)
        if observation == "vectors":
            parts = [as_vectors(vectors[key], name) for key in sorted(vectors) if len(vectors[key])]
            return name, np.hstack(parts) if parts else []
        (camera,) = images.values()
        return name, (
            as_pixels(x, image_shape, f"Frame {i} of {name}") for i, x in enumerate(camera)
        )

    frames = GivenFrames(map(frames_of, episodes))
    if not names:
        raise InputError("There are no episodes. Give at least one.")
    return Trajectories(frames, names, notes)


def _require_observations(episode: Episode, observation: str) -> None:
    if not (episode.images if observation == "pixels" else episode.vectors):
        raise InputError(
            f"The observations of {episode.name} are not {observation}. Give episodes of one "
            "kind, and set observation to that kind or leave it out."
        )
    if observation == "pixels" and len(episode.images) > 1:
        raise InputError(
            f"{episode.name} has several images at each step: {', '.join(episode.images)}. "
            "Choose one with observation_key."
        )


def _state_name(key: str) -> str:
    """Vectors that were stored beside the images are the state behind them."""
    return "state" + "".join(key.partition("/")[1:])


def _listed(values: Any) -> Any:
    return values if isinstance(values, list) else np.asarray(values)
