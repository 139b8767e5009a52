"""The page that compares runs, and the figures on it."""

import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from lightning_atlas.reporting.compare.figures import (
    difference_figure,
    spread_figure,
    width_figure,
    width_series,
)
from lightning_atlas.reporting.compare.groups import Run
from lightning_atlas.reporting.compare.tables import (
    Section,
    contrast_notes,
    interval_notes,
    shared_notes,
)
from lightning_atlas.reporting.page import Picture, picture, render
from lightning_atlas.reporting.style import png_bytes
from lightning_atlas.reporting.summary import REPORT_NAME
from lightning_atlas.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_FIGURES, _MOST_ROWS = 6, 64


def comparison_page(
    sections: Sequence[Section], tables: Sequence[Sequence[Table]], folder: Path
) -> str:
    """`tables[i]` belongs to `sections[i]`. Links to the runs' reports are relative to `folder`."""
    parts = [
        {"title": section.title, "tables": section_tables, "pictures": _pictures(section)}
        for section, section_tables in zip(sections, tables, strict=True)
    ]
    runs = [(run, _link(run, folder)) for section in sections for run in section.runs]
    return render("comparison.html", sections=parts, runs=runs)


def figures_of(section: Section, metrics: Sequence[str]) -> Iterator[tuple[str, "Figure", str]]:
    """The title, figure and caption of each of these scores, and of its paired differences."""
    groups = [group for group in section.groups if group.is_pooled]
    pooled = {group.label for group in groups}
    groups += [group for group in section.groups if group.label not in pooled]
    for metric in metrics:
        scored = [group for group in groups if group.spread(metric)]
        if not scored:
            continue
        caption = f"{metric}: the mean and standard deviation over seeds."
        if section.has_intervals:
            caption = " ".join([f"{metric}.", *interval_notes(g.interval(metric) for g in scored)])
        if series := width_series(scored):
            figure = width_figure(series, metric, section.has_intervals)
            caption += " A dotted line is the untrained model."
        else:
            figure = spread_figure(scored[:_MOST_ROWS], metric, section.has_intervals)
            caption += f" Each tick is one seed.{_cut_note(scored)}"
        yield metric, figure, " ".join([caption, *shared_notes(section)])
    for contrast in section.contrasts:
        if contrast.metric not in metrics:
            continue
        found = contrast.differences
        means = [difference for difference in found if difference.group.is_pooled]
        if len(means) > 1:  # Only a single recipe has room for its games.
            found = means + [d for d in found if all(d.group.label != m.group.label for m in means)]
        shown = contrast._replace(differences=found[:_MOST_ROWS])
        caption = " ".join([f"{shown.title}.", *contrast_notes(shown), *shared_notes(section)])
        yield shown.title, difference_figure(shown), caption + _cut_note(found)


def _cut_note(rows: Sized) -> str:
    return f" These are the first {_MOST_ROWS} of {len(rows)} rows." * (len(rows) > _MOST_ROWS)


def _pictures(section: Section) -> list[Picture | None]:
    drawn = figures_of(section, section.learned[:_MOST_FIGURES])
    return [picture(png_bytes(figure), caption) for _, figure, caption in drawn]


def _link(run: Run, folder: Path) -> str | None:
    report = run.folder / REPORT_NAME
    if not report.is_file():
        return None
    with suppress(ValueError):  # On Windows, there is no relative path to another drive.
        relative = Path(os.path.relpath(report.resolve(), folder.resolve()))
        return quote(os.fsencode(relative.as_posix()))
    return report.resolve().as_uri()
