"""What the DataModules of episodes share."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any

import pandas as pd

from lightning_atlas.contracts import Split
from lightning_atlas.data.episodes.inputs import Inputs, raw_episode
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.data.source import Source
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.gpu.resident import Reader


class EpisodeDataModule(SourceDataModule):
    """A row is a frame, and a pair's anchor is the earlier one."""

    kind = "episodes"
    symmetric_pairs = False

    @abstractmethod
    def open_episodes(self) -> Source:
        """Those that the settings name. They are kept, since a policy may not play alike twice."""

    def open(self, raw: Any, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        return self.open_episodes() if raw is None else raw_episode(raw, preparation["frame_shape"])

    def input_reader(self, source: Source) -> Reader:
        if "inputs" not in source.facts:
            source.facts["inputs"] = Inputs(source, self.preparation)
        return partial(source.facts["inputs"], self.row_reader(source))

    def label_episodes(self, split: Split) -> list[int]:
        """The episode of each frame of `labelled_batches`."""
        episodes = pd.factorize(self.source.units["name"])[0]
        return episodes[self.source.units_of(self.labelled_rows(split))].tolist()


def require_counts(minimum: int, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or isinstance(count, bool):
            raise InputError(f"{name} must be a whole number, but it is {count!r}.")
    require_at_least(minimum, **counts)
