"""What the eigenfunctions say about the labels, one by one and together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_atlas.evaluation.measurement import Metrics
from lightning_atlas.evaluation.spectrum.labelled_values import LabelSource
from lightning_atlas.probing.closed_form import scores_by_size, single_feature_shares
from lightning_atlas.probing.labels import labelled_rows, minus_one_looks_unlabelled
from lightning_atlas.probing.probe import constant_guesses
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import Scores, average_scores, score_variables
from lightning_atlas.reporting.figures.meaning import curve_figure, shares_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
_MAIN_SCORES = ("accuracy", "r2")


@dataclass(frozen=True)
class Meaning:
    """One model's held-out results."""

    shares: list[dict[str, Tensor]]
    """For each variable, its `single_feature_shares`."""
    curves: dict[str, dict[int, list[Scores]]]
    """For each kind of function and number of them, each variable's scores."""
    labels: tuple[Tensor, Tensor]
    """Those that were fitted on, and those that were scored."""

    @classmethod
    def of(
        cls,
        train: dict[str, list[Labelled]],
        held_out: dict[str, list[Labelled]],
        source: LabelSource,
        count: int,
    ) -> "Meaning":
        """From the `Bases.values` of two splits, on up to `count` functions."""
        variables, ignored = source.variables, source.ignore_label
        functions = train["eigenfunctions"][0], held_out["eigenfunctions"][0]
        shares = []
        for column, variable in enumerate(variables):
            known, new = (labelled_rows(rows.columns([column]), ignored) for rows in functions)
            found = single_feature_shares(known, new, variable.task)
            shares.append({name: values[:count] for name, values in found.items()})

        guesses = constant_guesses(functions[0].labels, variables, ignored)
        of_constant = score_variables(guesses, functions[1].labels, variables, ignored)
        sizes = sorted({2**power for power in range(count.bit_length())} | {count})
        curves = {}
        for kind in train:
            splits = zip(train[kind], held_out[kind], strict=True)
            draws = [scores_by_size(*pair, variables, sizes, ignored) for pair in splits]
            curves[kind] = {0: of_constant} | {
                size: [_mean(scores) for scores in zip(*by_draw, strict=True)]
                for size, *by_draw in zip(sizes, *draws, strict=True)
            }
        return cls(shares, curves, (functions[0].labels, functions[1].labels))


class MeaningReport:
    """The tables, metrics and figures of a model's `Meaning`, beside its control's."""

    def __init__(self, source: LabelSource, learned: Meaning, control: Meaning | None) -> None:
        self.variables = source.variables
        self.models = {"": learned} | ({"untrained": control} if control else {})
        self.sizes = list(learned.curves["eigenfunctions"])

    def note(self) -> str:
        known, new = map(len, self.models[""].labels)
        return f"probes of its functions used {known:,} training rows and {new:,} held-out rows."

    def minus_one_looks_unlabelled(self) -> bool:
        columns = zip(*(labels.T for labels in self.models[""].labels), self.variables, strict=True)
        return any(
            minus_one_looks_unlabelled({"train": known, "test": new}, v.task == "classification")
            for known, new, v in columns
        )

    def tables(self) -> dict[str, list[Row]]:
        return {
            "labels": list(self._label_rows()),
            "curve": list(self._curve_rows()),
            "curve_by_label": list(self._curve_rows_by_label()),
        }

    def metrics(self, name: str) -> Metrics:
        return {
            f"{model}/{name}/curve/{kind}_{size:02}/{score}".removeprefix("/"): value
            for model, meaning in self.models.items()
            for kind, curve in meaning.curves.items()
            for size in self.sizes[1:]
            for score, value in average_scores(curve[size], self.variables).items()
            if score in _MAIN_SCORES
        }

    def figures(self) -> dict[str, Callable[[], "Figure"]]:
        labels, curve = list(self._label_rows()), list(self._curve_rows())
        shares = [s for s in ("explained", "separation") if any(s in row for row in labels)]
        found = {share: partial(shares_figure, labels, share) for share in shares}
        return found | {"curve": partial(curve_figure, curve)}

    def _label_rows(self) -> Iterator[Row]:
        for column, variable in enumerate(self.variables):
            values = {
                _column(model, share): by_function.tolist()
                for model, meaning in self.models.items()
                for share, by_function in meaning.shares[column].items()
            }
            for i in range(self.sizes[-1]):
                row = {"label": variable.name, "component": i + 2}
                yield row | {name: by_function[i] for name, by_function in values.items()}

    def _curve_rows(self) -> Iterator[Row]:
        return self._rows(partial(average_scores, variables=self.variables))

    def _curve_rows_by_label(self) -> Iterator[Row]:
        for column, variable in enumerate(self.variables):
            rows = self._rows(lambda scores, column=column: scores[column])
            yield from ({"label": variable.name} | row for row in rows)

    def _rows(self, choose: Callable[..., Scores]) -> Iterator[Row]:
        """A row for each score and size, of what `choose` makes of the variables' scores."""
        curves = {
            _column(model, kind): {size: choose(scores) for size, scores in curve.items()}
            for model, meaning in self.models.items()
            for kind, curve in meaning.curves.items()
        }
        for score in (s for s in (*_MAIN_SCORES, "f1") if s in curves["eigenfunctions"][0]):
            for size in self.sizes:
                row = {"score": score, "functions": size}
                yield row | {name: curve[size][score] for name, curve in curves.items()}


def _column(model: str, name: str) -> str:
    return f"{model}_{name}" if model else name


def _mean(draws: tuple[Scores, ...]) -> Scores:
    return {name: fmean(scores[name] for scores in draws) for name in draws[0]}
