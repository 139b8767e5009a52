"""The tables that open a run's report: its scores, and what the papers published."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from lightning_atlas.reporting.closing_table import (
    Score,
    benchmark_f1,
    headline_scores,
    verdict_columns,
)
from lightning_atlas.reporting.provenance import is_transferred
from lightning_atlas.reporting.tables import Table, cell

# A metric is described by the first pattern that matches the end of its name.
_MEANINGS = {
    r"per_chart/\w*probe/\w+": "That probe with a linear map for each chart.",
    r"true_eigenfunction_probe/\w+": "A linear probe on the true eigenfunctions, for reference.",
    r"eigenfunction_probe/\w+": "A linear probe on the leading eigenfunctions alone.",
    r"whitened_probe/\w+": "A linear probe on whitened features.",
    r"probe/\w+": "The benchmark's linear probe on frozen features.",
    r"\w*probe/r2/\w+": "That probe's R² for one label, or one category of labels.",
    r"majority/\w+": "Always guessing the commonest class.",
    r"mean_predictor/\w+": "Always guessing the mean.",
    r"knn/\w+": "A vote of the nearest neighbours.",
    "effective_rank": "How many directions the features use.",
    "atlas/entropy": "How unsure an input is of its chart, in nats.",
    "atlas/charts_in_use": "The effective number of charts. 1 is a collapse.",
    "atlas/adjusted_rand_index": "How well charts match a label. 0 is chance, and 1 is exact.",
    "atlas/group_information": "How far charts follow the groups. 0 is chance, and 1 is exact.",
    "held_out_mean": "The mean eigenvalue on held-out pairs. Higher is more invariant.",
    "max_residual": "The largest gap between a function's discrepancy and 2 − 2λ.",
    r"shift/(.+/)?alignment": "Overlap with a basis that is refitted there. 1 is the same span.",
    "orthonormality_error": "How far the functions are from orthonormal there. 0 is no shift.",
    "eigenvalue_error": "The largest error of an eigenvalue. Lower is better.",
    "alignment": "Overlap with the true eigenfunctions. 1 is the same span.",
    "loss": "The method's objective.",
}
_HIGHER_IS_BETTER = (
    "f1",
    "accuracy",
    "auc",
    "r2",
    "alignment",
    "held_out_mean",
    "adjusted_rand_index",
)
_ATARI_METHODS = {
    "majority": "Majority class",
    "random_cnn": "Random encoder",
    "vae": "VAE",
    "pixel_pred": "Pixel prediction",
    "cpc": "CPC",
    "st_dim": "ST-DIM",
    "supervised": "Supervised",
}
_MOST_UNKNOWN = 4  # How many scores to show of a module that logs none of ours.
_ATLAS_PAPER = "Meng et al., 2024"
_CIFAR10_ACCURACY = {
    "SimCLR, 512": "0.883",
    "MSimCLR, best": "0.878",
    "SimCLR-UA, 8 × 512": "0.886",
}


class Remark(NamedTuple):
    meaning: str
    is_no_gain: bool


def main_metrics(known: Collection[str], is_atari: bool) -> list[str]:
    """Those few of the `known` scores by which a run is judged."""
    kinds = ("f1" if is_atari else "accuracy", "r2")
    names = [f"{probe}/{kind}" for kind in kinds for probe in ("probe", "whitened_probe")]
    names = ["probe/f1_by_episode"] * is_atari + names
    for solver in ("spectrum", "kernel_pca"):
        names += [f"{solver}/eigenvalue_error", f"{solver}/alignment"]
    found = [name for name in names if name in known]
    found = found or [name for name in ("spectrum/held_out_mean", "loss") if name in known]
    return found or [name for name in known if not name.startswith("untrained/")][:_MOST_UNKNOWN]


def result_table(summary: dict[str, Any]) -> tuple[Table, list[Remark]]:
    """The headline scores beside their controls, and what each one means."""
    split, scores = headline_scores(summary)
    (heading, *verdicts), notes = verdict_columns(summary, scores)
    rows = [
        [s.name, cell(s.trained), "" if s.untrained is None else cell(s.untrained), *verdict]
        for s, verdict in zip(scores, verdicts, strict=True)
    ]
    note = "Untrained is the same measurement of the same model before training."
    if summary["method"] == "Pretrained":
        note = "Untrained is the same measurement of the same architecture with random weights."
    if heading:
        notes.append("Elsewhere on this page too, a score without ± has no standard error.")
    header = ["score", "result", "untrained", *heading]
    table = Table(f"Scores on the {split} split", header, rows, 1, [note, *notes])
    return table, [Remark(_described(score), _is_no_gain(score)) for score in scores]


def published_table(summary: dict[str, Any], scores: dict[str, float]) -> Table | None:
    if is_transferred(summary):
        return None
    if published := summary["data"].get("published_f1"):
        rows = [[_ATARI_METHODS.get(name, name), f"{f1:.2f}"] for name, f1 in published.items()]
        metric, weighting = benchmark_f1(scores)
        notes = [
            "Published at the full budget by Anand et al., 2019. For DIM-UA, "
            f"{_ATLAS_PAPER}, give a mean of 0.75 over 19 games, against ST-DIM's 0.72. The best "
            "published mean without labels that we know is DIM-C+'s 0.78 (arXiv 2405.13848).",
            f"{weighting} The published majority class weights frames.",
        ]
        title = f"Published on {summary['data']['game'].capitalize()}"
    elif summary["data_module"] == "CIFAR10DataModule":
        rows = [list(row) for row in _CIFAR10_ACCURACY.items()]
        notes = [f"Published for a ResNet-50 after 1,000 epochs by {_ATLAS_PAPER}."]
        if source := summary["data"].get("source"):
            notes.append(f"Source of this run's data: {source}.")
        title, metric = "Published on CIFAR-10", "probe/accuracy"
    else:
        return None
    if metric in scores:
        steps = summary["budget"]["steps"]
        label = "This run" if steps is None else f"This run, {steps:,} steps"
        rows.insert(0, [label, cell(scores[metric])])
    return Table(title, ["method", metric], rows, 1, notes)


def _is_no_gain(score: Score) -> bool:
    kind = score.name.rpartition("/")[2].removesuffix("_by_episode")
    if score.untrained is None:
        return False
    if kind == "eigenvalue_error":
        return score.trained >= score.untrained
    return kind in _HIGHER_IS_BETTER and score.trained <= score.untrained


def _described(score: Score) -> str:
    meaning = _meaning(score.name)
    if score.name.endswith("_by_episode"):
        meaning += " Every episode counts equally."
    return f"{score.origin.capitalize()}. {meaning}" if score.origin else meaning


def _meaning(metric: str) -> str:
    matches = (text for end, text in _MEANINGS.items() if re.search(f"(^|/){end}$", metric))
    return next(matches, "")
