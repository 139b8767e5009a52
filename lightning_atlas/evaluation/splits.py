"""One data set as a measurement reads it: a DataModule, or a callback's own loaders."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_atlas import distributed
from lightning_atlas.contracts import (
    EpisodicData,
    GroupedData,
    HasBudget,
    HasUnits,
    LabelledData,
    PairData,
    RecordedData,
    Split,
    TrialData,
    Variable,
    as_pair,
    inputs_of,
    is_ours,
)
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.digests import digest_of, row_hashes
from lightning_atlas.evaluation.gathering import dealt
from lightning_atlas.evaluation.loaders import (
    check_loader,
    each_row_once,
    inputs_and_labels,
    one_pass,
    require_one_stream,
)
from lightning_atlas.evaluation.sample import Read, row_count, sampled
from lightning_atlas.plain_values import plain_value
from lightning_atlas.probing.jackknife import BLOCKS, Units
from lightning_atlas.probing.labels import (
    check_labels,
    has_label,
    labelled_rows,
    refuse_unlabelled_marks,
)
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.randomness import run_seed, seeded

Task = Literal["classification", "regression"]
Loaders = dict[Split, Iterable[Any]]
RowFact = Literal["group", "recording", "episode", "trial"]
NUM_PARTS = 3
_HASHED_PAIRS = 256
_ROW_FACTS: dict[RowFact, tuple[type, str]] = {
    "group": (GroupedData, "label_groups"),
    "recording": (RecordedData, "label_recordings"),
    "episode": (EpisodicData, "label_episodes"),
    "trial": (TrialData, "label_trials"),
}


def loaders_by_split(*train_val_test: Iterable[Any] | None) -> Loaders:
    given = zip(get_args(Split), train_val_test, strict=True)
    loaders = {split: loader for split, loader in given if loader is not None}
    for split, loader in loaders.items():
        check_loader(f"{split}_loader", loader)
    return loaders


def labelled_loaders(task: Task, *train_val_test: Iterable[Any] | None) -> Loaders:
    require_choice("task", task, get_args(Task))
    if (loaders := loaders_by_split(*train_val_test)) and not {"train", "val"} <= set(loaders):
        raise InputError("Pass both train_loader and val_loader, or no loader at all.")
    return loaders


class _Same:
    """Equal for the same object, which it keeps alive so that no other can take its `id`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Scan(NamedTuple):
    """What one pass over a labelled split shows."""

    labels: list[Tensor]
    rows: np.ndarray
    """A hash of each row's input and labels."""


class Splits:
    """The labelled rows, the pairs and the inputs of each split. It lasts for one Trainer call.

    Every process gets the same from it, and must make the same calls.

    Args:
        datamodule: What is read unless there are `loaders`.
        loaders: A callback's own, by split.
        task: What the loaders' labels are. None says that they have none.
        ignore_label: The label that means "unlabelled".
        loaders_have_pairs: Without pairs, each input stands as its own positive.
    """

    def __init__(
        self,
        datamodule: Any,
        loaders: Loaders | None = None,
        task: Task | None = None,
        ignore_label: int | None = None,
        loaders_have_pairs: bool = True,
    ) -> None:
        self.loaders = loaders or {}
        self.datamodule: Any = None if loaders else datamodule
        self.task, self.ignore_label = task, ignore_label
        self.loaders_have_pairs = loaders_have_pairs
        self.key = tuple(map(_Same, self.loaders.values() or [datamodule]))
        """Equal for callbacks that read the same objects, so that they can share features."""
        self.is_ours = is_ours(type(self.datamodule))
        self._scans: dict[Split, _Scan] = {}
        self._row_facts: dict[tuple[str, Split], Sequence[Any]] = {}
        self._pair_digests: dict[int, str] = {}
        self._revision = getattr(self.datamodule, "revision", 0)

    def forget_rows(self) -> None:
        """A checkpoint's record of its training data can change the splits and the classes."""
        self._scans, self._row_facts, self._pair_digests = {}, {}, {}
        vars(self).pop("variables", None)

    def follow_data(self) -> None:
        """After `setup`, our DataModules take the model's record and scaling."""
        if (revision := getattr(self.datamodule, "revision", 0)) != self._revision:
            self._revision = revision
            self.forget_rows()

    def has(self, *splits: Split) -> bool:
        return not self.loaders or all(split in self.loaders for split in splits)

    @cached_property
    def holds_out_groups(self) -> bool:
        """Whether the data says that its splits share no person, or no other group."""
        facts = self.datamodule.budget() if isinstance(self.datamodule, HasBudget) else {}
        return facts.get("held_out") in ("people", "groups")

    # Labelled rows

    @cached_property
    def variables(self) -> list[Variable]:
        """One for each label column. Empty without labels."""
        if isinstance(self.datamodule, LabelledData):
            own = self.datamodule.label_variables()
            return [replace(v, categories=(*v.categories,), classes=(*v.classes,)) for v in own]
        if not self.loaders or self.task is None:
            return []
        with seeded(run_seed()):  # A loader's thread draws numbers between its batches too.
            batch = next(one_pass(self.loaders["train"], "train"), None)
        if batch is None:
            raise InputError("The labelled train split is empty. Give it at least one sample.")
        labels = inputs_and_labels(batch)[1]
        return [Variable(f"label_{i}", task=self.task) for i in range(labels.shape[1])]

    @property
    def can_be_probed(self) -> bool:
        return self.has("train", "val") and bool(self.variables)

    def labelled_like(self, original: "Splits") -> "Splits":
        """This data, read with another's `ignore_label`. Loaders get its variables too."""
        same = copy(self)
        same.ignore_label = original.ignore_label
        same.variables = original.variables if self.loaders else self.variables
        return same

    def labelled(self, split: Split, limit: int | None = None) -> tuple[Iterable[Any], Tensor]:
        """`(inputs, labels)` batches, and their rows' positions in the split.

        With a `limit`, they are a sample of the rows that have a label.
        """
        loader = self._labelled_loader(split)
        if limit is None:
            return _again(loader, split), torch.arange(len(self.labels(split)))
        self.refuse_endless(split, limit)
        kept = has_label(self.labels(split), self.ignore_label).any(1)
        return sampled(loader, split, self._rows_with_labels, kept, limit)

    def _rows_with_labels(self, batch: Any) -> Labelled:
        return labelled_rows(Labelled(*inputs_and_labels(batch)), self.ignore_label)

    def refuse_endless(self, split: Split, limit: int) -> None:
        """Labels and hashes would read such a stream for ever. `limit` is the sample's size."""
        if split not in self._scans and sized_len(loader := self._labelled_loader(split)) is None:
            row_count(loader, split, inputs_and_labels, limit)

    def labels(self, split: Split) -> Tensor:
        """`[rows, variables]` of the whole split, checked."""
        if not (batches := self._scan(split).labels):
            raise InputError(f"The labelled {split} split is empty. Give it at least one sample.")
        labels = check_labels(torch.cat(batches), split, self.variables, self.ignore_label)
        could_be_one_hot = self.task == "classification" and self.loaders and labels.shape[1] > 2
        if could_be_one_hot and split == "train" and (labels.abs().sum(1) == 1).all():
            raise InputError(
                "The labels are one-hot, and each column would be scored as a label of "
                "its own. Give the classes' numbers: labels.argmax(1)."
            )
        return labels

    def check_labels(self) -> None:
        """Refuse, before any training, labels that would make a score wrong."""
        splits: list[Split] = ["train", "val"] if self.variables else []
        ending = (split for split in splits if sized_len(self._labelled_loader(split)) is not None)
        refuse_unlabelled_marks(
            {s: self.labels(s) for s in ending}, self.variables, self.ignore_label
        )

    def labelled_digest(self, *splits: Split) -> str:
        """A hash of every input and label of these splits, in their order."""
        return digest_of(torch.from_numpy(self._scan(split).rows) for split in splits)

    def has_labels_of(self, other: "Splits") -> bool:
        """Whether either has all the validation rows of the other, with the same labels."""
        ours, theirs = self._scan("val").rows, other._scan("val").rows
        return bool(np.isin(ours, theirs).all() or np.isin(theirs, ours).all())

    def labelled_identity(self) -> str:
        """A hash of the rows in any order. Of augmented training rows, only the labels count."""
        if not self.can_be_probed:
            return ""
        train, val = (torch.from_numpy(np.sort(self._scan(s).rows)) for s in ("train", "val"))
        if self._is_augmented:
            train = torch.cat(self._scan("train").labels).sort(dim=0).values
        return digest_of([train, val])

    @cached_property
    def _is_augmented(self) -> bool:
        """Whether training rows that are read under another seed are new ones."""
        batches = islice(one_pass(self._labelled_loader("train"), "test"), 8)
        again = np.concatenate([row_hashes(*inputs_and_labels(batch)) for batch in batches])
        return distributed.first_value(not np.isin(again, self._scan("train").rows).all())

    def by_row(self, kind: RowFact, split: Split) -> Sequence[Any]:
        """The group, say, of each labelled row. Empty for data that has none."""
        contract, method = _ROW_FACTS[kind]
        if not isinstance(self.datamodule, contract):
            return []
        if (kind, split) not in self._row_facts:
            self._row_facts[kind, split] = plain_value(getattr(self.datamodule, method)(split))
        values = self._row_facts[kind, split]
        if len(values) not in (0, count := sum(map(len, self._scan(split).labels))):
            raise InputError(
                f"{method} gives {len(values):,} entries for the {count:,} labelled rows of the "
                f"{split} split. Give one for each row, or none."
            )
        return values

    def units(self, split: Split, rows: Tensor) -> Units | None:
        """The independent parts of these labelled rows, for standard errors."""
        names: Sequence[Any]
        if isinstance(self.datamodule, HasUnits):
            kind, names = self.datamodule.label_units(split)
        elif len(names := self.by_row("group", split)):
            kind = "groups"
        elif len(names := self.by_row("episode", split)):
            kind = "episodes"
        elif getattr(self.datamodule, "independent_rows", False):
            return Units.of("rows", rows.numpy())
        else:  # Rows of unknown origin may be a recording.
            is_class = [variable.task == "classification" for variable in self.variables]
            return Units.blocks_of_classes(self.labels(split)[rows].numpy()[:, is_class])
        fits = len(names) == len(self.labels(split))
        return Units.of(kind, np.asarray(names)[rows.numpy()]) if fits else None

    def _labelled_loader(self, split: Split) -> Iterable[Any]:
        own = self.loaders[split] if self.loaders else self.datamodule.labelled_batches(split)
        return each_row_once(own)

    def _scan(self, split: Split) -> _Scan:
        if split not in self._scans:
            own = []
            with seeded(run_seed()):
                require_one_stream(loader := self._labelled_loader(split), split)
                for position, batch in dealt(_again(loader, split)):
                    inputs, labels = inputs_and_labels(batch)
                    own.append((position, labels.cpu().clone(), row_hashes(inputs, labels)))
            found = sorted(batch for part in distributed.gather_objects(own) for batch in part)
            rows = np.concatenate([np.empty(0, np.int64), *(batch[2] for batch in found)])
            self._scans[split] = _Scan([batch[1] for batch in found], rows)
        return self._scans[split]

    # Pairs and inputs

    @property
    def has_pairs(self) -> bool:
        return self.loaders_have_pairs if self.loaders else isinstance(self.datamodule, PairData)

    def pairs(self, split: Split, count: int, parts: int = 1) -> list[Iterable[Any]]:
        """Batches of up to `count` pairs, from each of a DataModule's contiguous parts.

        Loaders have no parts, so they give one sample.
        """
        if self.loaders:
            read: Read = as_pair if self.has_pairs else lambda batch: 2 * (inputs_of(batch),)
            return [self._sample(split, read, count)]
        return [
            _again(self.datamodule.pair_batches(split, size, (part, parts)), split)
            for part, size in enumerate(_sizes(count, parts))
            if size
        ]

    def pair_units(self, split: Split, count: int, parts: int) -> Units | None:
        """The independent parts of those pairs, where the data knows better ones than blocks."""
        if not hasattr(self.datamodule, "pair_units"):
            return None
        kind, names = self.datamodule.pair_units(split, _sizes(count, parts))
        return None if kind == BLOCKS else Units.of(kind, names)

    def inputs(self, split: Split, count: int) -> Iterable[Any]:
        """Batches that start with `count` inputs in all."""
        if self.loaders:
            return self._sample(split, lambda batch: (inputs_of(batch),), count)
        return self.pairs(split, count)[0]

    @property
    def has_inputs(self) -> bool:
        return bool(self.loaders or self.has_pairs or self.variables)

    def load_training_split(self, stage: str) -> None:
        """Many DataModules load it only for a fit. Setting up any other could redraw its splits."""
        if stage != "fit" and not (self.loaders or self.is_ours):
            try:
                _ = self.has_inputs and self.example()
            except (AttributeError, KeyError, TypeError):
                self.datamodule.setup("fit")
                self.datamodule.setup(stage)

    def example(self) -> Tensor:
        """A few inputs, to try a model on before it trains."""
        if self.loaders:
            split, loader = next(iter(self.loaders.items()))
        else:
            split = "train"
            loader = self._labelled_loader(split) if self.variables else self.pairs(split, 2)[0]
        for batch in one_pass(loader, split):
            return inputs_of(batch)[:2]
        raise InputError(f"The {split} split is empty. Give it more data.")

    def pairs_digest(self, count: int) -> str:
        """A hash of the training pairs, in any batches. Ours are shuffled, so a few suffice."""
        if count not in self._pair_digests:
            with seeded(run_seed()):
                parts = self.pairs("train", count, NUM_PARTS)
                hashes = ((row for b in part for row in row_hashes(*as_pair(b))) for part in parts)
                most = _HASHED_PAIRS if self.is_ours else None
                digest = digest_of(torch.tensor([*islice(own, most)]) for own in hashes)
            self._pair_digests[count] = distributed.first_value(digest)
        return self._pair_digests[count]

    def _sample(self, split: Split, read: Read, limit: int) -> Iterable[Any]:
        loader = self.loaders[split]
        every_row = torch.ones(row_count(loader, split, read, limit), dtype=torch.bool)
        return sampled(loader, split, read, every_row, limit)[0]


def _sizes(count: int, parts: int) -> list[int]:
    return [(count + parts - 1 - part) // parts for part in range(parts)]


def _again(batches: Iterable[Any], split: Split) -> Iterable[Any]:
    """`batches`, the same at every pass, and safe to read while training reads them too."""
    if isinstance(batches, DataLoader):
        check_loader(f"The {split} split's loader", batches)
    return batches if isinstance(batches, Sequence) else one_pass(batches, split)
