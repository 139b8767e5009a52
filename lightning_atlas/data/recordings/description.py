"""What a run says about its recordings, so that nothing is used or dropped silently."""

from collections.abc import Iterator, Mapping

import numpy as np

from lightning_atlas.data.recordings.collection import Recordings, listed
from lightning_atlas.data.recordings.labels import Labels, near_duplicates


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
    if jumps := list(recordings.time_jumps()):
        yield jumps[0] + (f" {len(jumps) - 1} more time column(s) jump too." if jumps[1:] else "")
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
