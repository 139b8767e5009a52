"""What a run says about its recordings, so that nothing is used or dropped silently."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_atlas.data.recordings.collection import Recordings
from lightning_atlas.data.recordings.corpus import Corpus
from lightning_atlas.data.recordings.labels import Labels, empty_cells, near_duplicates, null_class
from lightning_atlas.data.recordings.subjects.groups import in_several, likely_subjects
from lightning_atlas.data.recordings.subjects.splits import Blocks
from lightning_atlas.data.recordings.table import listed
from lightning_atlas.data.recordings.windows.signal import Signal

_MOST_DOUBTS_OF_A_KIND, _MOST_NOTES = 2, 24


def describe(corpus: Corpus, signal: Signal, is_scaled_by_recording: bool) -> Iterator[str]:
    recordings, lengths = corpus.recordings, corpus.lengths
    roles, count = recordings.roles, len(recordings.names)
    yield f"{corpus.source}: {signal.num_rows:,} rows" + f" in {count:,} recordings" * (count > 1)
    yield f"features: {listed(roles.features)}"
    if corpus.rate.hertz:
        seconds = lengths.window / corpus.rate.hertz
        window = f"{lengths.window:,} rows, {seconds:.4g} s"
        yield f"sampling rate: {corpus.rate.hertz:g} Hz; a window is {window}"
    if recordings.cut_by:
        yield f"recordings told apart by: {listed(recordings.cut_by)} (see recording_columns)"
    if corpus.uncut_columns:
        yield f"not cut at changes of: {listed(corpus.uncut_columns)} (see recording_columns)"
    for name, column in corpus.labels.items():
        kind = f"{len(column.classes):,} classes" if column.classes else "regression"
        by_default = "" if corpus.settings.label_columns else ", since label_columns names none"
        yield f"label: {name} ({kind}){by_default}"
        if lacking := (~column.is_present).sum():
            yield f"no {name} in {lacking:,} rows: trained on, and left out of its probe"
    unused = roles.unused if corpus.labels else roles.labels + roles.unused
    unused = [name for name in unused if name not in recordings.cut_by]
    for role, names in (("time, left out", roles.time), ("not used", unused)):
        if names:
            yield f"{role}: {listed(names)}"
    notes = list(dict.fromkeys(note for table in recordings.tables for note in table.notes))
    yield from notes[:_MOST_NOTES]
    if more := len(notes[_MOST_NOTES:]):
        yield f"and {more:,} more notes like these"
    if is_scaled_by_recording:
        yield "scaled: each recording by itself"
    if signal.num_clipped:
        yield f"clipped at {signal.clip:g}: {signal.num_clipped:,} of {signal.size:,} scaled values"


def describe_splits(corpus: Corpus, blocks: Blocks) -> Iterator[str]:
    sizes = (f"{sum(map(len, own)):,} {split}" for split, own in blocks.items())
    yield f"split by {corpus.plan.kind}: {', '.join(sizes)} rows"
    for split, own in blocks.items() if len(set(corpus.groups)) > 1 else ():
        yield f"{split} groups: {listed(corpus.groups_in(own))}"
    if corpus.plan.unnamed:
        yield f"left out, as splits does not name them: {listed(corpus.plan.unnamed, 6)}"


def shared_subjects(corpus: Corpus) -> str | None:
    """A warning if a split that the user did not choose has one subject on both sides."""
    recordings, rule, plan = corpus.recordings, corpus.settings.rule, corpus.plan
    has_groups = len(set(corpus.groups)) > 1
    if rule.split_by or rule.named or not (has_groups or len(set(recordings.sessions)) > 1):
        return None
    group_by, subjects = likely_subjects(recordings)
    cure = f"To hold out whole subjects, set group_by={group_by!r}, or name them in splits."
    if has_groups and plan.kind != "group":
        subjects, cure = list(corpus.groups), "Splitting by group needs three groups."
    elif len(set(subjects)) == 1:
        cure = "To hold out whole subjects, add recordings of others."
    elif group_by == corpus.settings.group_by:
        cure = "To hold out whole subjects, give each a folder, or name them in splits."
    if not subjects:
        return None
    if shared := in_several(recordings.per_block(subjects, own) for own in plan.blocks.values()):
        return (
            f"The split by {plan.kind} puts what looks like one subject on both sides: "
            f"{listed(shared, 4)}. So the scores may not hold for new subjects. {cure} "
            f"If this split is what you want, set split_by={plan.kind!r}."
        )
    return None


def budget_of(corpus: Corpus, blocks: Blocks) -> dict[str, Any]:
    recordings, roles = corpus.recordings, corpus.recordings.roles
    budget: dict[str, Any] = {
        "feature_columns": roles.features,
        "label_columns": [recordings.tables[0].find(name) or name for name in corpus.labels],
        "time_columns": roles.time,
        "unused_columns": roles.unused,
        "recording_columns": recordings.cut_by,
        "sampling_rate": corpus.rate.hertz,
        "window": corpus.lengths.window,
        "lag": corpus.lengths.lag,
        "split_by": corpus.plan.kind,
        "label_classes": {name: labels.classes for name, labels in corpus.labels.items()},
        "unlabelled_rows": {n: int((~own.is_present).sum()) for n, own in corpus.labels.items()},
        "unnamed_recordings": corpus.plan.unnamed,
    }
    for split, own in blocks.items():
        budget[f"{split}_rows"] = sum(map(len, own))
        budget[f"{split}_recordings"] = recordings.per_block(recordings.names, own)
        if corpus.groups:
            budget[f"{split}_groups"] = corpus.groups_in(own)
    return budget


def doubts_about(corpus: Corpus) -> Iterator[str]:
    lengths, guessed = corpus.lengths, not (corpus.settings.feature_columns or corpus.trained)
    fewest_rows = lengths.window if corpus.is_for_prediction else lengths.span
    yield from reasons_to_doubt(corpus.recordings, corpus.labels, fewest_rows, guessed)
    alike = near_duplicates(corpus.settings.group_by or "groups", corpus.groups, "groups")
    yield from filter(None, [corpus.rate.doubt, corpus.label_gap and f"{corpus.label_gap}.", alike])
    if corpus.is_for_prediction and corpus.trained and corpus.trained.scaling.is_by_recording:
        yield from _too_short_to_scale(corpus.recordings, lengths.window, lengths.span)


def _too_short_to_scale(recordings: Recordings, window: int, span: int) -> Iterator[str]:
    """Training saw no recording shorter than a pair, so these are probably cut from longer ones."""
    sizes = Counter[str]()
    for session, rows in zip(recordings.sessions, recordings.rows, strict=True):
        sizes[session] += len(rows)
    if short := [session for session, size in sizes.items() if window <= size < span]:
        yield (
            f"Each recording is scaled by itself, and these have under {span:,} rows: "
            f"{listed(short, 3)}. A piece gets other outputs than it would within its recording. "
            "Give whole recordings, or all trials in one array of [trials, channels, time]."
        )


def reasons_to_doubt(
    recordings: Recordings, labels: Mapping[str, Labels], fewest_rows: int, guessed_features: bool
) -> Iterator[str]:
    from_files = list(dict.fromkeys(doubt for table in recordings.tables for doubt in table.doubts))
    for doubts in (from_files, list(recordings.time_jumps())):
        yield from doubts[:_MOST_DOUBTS_OF_A_KIND]
        if more := len(doubts[_MOST_DOUBTS_OF_A_KIND:]):
            yield f"{more:,} more warning(s) about rows are not shown. The last is: {doubts[-1]}"
    if guessed_features and (clocks := recordings.possible_clocks()):
        yield (
            f"Used as a feature, but may be a clock or a row index: {listed(clocks)}. Name a clock "
            "in time_column, or the features in feature_columns."
        )
    if guessed_features and (signals := recordings.possible_signals()):
        yield (
            f"Left out as time for changing steadily, but may be a signal: {listed(signals)}. "
            "Name the features in feature_columns, or a clock in time_column."
        )
    lengths = zip(recordings.names, map(len, recordings.rows), strict=True)
    if short := [name for name, length in lengths if length < fewest_rows]:
        yield f"Left out for having fewer than {fewest_rows} rows: {listed(short)}."
    if guessed_features and (few := recordings.possible_labels()):
        yield (
            f"Used as a feature, but with only a few whole values: {listed(few)}. Name labels in "
            "label_columns, or the features in feature_columns."
        )
    for name, column in labels.items():
        if doubt := near_duplicates(name, column.classes):
            yield doubt
        if recordings.tables[0].missing_values is None:
            yield from filter(None, [null_class(name, column.classes)])
            yield from filter(None, [empty_cells(recordings.tables, name)])
