"""Reading the scores of saved probes beside those of refitted ones."""

from collections.abc import Iterator, Mapping, Sequence

from lightning_atlas.contracts import Variable
from lightning_atlas.evaluation.probe_fits import Outcome
from lightning_atlas.probing.labels import unseen_share
from lightning_atlas.probing.scores import Scores, average_scores

_NOTABLE_LOSS = 0.1


def is_transfer(name: str) -> bool:
    return name.removeprefix("untrained/").startswith("transfer/")


def guess_scores(outcome: Outcome) -> dict[str, list[Scores]]:
    """Each variable's scores under the guesses that need no features."""
    return {
        name: [scores if kind in scores else {} for scores in outcome.guess_scores]
        for name, kind in (("majority", "f1"), ("mean_predictor", "r2"))
    }


def no_shared_labels(saved: Sequence[Variable]) -> str:
    known = ", ".join(f"{variable.name} ({variable.task})" for variable in saved[:5])
    return (
        f"There are no transfer/ scores, because the saved probes predict other labels: {known}. "
        "Give this data the same ones."
    )


def label_mismatches(
    saved: Outcome, variables: Sequence[Variable], ignore_label: int | None
) -> Iterator[str]:
    """What the new data's labels have that a saved probe cannot predict."""
    scored = [variable for variable, scores in zip(variables, saved.scores, strict=True) if scores]
    if left_out := [variable.name for variable in variables if variable not in scored]:
        yield (
            f"The transfer/ scores leave out {', '.join(left_out)}, which the saved probes do not "
            "predict. Compare them with the refitted ones for each variable, not by their means."
        )
    (labels,) = saved.labels.values()
    unseen = [
        f"{variable.name} ({share:.1%} of rows)"
        for variable, readout, column in zip(scored, saved.probe.readouts, labels.T, strict=True)
        if readout.classes is not None
        and (share := unseen_share(readout.classes[:, None], column[:, None], ignore_label))
    ]
    if unseen:
        yield (
            "Classes that the saved probes never saw count as wrong in the transfer/ scores: "
            f"{'; '.join(unseen[:5])}{' and more' * (len(unseen) > 5)}. Classes are matched by "
            "name, so check their spelling."
        )


def transfer_doubts(
    outcomes: Mapping[str, Outcome], variables: Sequence[Variable], ignore_label: int | None
) -> Iterator[str]:
    """Warnings for the first probe that has both a saved and a refitted outcome."""
    name = next((name for name in outcomes if f"transfer/{name}" in outcomes), None)
    if name is None:
        return
    saved = outcomes[f"transfer/{name}"]
    yield from label_mismatches(saved, variables, ignore_label)
    shared = [
        new if old else {} for new, old in zip(outcomes[name].scores, saved.scores, strict=True)
    ]
    before, after = (average_scores(scores, variables) for scores in (saved.scores, shared))
    for kind in ("accuracy", "r2"):
        if kind in before and after[kind] - before[kind] > _NOTABLE_LOSS:
            yield (
                f"The saved probe does not carry over to this data: transfer/{name}/{kind} is "
                f"{before[kind]:.3f}, and {after[kind]:.3f} takes refitting it on this data's "
                "labels. Check the data's units and preparation, or quote both."
            )
