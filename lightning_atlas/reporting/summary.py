"""`summary.json`: the results of a finished run, as plain data."""

import json
from pathlib import Path
from typing import Any

from lightning_atlas.errors import InputError
from lightning_atlas.storage import atomic_path, check_format

SUMMARY_FORMAT = 1
SUMMARY_NAME, REPORT_NAME = "summary.json", "report.html"
_CURE = "Run `lightning-atlas test` on its checkpoint to score again."
# What readers rely on. "*" stands for every key.
_SHAPE = {
    "metrics": {"*": int | float},
    "budget": {"steps": int | None, "global_batch_size": int | None, "seconds": int | float},
    "hardware": {"processes": int},
    "tables": {"*": list},
    **dict.fromkeys(("recipe", "command", "method", "data_module"), str),
    **dict.fromkeys(("notes", "warnings"), list),
    "data": dict,
}
_ADDED_SHAPE = {  # Summaries of the first release lack these.
    "training": {"seed": int | None, "is_final": bool, "stages": list},
    "scored_on": dict,
}
_ERRORS_SHAPE = {"difference_errors": {"*": {"error": float | None, "unit": str, "count": int}}}


def as_stored(summary: dict[str, Any]) -> dict[str, Any]:
    """The summary as `read_summary` would return it."""
    text = json.dumps({"format": SUMMARY_FORMAT, **summary}, default=str)
    return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity.


def write_summary(summary: dict[str, Any], folder: Path) -> None:
    with atomic_path(folder / SUMMARY_NAME) as temporary:
        temporary.write_text(json.dumps(as_stored(summary), indent=1) + "\n", encoding="utf-8")


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / SUMMARY_NAME
    try:
        summary = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{folder} is not a finished run: it has no {SUMMARY_NAME}.") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged. {_CURE}") from error
    check_format(summary.get("format") if isinstance(summary, dict) else None, SUMMARY_FORMAT, path)
    shapes = _SHAPE | (_ADDED_SHAPE if "training" in summary else {})
    for key, shape in (shapes | (_ERRORS_SHAPE if "difference_errors" in summary else {})).items():
        if not _has_shape(summary.get(key), shape):
            raise InputError(f"{path} is damaged: its {key!r} is missing or malformed. {_CURE}")
    return summary


def is_from_python(summary: dict[str, Any]) -> bool:
    """Whether a user's Trainer wrote it, so that it has no command and its metrics any names."""
    return "splits" in summary


def last_split(summary: dict[str, Any]) -> str:
    has_test = summary.get("splits", {}).get("test") or _scores_named(summary, "test/")
    return "test" if has_test else "val"


def split_scores(summary: dict[str, Any]) -> dict[str, float]:
    """The metrics of the split that was scored last, without the `test/` or `val/` in front."""
    split = last_split(summary)
    return _scores_named(summary, f"{split}/") | summary.get("splits", {}).get(split, {})


def _scores_named(summary: dict[str, Any], prefix: str) -> dict[str, float]:
    metrics = summary["metrics"]
    return {name.removeprefix(prefix): v for name, v in metrics.items() if name.startswith(prefix)}


def _has_shape(value: Any, shape: Any) -> bool:
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    if "*" in shape:
        return all(_has_shape(entry, shape["*"]) for entry in value.values())
    return all(key in value and _has_shape(value[key], shape[key]) for key in shape)
