"""Which rows have a label, and what in the labels would make a score misleading."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.errors import InputError
from lightning_atlas.probing.readout import Labelled

NO_LABEL = -(2**31)
"""How our DataModules mark a label that a row lacks. It counts whatever `ignore_label` is."""
_UNLABELLED = -1, -100  # As in scikit-learn, and in torch's losses.
_LISTED = 5


def has_label(labels: Tensor, ignore_label: int | None) -> Tensor:
    """True where an entry of `labels` is a real label."""
    present = labels.double() != NO_LABEL
    return present if ignore_label is None else present & (labels != ignore_label)


def labelled_rows(data: Labelled, ignore_label: int | None) -> Labelled:
    """The rows that have a label in any column. The features are not copied if all do."""
    kept = has_label(data.labels, ignore_label).any(1)
    return data if kept.all() else Labelled(data.features[kept], data.labels[kept])


def by_trial(data: Labelled, trials: Tensor) -> tuple[Labelled, Tensor]:
    """Each trial's mean features, with the labels that all its rows share, and one of those rows.

    Rows whose trial is -1 are left out.
    """
    rows = (trials >= 0).nonzero()[:, 0]
    _, owners, sizes = trials[rows].unique(return_inverse=True, return_counts=True)

    def reduced(values: Tensor, how: str) -> Tensor:
        empty, places = values.new_zeros(len(sizes), values.shape[1]), owners[:, None]
        return empty.scatter_reduce(0, places.expand_as(values), values, how, include_self=False)

    low, high = (reduced(data.labels[rows], end) for end in ("amin", "amax"))
    pooled = Labelled(reduced(data.features[rows], "mean"), low.where(low == high, NO_LABEL))
    return pooled, reduced(rows[:, None], "amin")[:, 0]


def columns_to_fit_together(
    labels: Tensor, variables: Sequence[Variable], ignore_label: int | None
) -> list[list[int]]:
    """Groups of columns that have the same task and are labelled in the same rows."""
    present = has_label(labels, ignore_label).T.cpu().numpy()
    groups: dict[tuple[str, bytes], list[int]] = {}
    for column, variable in enumerate(variables):
        groups.setdefault((variable.task, present[column].tobytes()), []).append(column)
    return list(groups.values())


def check_labels(
    labels: Tensor, split: Split, variables: Sequence[Variable], ignore_label: int | None
) -> Tensor:
    """`[rows, variables]` labels that can be fitted and scored. Whole numbers become int64."""
    if labels.shape[1] != len(variables):
        raise InputError(
            f"The {split} split has {labels.shape[1]} label columns for {len(variables)} "
            "variables. Give every split one column for each variable."
        )
    for column, variable in zip(labels.T.double(), variables, strict=True):
        if not column.isfinite().all():
            raise InputError(f"The labels of {variable.name} are not all finite. Drop those rows.")
        if variable.task == "classification" and not column.equal(column.round()):
            raise InputError(
                f"The labels of {variable.name} are not whole numbers, so they are not classes. "
                'Use task="regression".'
            )
        if not has_label(column, ignore_label).any():
            raise InputError(
                f"Every {split} label of {variable.name} is ignore_label ({ignore_label}). "
                "Give that split some labelled rows."
            )
    return labels if labels.is_floating_point() else labels.long()


def refuse_unlabelled_marks(
    labels: Mapping[Split, Tensor], variables: Sequence[Variable], ignore_label: int | None
) -> None:
    """Refuse a -1 or -100 that looks like "unlabelled", unless the user has said which label is."""
    for column, variable in enumerate(variables if ignore_label is None and labels else ()):
        values = torch.cat(list(_column(labels, column, None).values()))
        if not variable.is_signed and _looks_unlabelled(values, variable):
            mark = int(values.min())
            raise InputError(
                f'The label {mark} of {variable.name} looks like "unlabelled". '
                f"Set ignore_label={mark} to leave those rows out. If it is a real value, set "
                "ignore_label to one that never occurs, such as -2."
            )


def label_doubts(
    labels: Mapping[Split, Tensor], variables: Sequence[Variable], ignore_label: int | None
) -> list[str]:
    """One message for each kind of doubt. `labels` holds "train" and the held-out splits."""
    cases: dict[str, list[str]] = {}
    for column, variable in enumerate(variables):
        values = _column(labels, column, ignore_label)
        for message, detail in _doubts(values, variable.task == "classification"):
            cases.setdefault(message, []).append(f"{variable.name}{detail}")
    return [message.format(_listed(found, "; ")) for message, found in cases.items()]


def truth_as_digit(name: str) -> str:
    """A text file spells out the class that an array holds as 0 or 1."""
    return {"false": "0", "true": "1"}.get(name.lower(), name)


def unseen_share(train: Tensor, held_out: Tensor, ignore_label: int | None) -> float:
    """The share of held-out labels that their column of `train` lacks, averaged over columns."""
    columns = zip(train.T, held_out.T, strict=True)
    unseen = [~torch.isin(held[has_label(held, ignore_label)], known) for known, held in columns]
    return sum(map(_share, unseen)) / len(unseen)


def _column(
    labels: Mapping[Split, Tensor], column: int, ignore_label: int | None
) -> dict[Split, Tensor]:
    values = {split: table[:, column].cpu() for split, table in labels.items()}
    return {split: found[has_label(found, ignore_label)] for split, found in values.items()}


def _doubts(values: dict[Split, Tensor], are_classes: bool) -> Iterator[tuple[str, str]]:
    """Messages with `{}` where the variables go, each with the detail of this variable."""
    train = values["train"]
    held_out = {split: found for split, found in values.items() if split != "train"}
    for split, found in values.items():
        if found.min() == found.max():
            yield (
                f"The {split} split has only one value of {{}}, so it cannot show whether the "
                "features tell values apart. Split the data so that each part has several.",
                "",
            )
            if split == "train":
                return
    if not are_classes:
        return
    for split, found in held_out.items():
        unseen = ~torch.isin(found, train)
        if unseen.any():
            names = _listed([str(int(label)) for label in found[unseen].unique()], ", ")
            yield (
                f"The {split} split has classes with no training rows, which always count as "
                "wrong: {}. Split the data so that every class is trained on.",
                f" = {names} ({_share(unseen):.1%} of rows)",
            )
    classes, counts = train.unique(return_counts=True)
    commonest, share = classes[counts.argmax()], int(counts.max()) / len(train)
    is_held_out = any((found == commonest).any() for found in held_out.values())
    if share > 0.5 and not is_held_out:
        yield (
            "Most training rows have a class that no held-out row has: {}. If it means "
            '"unlabelled", pass it as ignore_label. Otherwise split the data differently.',
            f" = {int(commonest)} ({share:.1%} of rows)",
        )


def _looks_unlabelled(values: Tensor, variable: Variable) -> bool:
    distinct, counts = values.unique(return_counts=True)
    if not any(mark in distinct[:1] for mark in _UNLABELLED) or (distinct[1:] < 0).any():
        return False
    if variable.task == "regression":  # It seldom repeats its lowest value far more than others.
        return len(distinct) > 3 and bool(counts[0] > 2 * counts[1:].max())
    return distinct.tolist() not in ([-1], [-1, 1])  # ±1 is a common code for two classes.


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _listed(items: list[str], separator: str) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return separator.join(items[:_LISTED]) + more
