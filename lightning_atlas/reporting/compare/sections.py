"""The groups that share a kind of data and a split, and so a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_atlas.probing.intervals import GAMES, GAMES_AND_SEEDS, SEEDS
from lightning_atlas.reporting.compare.columns import (
    Column,
    minus_rival,
    minus_row,
    score_columns,
)
from lightning_atlas.reporting.compare.groups import Group, groups_called
from lightning_atlas.reporting.compare.runs import Run, grouped
from lightning_atlas.reporting.scores import held_out_note, main_metrics, published_scores
from lightning_atlas.results import CONTROL

_RESAMPLING = {
    SEEDS: "On one {task}, seeds are resampled. With few seeds, the interval assumes that their "
    "scores are roughly normal.",
    GAMES: "With one seed a {task}, only {task}s are resampled, so the effect of the seed is not "
    "measured.",
    GAMES_AND_SEEDS: "A mean over {task}s with several seeds resamples {task}s, then their seeds.",
    None: "One run, or runs that agree exactly, give no interval.",
}


@dataclass(frozen=True)
class Section:
    groups: list[Group]
    scores: list[list[Column]]
    """Each score, followed by its control and its baseline if it has them."""
    differences: list[Column]
    has_intervals: bool

    @property
    def runs(self) -> list[Run]:
        return _runs_of(self.groups)

    @property
    def title(self) -> str:
        first = self.runs[0].record
        return f"{first.data_module.removesuffix('DataModule')}, {first.split} split"

    def published(self, score: Column) -> Column | None:
        """The leading published score, if every run in the column follows its protocol."""
        found = {run: own for run in score.values if (own := published_scores(run.record))}
        follows = all(run.scores[score.metric].follows_benchmark for run in score.values)
        if score.against or not found or not follows:
            return None
        method = next(iter(next(iter(found.values()))))
        values = {run: own[method] for run, own in found.items() if method in own}
        return Column("published", f"published {method}", values, {})

    def notes(self, columns: Sequence[Column]) -> list[str]:
        """How to read a table or a figure of these columns."""
        samples = [sample for c in columns for g in self.groups if (sample := c.sample(g))]
        notes, task = [], self.groups[0].task_kind or "data set"
        if columns and columns[0].against:
            own = "control" if columns[0].against == CONTROL else "baseline"
            pairs = f"with its own {own}" if columns[0].is_own else "by data and seed"
            notes.append(f"Each run is paired {pairs}. Runs with no partner are left out.")
        if self.has_intervals:
            kinds = {s.interval.resampled if s.interval else None for s in samples}
            method = "Means with 95% bootstrap intervals, widened to at least Student's t interval."
            notes += [method] * any(kinds)
            notes += [note.format(task=task) for kind, note in _RESAMPLING.items() if kind in kinds]
        elif any(sample.std is not None for sample in samples):
            notes.append("Mean ± sample standard deviation over seeds.")
        if len({sample.group.tasks for sample in samples if sample.group.is_pooled}) > 1:
            notes.append(f"The means cover different {task}s, so they do not compare.")
        if shared := self.groups[0].shared:
            notes.append(f"All runs have {' '.join(shared)}.")
        notes.append(held_out_note([run.record for run in self.runs]))
        if sources := {
            str(r.record.data["source"]) for r in self.runs if "source" in r.record.data
        }:
            notes.append(f"Source of the data: {', '.join(sorted(sources))}.")
        return notes


def sections_of(
    groups: Sequence[Group],
    metrics: Sequence[str],
    has_intervals: bool = False,
    against: str | None = None,
) -> list[Section]:
    """With no `metrics`, each section gets its runs' main ones."""
    rivals = [] if against is None else groups_called(against, groups, "--against")
    sections = []
    for alike in grouped(groups, lambda group: group.section):
        runs = _runs_of(alike)
        main = dict.fromkeys(name for run in runs for name in main_metrics(run.record))
        scores = [found for name in metrics or main if (found := score_columns(name, runs))]
        differences = [minus_rival(s, own) for s, *owns in scores if has_intervals for own in owns]
        if rival := next((g.label for g in rivals if g.section == alike[0].section), None):
            differences += [minus_row(score, alike, rival) for score, *_ in scores]
        sections.append(Section(alike, scores, [d for d in differences if d.values], has_intervals))
    return sorted(sections, key=lambda section: section.title)


def _runs_of(groups: Iterable[Group]) -> list[Run]:
    return [run for group in groups if not group.is_pooled for run in group.runs]
