"""The lines that end a run: a few scores beside their controls, and where to find the rest."""

from contextlib import suppress
from pathlib import Path
from textwrap import wrap

from lightning_atlas.reporting.scores import (
    Rows,
    control_name,
    headline_scores,
    held_out_note,
    interval_note,
    published_scores,
    score_table,
)
from lightning_atlas.reporting.tables import aligned_lines, one_line, shortened
from lightning_atlas.results import Result
from lightning_atlas.runs.record import OWN_METRICS, REPORT_NAME, RunRecord

_WIDTH, _LINES, _TITLE_WIDTH = 100, 5, 36
_MOST_FACTS = _LINES - 2  # One line is the report's path, and one at least is for warnings.
_NONE = "No scores yet. Call trainer.test(model, data), or validate sooner with val_check_interval."


def closing_table(record: RunRecord, report: Path = Path(REPORT_NAME)) -> str:
    """At most eight rows and five lines, of which the last gives the path of the `report`."""
    scores = headline_scores(record)
    name = subject(record) if len(subject(record)) <= _TITLE_WIDTH else _data_name(record)
    title = f"{shortened(name, _TITLE_WIDTH)}, {record.split} split"
    rows: Rows = {(f"  {name}",): score for name, score in scores.items()}
    table = score_table(title, [title], rows, control_name(record))
    facts = [
        f"{held_out_note([record])} {interval_note(scores.values())}".rstrip() if scores else _NONE,
        transfer_note(record),
        *record.measurements.get(OWN_METRICS, Result()).notes,
        _published_note(record),
        budget_note(record),
    ]
    lines = [shortened(one_line(fact), _WIDTH) for fact in facts if fact][:_MOST_FACTS]
    lines += _warning_lines(record.warnings, _LINES - 1 - len(lines))
    with suppress(ValueError, OSError):
        report = report.relative_to(Path.cwd())
    lines.append(one_line(f"Report: {report}"))  # Never shortened, so that it can be opened.
    return "\n".join([*aligned_lines(table), "", *lines])


def subject(record: RunRecord) -> str:
    return f"{record.method} on {_data_name(record)}"


def _data_name(record: RunRecord) -> str:
    return str(record.data.get("title") or record.scored_on.data)


def transfer_note(record: RunRecord) -> str:
    trained, scored = record.trained_on, record.data.get("env") or record.scored_on.data
    return f"Trained on {trained}. Scored on {scored}." if trained else ""


def budget_note(record: RunRecord) -> str:
    """The steps, beside the paper's, and the seed and the time."""
    steps, batch = record.budget.steps, record.budget.global_batch_size
    training = "training not recorded" if steps is None else f"{steps:,} steps"
    if steps and batch:
        training += f" at batch size {batch:,}"
        if record.benchmark and record.benchmark.training_pairs and not record.is_transferred:
            training += f" ({steps * batch / record.benchmark.training_pairs:.2%} of the paper's)"
    seeds = "" if record.seed is None else f"seed {record.seed}"
    if record.training_seed != record.seed:
        trained, scored = (
            "unknown" if s is None else s for s in (record.training_seed, record.seed)
        )
        seeds = f"training seed {trained}, scoring seed {scored}"
    parts = training, seeds, f"{record.budget.seconds:,.0f} s in all"
    return f"Budget: {'; '.join(filter(None, parts))}."


def _published_note(record: RunRecord) -> str:
    if not record.benchmark or not (published := published_scores(record)):
        return ""
    values = ", ".join(f"{name} {value:.2f}" for name, value in list(published.items())[:2])
    source = "see the report's caution" if record.benchmark.caution else record.benchmark.source
    return f"Published {record.benchmark.metric}: {values}{f' ({source})' * bool(source)}."


def _warning_lines(warnings: list[str], room: int) -> list[str]:
    """The warnings whole or, if they need more room, their number and the start of the first."""
    texts = [one_line(message) for message in warnings]
    lines = [line for t in texts for line in wrap(f"Warning: {t}", _WIDTH, subsequent_indent="  ")]
    if len(lines) <= room:
        return lines
    count = "1 warning" if len(texts) == 1 else f"{len(texts)} warnings"
    text = f"{count}, in full in the report: {texts[0]}"
    return wrap(text, _WIDTH, subsequent_indent="  ", max_lines=room, placeholder=" ...")
