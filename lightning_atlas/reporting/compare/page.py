"""The page that compares runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from lightning_atlas.reporting.compare.figures import figures_of
from lightning_atlas.reporting.compare.sections import Section
from lightning_atlas.reporting.page import picture, render
from lightning_atlas.reporting.style import own_style, png_bytes
from lightning_atlas.reporting.tables import Table
from lightning_atlas.runs.record import REPORT_NAME

_MOST_SCORES_DRAWN = 6


@own_style()
def comparison_page(
    sections: Sequence[Section], tables: Sequence[Sequence[Table]], folder: Path
) -> str:
    """`tables[i]` belongs to `sections[i]`. Links to the runs' reports are relative to `folder`."""
    parts = []
    for section, own in zip(sections, tables, strict=True):
        drawn = figures_of(section, _MOST_SCORES_DRAWN)
        pictures = [p for _, figure, caption in drawn for p in picture(png_bytes(figure), caption)]
        parts.append({"title": section.title, "tables": own, "pictures": pictures})
    runs = [(run, _link(run.folder / REPORT_NAME, folder)) for s in sections for run in s.runs]
    return render("comparison.html", sections=parts, runs=runs)


def _link(report: Path, folder: Path) -> str | None:
    if not report.is_file():
        return None
    with suppress(ValueError):  # On Windows, there is no relative path to another drive.
        relative = Path(os.path.relpath(report.resolve(), folder.resolve()))
        return quote(os.fsencode(relative.as_posix()))
    return report.resolve().as_uri()
