"""The rows of a comparison's CSV files, for other programs."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean

from lightning_atlas.errors import InputError
from lightning_atlas.probing.intervals import Interval
from lightning_atlas.reporting.compare.columns import Sample, score_columns
from lightning_atlas.reporting.compare.groups import Group, natural_order
from lightning_atlas.reporting.compare.runs import Run, grouped
from lightning_atlas.reporting.compare.sections import Section
from lightning_atlas.reporting.scores import control_name
from lightning_atlas.reporting.tables import column_names
from lightning_atlas.results import Row
from lightning_atlas.runs.provenance import RELEASE
from lightning_atlas.storage import UNDECODED, read_small_file

_IDENTITY = ("recipe", "overrides", "data", "seed", "run")
_MAX_BYTES = 2**28
_NEGATIVE = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")


def group_rows(sections: Sequence[Section]) -> list[Row]:
    """A row for each group of seeds."""
    return [_group_row(group, section) for section in sections for group in section.groups]


def _group_row(group: Group, section: Section) -> Row:
    records = [run.record for run in group.runs]
    steps = [record.budget.steps for record in records if record.budget.steps is not None]
    seeds = sorted({run.seed for run in group.runs} - {None}, key=natural_order)
    row: Row = {
        "recipe": group.recipe,
        "overrides": " ".join(group.overrides),
        "data": group.data,
        "split": records[0].split,
        "seeds": " ".join(map(str, seeds)),
        "runs": len(records),
        "warned_runs": sum(bool(record.warnings) for record in records),
        "steps": fmean(steps) if steps else None,
        "batch_size": records[0].budget.global_batch_size,
    }
    metrics = [score.metric for score, *_ in section.scores]
    published = [section.published(score) for score, *_ in section.scores]
    for column in chain(*section.scores, filter(None, published)):
        if sample := column.sample(group):
            values = {"mean": sample.mean, "std": sample.std, "runs": len(sample.group.runs)}
            values |= _interval(sample) if section.has_intervals else {}
            heading = _heading(column.metric, metrics)
            row |= {f"{heading}_{key}": value for key, value in values.items()}
    return row | _conditions(group.runs[0], metrics)


def difference_rows(sections: Sequence[Section]) -> list[Row]:
    """A row for each paired difference."""
    return [
        {
            "recipe": group.recipe,
            "overrides": " ".join(group.overrides),
            "label": group.label,
            "data": sample.group.data,
            "split": group.runs[0].record.split,
            "metric": column.metric,
            "against": column.against,
            "pairs": len(sample.group.runs),
            "difference": sample.mean,
            **_interval(sample),
            "remarks": ", ".join(column.remarks_on(sample.group)),
        }
        for section in sections
        for column in section.differences
        for group in section.groups
        if (sample := column.sample(group))
    ]


def run_rows(runs: Sequence[Run], groups: Sequence[Group], metrics: Sequence[str]) -> Iterator[Row]:
    """A row for each run, with `metrics` and every score but those of a class or a component."""
    scores = {name: score for run in runs for name, score in run.scores.items()}
    whole = [name for name in scores if name.rpartition("/")[0] not in scores]
    whole = [name for name in whole if not name[-2:].isdecimal()]
    targets = [name for name in scores if name.rpartition("/")[0].endswith("/r2")]
    leading = [name for name, score in scores.items() if score.headline is not None]
    names = list(dict.fromkeys([*leading, *whole, *targets, *metrics]))
    columns = [column for name in names for column in score_columns(name, runs)]
    words = {group.runs[0].experiment: group.overrides for group in groups}
    for run in runs:
        record, budget = run.record, run.record.budget
        yield {
            "recipe": record.recipe,
            "overrides": " ".join(dict.fromkeys([*run.overrides, *words.get(run.experiment, ())])),
            "game": record.benchmark and record.benchmark.task,
            "seed": record.training_seed,
            "steps": budget.steps,
            **{_heading(c.metric, scores): c.values.get(run) for c in columns},
            "data": run.data,
            "split": record.split,
            "batch_size": budget.global_batch_size,
            "seconds": round(budget.seconds, 1),
            "training_seconds": budget.training_seconds and round(budget.training_seconds, 1),
            "warnings": len(record.warnings),
            "scoring_seed": record.seed,
            "weights": record.weights,
            "fingerprint": record.scored_on.fingerprint,
            "run": run.folder.resolve().name,
            **_conditions(run, names),
        }


def read_run_rows(path: Path) -> list[Row]:
    """The rows of a file that `--runs-csv` wrote."""
    text = read_small_file(path, _MAX_BYTES, "a table of runs")
    try:
        header, *lines = (line for line in csv.reader(io.StringIO(text, newline="")) if any(line))
        # Parse negative scores, or `as_csv` would take them for formulas and put a `'` in front.
        cells = ([float(c) if _NEGATIVE.fullmatch(c) else c for c in line] for line in lines)
        rows = [dict(zip(header, line, strict=True)) for line in cells]
    except (csv.Error, ValueError):
        header = []
    if not set(_IDENTITY) <= set(header) or len(set(header)) < len(header) or UNDECODED in text:
        raise InputError(
            f"{path} is not a table as --runs-csv writes it: UTF-8, with commas, and the columns "
            f"{', '.join(_IDENTITY)}. Restore it, or name another file."
        )
    return rows


def merged_rows(earlier: list[Row], new: list[Row]) -> list[Row]:
    """All rows in order. A run that is in both keeps its new row."""
    namesakes = {_words(own[0], "run"): own for own in grouped(new, partial(_words, name="run"))}
    kept = [
        old
        for old in earlier
        if not any(_is_same_run(old, row) for row in namesakes.get(_words(old, "run"), ()))
    ]
    after_scores = list(new[0])[list(new[0]).index("data") :]
    names = [name for name in column_names([*earlier, *new]) if name not in after_scores]
    rows = sorted([*kept, *new], key=lambda row: [natural_order(_words(row, n)) for n in _IDENTITY])
    return [{name: row.get(name) for name in names + after_scores} for row in rows]


def _is_same_run(old: Row, new: Row) -> bool:
    """Folders' names repeat, and the runs beside a run add to its label and its data's name."""
    names = ["recipe", "seed", "fingerprint" if old.get("fingerprint") else "data"]
    names += [name for name in ("weights", "split") if old.get(name)]
    fewer, more = sorted((set(_words(row, "overrides").split()) for row in (old, new)), key=len)
    took_as_long = str(old.get("seconds")).removesuffix(".0") == f"{new['seconds']:.15g}"
    has_label = fewer <= more if old.get("weights") and took_as_long else fewer == more
    return has_label and all(_words(old, name) == _words(new, name) for name in names)


def _words(row: Row, name: str) -> str:
    """A cell without what `as_csv` changes, and without the release and the environment."""
    words = ("" if row[name] is None else str(row[name])).replace("'", "").split()
    return " ".join(word for word in words if not word.startswith((f"{RELEASE}=", "data.env=")))


def _heading(metric: str, known: Collection[str]) -> str:
    """`untrained_whitened_f1` for `untrained/whitened_probe/f1`."""
    if "/" not in metric and any(_heading(name, ()) == metric for name in known if "/" in name):
        return f"module_{metric}"  # Its own `accuracy` or `knn_accuracy`, beside a callback's.
    return metric.replace("probe/", "").replace("/", "_")


def _interval(sample: Sample) -> Row:
    return sample.interval._asdict() if sample.interval else dict.fromkeys(Interval._fields)


def _conditions(run: Run, metrics: Sequence[str]) -> Row:
    origins = {
        _heading(n, metrics): s.origin for n, s in run.scores.items() if n in metrics and s.origin
    }
    return {
        "control": control_name(run.record),
        "held_out": run.record.data.get("held_out"),
        "origins": ", ".join(f"{name}: {origin}" for name, origin in origins.items()),
    }
