"""One model on one data set: its features, and whatever is fitted to them, each computed once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_atlas.contracts import Split, as_pair, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.digests import row_bytes
from lightning_atlas.evaluation.gathering import Rows, gathered
from lightning_atlas.evaluation.memory import Store, memory_of
from lightning_atlas.evaluation.readers import Encoder, Reader, representation
from lightning_atlas.evaluation.sample import drawn
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.precision import float64_device
from lightning_atlas.probing.labels import check_labels, has_label
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.randomness import run_seed, seeded

T = TypeVar("T")
_MOST_KEPT_VALUES, _TURNS = 2**28, 10


class Pairs(NamedTuple):
    """The features of both views, and the part of the split that each pair is from."""

    anchor: Tensor
    positive: Tensor
    part: Tensor


@dataclass(frozen=True)
class View:
    """Its tensors are on the CPU. Every process gets the same, and must make the same calls."""

    subject: Subject
    data: Splits

    @property
    def module(self) -> Any:
        return self.subject.module

    @property
    def maths_device(self) -> torch.device:
        return float64_device(self.subject.device)

    def once(self, key: Hashable, compute: Callable[[], T], lasting: bool = False) -> T:
        """`compute()`, unless it is known for these weights.

        A `lasting` result serves later calls of the Trainer too, so its key must identify the data.
        """
        results = self._store.lasting if lasting else self._store.passing
        key = key if lasting else (key, self.data.key, self.data.ignore_label)
        if key not in results:
            with seeded(run_seed()):  # It must not matter which callback asks first.
                results[key] = compute()
        return results[key]

    def known(self, key: Hashable) -> Any:
        """A lasting result, or None."""
        return self._store.lasting.get(key)

    def labelled(self, split: Split, read: Reader = representation) -> Labelled:
        """The whole split. It is kept for other callbacks, unless it is very large."""
        key = self.data.labelled_digest(split), read
        if (rows := self.known(key)) is None:
            rows = self._encode_labelled(self.data.labelled(split)[0], split, read)
            if rows.features.numel() <= _MOST_KEPT_VALUES:
                self._store.lasting[key] = rows
        return rows

    def sample(
        self, split: Split, limit: int, read: Reader = representation
    ) -> tuple[Labelled, Tensor]:
        """Up to `limit` labelled rows, and their positions in the split."""
        batches, rows = self.data.labelled(split, limit)
        key = self.data.labelled_digest(split), read
        if (whole := self.known(key)) is not None:
            own = drawn(has_label(whole.labels, self.data.ignore_label).any(1), limit)
            return Labelled(whole.features[own], whole.labels[own]), rows
        encode = partial(self._encode_labelled, batches, split, read)
        return self.once((key, limit, self.data.ignore_label), encode, lasting=True), rows

    def pairs(self, split: Split, count: int, parts: int, read: Reader = representation) -> Pairs:
        """Up to `count` pairs from `parts` disjoint parts.

        A loader's parts take turns, since it may be sorted by class. The turns are long, since
        its neighbouring rows may be alike.
        """
        encode = self.subject.encoder(read)
        if not getattr(self.data.datamodule, "symmetric_pairs", True):
            encode = _each_input_once(encode)  # In a sequence, most inputs are in two pairs.
        found = [
            gathered(batches, lambda batch: [*map(encode, as_pair(batch))], first_turn=part)
            for part, batches in enumerate(self.data.pairs(split, count, parts))
        ]
        found = [views for views in found if views]
        if sum(len(anchor) for anchor, _ in found) < 2:
            raise InputError(f"The {split} split has fewer than 2 pairs. Give it more data.")
        anchor, positive = (_finite(torch.cat(views)) for views in zip(*found, strict=True))
        part = torch.repeat_interleave(torch.tensor([len(views[0]) for views in found]))
        turn = torch.arange(len(part)) * min(_TURNS * parts, len(part)) // len(part)
        return Pairs(anchor, positive, turn % parts if self.data.loaders else part)

    def inputs(self, split: Split, count: int) -> Tensor:
        """The features of up to `count` inputs, which need no labels."""
        batches = self.data.inputs(split, count)
        return _finite(gathered(batches, lambda b: [self.subject.features(inputs_of(b))])[0])

    def encoded(self, inputs: Tensor, read: Reader = representation) -> Tensor:
        return gathered(inputs.split(512), lambda batch: [self.subject.encoder(read)(batch)])[0]

    @property
    def _store(self) -> Store:
        return memory_of(self.subject.trainer).store(self.subject)

    def _encode_labelled(self, batches: Any, split: Split, read: Reader) -> Labelled:
        """The labels are of the same pass as the features, whatever order a loader takes."""
        features, labels = self.subject.encode_labelled(batches, read)
        columns = labels.reshape(len(labels), -1)
        labels = check_labels(columns, split, self.data.variables, self.data.ignore_label)
        return Labelled(_finite(features), labels)


def _finite(features: Tensor) -> Tensor:
    if not all(extreme.isfinite() for extreme in features.aminmax()):
        raise InputError(
            "The features are not all finite, so they cannot be measured. Check the inputs for "
            "NaN, or lower the learning rate."
        )
    return features


def _each_input_once(encode: Encoder) -> Encoder:
    places: dict[bytes, int] = {}
    known = Rows()

    def encode_new(inputs: Tensor) -> Tensor:
        if not inputs.is_cpu:  # Fetching them would cost more than it saves.
            return encode(inputs)
        keys = [sha256(row).digest() for row in row_bytes(inputs)]
        if new := {key: row for row, key in enumerate(keys) if key not in places}:
            known.add(encode(inputs[list(new.values())]).cpu())
            places.update(zip(new, count(len(places))))
        return known.joined()[[places[key] for key in keys]]

    return encode_new
