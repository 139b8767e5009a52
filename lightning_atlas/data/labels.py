"""Turning a table of labels into targets for a probe."""

import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.data.names import natural_order, plain_spelling
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.probing.labels import NO_LABEL, truth_as_digit

Task = Literal["classification", "regression"]
MOST_NUMBERED_CLASSES = 32
MOST_CLASSES = 10_000
_is_amount = re.compile(r"\W*\d+([.,\s]\d{3})*[.,\s]\d+\D{0,6}").fullmatch  # 1,250.5 or 2.5 cm.


class Labels(NamedTuple):
    variables: list[Variable]
    values: np.ndarray
    """`[rows, variables]`: a class or a target, or NaN where a row has none."""

    def any_present(self) -> np.ndarray:
        return ~np.isnan(self.values).all(1)

    def of_rows(self, rows: np.ndarray) -> Tensor:
        """int64 if all are classes, else float64. A missing label is `NO_LABEL`."""
        values = torch.from_numpy(self.values[rows]).double().nan_to_num(NO_LABEL)
        return values.long() if all(v.task == "classification" for v in self.variables) else values


def encode_labels(
    table: pd.DataFrame, num_rows: int, tasks: Mapping[str, Task], name_numbers: bool = False
) -> Labels:
    """Text and a few whole numbers are classes, unless `tasks` says otherwise.

    Whole numbers keep their values, so that `ignore_label` finds them. With `name_numbers` they
    get names too, as text does, by which the classes of two data sets are matched.
    """
    for name in tasks:
        require_choice("A key of label_tasks", name, map(str, table.columns))
    variables, values = [], np.empty((num_rows, table.shape[1]))
    for index, (name, column) in enumerate(table.items()):
        codes, distinct = pd.factorize(column)
        variable, targets = _encoded(
            str(name), np.asarray(distinct), tasks.get(str(name)), name_numbers
        )
        values[:, index] = np.append(targets, np.nan)[codes]
        variables.append(variable)
    return Labels(variables, values)


def _encoded(
    name: str, distinct: np.ndarray, task: Task | None, name_numbers: bool
) -> tuple[Variable, np.ndarray]:
    """A column's variable, and the target for each of its distinct values."""
    if not len(distinct):
        raise InputError(f"The label {name!r} is empty in every row. Fill it in, or leave it out.")
    numbers = pd.to_numeric(distinct, errors="coerce").astype(float)
    is_text = distinct.dtype.kind not in "biuf" and not all(isinstance(v, Real) for v in distinct)
    is_whole = not is_text and bool((numbers == numbers.round()).all())
    is_few = is_whole and len(distinct) <= MOST_NUMBERED_CLASSES
    # Many fractions are a measurement, even if some or all are no plain numbers.
    amounts = sum(bool(_is_amount(str(cell))) for cell in distinct[np.isnan(numbers)])
    is_measured = amounts + (numbers > np.floor(numbers)).sum() > MOST_NUMBERED_CLASSES
    if task == "regression" or (task is None and (is_measured or not (is_text or is_few))):
        if (wrong := np.flatnonzero(~np.isfinite(numbers))).size:
            raise InputError(
                f"The label {name!r} needs numbers, and {distinct.item(wrong[0])!r} is none. "
                "Mend it, empty the cell, or set label_tasks to 'classification' for it."
            )
        return Variable(name, task="regression"), numbers
    if len(distinct) > MOST_CLASSES:
        raise InputError(
            f"The label {name!r} has {len(distinct):,} classes, and a probe takes at most "
            f"{MOST_CLASSES:,}. Name another label, or set label_tasks to 'regression' for numbers."
        )
    if is_whole and np.abs(numbers).max() < (MOST_CLASSES if name_numbers else -NO_LABEL):
        named = range(max(int(numbers.max()), 0) + 1) if name_numbers else ()
        return Variable(name, classes=tuple(map(str, named))), numbers
    texts = [f"{v:.15g}" if isinstance(v, float | bool) else str(v) for v in distinct.tolist()]
    order = natural_order if is_text else Decimal
    classes = sorted(set(texts) - {"-1"}, key=order)
    places = {text: place for place, text in enumerate(classes)} | {"-1": -1}
    return Variable(name, classes=tuple(classes)), np.array([places[text] for text in texts])


def require_distinct_spellings(variable: Variable) -> None:
    """Refuse classes that differ only in case, spacing or a full stop, or as True and 1 do."""
    spellings: dict[str, str] = {}
    for text in variable.classes:
        if (first := spellings.setdefault(truth_as_digit(plain_spelling(text)), text)) != text:
            raise InputError(
                f"The label {variable.name!r} has {first!r} and {text!r}. If they are one class, "
                "spell them alike. If they are two, set label_tasks to 'classification' for it."
            )
