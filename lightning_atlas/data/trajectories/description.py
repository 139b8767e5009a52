"""What is said about the episodes before a run: what is used, and what is left out."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_atlas.data.episodes.splits import PairSplits
from lightning_atlas.data.trajectories.labels import Labels

_MOST_LISTED = 12


def describe(source: str, splits: PairSplits, labels: Labels, max_probe_frames: int) -> list[str]:
    lengths, shape = splits.frames.episode_lengths, splits.frames.shape
    kind = f"vectors of {shape[0]}" if len(shape) == 1 else f"pixels of {list(shape)}"
    sizes = (f"{len(episodes):,} {split}" for split, episodes in splits.episodes.items())
    lines = [
        f"{source}: {lengths.sum():,} frames, as {kind}",
        f"episodes of {lengths.min():,} to {lengths.max():,} frames: {', '.join(sizes)}",
    ]
    by_role = {
        f"labels ({task})": [v.name for v in labels.variables if v.task == task]
        for task in ("regression", "classification")
    }
    by_role |= {"constant, so not probed": labels.constant, "other possible labels": labels.unused}
    lines += [f"{role}: {_listed(names)}" for role, names in by_role.items() if names]
    if not labels.variables:
        lines.append("no labels, so no probe")
    elif len(splits.frames_of("train")) > max_probe_frames:
        lines.append(f"the probe uses at most {max_probe_frames:,} frames of each split")
    if lacking := np.isnan(labels.values).any(1).sum():
        lines.append(f"{lacking:,} frames lack a label, and are not probed")
    if short := (lengths <= splits.lag).sum():
        lines.append(f"too short for a pair, so only probed: {short:,} episode(s)")
    return lines


def reasons_to_doubt(splits: PairSplits, labels: Labels, were_asked_for: bool) -> Iterator[str]:
    lengths = splits.frames.episode_lengths
    if labels.constant and were_asked_for:
        yield f"These labels never change, so they are not probed: {_listed(labels.constant)}."
    # A reset often has no `info`, and no action follows an episode's last frame.
    ends = np.cumsum(lengths)
    missing = np.delete(np.isnan(labels.values), [*(ends - lengths), *(ends - 1)], axis=0).sum(0)
    if gaps := [f"{v.name} ({n:,})" for v, n in zip(labels.variables, missing, strict=True) if n]:
        yield (
            f"Frames within episodes have no finite value of {_listed(gaps)}, and are left out of "
            "the probe for every label. Fill them in, or choose other labels."
        )
    if (share := lengths[lengths <= splits.lag].sum() / lengths.sum()) > 0.1:
        yield (
            f"{share:.0%} of the frames are in episodes that are too short for a pair "
            f"{splits.lag} steps apart. Lower lag or frame_stack."
        )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
