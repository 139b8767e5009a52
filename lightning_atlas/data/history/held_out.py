"""The one rule: what a model has seen keeps its split, or the data is refused."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_atlas.data.history.inventory import (
    LEFT_OUT,
    ON_ALL_KEY,
    PLACES,
    TEST,
    TRAIN,
    VAL,
    Entry,
    Inventory,
)
from lightning_atlas.errors import InputError

_UNRECORDED = (
    "The checkpoint has no record of the data that it was trained on, so only the settings, names "
    "and counts that its run stored could be compared. If {kind} were renamed, copied, moved or "
    "edited since, some that it was trained on may be scored as held out. Train again to be sure."
)
_ON_ALL = "pretrained without labels on all recordings, the test split's too"
_ON_VAL = "pretrained without labels on the validation split's recordings too"
PRETRAINED_ON_ALL = f"The model was {_ON_ALL}. So its scores are not on unseen data."
_PRETRAINED_ON_VAL = f"The model was {_ON_VAL}. The test split is new to it."


class Verdict(NamedTuple):
    places: np.ndarray | None
    """Each item's split. None if the DataModule's own splits stand."""
    doubts: list[str]


def keep_held_out(inventory: Inventory, history: Sequence[Entry], scores_test: bool) -> Verdict:
    """The inventory's own splits, unless they hold out something that the model has seen.

    A run that was asked to pretrain on everything moves no split. Its scores are labelled instead.
    """
    planned = inventory.places
    scored = planned if scores_test else planned & VAL
    earlier = [inventory.places_in(entry) for entry in history if ON_ALL_KEY not in entry]
    seen, leaked = np.zeros_like(planned), np.zeros(len(planned), bool)
    for places in earlier:
        seen |= places
        # An item that the run itself held out, beside a copy, gets a warning: nothing has changed.
        leaked |= _was_used(scored, places) & (places & planned == 0)

    doubts = [_UNRECORDED.format(kind=inventory.kind)] * any("facts" in e for e in history)
    places = planned
    if leaked.any():
        places = np.where(seen, seen & -seen, planned)  # The lowest bit is the earliest split.
        uses = ((TRAIN, "trained"), (VAL, "validated"))
        verbs = " or ".join(verb for bit, verb in uses if ((seen & -seen)[leaked] == bit).any())
        cause = (
            f"The model was {verbs} on {inventory.describe(leaked)} that this data and these "
            "settings would hold out."
        )
        if not inventory.can_use(places):
            raise InputError(
                f"{cause} Without them, too little is left to fill every split. Use the data and "
                "the settings of the training run, or data that is wholly new, or train again."
            )
        sizes = ", ".join(f"{(places == bit).sum():,} {split}" for split, bit in PLACES.items())
        doubts.append(
            f"{cause} So the {inventory.kind} of the training run keep the splits that they had, "
            f"and only new ones follow the settings: {sizes}. To split afresh, train again."
        )
    copied = _was_used(places, seen | inventory.places_of_copies(places))
    if (copied := copied & ((places == VAL) | scores_test)).any():
        doubts.append(
            f"{inventory.describe(copied)} are held out, but are also in an earlier split (train "
            "before val before test), so their scores may be too good. Remove the overlap, and "
            "train again."
        )
    for entry in history:
        doubts += inventory.doubts(entry, places)
        if ON_ALL_KEY in entry:
            pretrained = places[inventory.places_in(entry) & TRAIN > 0]
            labels = ((TEST, PRETRAINED_ON_ALL), (VAL, _PRETRAINED_ON_VAL))
            doubts += [label for place, label in labels if (pretrained == place).any()][:1]
    return Verdict(places if leaked.any() else None, list(dict.fromkeys(doubts)))


def pretraining_label(doubts: Sequence[str]) -> str | None:
    """The words that tables put beside the scores, if one of `doubts` calls for them."""
    labels = {PRETRAINED_ON_ALL: _ON_ALL, _PRETRAINED_ON_VAL: _ON_VAL}
    return next((label for doubt, label in labels.items() if doubt in doubts), None)


def _was_used(places: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Validation must be new to training, and the test to both: validation guides choices."""
    return (places != 0) & (places != LEFT_OUT) & (seen & (places - 1) != 0)
