"""What the DataModules of episodes share."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.contracts import Split
from lightning_atlas.data.episodes.inputs import Inputs, raw_frames
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.data.sampling import Batches
from lightning_atlas.data.source import Source
from lightning_atlas.gpu.resident import Reader, take_rows


class EpisodeDataModule(SourceDataModule):
    """A row is a frame, and a pair's anchor is the earlier one."""

    kind = "episodes"
    symmetric_pairs = False

    def input_reader(self, source: Source) -> Reader:
        if "inputs" not in source.facts:
            source.facts["inputs"] = Inputs(source.read, source.lengths, self.preparation)
        return partial(source.facts["inputs"], self.row_reader(source))

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """One input for each frame of an episode of vectors, or of images in gymnasium's order.

        It builds no tables, since a policy may call it at every step.
        """
        frames = raw_frames(raw, self.preparation["frame_shape"])
        frames = frames[:, self.preparation.get("raw_columns", slice(None))]
        read = partial(take_rows, torch.tensor(frames))
        inputs = partial(Inputs(read, np.array([len(raw)]), self.preparation), read)
        return Batches(len(raw), self.measuring_batch_size, lambda i, j: inputs(np.arange(i, j)))

    def label_episodes(self, split: Split) -> list[int]:
        """The episode of each frame of `labelled_batches`."""
        episodes = pd.factorize(self.source.units["name"])[0]
        return episodes[self.source.units_of(self.labelled_rows(split))].tolist()
