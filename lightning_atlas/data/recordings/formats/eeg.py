"""EEG and MEG through MNE: every file that it reads, and its `Raw` and `Epochs` objects."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.events import (
    EVENT,
    Events,
    Span,
    add_events,
    read_bids_events,
    read_bids_table,
)
from lightning_atlas.data.recordings.formats.frames import columns_of_frame
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.side_files import beside, suffix_of
from lightning_atlas.data.recordings.formats.signals import (
    copy_signal,
    cut_into_trials,
    end_to_end,
    reading,
)
from lightning_atlas.data.recordings.spill import Columns, kept
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError, optional_import

_BAD = re.compile(r"bad($|[\W_])", re.IGNORECASE)
_JOIN = re.compile(r"((bad|edge) )?boundary$|edge$|new segment|bad_acq_skip", re.IGNORECASE)
_MIXED_RATES = "mixed sampling frequencies"
_HARMLESS = re.compile(
    rf"naming conventions|{_MIXED_RATES}|(high|low)pass|measurement date|preloaded|head radius",
    re.IGNORECASE,
)
_BIOSEMI_TRIGGER_BITS = 2**16 - 1
_EPOCH_READERS = {".fif": "read_epochs", ".fif.gz": "read_epochs", ".set": "read_epochs_eeglab"}


def read_eeg(path: Path, options: ReadOptions) -> dict[str, Table]:
    mne = optional_import("mne", "eeg", f"Reading {path}")
    with reading(path, "a recording that MNE knows"), _warnings_of(mne) as caught:
        tables = _tables(mne, _open(mne, path), str(path), options.event_span, path)
    return _with_doubts(tables, caught)


def tables_of_mne(recording: Any, source: str, options: ReadOptions) -> dict[str, Table]:
    """A `Raw` or an `Epochs`, which is left as it is."""
    mne = optional_import("mne", "eeg", f"Reading {source}")
    with reading(source, "an MNE object"), _warnings_of(mne) as caught:
        tables = _tables(mne, recording, source, options.event_span, None)
    return _with_doubts(tables, caught)


def later_parts(first: Path) -> list[Path]:
    """The other files of a FIF recording that was split at 2 GB."""
    mne = optional_import("mne", "eeg", f"Reading {first}")
    with suppress(Exception):  # Reading the file will say what is wrong with it.
        parts = mne.io.read_raw_fif(first, allow_maxshield="yes", verbose="error").filenames
        return [first.with_name(Path(part).name) for part in parts[1:]]
    return []


@contextmanager
def _warnings_of(mne: Any) -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught, mne.use_log_level("warning"):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)  # How MNE speaks of a file's faults.
        yield caught


def _with_doubts(
    tables: dict[str, Table], caught: list[warnings.WarningMessage]
) -> dict[str, Table]:
    first = next(iter(tables.values()))
    messages = dict.fromkeys(" ".join(str(warning.message).split()) for warning in caught)
    first.doubts += [f"{first.source}: MNE warns: {m}" for m in messages if not _HARMLESS.search(m)]
    return tables


def _open(mne: Any, path: Path) -> Any:
    suffix = suffix_of(path)
    try:
        return mne.io.read_raw(path, **({"allow_maxshield": True} if ".fif" in suffix else {}))
    except Exception:
        if suffix in _EPOCH_READERS:
            lazily = {"preload": False} if ".fif" in suffix else {}
            with suppress(Exception):
                return getattr(mne, _EPOCH_READERS[suffix])(path, **lazily)
        raise


def _tables(
    mne: Any, recording: Any, source: str, span: Span | None, path: Path | None
) -> dict[str, Table]:
    if isinstance(recording, mne.BaseEpochs):
        return _trials(recording, source, span, path)
    if not recording.ch_names:
        raise InputError(f"{source} has no channels. Name the file that holds the signal.")
    table = _describe_channels(recording, source, _copy_raw(mne, recording), path)
    _label_raw(mne, recording, table, span, path)
    return {"": table}


def _copy_raw(mne: Any, raw: Any) -> Columns:
    with _warnings_of(mne) as caught:
        raw.get_data(stop=min(raw.n_times, max(raw.n_times // 2, 1), 2**14))
    if any(_MIXED_RATES in str(warning.message) for warning in caught):
        # MNE resamples an EDF's slower channels, and would leave a seam after each piece.
        return Columns({name: kept(raw.get_data([i])[0]) for i, name in enumerate(raw.ch_names)})
    every = np.arange(len(raw.ch_names))
    return copy_signal(lambda *rows: raw.get_data(every, *rows), raw.ch_names, int(raw.n_times))


def _describe_channels(recording: Any, source: str, columns: Columns, path: Path | None) -> Table:
    table = Table(source, columns, sampling_rate=float(recording.info["sfreq"]))
    types = dict(zip(recording.ch_names, recording.get_channel_types(), strict=True))
    bad = set(recording.info["bads"])
    if listing := path and beside(path, "_channels.tsv"):
        listed = read_bids_table(listing)
        for row, name in enumerate(listed.get("name", ())):
            if "status" in listed and listed["status"][row].lower() == "bad":
                bad.add(name)
            if "type" in listed and listed["type"][row].upper() == "TRIG" and name in types:
                types[name] = "stim"
    # A "misc" channel may be a clock or a counter, so its values decide.
    table.kinds = {name: "feature" for name, kind in types.items() if kind != "misc"}
    for reason, names in (
        ("stim channels", [name for name, kind in types.items() if kind == "stim"]),
        ("channels marked bad", [name for name in types if name in bad]),
    ):
        if names:
            table.kinds |= dict.fromkeys(names, "other")
            table.notes.append(f"{reason} are no features unless named: {', '.join(names)}")
    return table


def _label_raw(mne: Any, raw: Any, table: Table, span: Span | None, path: Path | None) -> None:
    """Events come from the first place that has any: a side file, annotations, a stim channel."""
    if side := path and beside(path, "-annot.fif", "_annot.fif", "-Hypnogram.edf"):
        with reading(side, "annotations"):
            raw.set_annotations(mne.read_annotations(side), emit_warning=False)
    onsets, durations = raw.annotations.onset - raw.first_time, raw.annotations.duration
    texts = np.array(list(raw.annotations.description), dtype=object)
    is_join, is_bad = (np.array([bool(p.match(t)) for t in texts], bool) for p in (_JOIN, _BAD))
    is_event = ~(is_join | is_bad)
    events = Events("annotations", onsets[is_event], durations[is_event], {EVENT: texts[is_event]})

    if side := path and beside(path, "_events.tsv"):
        events = read_bids_events(side)
    elif side := path and beside(path, "-eve.fif", "_eve.fif", "-eve.fif.gz", "-eve.txt", ".eve"):
        with reading(side, "MNE's events"):
            events = _numbered(raw, mne.read_events(side), "the events file beside each recording")
    elif not is_event.any() and "stim" in raw.get_channel_types():
        is_biosemi = any(suffix_of(Path(name)) == ".bdf" for name in raw.filenames if name)
        mask = _BIOSEMI_TRIGGER_BITS if is_biosemi else None
        found = mne.find_events(raw, shortest_event=1, initial_event=True, mask=mask)
        events = _numbered(raw, found, "the stim channel")

    if side and is_event.any():
        table.notes.append("annotations are no labels where a file of events lies beside them")
    bad = list(zip(onsets[is_bad], (onsets + durations)[is_bad], strict=True))
    add_events(table, events, span, bad)
    if (is_bad & ~is_join).any():
        table.notes.append("stretches annotated as bad have no label, and are still trained on")
    if len(joins := np.unique(onsets[is_join & (onsets * raw.info["sfreq"] >= 1)])):
        table.doubts.append(
            f"{table.source} was joined from pieces at {joins[0]:g} s ({len(joins):,} such "
            "places), and windows run across the joins. Save each unbroken stretch as its own file."
        )


def _numbered(raw: Any, events: np.ndarray, origin: str) -> Events:
    """MNE's `[events, 3]` counts samples from when the machine started, not from the first row."""
    events = events[events[:, 2] != 0]
    onsets = (events[:, 0] - raw.first_samp) / raw.info["sfreq"]
    return Events(origin, onsets, np.zeros(len(events)), {EVENT: events[:, 2]})


def _trials(epochs: Any, source: str, span: Span | None, path: Path | None) -> dict[str, Table]:
    if not epochs.preload:  # Only reading them shows which trials are rejected.
        epochs = epochs.drop_bad() if path else epochs.copy().drop_bad()
    if not len(epochs):
        raise InputError(f"{source} has no epochs left. Reject fewer of them.")
    every, length = np.arange(len(epochs.ch_names)), len(epochs.times)

    def read(start: int, stop: int) -> np.ndarray:
        return end_to_end(epochs.get_data(every, item=slice(start, stop)))

    columns = copy_signal(read, epochs.ch_names, len(epochs), length)
    table = _describe_channels(epochs, source, columns, path)
    table.kinds = {name: table.kinds.get(name, "feature") for name in epochs.ch_names}

    names = {code: name for name, code in epochs.event_id.items()}
    classes, codes = np.unique([names[code] for code in epochs.events[:, 2]], return_inverse=True)
    times = epochs.times + 0.5 / epochs.info["sfreq"]  # To the nearest row, as for other events.
    labelled = np.ones(length, bool) if span is None else (span[0] < times) & (times <= span[1])
    if not labelled.any():
        raise InputError(
            f"event_span is {list(span or ())}, and the epochs of {source} run from "
            f"{epochs.tmin:g} to {epochs.tmax:g} s. Choose a span within them."
        )
    columns[EVENT] = np.where(labelled, codes.astype(np.int32)[:, None], -1).ravel()
    table.sparse_labels, table.classes = {EVENT}, {EVENT: classes.tolist()}
    where = "for all its rows" if span is None else f"{span[0]:g} to {span[1]:g} s after its onset"
    table.notes.append(f"{EVENT}: each epoch's condition, {where}")

    if epochs.metadata is not None:
        for name, values in columns_of_frame(epochs.metadata, source).items():
            if name not in columns:
                columns[name], table.kinds[name] = values.repeat(length), "other"
    gaps = np.diff(np.sort(epochs.events[:, 0]))
    if (overlaps := np.count_nonzero(gaps < length - 1)) and (gaps > 1).any():  # 1: made-up onsets.
        table.doubts.append(
            f"{source}: {overlaps:,} epochs overlap the next one, so the same rows may be in two "
            "splits. Keep each file in one split with group_by, or cut shorter epochs."
        )
    return cut_into_trials(table, len(epochs))
