"""`report.html`: one page that says what a run learned, made from its record and its figures."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import yaml

from lightning_atlas.reporting.breakdowns import breakdowns
from lightning_atlas.reporting.closing_table import (
    budget_note,
    closing_table,
    subject,
    transfer_note,
)
from lightning_atlas.reporting.figures import curves
from lightning_atlas.reporting.figures.saving import save_figure
from lightning_atlas.reporting.page import Picture, picture, render
from lightning_atlas.reporting.scores import (
    Rows,
    control_name,
    headline_scores,
    held_out_note,
    interval_note,
    main_metrics,
    published_scores,
    score_table,
)
from lightning_atlas.reporting.style import Figure, own_style
from lightning_atlas.reporting.tables import Table, cell, plain_table
from lightning_atlas.results import Result, Score
from lightning_atlas.runs.record import REPORT_NAME, RunRecord
from lightning_atlas.storage import save_text

_MOST_DRAWN_SCORES, _MOST_BARS = 2, 24


@dataclass
class _Section:
    title: str
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    folded: list[Table] = field(default_factory=list)
    """Tables that open on a click."""


class _Figures:
    """The run's `figures/`. Each is handed out once, so that those left over can be shown too."""

    def __init__(self, folder: Path, figure_format: str | None) -> None:
        self.folder, self.figure_format = folder, figure_format
        self.drawn: list[str] = []
        self.unused = {path.stem: path for path in sorted(folder.glob("figures/[!.]*.png"))}

    def take(self, name: str, caption: str) -> list[Picture]:
        path = self.unused.pop(name, None)
        return picture(path.read_bytes(), caption) if path else []

    def add(self, title: str, figure: Figure, caption: str) -> list[Picture]:
        name = re.sub(r"[^\w-]", "_", title)
        self.unused[name] = save_figure(figure, self.folder, name, self.figure_format)
        self.drawn.append(name)
        return self.take(name, caption)

    def left_over(self) -> list[Picture]:
        return [found for name in list(self.unused) for found in self.take(name, name)]


@own_style()
def write_report(record: RunRecord, folder: Path, figure_format: str | None = None) -> list[str]:
    """Write the report of the run in `folder`. Returns the names that it added to `figures/`."""
    figures, control = _Figures(folder, figure_format), control_name(record)
    sections = [_Section("Curves", list(_curves(record, figures)))]
    for name, result in record.measurements.items():
        sections.append(_measurement(name, result, main_metrics(record), figures))
    sections.append(_Section("More figures", figures.left_over()))
    leading, scores = headline_scores(record), record.scores()

    def table(title: str, shown: dict[str, Score]) -> tuple[Table, list[str]]:
        rows: Rows = {(name,): score for name, score in shown.items()}
        return score_table(title, ["score"], rows, control), [s.meaning for s in shown.values()]

    metrics = [[name, f"{value:.6g}"] for name, value in record.metrics.items()]
    page = render(
        "report.html",
        record=record,
        heading=subject(record),
        run=folder.resolve().name,
        facts=[transfer_note(record), held_out_note([record]), budget_note(record)],
        leading=table(f"Scores on the {record.split} split", leading),
        every_score=table("Every score", scores) if len(scores) > len(leading) else None,
        control=control,
        interval=interval_note(scores.values()),
        published=_published_table(record),
        sections=[part for part in sections if part.pictures or part.tables or part.folded],
        config=yaml.safe_dump(record.stored()["config"], sort_keys=False, allow_unicode=True),
        metrics=Table("Every metric", ["metric", "last value"], metrics),
    )
    save_text(page, folder / REPORT_NAME)
    return figures.drawn


def write_plain_report(record: RunRecord, folder: Path) -> None:
    """The closing table and the warnings alone, for when `write_report` fails."""
    head = '<!DOCTYPE html>\n<meta charset="utf-8">\n<title>Scores</title>\n'
    warnings = "".join(f"<p>Warning: {escape(message)}</p>\n" for message in record.warnings)
    save_text(f"{head}<pre>{escape(closing_table(record))}</pre>\n{warnings}", folder / REPORT_NAME)


def _published_table(record: RunRecord) -> Table | None:
    if not (benchmark := record.benchmark) or not (published := published_scores(record)):
        return None
    rows = [["This run", cell(record.scores()[benchmark.metric].value)]]
    rows += [[method, f"{value:.2f}"] for method, value in published.items()]
    notes = [f"Source: {benchmark.source}." * bool(benchmark.source), benchmark.caution]
    return Table(f"Published on {benchmark.name}", ["method", benchmark.metric], rows, 1, notes)


def _curves(record: RunRecord, figures: _Figures) -> Iterator[Picture]:
    history = {} if record.ended_on_other_data else record.curves  # They are of that data.
    if history.get("train/loss"):
        caption = "The method's objective on training batches and on the validation split."
        yield from figures.add("curve_loss", curves.loss_figure(history), caption)
    if len(terms := curves.loss_terms(history)) > 1:
        caption = "The weighted terms that add up to the training loss."
        yield from figures.add("curve_loss_terms", curves.terms_figure(terms), caption)
    for name in main_metrics(record):
        changes = len(set(history.get(f"val/{name}", {}).values())) > 1
        if changes and f"curve_{name}" not in figures.drawn:
            figure = curves.validation_figure(history, name)
            yield from figures.add(f"curve_{name}", figure, f"{name} at each validation.")


def _measurement(name: str, result: Result, main: list[str], figures: _Figures) -> _Section:
    """Its figures, and its scores taken apart. Only the run's main scores are open and drawn."""
    section = _Section(name)
    for figure_name, caption in result.captions.items():
        section.pictures += figures.take(figure_name, caption)
    for part in breakdowns(result):
        if part.metric in main[:_MOST_DRAWN_SCORES] and 1 < len(part.rows) <= _MOST_BARS:
            section.pictures += figures.add(part.title, part.figure(), f"{part.title}.")
            section.tables.append(part.table())
        else:
            section.folded.append(part.table())
    section.folded += [plain_table(title, rows) for title, rows in result.tables.items() if rows]
    return section
