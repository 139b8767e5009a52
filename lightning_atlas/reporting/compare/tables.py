"""The tables of a comparison: for reading, and for other programs."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any

from lightning_atlas.errors import AtlasWarning
from lightning_atlas.probing.intervals import GAMES, GAMES_AND_SEEDS, SEEDS, Interval
from lightning_atlas.reporting.closing_table import changed_variables, headline_scores
from lightning_atlas.reporting.compare.differences import (
    Contrast,
    Difference,
    against_row,
    against_untrained,
)
from lightning_atlas.reporting.compare.groups import (
    BY_EPISODE,
    PUBLISHED,
    Group,
    Run,
    default_metrics,
    grouped,
    natural_order,
    with_controls,
    with_published_weighting,
)
from lightning_atlas.reporting.compare.labels import groups_called, renamed, without_shared_settings
from lightning_atlas.reporting.provenance import training_seed
from lightning_atlas.reporting.tables import ABSENT, Table, number

_ATARI_METRICS = (
    "probe/f1",
    "probe/accuracy",
    "untrained/probe/f1",
    "whitened_probe/f1",
    "untrained/whitened_probe/f1",
    "majority/f1",
)
_EPISODE_METRICS = [
    f"{probe}/{kind}_by_episode"
    for probe in ("probe", "whitened_probe", "majority")
    for kind in ("f1", "accuracy")
]
_REFERENCES = ("majority/", "published/")
_RESAMPLING = {
    SEEDS: "On one game or data set, seeds are resampled. With few seeds, the interval assumes "
    "that their scores are roughly normal.",
    GAMES: "With one seed a game, only games are resampled, so the effect of the seed is not "
    "measured.",
    GAMES_AND_SEEDS: "A mean over games with several seeds resamples games, then their seeds.",
    None: "One run, or runs that agree exactly, give no interval.",
}


@dataclass(frozen=True)
class Section:
    """The groups that share a kind of data and a split, and so a table."""

    groups: list[Group]
    metrics: list[str]
    """Each is followed by its control, if it has one."""
    has_intervals: bool = False
    against: str | None = None
    """The label of the row that the others are compared with."""

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups if not group.is_pooled for run in group.runs]

    @property
    def title(self) -> str:
        first = self.runs[0]
        return f"{first.summary['data_module'].removesuffix('DataModule')}, {first.split} split"

    @property
    def results(self) -> list[str]:
        """The metrics without their untrained controls."""
        controls = {f"untrained/{name}" for name in self.metrics}
        return [name for name in self.metrics if name not in controls]

    @property
    def learned(self) -> list[str]:
        return [name for name in self.results if not name.startswith(_REFERENCES)]

    @cached_property
    def contrasts(self) -> list[Contrast]:
        metrics = self.learned if self.has_intervals else []
        found = [against_untrained(self.groups, metric) for metric in metrics]
        if self.against:
            found += [against_row(self.groups, metric, self.against) for metric in metrics]
        return [contrast for contrast in found if contrast.differences]


def sections_of(
    groups: Sequence[Group],
    metrics: Sequence[str],
    has_intervals: bool = False,
    against: str | None = None,
    names: Sequence[Sequence[str]] = (),
) -> list[Section]:
    """With no `metrics`, each section gets those that suit its data."""
    shortened = map(without_shared_settings, grouped(groups, lambda group: group.section))
    groups = renamed([group for alike in shortened for group in alike], names)
    baselines = [] if against is None else groups_called(against, groups, "--against")
    sections = []
    for alike in grouped(groups, lambda group: group.section):
        runs = [run for group in alike for run in group.runs]
        chosen = with_published_weighting(metrics or default_metrics(runs), runs)
        baseline = next((g.label for g in baselines if g.section == alike[0].section), None)
        sections.append(Section(alike, with_controls(chosen, runs), has_intervals, baseline))
        if mixed := _mixed_probes(sections[-1], sections[-1].metrics):
            warnings.warn(mixed, AtlasWarning, stacklevel=2)
    return sorted(sections, key=lambda section: section.title)


def long_table(section: Section, digits: int) -> Table:
    """A row for each group, and a column for each metric."""
    groups, first = section.groups, section.runs[0]
    words = {"recipe": [group.label_parts[0] for group in groups]}
    if any(group.overrides and not group.name for group in groups):
        words["overrides"] = [group.label_parts[1] for group in groups]
    if not section.title.startswith(f"{first.data},"):
        words = {_data_heading(section): [group.data for group in groups]} | words
    numbers = [
        ("seeds", [_seed_count(group) for group in groups]),
        ("steps", [_range(run.steps for run in group.runs) for group in groups]),
        ("batch", [_range(map(_batch, group.runs)) for group in groups]),
    ]
    cell = partial(_cell, digits=digits, has_interval=section.has_intervals)
    for metric in section.metrics:
        heading = metric if metric in section.results else "untrained"
        numbers.append((heading, [cell(group, metric) for group in groups]))
    notes = _notes(section, section.metrics)
    if any(map(_warned, groups)):
        numbers.append(("warned", [str(_warned(group)) for group in groups]))
        notes.append("Warned counts the runs whose report has a warning.")
    header, columns = zip(*words.items(), *numbers, strict=True)
    rows = [list(row) for row in zip(*columns, strict=True)]
    return Table(section.title, list(header), rows, len(words), notes)


def wide_tables(section: Section, digits: int) -> list[Table]:
    """For each score, a row for each game and a column for each experiment, as papers have it."""
    experiments = grouped(section.groups, lambda group: group.label)
    experiments.sort(key=lambda groups: natural_order(groups[0].full_label))
    references = [name for name in section.results if name.startswith(_REFERENCES)]
    cell = partial(_cell, digits=digits, has_interval=section.has_intervals)
    budgets: dict[str, list[str]] = {}
    for groups in experiments:
        runs = [run for group in groups for run in group.runs]
        seeds = _range(len(group.runs) for group in groups if not group.is_pooled)
        steps, batch = _range(run.steps for run in runs), _range(map(_batch, runs))
        budget = f"{steps} steps of {batch} pairs, {seeds} seed{'' if seeds == '1' else 's'}."
        budgets.setdefault(budget, []).append(groups[0].label)
    spent = [f"{', '.join(labels)}: {budget}" for budget, labels in budgets.items()]
    tables = []
    for metric in section.learned or references:
        shown = [name for name in (metric, f"untrained/{metric}") if name in section.metrics]
        fixed = [name for name in references if _stands_beside(name, metric, section)]
        header = [_data_heading(section)]
        for groups in experiments:
            header += [groups[0].label, "untrained"][: len(shown)]
        rows = []
        for line in grouped(section.groups, lambda g: (g.data, frozenset(r.data for r in g.runs))):
            by_label = {group.label: group for group in line}
            cells = [cell(by_label.get(e[0].label), n) for e in experiments for n in shown]
            for name in fixed:  # A model from another game has no published score.
                cells.append(cell(next((g for g in line if g.spread(name)), None), name))
            rows.append([line[0].data, *cells])
        notes = _notes(section, shown + fixed) + (spent if len(budgets) > 1 else list(budgets))
        tables.append(Table(f"{section.title}: {metric}", header + fixed, rows, 1, notes))
    return tables


def difference_table(section: Section, contrast: Contrast, digits: int, is_wide: bool) -> Table:
    """A row for each group or, if `is_wide`, games down and experiments across."""
    differences = contrast.differences

    def cell(found: Difference) -> str:
        text = f"{'+' * (found.mean > 0)}{number(found.mean, digits)}"
        return text + _brackets(found.interval, digits) + _share(found.pairs, found.group)

    if is_wide:
        groups = sorted((d.group for d in differences), key=lambda g: natural_order(g.full_label))
        header = list(dict.fromkeys(group.label for group in groups))
        rows = []
        for line in grouped(differences, lambda found: (found.data, frozenset(found.by_game))):
            cells = {found.group.label: cell(found) for found in line}
            rows.append([line[0].data, *(cells.get(label, ABSENT) for label in header)])
    else:
        header = ["recipe", "resampled", "pairs", "difference"]
        rows = [
            [d.data, d.group.label, _resampled(d.interval) or ABSENT, str(d.pairs), cell(d)]
            for d in differences
        ]
    notes = [*contrast_notes(contrast), *shared_notes(section)]
    notes += filter(None, [_mixed_probes(section, [contrast.metric])])
    title = f"{section.title}: {contrast.title}"
    return Table(title, [_data_heading(section), *header], rows, 1 if is_wide else 3, notes)


def contrast_notes(contrast: Contrast) -> list[str]:
    return [contrast.pairing, *interval_notes(found.interval for found in contrast.differences)]


def interval_notes(intervals: Iterable[Interval | None]) -> list[str]:
    """What these intervals are, and what was resampled for them."""
    kinds = set(map(_resampled, intervals))
    notes = [note for kind, note in _RESAMPLING.items() if kind in kinds]
    method = "Means with 95% bootstrap intervals, widened to at least Student's t interval."
    return [method, *notes] if kinds - {None} else notes


def difference_rows(sections: Sequence[Section]) -> list[dict[str, Any]]:
    """A row of plain values for each paired difference."""
    return [
        {
            "recipe": found.group.recipe,
            "overrides": found.group.overrides,
            "label": found.group.label,
            "data": found.data,
            "split": found.group.runs[0].split,
            "metric": contrast.metric,
            "against": contrast.against,
            "pairs": found.pairs,
            "difference": found.mean,
            **_interval_columns(found.interval),
        }
        for section in sections
        for contrast in section.contrasts
        for found in contrast.differences
    ]


def group_rows(sections: Sequence[Section]) -> list[dict[str, Any]]:
    """A row of plain values for each group."""
    rows = []
    for section in sections:
        for group in section.groups:
            first = group.runs[0]
            steps = [run.steps for run in group.runs if run.steps is not None]
            row = {
                "recipe": group.recipe,
                "overrides": group.overrides,
                "data": group.data,
                "split": first.split,
                "seeds": " ".join(str(seed) for seed in group.seeds if seed is not None),
                "runs": len(group.runs),
                "warned_runs": _warned(group),
                "steps": fmean(steps) if steps else None,
                "batch_size": _batch(first),
            }
            for metric in section.metrics:
                if spread := group.spread(metric):
                    values = spread._asdict()
                    if section.has_intervals:
                        values |= _interval_columns(group.interval(metric))
                    row |= {f"{_column(metric)}_{key}": value for key, value in values.items()}
            rows.append(row)
    return rows


def run_rows(runs: Sequence[Run], metrics: Sequence[str]) -> list[dict[str, Any]]:
    """A row of plain values for each run: its headline scores, `metrics`, and their controls."""
    headlines = [score.name for run in runs for score in headline_scores(run.summary)[1]]
    is_atari = any(run.summary["data"].get("game") for run in runs)
    found = with_controls([*headlines, *metrics, *_EPISODE_METRICS], runs)
    names = [*(_ATARI_METRICS if is_atari else ()), *found]

    def order(run: Run) -> list[Any]:
        parts = run.summary["recipe"], run.overrides, run.data, run.seed
        return list(map(natural_order, parts))

    return [
        {
            "recipe": run.summary["recipe"],
            "overrides": run.overrides,
            "game": run.summary["data"].get("game"),
            "seed": training_seed(run.summary),
            "steps": run.steps,
            **{_column(name): run.scores.get(name) for name in names},
            "data": run.data,
            "split": run.split,
            "batch_size": _batch(run),
            "seconds": _seconds(run, "seconds"),
            "training_seconds": _seconds(run, "training_seconds"),
            "warnings": len(run.summary["warnings"]),
            "scoring_seed": run.summary["seed"],
            "weights": run.weights,
            "fingerprint": run.fingerprint,
            "run": run.folder.resolve().name,
        }
        for run in sorted(runs, key=order)
    ]


def _column(metric: str) -> str:
    """`untrained_whitened_f1` for `untrained/whitened_probe/f1`."""
    return metric.replace("probe/", "").replace("/", "_")


def _interval_columns(interval: Interval | None) -> dict[str, Any]:
    return interval._asdict() if interval else dict.fromkeys(Interval._fields)


def _resampled(interval: Interval | None) -> str | None:
    return interval.resampled if interval else None


def _like_published(section: Section) -> str:
    """The shown F1 that is closest to the published one in how it is weighted."""
    is_complete = all(BY_EPISODE in run.scores for run in section.runs)
    is_only_one = BY_EPISODE in section.metrics and "probe/f1" not in section.metrics
    return BY_EPISODE if is_complete or is_only_one else "probe/f1"


def _stands_beside(fixed: str, metric: str, section: Section) -> bool:
    if fixed == PUBLISHED:
        return metric == _like_published(section)
    return fixed != metric and fixed.partition("/")[2] == metric.partition("/")[2]


def _cell(group: Group | None, metric: str, digits: int, has_interval: bool) -> str:
    spread = group.spread(metric) if group else None
    if group is None or spread is None:
        return ABSENT
    text = number(spread.mean, 2 if metric == PUBLISHED else digits)
    if has_interval:
        text += _brackets(group.interval(metric), digits)
    elif spread.std is not None:
        text += f" ± {number(spread.std, digits) if 'e' in text else f'{spread.std:.{digits}f}'}"
    return text + _share(spread.runs, group)


def _brackets(interval: Interval | None, digits: int) -> str:
    if interval is None:
        return ""
    return f" [{number(interval.low, digits)}, {number(interval.high, digits)}]"


def _share(runs: int, group: Group) -> str:
    return f" ({runs} of {len(group.runs)} runs)" if runs < len(group.runs) else ""


def shared_notes(section: Section) -> list[str]:
    shared = section.groups[0].shared
    return [f"All runs have {' '.join(shared)}."] if shared else []


def _notes(section: Section, metrics: Sequence[str]) -> list[str]:
    notes = []
    if section.has_intervals:
        ours = [name for name in metrics if name != PUBLISHED]
        notes += interval_notes(g.interval(n) for g in section.groups for n in ours if g.spread(n))
    elif any(len(group.seeds) > 1 for group in section.groups):
        notes.append("Mean ± sample standard deviation over seeds.")
    notes += shared_notes(section)
    if any(name.startswith("untrained/") for name in metrics):
        notes.append("Untrained is the score to its left, for the same model before training.")
    budgets = [run.summary["data"] for run in section.runs]
    if all(data.get("pretrain_steps") for data in budgets):
        train = _range(data["pretrain_steps"] for data in budgets)
        probe = _range(data["probe_steps"] for data in budgets)
        notes.append(f"{train} game steps to train and {probe} to probe.")
    if sources := sorted({data["source"] for data in budgets if "source" in data}):
        notes.append(f"Source of the data: {', '.join(sources)}.")
    if PUBLISHED in metrics:
        notes.append("The published F1 is ST-DIM's at the full budget (Anand et al., 2019).")
        if _like_published(section) == BY_EPISODE:
            notes.append(f"It weights episodes equally, as {BY_EPISODE} does.")
        else:
            notes.append("It weights episodes equally, whereas probe/f1 weights frames.")
        games = {run.summary["data"].get("game") for run in section.runs if PUBLISHED in run.scores}
        if changed := ", ".join(sorted(filter(changed_variables, games))):
            notes.append(f"The variables have changed since then in: {changed}.")
    if mixed := _mixed_probes(section, metrics):
        notes.append(mixed)
    return notes


def _mixed_probes(section: Section, metrics: Sequence[str]) -> str | None:
    """A warning, if a row pools scores from before and after the whitened probe was corrected."""
    whitened = [name for name in metrics if "whitened_probe/" in name]
    older: dict[str, None] = {}
    for group in section.groups:
        scored = [run for run in group.runs if run.scores.keys() & whitened]
        if not all(run.is_of_first_release for run in scored):
            older |= {str(run.folder): None for run in scored if run.is_of_first_release}
    if not older:
        return None
    return (
        "A row pools whitened scores of the first release's probe with those of the corrected "
        f"one. Run `lightning-atlas test` on the checkpoints of: {', '.join(older)}."
    )


def _data_heading(section: Section) -> str:
    return "game" if section.runs[0].summary["data"].get("game") else "data"


def _seed_count(group: Group) -> str:
    return _range(map(len, grouped(group.runs, lambda run: run.data)))


def _batch(run: Run) -> int | None:
    return run.summary["budget"]["global_batch_size"]


def _seconds(run: Run, key: str) -> float | None:
    seconds = run.summary["budget"][key]
    return None if seconds is None else round(seconds, 1)


def _warned(group: Group) -> int:
    return sum(bool(run.summary["warnings"]) for run in group.runs)


def _range(values: Iterable[int | None]) -> str:
    known = sorted({value for value in values if value is not None})
    if not known:
        return ABSENT
    return f"{known[0]:,}" if len(known) == 1 else f"{known[0]:,}–{known[-1]:,}"
