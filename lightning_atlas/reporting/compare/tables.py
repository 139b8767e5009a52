"""The tables of a comparison, for reading."""

from collections.abc import Iterable, Sequence
from itertools import chain, product

from lightning_atlas.reporting.compare.columns import Column
from lightning_atlas.reporting.compare.groups import Group, natural_order
from lightning_atlas.reporting.compare.runs import grouped
from lightning_atlas.reporting.compare.sections import Section
from lightning_atlas.reporting.tables import ABSENT, Table, number, signed, span


def tables_of(section: Section, digits: int, is_wide: bool) -> list[Table]:
    """The scores, and then each paired difference."""
    # A published score gets a wide table, where only the score that compares stands beside it.
    wide = [columns for columns in section.scores if is_wide or section.published(columns[0])]
    scores = [] if is_wide else [_long(section, list(chain(*section.scores)), digits)]
    scores += [_wide(section, columns, digits) for columns in wide]
    layout = _wide if is_wide else _long
    return scores + [layout(section, [column], digits) for column in section.differences]


def _long(section: Section, columns: Sequence[Column], digits: int) -> Table:
    """A row for each group."""
    shown, title, notes = _rows(section, columns), section.title, section.notes(columns)
    groups = [group for group, _ in shown]
    words = {"recipe": [group.label_parts[0] for group in groups]}
    if any(group.label_parts[1] for group in groups):
        words["overrides"] = [group.label_parts[1] for group in groups]
    if not all(title.startswith(f"{group.data},") for group in groups):
        words = {groups[0].task_kind or "data": [covered.data for _, covered in shown]} | words
    budgets = [_budget([group]) for group in groups]
    numbers = [(name, [budget[name] for budget in budgets]) for name in budgets[0]]
    for column in columns:
        cells = [_cell(column, group, digits, section.has_intervals) for group in groups]
        numbers.append(("difference" if column.against else column.heading, cells))
        title += f": {column.heading}" if column.against else ""
    warned = [sum(bool(run.record.warnings) for run in group.runs) for group in groups]
    if any(warned):
        numbers.append(("warned", list(map(str, warned))))
        notes.append("Warned counts the runs whose report has a warning.")
    header, by_column = zip(*words.items(), *numbers, strict=True)
    rows = [list(row) for row in zip(*by_column, strict=True)]
    return Table(title, list(header), rows, len(words), notes)


def _wide(section: Section, columns: Sequence[Column], digits: int) -> Table:
    """A row for each task and a column for each experiment, as papers have it."""
    shown, published = _rows(section, columns), section.published(columns[0])
    ordered = sorted((group for group, _ in shown), key=lambda g: natural_order(g.full_label))
    experiments = {own[0].label: own for own in grouped(ordered, lambda group: group.label)}
    header = [ordered[0].task_kind or "data"]
    budgets: dict[str, list[str]] = {}
    for label, own in experiments.items():
        header += [label, *(column.heading for column in columns[1:])]
        spent = _budget([group for group in own if not group.is_pooled]).items()
        budgets.setdefault(", ".join(map(" ".join, spent)), []).append(label)
    rows = []
    for line in grouped(shown, lambda pair: (pair[1].data, pair[1].tasks)):
        by_label = {group.label: group for group, _ in line}
        places = product(map(by_label.get, experiments), columns)
        cells = [_cell(column, group, digits, section.has_intervals) for group, column in places]
        cells += [_published_cell(published, by_label.values())] if published else []
        rows.append([line[0][1].data, *cells])
    notes = section.notes(columns)
    notes += [f"{', '.join(labels)}: {budget}." for budget, labels in budgets.items()]
    if published:
        header.append(published.heading)
        notes += _published_notes(published)
    return Table(f"{section.title}: {columns[0].heading}", header, rows, 1, notes)


def _rows(section: Section, columns: Sequence[Column]) -> list[tuple[Group, Group]]:
    """Each group, and the part of it that the table covers: for a difference, what was paired."""
    if columns and columns[0].against:
        return [(g, sample.group) for g in section.groups if (sample := columns[0].sample(g))]
    return [(group, group) for group in section.groups]


def _cell(column: Column, group: Group | None, digits: int, has_interval: bool) -> str:
    if group is None or (sample := column.sample(group)) is None:
        return ABSENT
    text = (signed if column.against else number)(sample.mean, digits)
    if has_interval and (interval := sample.interval):
        text += f" [{number(interval.low, digits)}, {number(interval.high, digits)}]"
    elif not has_interval and sample.std is not None:
        text += f" ± {number(sample.std, digits) if 'e' in text else f'{sample.std:.{digits}f}'}"
    runs, remarks = sample.group.runs, column.remarks_on(sample.group)
    remarks += [f"{len(runs)} of {len(group.runs)} runs"] * (len(runs) < len(group.runs))
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _published_cell(published: Column, groups: Iterable[Group]) -> str:
    """A mean over tasks needs a published score for every one of them."""
    whole = (s for g in groups if (s := published.sample(g)) and s.group.tasks == g.tasks)
    return next((f"{sample.mean:.2f}" for sample in whole), ABSENT)


def _published_notes(published: Column) -> list[str]:
    benchmarks = [run.record.benchmark for run in published.values if run.record.benchmark]
    first = benchmarks[0]
    notes = [f"The published score is {first.metric}{f' ({first.source})' * bool(first.source)}."]
    if doubted := sorted({b.task or b.name for b in benchmarks if b.caution}):
        notes.append(f"It may not compare on {', '.join(doubted)}: those runs' reports say why.")
    return notes


def _budget(groups: Sequence[Group]) -> dict[str, str]:
    tasks = [own for group in groups for own in grouped(group.runs, lambda run: run.data)]
    budgets = [run.record.budget for own in tasks for run in own]
    return {
        "seeds": span(map(len, tasks)),
        "steps": span(budget.steps for budget in budgets),
        "batch": span(budget.global_batch_size for budget in budgets),
    }
