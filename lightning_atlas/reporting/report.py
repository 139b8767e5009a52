"""`report.html`: one page that says what a run learned, made from its folder alone."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_atlas.probing.patterns import NUM_LEADING
from lightning_atlas.reporting.closing_table import budget_sentences, closing_table
from lightning_atlas.reporting.figures import curves
from lightning_atlas.reporting.findings import save_figure
from lightning_atlas.reporting.meaning_views import MEANING_CAPTIONS, curve_tables, label_tables
from lightning_atlas.reporting.metrics_file import METRICS_NAME, History, read_history
from lightning_atlas.reporting.page import Picture, picture, render
from lightning_atlas.reporting.probe_views import SCORE_NAMES, probe_scores
from lightning_atlas.reporting.provenance import seed_in_words, trained_on
from lightning_atlas.reporting.result_tables import main_metrics, published_table, result_table
from lightning_atlas.reporting.summary import REPORT_NAME, read_summary, split_scores
from lightning_atlas.reporting.tables import Table, cell, column_names
from lightning_atlas.reporting.verdicts import split_errors
from lightning_atlas.storage import atomic_path, open_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "DIMUA": "DIM-UA",
    "STDIM": "ST-DIM",
    "SimCLRUA": "SimCLR-UA",
    "CIFAR10": "CIFAR-10",
    "Regions": "overlapping regions",
    "ImageFolder": "images",
    "Sequence": "recordings",
}
# Captions of the figures that a KernelPCA saves as `<its name>_<key>.png`.
_SPECTRUM_CAPTIONS = {
    "eigenvalues": "The leading eigenvalues, as fitted and on held-out pairs. The first belongs "
    "to the constant function. The higher they are, the more invariant the features.",
    "alignment": "The overlap of the recovered and the true eigenfunctions during training.",
    "alignment_matrix": "Each recovered function against each true one. Where eigenvalues are "
    "close, a bright block is as good as a bright diagonal.",
}
_FUNCTION_CAPTIONS = {
    "eigenfunctions": "The leading eigenfunctions on the grid, after the constant.",
    "extremes": "The held-out inputs on which each eigenfunction is lowest and highest.",
}
_FILTERS_CAPTION = (
    "Above, how much the features depend on each frequency. Below, how the source that each "
    "leading band extracts shows on the channels, on held-out inputs (Haufe et al., 2014)."
)
_GROUPS_CAPTION = (
    "If charts follow the groups, each row has one dark cell, and rows differ in which. "
    "atlas/group_information is then near 1, and by chance it is 0."
)
_DISCREPANCY_CAPTION = (
    "How much each function changes within a held-out pair, against what its eigenvalue predicts."
)


@dataclass
class _Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    folded: list[Table] = field(default_factory=list)
    """Tables that open on a click."""


class _Figures:
    """The run's `figures/`. Each is handed out once, so that those left over can be shown too."""

    def __init__(self, folder: Path, of_other_runs: list[str], figure_format: str | None) -> None:
        self.folder, self.figure_format = folder, figure_format
        self.drawn: list[str] = []
        paths = sorted((folder / "figures").glob("[!.]*.png"))
        self.unused = {path.stem: path for path in paths if path.stem not in of_other_runs}

    def take(self, name: str, caption: str) -> list[Picture]:
        path = self.unused.pop(name, None)
        found = picture(path.read_bytes(), caption) if path else None
        return [found] if found else []

    def add(self, name: str, figure: "Figure", caption: str) -> list[Picture]:
        name = re.sub(r"[^\w-]", "_", name)
        self.unused[name] = save_figure(figure, self.folder, name, self.figure_format)
        self.drawn.append(name)
        return self.take(name, caption)


def write_report(
    folder: Path, summary: dict[str, Any] | None = None, figure_format: str | None = None
) -> list[str]:
    """Write the report of the run in `folder`. Returns the names that it added to `figures/`."""
    summary = summary or read_summary(folder)
    figures = _Figures(folder, summary.get("other_figures", []), figure_format)
    scores, is_atari = split_scores(summary), bool(summary["data"].get("game"))
    recorded = summary.get("curves", {}).items()
    history = {name: {int(step): curve[step] for step in curve} for name, curve in recorded}
    history = history or read_history(folder / METRICS_NAME)
    tables = {name: rows for name, rows in summary["tables"].items() if rows}
    # Each section removes the figures and tables that it shows. The rest go under "More".
    sections = [
        _curves(history, main_metrics(scores, is_atari), figures),
        *_probes(tables, scores, split_errors(summary), figures, f1_first=is_atari),
        *_filters(tables, figures),
        _charts(tables, scores, figures),
        *_spectra(tables, figures),
        *_meanings(tables, figures, f1_first=is_atari),
    ]
    other = [image for name in list(figures.unused) for image in figures.take(name, name)]
    sections.append(_Section("More", [_as_table(*entry) for entry in tables.items()], other))
    result, remarks = result_table(summary)
    page = render(
        "report.html",
        summary=summary,
        heading=_title(summary),
        seed=seed_in_words(summary),
        run=folder.resolve().name,
        result=result,
        remarks=remarks,
        published=published_table(summary, scores),
        budget=budget_sentences(summary),
        sections=[part for part in sections if part.tables or part.pictures or part.folded],
        commands=_reproducing([*summary.get("earlier_commands", ()), summary["command"]]),
        config=_config_text(folder / "config.yaml"),
        metrics=Table(
            "Every metric",
            ["metric", "last value"],
            [[name, f"{value:.6g}"] for name, value in summary["metrics"].items()],
        ),
    )
    _write_page(folder, page)
    return figures.drawn


def write_plain_report(folder: Path, summary: dict[str, Any]) -> None:
    """The closing table alone, for when `write_report` fails."""
    head = '<!DOCTYPE html>\n<meta charset="utf-8">\n<title>Scores</title>\n'
    _write_page(folder, f"{head}<pre>{escape(closing_table(summary))}</pre>\n")


def _write_page(folder: Path, page: str) -> None:
    with atomic_path(folder / REPORT_NAME) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="backslashreplace")


def _config_text(path: Path) -> str | None:
    if not path.is_file():
        return None
    with open_text(path) as file:
        return file.read()


def _title(summary: dict[str, Any]) -> str:
    name = summary["data_module"].removesuffix("DataModule")
    played = (summary["data"].get("game") or "").capitalize() or summary["data"].get("env")
    data = played or _TITLES.get(name, name)
    data += f", k = {summary['data']['k']}" if "k" in summary["data"] else ""
    method = _TITLES.get(summary["method"], summary["method"])
    if trained := trained_on(summary):
        return f"{method} trained on {trained}, scored on {summary['scored_on']['data']}"
    return f"{method} on {data}"


def _reproducing(commands: list[str]) -> list[str]:
    """The commands to type again, without `--run_name` (now taken) and those that only resumed."""
    kept: list[list[str]] = []
    for command in filter(None, commands):
        words = _without("--run_name", shlex.split(command))
        anew = _without("--ckpt_path", words)
        only_resumes = kept and words[1] == "fit" and anew in (kept[-1], words[:2])
        if not only_resumes:
            kept.append(words)
    return [shlex.join(words) for words in kept]


def _without(flag: str, words: list[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if flag not in (before, word.partition("=")[0])]


def _curves(history: History, main: list[str], figures: _Figures) -> _Section:
    section = _Section("Curves")
    if "train/loss" in history:
        caption = "The method's objective on training batches and on the validation split."
        section.pictures += figures.add("curve_loss", curves.loss_figure(history), caption)
    if len(terms := curves.loss_terms(history)) > 1:
        caption = "The weighted terms that add up to the training loss."
        section.pictures += figures.add("curve_loss_terms", curves.terms_figure(terms), caption)
    for name in main:
        has_figure = name.endswith(("loss", "alignment"))
        if not has_figure and len(history.get(f"val/{name}", ())) > 1:
            figure = curves.validation_figure(history, name)
            section.pictures += figures.add(f"curve_{name}", figure, f"{name} at each validation.")
    return section


def _probes(
    tables: dict[str, Any],
    scores: dict[str, float],
    errors: dict[str, Any],
    figures: _Figures,
    f1_first: bool,
) -> Iterator[_Section]:
    open_kinds = ("f1" if f1_first else "accuracy", "r2")
    for name, rows in _take_tables(tables, "variable", "categories"):
        section = _Section("Probes" if name == "probe" else f"Probes: {name.rpartition('/')[0]}")
        for probe in probe_scores(rows, scores, errors=errors):
            place = section.tables if probe.kind in open_kinds else section.folded
            place += [probe.category_table()] if probe.by_category else []
            place.append(probe.variable_table())
            if probe.kind in open_kinds and probe.bars():
                caption = f"{SCORE_NAMES[probe.kind]} of linear probes on frozen features."
                section.pictures += figures.add(f"{name}_{probe.kind}", probe.figure(), caption)
        for probe in probe_scores(tables.pop(f"{name}_by_group", []), {}, "group"):
            section.tables.append(probe.variable_table())
            if probe.bars():
                caption = f"{SCORE_NAMES[probe.kind]} of the same probes on each group's rows."
                figure_name = f"{name}_{probe.kind}_by_group"
                section.pictures += figures.add(figure_name, probe.figure(), caption)
        yield section


def _filters(tables: dict[str, Any], figures: _Figures) -> Iterator[_Section]:
    for name, rows in _take_tables(tables, "band", "centre", "unit"):
        section = _Section("Filters" if name == "filters" else f"Filters: {name}")
        section.pictures += figures.take(name, _FILTERS_CAPTION)
        bands = [{column: row[column] for column in row if column != "unit"} for row in rows]
        title = f"The leading bands, in {rows[0]['unit']}"
        section.tables.append(_as_table(title, bands[:NUM_LEADING]))
        section.folded.append(_as_table("Every band", bands))
        if patterns := tables.pop(f"{name}_patterns", None):
            section.folded.append(_as_table("The leading bands' patterns", patterns))
        yield section


def _charts(tables: dict[str, Any], scores: dict[str, float], figures: _Figures) -> _Section:
    rows = [
        [name, cell(value), cell(scores.get(f"untrained/{name}"))]
        for name, value in scores.items()
        if name.startswith("atlas/") and not name.startswith("atlas/usage_")
    ]
    has_charts = "atlas/charts_in_use" in scores
    table = Table("How the model uses its units", ["score", "result", "untrained"], rows)
    caption = "The share of inputs that each chart gets, and some of those inputs."
    pictures = figures.take("chart_usage", caption)
    section = _Section("Charts" if has_charts else "Units", [table] if rows else [], pictures)
    for name, by_group in _take_tables(tables, "group", "chart_0"):
        section.pictures += figures.take(name, _GROUPS_CAPTION)
        section.folded.append(_as_table(f"Each chart's share of each group ({name})", by_group))
    return section


def _spectra(tables: dict[str, Any], figures: _Figures) -> tuple[_Section, _Section]:
    spectrum, functions = _Section("Spectrum"), _Section("Eigenfunctions")
    found = _take_tables(tables, "component", "eigenvalue")
    for name, rows in found:
        whose = f"{name}: " if len(found) > 1 else ""
        for section, captions in ((spectrum, _SPECTRUM_CAPTIONS), (functions, _FUNCTION_CAPTIONS)):
            for kind, caption in captions.items():
                section.pictures += figures.take(f"{name}_{kind}", whose + caption)
        spectrum.folded.append(_as_table(f"Eigenvalues ({name})", rows))
    for name, rows in _take_tables(tables, "component", "predicted"):
        whose = f"{name}: " if len(found) > 1 else ""
        spectrum.pictures += figures.take(name, whose + _DISCREPANCY_CAPTION)
        spectrum.folded.append(_as_table(f"Discrepancies ({name})", rows))
    return spectrum, functions


def _meanings(tables: dict[str, Any], figures: _Figures, f1_first: bool) -> Iterator[_Section]:
    found = _take_tables(tables, "label", "component", "explained")
    for table_name, labels in found:
        name = table_name.removesuffix("_labels")
        section = _Section("What the functions mean" + (f": {name}" if len(found) > 1 else ""))
        for kind, caption in MEANING_CAPTIONS.items():
            section.pictures += figures.take(f"{name}_{kind}", caption)
        overview, *in_full = label_tables(labels)
        section.tables.append(overview)
        for score, table in curve_tables(tables.pop(f"{name}_curve", [])).items():
            (section.folded if score == "f1" and not f1_first else section.tables).append(table)
        section.folded += in_full
        if len(overview.rows) > 1 and (by_label := tables.get(f"{name}_curve_by_label")):
            section.folded.append(_as_table("The probe's scores for each label", by_label))
        tables.pop(f"{name}_curve_by_label", None)
        yield section


def _take_tables(tables: dict[str, Any], *columns: str) -> list[tuple[str, list[dict[str, Any]]]]:
    """Remove and return the tables that have these columns."""
    names = [name for name, rows in tables.items() if set(columns) <= set(rows[0])]
    return [(name, tables.pop(name)) for name in names]


def _as_table(title: str, rows: list[dict[str, Any]]) -> Table:
    columns = column_names(rows)
    cells = [[cell(row.get(name)) for name in columns] for row in rows]
    return Table(title, [name.replace("_", " ") for name in columns], cells)
