"""How a run's weights were trained, and whether on the data that they are scored on."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_atlas.recipes.experiment_keys import as_word, comparable_settings, is_incidental

UNKNOWN_DATA, PLAIN_LOADERS = "unknown data", "DataLoader"
RELEASE = "scored_by"
"""A setting that only the stages of an earlier release have."""
_DRAWS_BATCHES = ("data.negatives_from", "data.pretrain_on_all", "data.noise", "data.min_lag")
_KEEPS_DATA = ("data.batch_size", "data.seed", "data.game", "data.path", *_DRAWS_BATCHES)
_INHERITED = {
    *("data.clip", "data.event_span", "data.missing_values"),
    *("data.image_size", "data.square", "data.observation_key"),
}
"""Where later data leaves these unset, it is read as in training."""
_OF_LABELS = ("data.label", "data.use_labels", "data.event_span")
_CHANGES_TRAINING = ("model.", "trainer.precision", "trainer.gradient_clip_", *_DRAWS_BATCHES)


@dataclass
class Stage:
    """The data and the settings of a stretch of training, or of scoring."""

    data: str = UNKNOWN_DATA
    """The benchmark's task, the user's path, or the kind of data."""
    fingerprint: str | None = None
    """A hash of the contents, where the data has one."""
    settings: dict[str, str] = field(default_factory=dict)
    """By dotted key, as they would be typed. Empty if they are not recorded."""
    until_step: int | None = None
    arrays: str | None = None
    """A hash of what the user's own loaders and DataModule hold in memory."""
    without_labels: str | None = None
    """The fingerprint that the data would have without its labels."""

    @classmethod
    def of(cls, config: Mapping[str, Any], task: str = "") -> "Stage":
        settings = {
            key: as_word(value)
            for key, value in comparable_settings(config)
            if key == "data.seed" or not is_incidental(key)
        }
        settings["data"] = settings.get("data", PLAIN_LOADERS).rpartition(".")[2]
        name = settings["data"].removesuffix("DataModule")
        name += f" k={settings['data.k']}" if "data.k" in settings else ""
        if settings.get("data.path", "null") != "null":
            name = os.path.normpath(settings["data.path"])
        return cls(task or name, None, settings)

    def other_data(self, other: "Stage") -> str | None:
        """This stage's data in words, or None if `other` has the same data."""
        has_same_class = self.settings.get("data") == other.settings.get("data")
        details = self._differences(other, _chooses_data) if has_same_class else []
        is_same = has_same_name = self.data == other.data
        if self.fingerprint and self.fingerprint == other.without_labels != other.fingerprint:
            # Labels that are added after pretraining make no other data.
            is_same, details = True, [own for own in details if not own.startswith(_OF_LABELS)]
        elif self.fingerprint and other.fingerprint:  # Files can be moved, or edited in place.
            is_same = self.fingerprint == other.fingerprint
            if has_same_name and not is_same:
                details.append(f"contents {self.fingerprint[:8]}")
        if is_same and not details:
            return None
        return f"{self.data} ({', '.join(details)})" if details else self.data

    def other_training(self, other: "Stage") -> list[str]:
        """The settings, such as the learning rate, with which only this stage trained."""
        return self._differences(other, lambda key: key.startswith(_CHANGES_TRAINING))

    def _differences(self, other: "Stage", matters: Callable[[str], bool]) -> list[str]:
        """A setting that one side lacks came or went with a release."""
        keys = self.settings | other.settings
        unset = {key: "null" for key in keys if key.startswith("data.env_kwargs.")}
        ours, theirs = unset | self.settings, unset | self.passed_on_to(other)
        shared = sorted(filter(matters, ours.keys() & theirs.keys()))
        return [f"{key}={ours[key]}" for key in shared if ours[key] != theirs[key]]

    def passed_on_to(self, later: "Stage") -> dict[str, str]:
        """The settings of a later stage, with those that it takes from this one."""
        shared = _INHERITED & self.settings.keys()
        taken = {key: self.settings[key] for key in shared if later.settings.get(key) == "null"}
        return later.settings | taken


@dataclass
class Training:
    """What made the weights."""

    seed: int | None = None
    is_final: bool = False
    """False for a checkpoint from the middle of a run."""
    stages: list[Stage] = field(default_factory=list)
    """A resumed run begins a new one if its data or its way of training differ."""
    first_step: int = 0
    """A Trainer that is used again counts on from the steps of its earlier model."""
    after_fit: str | None = None
    """The earlier fit of the same module, whose weights this one started from."""

    def begin(self, stage: Stage, seed: int | None) -> None:
        """Call it at a run's first training step."""
        if not self.stages:
            self.seed = seed
        else:
            stage = replace(stage, settings=(last := self.stages[-1]).passed_on_to(stage))
            if not (last.other_data(stage) or last.other_training(stage)):
                self.stages.pop()
        self.stages.append(stage)

    def data_other_than(self, scored: Stage) -> str | None:
        """The data of all stages in words, or None if that is just the scored data."""
        last_steps: list[tuple[str | None, int | None]] = []
        for stage in self.stages:
            name = stage.other_data(scored)
            if last_steps and last_steps[-1][0] == name:
                last_steps.pop()
            last_steps.append((name, stage.until_step))
        if not any(name for name, _ in last_steps):
            return None
        earlier = [f"{name or scored.data} until step {step}" for name, step in last_steps[:-1]]
        return ", then ".join([*earlier, last_steps[-1][0] or scored.data])


def _chooses_data(key: str) -> bool:
    return key.startswith("data.") and key not in _KEEPS_DATA and ".max_probe_" not in key
