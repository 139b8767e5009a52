"""The splits and classes that folders state, and a stratified draw of the other splits."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.names import SPLIT_WORDS, listed, split_named_in
from lightning_atlas.errors import InputError

_PERSON = r"(?i)(?<![a-z])((?:patient|participant|person|subject|subj|sub|user|case)[-_ ]?\d+)"
_NO_PERSON = "(?i)^(?!img|image|dsc|photo|pic|download|screen|train|val|test)"
_WORDS = {
    r"([^\W\d_]+)[-_ .]\D": "^[^-_ .]+",
    r"(\D+?)(?:[-_ .]\d|\d+$)": r"^\D+",
    r"(?-i:([A-Z]?[a-z]{3,})[A-Z][a-z]{2})": "^.[a-z]+",
}
"""A name before another word or before a number, and the `group_by` that finds it."""
_HASH = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{10,}"
_TIME = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d\D{0,4}\d\d[-_.:]?\d\d[-_.:]?\d\d+"
_MEANINGLESS = re.compile(rf"(?i)^.*/|\.\w+$|{_TIME}|{_HASH}")  # With the folder and the suffix.
_IMAGES = "(?i:((?:jpeg)?images|imgs)/)"
"""A folder of this name is no class."""
_PART = re.compile(r"(?i)(images|imgs|shard)[-_ ]?(part[-_ ]?)?\d+$")
_LEAST_SHARE = 0.1
"""Of the images. A few stray names such as "img_7 (1)" make no groups."""


class Listing(NamedTuple):
    """Images before any is decoded. Each table has a row for each image, as in `Source`."""

    images: Sequence[Any]
    units: pd.DataFrame
    labels: pd.DataFrame
    owners: pd.DataFrame = pd.DataFrame()
    warning: str | None = None


def read_layout(names: Sequence[str]) -> pd.DataFrame:
    """The `name`, `split`, `folder` and `file` of each name of the form `[split/][folder/]file`."""
    root = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    paths = [name[root:] for name in names]
    splits = _stated_splits(paths)
    if root and len(set(splits) - {None}) < 2:  # Only splits may be in a wrapper.
        paths, splits = list(names), _stated_splits(names)
    if all(splits) and "train" in splits:  # "train" can be a class name, like "car" and "ship".
        is_doubled = _first_folders(paths) == _first_folders(_below(paths))  # As archives unpack.
        paths = _below(_below(paths) if is_doubled else paths)
    elif "train" in splits and len(set(splits) - {None}) > 1:
        raise InputError(
            f"{names[splits.index(None)]} lies beside the folders of the splits. "
            "Move it into one of them, or out of the data's folder."
        )
    else:
        splits = ["train"] * len(names)
    if all(path.count("/") > 1 and re.match(_IMAGES, path) for path in paths):
        paths = _below(paths)
    folders, files = _first_folders(paths), _below(paths)
    layout = pd.DataFrame({"name": names, "split": splits, "folder": folders, "file": files})
    # One folder for a whole split, such as val/images/, is no class unless training has it too.
    is_only = layout.groupby("split")["folder"].transform("nunique") == 1
    known = layout["folder"][layout["split"] == "train"]
    is_wrapper = is_only & ~layout["folder"].isin(known) & (known.nunique() > 1)
    return layout.assign(folder=layout["folder"].mask(is_wrapper))


def refuse_folders_beside_images(root: Path, names: Sequence[str]) -> None:
    """Such a folder, like `masks`, would pass for a class."""
    folders = dict.fromkeys(name[: name.rfind("/") + 1] for name in names)
    matches = {folder: re.match(f"(|.*?/){_IMAGES}", folder) for folder in folders}
    others = [folder for folder in folders if not matches[folder]]
    for parent, images in dict.fromkeys(match.groups() for match in matches.values() if match):
        for folder in (f for f in others if f.startswith(parent) and f != parent):
            raise InputError(
                f"{root / folder} lies beside {images}/, so it may hold masks and no class. To "
                f"read only the images, set path to '{root}/**/{images}/**/*'. If both are "
                f"classes, rename {images}/."
            )


def refuse_parts_as_classes(root: Path, classes: Sequence[str]) -> None:
    """A large data set is often unpacked in parts, such as `images_001`."""
    if all(map(_PART.search, classes)):
        raise InputError(
            f"The folders {listed(classes, 3)} of {root} may be parts of the data and no classes. "
            "If so, set use_labels to false. If not, set label_tasks to {class: classification}."
        )


def _first_folders(paths: Sequence[str]) -> list[str | None]:
    return [path.partition("/")[0] if "/" in path else None for path in paths]


def _below(paths: Sequence[str]) -> list[str]:
    """Without their first folders."""
    return [path[path.find("/") + 1 :] for path in paths]


def _stated_splits(paths: Sequence[str]) -> list[str | None]:
    """If all first folders name a split, or some are alike but for it. "test_tube" is a class."""
    tops = dict.fromkeys(folders := _first_folders(paths))
    spaced = {top: re.sub("(?<=[a-z])(?=[A-Z])", " ", top or "").lower() for top in tops}
    named = {top: split for top in tops if (split := split_named_in(spaced[top]))}
    if len(set(named.values())) < max(len(tops), 2):
        rests = {t: re.sub(f"({'|'.join(SPLIT_WORDS)})(?![a-z])", "", spaced[t]) for t in named}
        usual = mode(["", *rests.values()])
        named = {top: split for top, split in named.items() if rests[top] == usual}
    return list(map(named.get, folders))


def folders_are_groups(layout: pd.DataFrame, group_by: str) -> bool:
    """Whether `group_by` means the first level of folders, which otherwise holds the classes."""
    folders, files = layout["folder"].fillna("").unique(), layout["file"]
    if all(re.search(_PERSON, folder) for folder in folders):
        return True
    with suppress(re.error):  # Finding the groups reports it.
        finds = re.compile("/" if group_by == "folder" else group_by).search
        if all(found := [match and match[0] for match in map(finds, files)]):  # One in each folder.
            return 1 < len(set(found)) == len(folders) == layout.groupby([found, "folder"]).ngroups
        return all(finds(f"{folder}/") for folder in folders) and not any(found)
    return False


def draw_splits(
    units: pd.DataFrame, classes: np.ndarray, owners: np.ndarray, shares: Mapping[str, float]
) -> pd.Series:
    """Each image's split, in an order of which any stretch has the data's mix of classes.

    Each of `shares` is taken from the owners of the training images. Names alone decide the draw.
    """
    digests = b"".join(blake2b(os.fsencode(name), digest_size=8).digest() for name in units["name"])
    lots = np.frombuffer(digests, dtype="<u4").reshape(-1, 2) / 2**32
    stated = units.groupby("split").indices
    order = np.concatenate([_interleaved(images, classes, lots) for images in stated.values()])
    splits, pool = units["split"].to_numpy(object, copy=True), stated.get("train", order[:0])
    firsts = pool[np.unique(owners[pool], return_index=True)[1]]
    queue = owners[_interleaved(firsts, classes, lots)]
    for split, share in shares.items():
        taken, queue = np.split(queue, [max(round(share * len(firsts)), 1)])
        splits[pool[np.isin(owners[pool], taken)]] = split
    return pd.Series(splits[order], order)


def _interleaved(images: np.ndarray, classes: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """`images` in the order of their lots, with each class spread evenly from first to last."""
    images = images[np.lexsort((lots[images, 0], classes[images]))]
    _, starts, counts = np.unique(classes[images], return_index=True, return_counts=True)
    place_in_class = np.arange(len(images)) - starts.repeat(counts)
    position = (place_in_class + lots[images, 1]) / counts.repeat(counts)
    return images[position.argsort(kind="stable")]


def refuse_suggested_groups(
    units: pd.DataFrame, owners: pd.DataFrame, across_splits: bool = False
) -> None:
    """Refuse images that fall into several sets by a subfolder, a part of the name or an array.

    With `across_splits`, only if one of the likeliest sets lies in several stated splits.
    """
    for parts, scope, group_by in _possible_groups(units, owners):
        every = pd.DataFrame({"scope": scope, "part": parts}).dropna()
        by_split = every.join(units["split"])  # Each split may count from 1.
        rows = every[by_split.duplicated(keep=False)]
        rows = rows[rows.groupby("scope")["part"].transform("nunique") > 1]
        if len(rows) >= _LEAST_SHARE * len(units):
            if across_splits:
                rows = every[~by_split.duplicated()]
                if (rows := rows[rows.duplicated(keep=False)]).empty:
                    return
            first, second = units["name"][rows.index[(rows == rows.iloc[0]).all(axis=1)][:2]]
            part = rows["part"].iloc[0]
            group_by = group_by or re.sub(r"\d+", r"\\d+", re.escape(part))
            raise InputError(
                f"{first} and {second} share '{part}', so they may show one patient or scene. "
                f"To keep such images in one split, set group_by, for example to '{group_by}'. "
                "If each image may be held out alone, set split_by='image'."
            )


def _possible_groups(
    units: pd.DataFrame, owners: pd.DataFrame
) -> Iterator[tuple[pd.Series, pd.Series | str, str | None]]:
    """What could name a group, the images among which it would repeat, and its `group_by`."""
    yield from ((column[units.index], "", str(name)) for name, column in owners.items())
    if "folder" in units:
        names, folders = units["name"].astype(object), units["folder"]
        stems, scope = names.str.replace(_MEANINGLESS, "", regex=True), folders.fillna("")
        yield units["file"].str.extract(f"(?i)({_HASH})", expand=False), "", "[0-9a-fA-F-]{10,}"
        yield names.str.extract(_PERSON, expand=False), "", None
        yield units["file"].str.extract("(.*)/", expand=False).fillna(scope), scope, "folder"
        for word, group_by in _WORDS.items():  # Outside class folders, such a word is a class.
            yield stems.str.extract(_NO_PERSON + word, expand=False), folders, group_by
        numbered = stems.str.findall(r"\D*\d+")
        for place in range(numbered.str.len().max()):
            yield numbered.str[place].where(lambda part: part != folders), scope, None
        yield units["file"].str.extract(f"({_TIME})", expand=False), scope, _TIME
