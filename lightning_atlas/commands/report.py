"""`lightning-atlas report`"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.finding import expand_home
from lightning_atlas.reporting import tables
from lightning_atlas.reporting.compare import exports
from lightning_atlas.reporting.compare.columns import known_metrics, matching_metrics
from lightning_atlas.reporting.compare.figures import figures_of
from lightning_atlas.reporting.compare.groups import group_runs
from lightning_atlas.reporting.compare.page import comparison_page
from lightning_atlas.reporting.compare.runs import find_runs
from lightning_atlas.reporting.compare.sections import Section, sections_of
from lightning_atlas.reporting.compare.tables import tables_of
from lightning_atlas.reporting.figures.saving import write_figure
from lightning_atlas.reporting.style import FIGURE_FORMATS, own_style
from lightning_atlas.runs.record import SUMMARY_NAME
from lightning_atlas.storage import save_text

_EXPORTS = {
    "csv": "a row for each group of seeds, with every digit",
    "runs_csv": "a row for each run",
    "differences_csv": "a row for each paired difference (implies --intervals)",
    "markdown": "the tables as printed, in Markdown",
    "latex": "the tables as printed, in LaTeX",
    "html": "one self-contained page, with figures",
}
_STANDARD_OUTPUT = "-"


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments[1:])
    targets = {kind: name for kind in _EXPORTS if (name := getattr(options, kind)) is not None}
    _check_targets(list(targets.values()))
    if options.figure_format and options.figures is None:
        raise InputError("--figure-format needs a place for the files. Add --figures FOLDER.")
    if options.figures and Path(options.figures).suffix[1:] in FIGURE_FORMATS:
        raise InputError("--figures takes a folder. --figure-format sets the format.")
    earlier = _earlier_rows(options.runs_csv) if options.keep_rows else []
    runs = find_runs(_path(name) for name in options.runs)
    if options.list_metrics:
        print("\n".join(known_metrics(runs)))
        return
    patterns = [
        name.strip() for word in options.metrics for name in word.split(",") if name.strip()
    ]
    metrics = matching_metrics(patterns, runs)
    has_intervals = options.intervals or options.against is not None or "differences_csv" in targets
    groups = group_runs(runs, options.rename)
    sections = sections_of(groups, metrics, has_intervals, options.against)
    if not any(section.differences for section in sections) and "differences_csv" in targets:
        raise InputError(
            "There are no differences to write: no run has a control or a partner. "
            "Choose other --metrics, or name a row with --against."
        )
    shown = [tables_of(section, options.digits, options.wide) for section in sections]
    flat = [table for section_tables in shown for table in section_tables]
    run_rows = list(exports.run_rows(runs, groups, metrics))
    makers: dict[str, Callable[[], str]] = {
        "csv": lambda: tables.as_csv(exports.group_rows(sections)),
        "runs_csv": lambda: tables.as_csv(exports.merged_rows(earlier, run_rows)),
        "differences_csv": lambda: tables.as_csv(exports.difference_rows(sections)),
        "markdown": lambda: tables.as_markdown(flat),
        "latex": lambda: tables.as_latex(flat),
        "html": lambda: comparison_page(sections, shown, _path(options.html).parent),
    }
    if _STANDARD_OUTPUT not in targets.values():
        sys.stdout.write(tables.as_plain_text(flat))
    for kind, name in targets.items():
        if name == _STANDARD_OUTPUT:
            sys.stdout.write(makers[kind]())
            continue
        save_text(makers[kind](), _path(name))
        print(f"Wrote {name}", file=sys.stderr)
    if options.figures is not None:
        _save_figures(sections, _path(options.figures), options.figure_format or "pdf")


@own_style()
def _save_figures(sections: list[Section], folder: Path, suffix: str) -> None:
    for section in sections:
        for column, figure, caption in figures_of(section):
            title = f"{column.metric} minus {column.against}" if column.against else column.metric
            words = re.findall(r"\w+", f"{section.title} {title}".lower())
            path = folder / f"{'-'.join(words)}.{suffix}"
            write_figure(figure, path)
            print(f"Wrote {path}: {caption}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-atlas report",
        description="Compare runs. Those that differ only in their seed share a row, which has the "
        "mean and the standard deviation of each score beside its control.",
        epilog="example: lightning-atlas report runs --metrics 'probe/f1*' --latex table.tex",
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs"
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the scores to show, such as probe/f1 or 'atlas/*' (default: the main ones)",
    )
    parser.add_argument("--list-metrics", action="store_true", help="list the scores, and stop")
    parser.add_argument(
        "--wide", action="store_true", help="a table for each score: tasks down, recipes across"
    )
    parser.add_argument(
        "--digits",
        type=int,
        default=3,
        choices=range(10),
        metavar="N",
        help="decimals (default: 3)",
    )
    parser.add_argument(
        "--intervals",
        action="store_true",
        help="95%% intervals in place of deviations, and each score's paired gain over its control",
    )
    parser.add_argument(
        "--against",
        metavar="ROW",
        help="also give each row's paired difference from this one (implies --intervals)",
    )
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROW", "NAME"),
        help="show a row under another name: --rename 'dim_ua model.num_charts=8' 'DIM-UA, 8'",
    )
    files = parser.add_argument_group("exports (FILE may be - for standard output)")
    for kind, text in _EXPORTS.items():
        files.add_argument(f"--{kind.replace('_', '-')}", metavar="FILE", help=text)
    files.add_argument(
        "--keep-rows",
        action="store_true",
        help="keep the rows of other runs that the file of --runs-csv has already",
    )
    files.add_argument("--figures", metavar="FOLDER", help="save each figure as a file there")
    files.add_argument("--figure-format", choices=FIGURE_FORMATS, help="(default: pdf)")
    return parser


def _earlier_rows(name: str | None) -> list[dict[str, Any]]:
    if name in (None, _STANDARD_OUTPUT):
        raise InputError("--keep-rows adds to a file. Name it with --runs-csv FILE.")
    path = _path(name)
    return exports.read_run_rows(path) if path.exists() else []


def _check_targets(names: list[str]) -> None:
    paths = [_path(name).resolve() for name in names]
    for name, path in zip(names, paths, strict=True):
        if paths.count(path) > 1:
            raise InputError(f"Two exports would go to {name}. Give each a file of its own.")
        if path.is_dir():
            raise InputError(f"{name or '.'} is a folder. Name the file to write.")
        is_in_a_run = (path.parent / SUMMARY_NAME).is_file()
        if is_in_a_run and path.name in (SUMMARY_NAME, "config.yaml", "metrics.csv", "report.html"):
            raise InputError(f"{name} belongs to a run. Export to another name.")


def _path(name: str) -> Path:
    return expand_home("A path", name)
