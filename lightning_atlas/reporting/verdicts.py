"""Whether a score differs from its untrained control by more than the standard error."""

from typing import Any

from lightning_atlas.probing.jackknife import FEWEST_UNITS
from lightning_atlas.reporting.summary import last_split
from lightning_atlas.reporting.tables import number

NO_ERROR = "no standard error"
_ROUNDING_ERROR = 1e-6  # Metrics are logged in float32.


def split_errors(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The last split's `difference_errors`, by score. Older summaries have none."""
    prefix, stored = f"{last_split(summary)}/", summary.get("difference_errors", {})
    return {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}


def judged(
    kind: str, trained: float | None, untrained: float | None, found: dict[str, Any] | None
) -> tuple[str, str]:
    """The difference with its error, and the verdict. `found` is an entry of `split_errors`."""
    if trained is None or untrained is None:
        return "", ""
    if found is None:
        return "", NO_ERROR
    if (error := found["error"]) is None:
        return "", f"too few {found['unit']}"
    difference = trained - untrained
    verdict = "better" if (difference < 0) == (kind == "mse") else "worse"
    if abs(difference) <= error + _ROUNDING_ERROR * max(abs(trained), abs(untrained)):
        verdict = "within noise"
    return f"{'+' * (difference > 0)}{number(difference)} ± {number(error)}", verdict


def error_note(errors: list[dict[str, Any]]) -> str:
    """What the errors of a table's scores cover."""
    sources = " or ".join(dict.fromkeys(f"{e['count']:,} {e['unit']}" for e in errors))
    sentences = []
    if any(found["error"] is not None for found in errors):
        sentences.append(
            f"± is the standard error of the difference, over {sources} of this split. It covers "
            'that sample, not training seeds. "Better" and "worse" exceed it, which chance alone '
            "does about one time in three."
        )
    if any(found["error"] is None for found in errors):
        sentences.append(
            f"A standard error needs {FEWEST_UNITS} independent parts in which the labels vary, "
            f"and this split has {sources}."
        )
    return " ".join(sentences) or "No score here has a standard error, so a gain may be noise."
