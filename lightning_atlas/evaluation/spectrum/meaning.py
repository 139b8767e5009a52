"""What the eigenfunctions say about the labels, one by one and together."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_atlas import distributed
from lightning_atlas.contracts import Split, Variable
from lightning_atlas.evaluation.readers import READERS
from lightning_atlas.evaluation.spectrum.fit import Basis, values_of
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.closed_form import scores_by_size, single_feature_shares
from lightning_atlas.probing.labels import labelled_rows, refuse_unlabelled_marks
from lightning_atlas.probing.probe import constant_guesses
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import Scores, average_scores, score_variables
from lightning_atlas.results import Result, Row, Score

_RANDOM_DRAWS = 3
_MAIN_SCORES = ("accuracy", "r2")
Curves = dict[str, dict[int, Scores]]
"""For each kind of function and number of them, the scores of a probe."""


def meaning_of(basis: Basis, view: View, split: Split, plan: Plan) -> tuple[Result, Labelled]:
    """Fitted on a sample of the labelled training rows, and scored on one of `split`.

    It also gives the functions on that sample, from the second on.
    """
    read, count = READERS[basis.features], plan.num_components - 1
    variables, ignored = view.data.variables, view.data.ignore_label
    train = view.sample("train", plan.num_pairs, read)[0]
    held_out = view.sample(split, plan.num_held_out_pairs, read)[0]
    refuse_unlabelled_marks({"train": train.labels, split: held_out.labels}, variables, ignored)
    mean = train.features.mean(0)
    directions = view.once(("directions", basis), lambda: _directions(train.features, count))

    def bases(rows: Labelled) -> dict[str, list[Labelled]]:
        functions = values_of(basis.spectrum, rows.features, view)[:, 1 : count + 1]
        projected = ((rows.features - mean) @ directions).split(count, dim=1)
        own, principal, *random = (Labelled(x, rows.labels) for x in (functions, *projected))
        kinds = "eigenfunctions", "principal_components", "random_projections"
        return dict(zip(kinds, ([own], [principal], random), strict=True))

    known, new = bases(train), bases(held_out)
    guesses = constant_guesses(train.labels, variables, ignored)
    of_constant = score_variables(guesses, held_out.labels, variables, ignored)
    sizes = sorted({2**power for power in range(count.bit_length())} | {count})
    curves: dict[str, dict[int, list[Scores]]] = {}
    for kind in known:
        samples = zip(known[kind], new[kind], strict=True)
        draws = [scores_by_size(*pair, variables, sizes, ignored) for pair in samples]
        curves[kind] = {0: of_constant} | {
            size: [_mean(scores) for scores in zip(*by_draw, strict=True)]
            for size, *by_draw in zip(sizes, *draws, strict=True)
        }

    averages = {
        kind: {size: average_scores(found, variables) for size, found in curve.items()}
        for kind, curve in curves.items()
    }
    scores = {
        f"curve/{kind}_{size:02}/{name}": Score(curve[size][name])
        for kind, curve in averages.items()
        for size in sizes
        for name in _MAIN_SCORES
        if name in curve[size]
    }
    functions = known["eigenfunctions"][0], new["eigenfunctions"][0]
    tables = {
        "labels": list(_share_rows(*functions, variables, ignored)),
        "curve": list(_curve_rows(averages)),
        "curve_by_label": [
            {"label": variable.name} | row
            for column, variable in enumerate(variables)
            for row in _curve_rows(
                {kind: {n: s[column] for n, s in curve.items()} for kind, curve in curves.items()}
            )
        ],
    }
    rows = f"{len(train.labels):,} training rows and {len(held_out.labels):,} held-out rows"
    return Result(scores, tables, [f"probes of its functions used {rows}."]), functions[1]


def _directions(features: Tensor, count: int) -> Tensor:
    """`count` principal directions, and then as many random ones for each draw."""
    random = torch.randn(_RANDOM_DRAWS, features.shape[1], count).to(features)
    # Exact for narrow features. For wide ones, the spare directions keep it accurate.
    principal = torch.pca_lowrank(features, min(2 * count + 32, *features.shape), niter=4)[2]
    principal = pad(principal[:, :count], (0, max(count - principal.shape[1], 0)))
    return distributed.first_tensor(torch.cat([principal, *random], dim=1))


def _share_rows(
    train: Labelled, held_out: Labelled, variables: Sequence[Variable], ignored: int | None
) -> Iterator[Row]:
    for column, variable in enumerate(variables):
        known, new = (labelled_rows(rows.columns([column]), ignored) for rows in (train, held_out))
        shares = single_feature_shares(known, new, variable.task)
        for index in range(train.features.shape[1]):
            row = {"label": variable.name, "component": index + 2}
            yield row | {name: float(values[index]) for name, values in shares.items()}


def _curve_rows(curves: Curves) -> Iterator[Row]:
    by_size = curves["eigenfunctions"]
    for score in (name for name in (*_MAIN_SCORES, "f1") if name in by_size[0]):
        for size in by_size:
            row: Row = {"score": score, "functions": size}
            yield row | {kind: curve[size][score] for kind, curve in curves.items()}


def _mean(draws: tuple[Scores, ...]) -> Scores:
    return {name: fmean(scores[name] for scores in draws) for name in draws[0]}
