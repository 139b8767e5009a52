"""What a run says about its recordings, so that nothing is used or dropped silently."""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_atlas.data.recordings.collection import Recordings, listed
from lightning_atlas.data.recordings.labels import Labels, near_duplicates, null_class

_MOST_DOUBTS_OF_A_KIND = 2


def describe(
    source: str,
    recordings: Recordings,
    labels: Mapping[str, Labels],
    signal: np.ndarray,
    clip: float,
) -> list[str]:
    roles, count = recordings.roles, len(recordings.names)
    lines = [
        f"{source}: {recordings.rows[-1].stop:,} rows" + f" in {count:,} recordings" * (count > 1),
        f"features: {listed(roles.features)}",
    ]
    for name, column in labels.items():
        kind = f"{len(column.classes):,} classes" if column.classes else "regression"
        lines.append(f"label: {name} ({kind})")
    unused = roles.unused if labels else roles.labels + roles.unused
    for role, names in (("time, left out", roles.time), ("not used", unused)):
        if names:
            lines.append(f"{role}: {listed(names)}")
    lines += dict.fromkeys(note for table in recordings.tables for note in table.notes)
    if clipped := sum(np.count_nonzero(signal == np.float32(limit)) for limit in (-clip, clip)):
        lines.append(f"clipped at {clip:g}: {clipped:,} of {signal.size:,} scaled values")
    return lines


def reasons_to_doubt(
    recordings: Recordings, labels: Mapping[str, Labels], fewest_rows: int, guessed_features: bool
) -> Iterator[str]:
    from_files = [doubt for table in recordings.tables for doubt in table.doubts]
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
