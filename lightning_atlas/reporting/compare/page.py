"""The page that compares runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from lightning_atlas.reporting.compare.figures import spread_figure, width_figure, width_series
from lightning_atlas.reporting.compare.groups import Run
from lightning_atlas.reporting.compare.tables import Section
from lightning_atlas.reporting.page import Picture, picture, render
from lightning_atlas.reporting.style import png_bytes
from lightning_atlas.reporting.summary import REPORT_NAME
from lightning_atlas.reporting.tables import Table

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


def _pictures(section: Section) -> list[Picture | None]:
    groups = [group for group in section.groups if group.is_pooled]
    pooled = {group.label for group in groups}
    groups += [group for group in section.groups if group.label not in pooled]
    learned = [name for name in section.results if not name.startswith(("majority/", "published/"))]
    pictures = []
    for metric in learned[:_MOST_FIGURES]:
        scored = [group for group in groups if group.spread(metric)]
        if not scored:
            continue
        caption = f"{metric}: the mean and standard deviation over seeds."
        if series := width_series(scored):
            figure = width_figure(series, metric)
            caption += " A dotted line is the untrained model."
        else:
            figure = spread_figure(scored[:_MOST_ROWS], metric)
            caption += " Each tick is one seed."
            if len(scored) > _MOST_ROWS:
                caption += f" These are the first {_MOST_ROWS} of {len(scored)} rows."
        pictures.append(picture(png_bytes(figure), caption))
    return pictures


def _link(run: Run, folder: Path) -> str | None:
    report = run.folder / REPORT_NAME
    if not report.is_file():
        return None
    with suppress(ValueError):  # On Windows, there is no relative path to another drive.
        relative = Path(os.path.relpath(report.resolve(), folder.resolve()))
        return quote(os.fsencode(relative.as_posix()))
    return report.resolve().as_uri()
