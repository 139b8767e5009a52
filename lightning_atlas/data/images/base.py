"""What the image DataModules share: pairs of views, stratified splits and raw images."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.files import reading
from lightning_atlas.data.groups import find_groups
from lightning_atlas.data.history.record import Entry
from lightning_atlas.data.images.augmentation import Augmentation, augment
from lightning_atlas.data.images.levels import Extent, Levels, evident_whites, fit_whites
from lightning_atlas.data.images.splits import draw_splits, refuse_suggested_groups
from lightning_atlas.data.images.squares import AnyImage, as_square, inspect, raw_images
from lightning_atlas.data.labels import Task
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.data.names import listed
from lightning_atlas.data.sampling import Batches, Draw, Pairs
from lightning_atlas.data.source import Source, Starts
from lightning_atlas.data.splits import Plan, SplitRule
from lightning_atlas.errors import InputError, require_at_least, warn
from lightning_atlas.gpu.resident import Reader

T = TypeVar("T")

_FILES_SAMPLED = 64
_STRAY_SHARE = 0.2  # So many names without a patient don't hide that stated splits share some.
_FEWEST_BYTES_FOR_THREADS = 4096  # A smaller file's time goes to Python, which threads must share.


class ImageDataModule(SourceDataModule):
    """Pairs are two random views of one image. A subclass opens its own images.

    Every input that it yields is uint8 `[batch, channels, image_size, image_size]`.
    """

    kind = "images"
    image_size: int
    channels = 3
    intensity_range: tuple[float, float] | None = None
    square: str | None = None
    num_workers = 0

    def __init__(
        self,
        rule: SplitRule,
        label_tasks: Mapping[str, Task] | None,
        augmentation: Augmentation,
        max_probe_images: int | None,
        batch_size: int,
        seed: int | None,
    ) -> None:
        super().__init__(object(), rule, label_tasks, None, batch_size, seed)
        if max_probe_images is not None:
            require_at_least(1, max_probe_images=max_probe_images)
        self.augmentation, self.max_probe_images = augmentation, max_probe_images
        self._own: Source | None = None

    @abstractmethod
    def open_own(self) -> Source:
        """Its units also have a `split`, and a `content` that only exact copies share."""

    def view_reader(self) -> Reader:
        """Gives the squares that views are cropped from."""
        return self.input_reader(self.source)

    def open(self, raw: Any, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        """Images of any size: files, folders, Pillow images, arrays, tensors, or a list of them."""
        if raw is self.raw:
            self._own = self._own or self.open_own()  # A checkpoint changes nothing about it.
            return self._own
        images = list(raw_images(raw))
        units = pd.DataFrame({"name": range(len(images)), "length": 1, "key": 0})
        return self.source_of("The input", units, images, sample_extents(images))

    def source_of(
        self,
        title: str,
        units: pd.DataFrame,
        images: Sequence[AnyImage],
        extents: Mapping[int, Extent],
        **tables: Any,
    ) -> Source:
        """Its images are decoded when they are read. `facts["read"]` also takes their size."""
        whites = evident_whites(extents.values())
        read = partial(self._read_squares, images, whites)
        facts = {"read": read, "extents": extents, "whites": whites}
        return Source(title, units, partial(read, self.image_size), facts=facts, **tables)

    def prepare_data(self) -> None:
        _ = self.source

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        if stage == "fit":  # Refuse labels, groups and ranges before anything is trained.
            self.label_variables()
            self.blocks("train")
            self.input_reader(self.source)

    # Reading

    def fit_preparation(self, training: pd.DataFrame) -> dict[str, Any]:
        extents = self.source.facts.get("extents", {})
        is_fitted = extents and not self.intensity_range
        ours = [extents[unit] for unit in training["unit"] if unit in extents] if is_fitted else []
        return {"intensity_range": self.intensity_range, "whites": fit_whites(ours)}

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """Before any training, black and white are those of each type of number."""
        source = self.open(raw, self.trained, with_labels=False)
        rows, read = np.arange(source.num_rows), self.input_reader(source)
        return Batches(len(rows), self.measuring_batch_size, lambda i, j: read(rows[i:j]))

    def input_reader(self, source: Source) -> Reader:
        is_old = self.trained.get("kept_copies")  # Then dim images are as in training.
        if not is_old and (extents := source.facts.get("extents")):
            self._levels(source.facts["whites"]).require_to_suit(list(extents.values()))
        return self.row_reader(source)

    def _read_squares(
        self, images: Sequence[AnyImage], whites: dict[str, float], size: int, rows: np.ndarray
    ) -> Tensor:
        distinct, places = np.unique(rows, return_inverse=True)  # A small split repeats images.
        settings = size, self.channels, self._levels(whites), self.square == "crop"
        squares = self.for_each(lambda i: as_square(i, *settings), [images[r] for r in distinct])
        return torch.from_numpy(np.stack(squares)[places]).contiguous()

    def for_each(self, job: Callable[[Any], T], images: Sequence[AnyImage]) -> list[T]:
        """Files are shared out among threads, unless they are too small to repay it."""
        if not (self.num_workers and _is_large_file(images[0])):
            return list(map(job, images))
        share = -(-len(images) // self.num_workers)
        parts = [images[start : start + share] for start in range(0, len(images), share)]
        with ThreadPoolExecutor(self.num_workers) as pool:
            return [x for part in pool.map(lambda p: list(map(job, p)), parts) for x in part]

    def _levels(self, evident: dict[str, float]) -> Levels:
        has_deep = self._own and self._own.facts.get("extents")
        known = self.preparation if has_deep else self.trained
        given = self.intensity_range or known.get("intensity_range")
        return Levels(given, evident | known.get("whites", {}))

    def prepare_as(self, state: dict[str, Any]) -> None:
        super().prepare_as(_with_format(state))

    def state_in(self, history: Sequence[Entry] | None) -> dict[str, Any]:
        return _with_format(super().state_in(history))

    # Splits

    def plan_splits(self) -> Plan:
        """A split that the files don't state takes its share of each class's training images."""
        source, units = self.source, self.source.units
        shares = {"test": self.rule.test_fraction, "val": self.rule.val_fraction}
        shares = {s: share for s, share in shares.items() if not (units["split"] == s).any()}
        pool = np.flatnonzero(units["split"] == "train")
        is_by_group = self.rule.keeps_groups(source, self.groups, pool, len(shares) + 1)
        groups = self.groups if is_by_group else None
        if shares and len(pool) and not (groups or self.rule.split_by):
            refuse_suggested_groups(units.iloc[pool], source.owners)
        classes = pd.factorize(source.labels.get("class", units["length"]))[0]
        owners = pd.factorize(groups.names if groups else units["content"])[0]
        splits = draw_splits(units, classes, owners, shares)
        is_unchecked = not (shares or self.groups or self.rule.split_by)
        apart = find_groups(source, None, _STRAY_SHARE) if is_unchecked else groups
        self.rule.refuse_shared_groups(source.title, splits, apart)
        is_old = self.trained.get("kept_copies")
        if len(shares) < 2 and not (apart or self.groups or self.rule.split_by or is_old):
            refuse_suggested_groups(units, source.owners, across_splits=True)
        splits = splits if is_old else self._without_copies(splits)
        if len(pool) and not (splits == "train").any():
            raise InputError(
                f"{source.title} has too few different images to leave any for training. Exact "
                "copies count as one. Add images, or lower val_fraction and test_fraction."
            )
        blocks = source.blocks(splits.index.to_numpy()).assign(split=splits.to_numpy())
        return Plan("group" if groups else "image" if shares else "name", blocks)

    def _without_copies(self, splits: pd.Series) -> pd.Series:
        """A published test set stays whole, and validation gives way to training."""
        ranks, units = splits.map(["val", "train", "test"].index), self.source.units
        is_copy = ranks < ranks.groupby(units["content"]).transform("max")
        if names := units["name"][is_copy.index[is_copy]].tolist():
            copies = f"{len(names):,} of the images ({listed(names, 3)})"
            warn(self, f"{copies} are left out, because another split has exact copies of them.")
        return splits[~is_copy]

    # Batches

    def pair_source(self, split: Split) -> Pairs:
        rows, read = Starts(self.blocks(split)), self.view_reader()
        return Pairs(len(rows), partial(self._draw_pairs, rows, read), random_views=True)

    def _draw_pairs(self, anchors: Starts, read: Reader, draw: Draw) -> PairBatch:
        count, squares = len(draw.indices), read(anchors[draw.indices[draw.share]])
        parameters = self.augmentation.draw(draw.rng, 2 * count, squares.shape[-1])
        our_views = np.arange(2 * count).reshape(2, count)[:, draw.share].ravel()
        twice = squares.to(draw.device, non_blocking=True).repeat(2, 1, 1, 1)
        return PairBatch(*augment(twice, parameters.rows(our_views), self.image_size).chunk(2))

    def labelled_rows(self, split: Split) -> np.ndarray:
        return super().labelled_rows(split)[: self.max_probe_images if split == "train" else None]

    def label_units(self, split: Split) -> tuple[str, list[Any]]:
        """Groups, or else images, of which exact copies count as one."""
        if self.groups:
            return super().label_units(split)
        return "images", self.source.units["content"].to_numpy()[self.labelled_rows(split)].tolist()

    def located_batches(self, source: Source, blocks: pd.DataFrame) -> Batches[tuple[Any, ...]]:
        """Images and their names."""
        located = super().located_batches(source, blocks)
        return Batches(len(located), 1, lambda index, _: located[index][:2])

    def budget(self) -> dict[str, Any]:
        return super().budget() | {
            "validation_images": len(self.blocks("val")),
            "test_images": len(self.blocks("test")),
            "probe_images": len(self.labelled_rows("train")),
            "classes": int(self.source.labels.filter(["class"]).nunique().sum()),
            "image_size": self.image_size,
            **asdict(self.augmentation),
        }


def _is_large_file(image: AnyImage) -> bool:
    if not isinstance(image, Path):
        return False
    with reading(image):
        return image.stat().st_size >= _FEWEST_BYTES_FOR_THREADS


def sample_extents(images: Sequence[AnyImage]) -> dict[int, Extent]:
    """Those of the deep images among all arrays and a few files, by position."""
    step = len(images) // _FILES_SAMPLED + 1
    found = {
        row: inspect(image)[1]
        for row, image in enumerate(images)
        if not isinstance(image, Path) or (row % step == 0 and image.suffix.lower() != ".jpg")
    }
    return {row: extent for row, extent in found.items() if extent}


def _with_format(state: dict[str, Any]) -> dict[str, Any]:
    """A state without one is from a run that fitted no range, and kept all copies."""
    return state | {"format": 1, "kept_copies": True} if state and "format" not in state else state
