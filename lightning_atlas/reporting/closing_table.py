"""The lines that end a run: each score beside its control, and the budget beside the paper's."""

import re
from collections.abc import Collection
from textwrap import fill
from typing import Any, NamedTuple

from lightning_atlas.reporting.provenance import (
    UNKNOWN_DATA,
    pretraining_label,
    published_f1,
    seed_in_words,
    trained_on,
)
from lightning_atlas.reporting.summary import is_from_python, last_split, split_scores
from lightning_atlas.reporting.verdicts import error_note, judged, split_errors

_HEADLINE = re.compile(
    r"loss|effective_rank|atlas/(entropy|charts_in_use|adjusted_rand_index|group_information)"
    r"|(per_chart/)?\w+/((f1|accuracy)(_by_episode)?|auc|r2)"
    r"|(transfer/)?\w*probe/r2/\w+"
    r"|\w+/(held_out_mean|max_residual)|\w+/(top_\d+/)?(eigenvalue_error|alignment)"
    r"|([\w-]+/)?(transfer|adapted|refitted)/([\w-]+/)+((f1|accuracy)(_by_episode)?|auc|r2|held_out_mean)"
    r"|([\w-]+/)?shift/([\w-]+/)?(alignment|orthonormality_error)"
)
_ORIGINS = {
    "transfer": "as saved",
    "shift": "as saved",
    "adapted": "adapted without labels",
    "refitted": "refitted",
}
_OF_OTHER_DATA = re.compile(rf"(?:^|/)({'|'.join(_ORIGINS)})/")
_IS_FITTED = re.compile(r"probe/|(majority|mean_predictor|knn)/|held_out_mean|max_residual")
# Probes and their baselines first, then the spectrum against the truth, and the loss last.
_READING_ORDER = (
    "^probe/",
    "probe/",
    "^(majority|mean_predictor|knn)/",
    "^spectrum/.*(alignment|error)",
    "alignment|error",
    "^(?!loss$)",
)
_WIDTH = 100
# The pairs that the paper trained on, and its budget in words.
_PAPER_BUDGETS = {
    "AtariARIDataModule": (
        125_000 * 64,
        "up to 125,000 steps of 64 pairs; 100,000 + 50,000 game steps",
    ),
    "CIFAR10DataModule": (1_000 * 50_000, "1,000 epochs of a ResNet-50"),
}
CHANGED_SINCE_2019 = {
    "pitfall": "Pitfall has gained its clock, which is a whole category",
    "pong": "Pong has gained two x positions",
    "qbert": "Qbert has gained its scores",
    "seaquest": "Seaquest's divers have moved to another category",
    "spaceinvaders": "Space Invaders' lives have moved to another address",
}


class Score(NamedTuple):
    name: str
    trained: float
    untrained: float | None
    origin: str = ""
    """On other data than the training run's: whether its probe or basis was fitted again."""


def headline_scores(summary: dict[str, Any]) -> tuple[str, list[Score]]:
    """The split that was scored last, and its main metrics beside their controls."""
    split, scored = last_split(summary), split_scores(summary)
    results = [name for name in scored if not name.startswith("untrained/")]
    names = sorted(filter(_HEADLINE.fullmatch, results), key=_reading_order)
    names = [name for name in names if not name.startswith("per_chart/majority/")]
    if is_from_python(summary):  # Add what the user's module logged.
        names += [name for name in results if "/" not in name and name not in names]
        names = names or results
    is_other_data = trained_on(summary) not in (None, UNKNOWN_DATA)

    def origin(name: str) -> str:
        if found := _OF_OTHER_DATA.search(name):
            return _ORIGINS[found[1]]
        if is_other_data and _IS_FITTED.search(name):
            return "refitted"
        return "fitted here" * (f"transfer/{name}" in scored)

    return split, [Score(n, scored[n], scored.get(f"untrained/{n}"), origin(n)) for n in names]


def verdict_columns(
    summary: dict[str, Any], scores: list[Score]
) -> tuple[list[tuple[str, ...]], list[str]]:
    """More cells for the header and then each score, and a note. Without any error, no cells."""
    errors = split_errors(summary)
    shown = [errors[score.name] for score in scores if score.name in errors]
    notes = [error_note(shown)] * any(score.untrained is not None for score in scores)
    if not shown:
        return [()] * (1 + len(scores)), notes
    cells = [
        judged(name.rpartition("/")[2], new, old, errors.get(name)) for name, new, old, _ in scores
    ]
    return [("difference", "verdict"), *cells], notes


def _reading_order(name: str) -> tuple[str, int, str]:
    """Scores of saved fits come after the others, kind by kind."""
    found = _OF_OTHER_DATA.search(name)
    kind = f"{name[: found.start()]} {list(_ORIGINS).index(found[1])}" if found else ""
    name = name[found.end() :] if found else name
    places = (i for i, pattern in enumerate(_READING_ORDER) if re.search(pattern, name))
    return kind, next(places, len(_READING_ORDER)), name


def changed_variables(game: str) -> str | None:
    """A caution for the games whose annotations have changed since their published scores."""
    if change := CHANGED_SINCE_2019.get(game):
        return f"The published scores are of other variables: since 2019, {change}."
    return None


def benchmark_f1(scores: Collection[str]) -> tuple[str, str]:
    """The metric to set beside a published AtariARI score, and a sentence on its weighting."""
    if "probe/f1" in scores and "probe/f1_by_episode" not in scores:
        return "probe/f1", (
            "Published probes weight episodes equally. This run has only probe/f1, which weights "
            "frames and can differ by several hundredths."
        )
    return "probe/f1_by_episode", "Published probes weight episodes, as probe/f1_by_episode does."


def budget_sentences(summary: dict[str, Any]) -> list[str]:
    budget, data = summary["budget"], summary["data"]
    steps, batch = budget["steps"], budget["global_batch_size"]
    ours = "training not recorded" if steps is None else f"{steps:,} steps"
    if batch and steps is not None:
        ours += f" of {batch:,} {'samples' if is_from_python(summary) else 'pairs'}"
    if data.get("pretrain_steps"):
        ours += (
            f"; {data['pretrain_steps']:,} + {data['probe_steps']:,} game steps to train + probe"
        )
    if seed := seed_in_words(summary):
        ours += f"; {seed}"
    sentences = [f"Budget: {ours}; {budget['seconds']:,.0f} s in all."]
    if trained := trained_on(summary):
        sentences.insert(0, f"Trained on {trained}. Scored on {summary['scored_on']['data']}.")
    elif batch and steps is not None and (paper := _PAPER_BUDGETS.get(summary["data_module"])):
        pairs, description = paper
        share = steps * batch / pairs
        sentences.append(f"That is {share:.2%} of the paper's training ({description}).")
    if label := pretraining_label(summary):
        sentences.insert(0, f"These scores are of a model {label}.")
    if published := published_f1(summary):
        sentences.append(
            f"Published probe F1 on this game, at the full budget: "
            f"ST-DIM {published['st_dim']:.2f}, random encoder {published['random_cnn']:.2f} "
            f"(Anand et al., 2019). {benchmark_f1(split_scores(summary))[1]}"
        )
        if change := changed_variables(data["game"]):
            sentences.append(change)
    return sentences


def closing_table(summary: dict[str, Any]) -> str:
    split, scores = headline_scores(summary)
    subject = summary["data"].get("game") or summary["data"].get("env")
    subject = subject or summary["data_module"].removesuffix("DataModule")
    title = f"{summary['method']} on {subject}, {split} split"
    title += ", trained on other data" if trained_on(summary) not in (None, UNKNOWN_DATA) else ""
    width = max([len(title), *(len(score.name) + 2 for score in scores)])
    cells, notes = verdict_columns(summary, scores)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *verdicts = (f"  {c[0]:>{widths[0]}}  {c[1]:<{widths[1]}}" if c else "" for c in cells)
    lines = [f"{title:<{width}}{'result':>10}{'untrained':>11}{heading}".rstrip()]
    for (name, trained, untrained, origin), verdict in zip(scores, verdicts, strict=True):
        control = "" if untrained is None else f"{untrained:.3f}"
        line = f"  {name:<{width - 2}}{trained:>10.3f}{control:>11}{verdict}  {origin}"
        lines.append(line.rstrip())
    remarks = notes + budget_sentences(summary) + summary["notes"]
    remarks += [f"Warning: {message}" for message in summary["warnings"]]
    return "\n".join([*lines, "", *(fill(r, _WIDTH, subsequent_indent="  ") for r in remarks)])
