"""EEG and MEG through MNE: every file that it reads, and its `Raw` and `Epochs` objects."""

import gzip
import re
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.compat import rate_of_events
from lightning_atlas.data.files import reading
from lightning_atlas.data.labels import MOST_NUMBERED_CLASSES
from lightning_atlas.data.names import listed
from lightning_atlas.data.recordings.formats import events
from lightning_atlas.data.recordings.formats.cells import typed
from lightning_atlas.data.recordings.formats.containers import end_to_end
from lightning_atlas.data.recordings.formats.edf import NO_UNIT, read_records
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.side_files import beside, bids_table, suffix_of
from lightning_atlas.data.recordings.formats.table import Role, Signal, Table
from lightning_atlas.errors import InputError, optional_import

_HARMLESS = re.compile(
    r"naming conventions|mixed sampling|(high|low)pass|measurement date|preloaded|head radius", re.I
)
_BRAIN = r"s?eeg|ecog|dbs|csd|mag|grad|meg(mag|grad).*|hb[or]|f?nirs.*"  # MNE's and BIDS's types.
_VOLTAGE = re.compile("v$|volt", re.I)
_BRAINVISION = {".vhdr": ".vmrk", ".ahdr": ".amrk"}
_BIOSEMI_NEW_EPOCH = 2**16  # The lower bits are the trigger. MNE clears the higher ones.
_JOINS = {"boundary", "-99", "-99.0", "32766"}  # As EEGLAB and GDF define them.
_SECONDS_OF_A_PULSE = 0.25


def read_eeg(path: Path, options: ReadOptions) -> tuple[Table, list[Path]]:
    """The table, whose signal is still unread, and the later parts of a split recording."""
    mne = optional_import("mne", "eeg", f"Reading {path}")
    with (
        reading(path),
        warnings.catch_warnings(record=True) as caught,
        mne.use_log_level("warning"),
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)  # How MNE speaks of a file's faults.
        recording = _open(mne, path)
        table = table_of_mne(mne, recording, str(path), options, path)
    for message in dict.fromkeys(" ".join(str(warning.message).split()) for warning in caught):
        if message.startswith("Invalid tag"):
            raise InputError(f"{path} is cut off. Copy it again. MNE says: {message}")
        if not _HARMLESS.search(message):
            table.warnings.append(f"{path}: MNE warns: {message}")
    return table, [Path(part).resolve() for part in getattr(recording, "filenames", [])[1:]]


def _open(mne: Any, path: Path) -> Any:
    suffix = suffix_of(path)
    if suffix == ".fif.gz":
        with gzip.open(path) as file:
            file.seek(0, 2)  # Its checksum is checked at the end, which MNE never reaches.
    try:
        return mne.io.read_raw(path, **({"allow_maxshield": True} if ".fif" in suffix else {}))
    except Exception as error:
        if "read_epochs_eeglab" in str(error):
            return mne.read_epochs_eeglab(path)
        with suppress(Exception):
            return mne.read_epochs(path, preload=False)
        raise


def table_of_mne(
    mne: Any, given: Any, source: str, options: ReadOptions, path: Path | None
) -> Table:
    """A `Raw` or an `Epochs`, which is left as it is."""
    if isinstance(given, mne.BaseEpochs):
        if not given.preload:
            (given := given.copy()).drop_bad()  # MNE 1.11 returns None if there is nothing to drop.
        table = _of_epochs(given, source, options)
        if path and suffix_of(path) == ".set" and "/" in "".join(given.event_id):
            _name_by_time_zero(table, given, mne.read_annotations(path))
    else:
        table = _of_raw(mne, given, source, path)
    if person := (given.info["subject_info"] or {}).get("his_id"):
        # Not a stated subject, since many files hold a placeholder or a new code for each visit.
        table.frame["his_id"] = pd.Categorical([person]).repeat(len(table.frame))
        table.roles["his_id"] = "other"
    types = pd.Series(given.get_channel_types(), given.ch_names)
    if path and not table.units:
        table.units = dict.fromkeys(types.index[types == "eeg"], "V")
    if path and suffix_of(path) in (".edf", ".bdf") and types.index.str.contains(" ").any():
        # A label such as "EOG left" states its type. MNE renames the channel when it reads that.
        types[:] = mne.io.read_raw(path, infer_types=True, verbose="error").get_channel_types()
        if (is_stated := types.index.str.startswith("EEG ")).any():  # MNE takes the rest for EEG.
            types[(types == "eeg") & ~is_stated] = "misc"
    is_voltage = np.array([bool(_VOLTAGE.search(table.units.get(n, ""))) for n in types.index])
    # Beside voltages, a channel in % or g is no EEG. Where most have no unit, those may be EEG.
    if is_voltage.sum() >= max(list(table.units.values()).count(NO_UNIT), 1):
        types[(types == "eeg") & ~is_voltage & ~types.index.str.startswith("EEG ")] = "misc"
    is_bad = types.index.isin(given.info["bads"])
    if listing := path and bids_table(path, "channels"):
        stated = events.read_bids_table(listing, "name").reindex(columns=["name", "type", "status"])
        is_known = stated["name"].isin(types.index)
        if not is_known.all() and (unlisted := types.index.difference(stated["name"]).tolist()):
            raise InputError(
                f"{listing} lacks the channels {listed(unlisted)}, and lists others that the "
                "recording lacks. Spell their names as the recording does."
            )
        stated = stated[is_known].drop_duplicates()
        stated = stated.fillna("").astype(str).set_index("name").map(str.lower)
        if twice := stated.index[stated.index.duplicated()].tolist():
            raise InputError(f"{listing} has rows for {listed(twice)} that differ. Keep one each.")
        types.update(stated["type"][stated["type"] != ""])
        is_bad |= types.index.isin(stated.index[stated.status == "bad"])
    # A file without brain channels gives its other signals, and failing those its "misc" channels.
    names, kinds = types.index.to_numpy(), types.to_numpy()
    is_brain = np.array([bool(re.fullmatch(_BRAIN, kind)) for kind in kinds])
    is_signal, is_typed = ~np.isin(kinds, ["stim", "trig"]), kinds != "misc"
    choices = is_brain, is_signal & is_typed, is_signal
    is_feature = next((own for own in choices if own.any()), is_signal) & ~is_bad
    role: Role = "typed" if path and ".fif" in suffix_of(path) else "assumed"
    table.roles |= dict.fromkeys(names[is_feature & is_typed], role)
    table.roles |= dict.fromkeys(others := list(names[~is_feature]), "other")
    if others:
        table.notes.append(f"bad or other channels are no features unless named: {listed(others)}")
    return table


def _of_raw(mne: Any, raw: Any, source: str, path: Path | None) -> Table:
    """Events come from the last of these that has any: a stim channel, annotations, a side file."""
    rate, frame = float(raw.info["sfreq"]), pd.DataFrame(index=range(raw.n_times))
    notes, first_time, slow, units = raw.annotations, raw.first_time, np.empty(0), list[str]()
    if path and suffix_of(path) in (".edf", ".bdf"):
        units, slow, starts = read_records(path)
        if starts is not None:  # MNE joins the records, and drops annotations after that end.
            times = starts[:, None] + np.arange(raw.n_times // len(starts)) / rate
            frame["time"], notes = pd.to_timedelta(times.ravel(), "s"), mne.read_annotations(path)
    elif path:
        _require_whole(raw, path)
    table = Table(source, frame, _signal(mne, raw, set(np.flatnonzero(slow)), bool(units)), rate)
    table.units = dict(zip(raw.ch_names, units, strict=False))
    _add_annotations(table, notes, first_time)
    lines = [raw.ch_names[index] for index in mne.pick_types(raw.info, stim=True, exclude=())]
    lines = [line for line in ("STI101", "STI 014") if line in lines][:1] or lines
    levels: Iterable[np.ndarray] = (np.nan_to_num(table.floats([line])[:, 0]) for line in lines)
    if any(suffix_of(Path(name)) == ".bdf" for name in raw.filenames if name):
        levels = [_split_biosemi_status(table, own, rate) for own in levels]
    if side := path and beside(path, "-annot.fif", "_annot.fif", "-Hypnogram.edf"):
        with reading(side):
            notes = raw.set_annotations(mne.read_annotations(side), emit_warning=False).annotations
        _add_annotations(table, notes, first_time)
    if side := path and bids_table(path, "events"):
        events.add_bids_events(table, side)
    elif side := path and beside(path, "-eve.fif", "_eve.fif", "-eve.fif.gz", "-eve.txt", ".eve"):
        with reading(side):
            samples, _, codes = mne.read_events(side).T
        found = events.events_of((samples - raw.first_samp) / rate, 0, codes)[codes != 0]
        events.add_events(table, found, "the events file beside each recording")
    elif lines and (table.events is None or _are_remarks(table.events)):
        found = [
            _triggers(table, line, own, f"{line}: " * (len(lines) > 1))
            for line, own in zip(lines, levels, strict=True)
        ]
        events.add_events(table, pd.concat(found, ignore_index=True), "the stim channel")
    return table


def _are_remarks(found: pd.DataFrame) -> bool:
    """Notes such as "Recording start" neither last nor recur, and must not hide the triggers."""
    return bool(found[events.EVENT].is_unique and not found.duration.any())


def _require_whole(raw: Any, header: Path) -> None:
    """MNE takes the values that a second file has room for, which can shift channels in time."""
    data, rows = Path(raw.filenames[0]), int(raw.n_times)
    if data.suffix == ".fdt" and data.stat().st_size != 4 * len(raw.ch_names) * rows:
        raise InputError(f"{data} is not of the size that {header} states. Copy both again.")
    if suffix_of(header) in _BRAINVISION:
        stated = dict(re.findall(rb"(?m)^data(\w+) *= *(\w+)", header.read_bytes().lower()))
        if (points := int(stated.get(b"points", 0))) > rows:
            raise InputError(
                f"{data} is cut off: it has {rows:,} of {points:,} rows. Copy it again."
            )
        if stated.get(b"format") == b"binary" and data.stat().st_size % rows:
            raise InputError(f"{data} is cut off within a row. Copy it again.")
        marks = beside(header, _BRAINVISION[suffix_of(header)])
        places = re.findall(rb"(?m)^Mk\d+=[^,]*,[^,]*,(\d+)", marks.read_bytes() if marks else b"")
        if max(map(int, places), default=0) > rows + raw.info["sfreq"]:  # One may trail a little.
            raise InputError(f"{data} is cut off: it ends before its last marker. Copy it again.")


def _split_biosemi_status(table: Table, status: np.ndarray, rate: float) -> np.ndarray:
    """Its triggers. Where the bit above them rises, the recording goes on after a pause."""
    is_new, triggers = np.divmod(status.round(), _BIOSEMI_NEW_EPOCH)
    # An export may stretch its codes over all bits. Then none occurs with and without that bit.
    if len(pd.unique(triggers)) < len(pd.unique(status.round())):
        table.breaks += [(at, at) for at in (np.flatnonzero(np.diff(is_new) > 0) + 1) / rate]
    return triggers


def _add_annotations(table: Table, notes: Any, first_time: float) -> None:
    if len(notes):
        names = ["boundary" if name in _JOINS else name for name in notes.description]
        found = events.events_of(notes.onset - first_time, notes.duration, names)
        events.add_events(table, found, "annotations", events.BAD_IN_MNE)


def _signal(mne: Any, raw: Any, slow: Collection[int], is_edf: bool) -> Signal:
    """MNE resamples an EDF's slower channels, and would leave a seam after each piece of them."""

    @cache
    def whole(channel: int) -> np.ndarray:
        only = {"include": [raw.ch_names[channel]], "exclude_after_unique": True}
        (stored,) = mne.io.read_raw(raw.filenames[0], verbose="error", **only).get_data()
        if len(pd.unique(stored)) > MOST_NUMBERED_CLASSES:
            return raw.get_data([channel], verbose="error")[0]
        # Codes such as sleep stages are held, since resampling would make a wave of them.
        return stored[np.arange(raw.n_times) * len(stored) // raw.n_times]

    def read(channels: list[int], start: int, stop: int) -> np.ndarray:
        values = raw.get_data(channels, start, stop, verbose="error")
        for row in (row for row, channel in enumerate(channels) if channel in slow):
            values[row] = whole(channels[row])[start:stop]
        return values.T

    return Signal(raw.ch_names, read, may_have_holes=not is_edf)  # It stores whole numbers.


def _triggers(table: Table, line: str, levels: np.ndarray, prefix: str) -> pd.DataFrame:
    """An event at each step of a stim channel, up or down, to a level that is not its rest."""
    assert table.rate is not None
    levels = levels.round(2) + 0  # -0 + 0 is 0.
    if np.count_nonzero(np.diff(levels)) > len(levels) / 2:
        table.notes.append(f"{line} is analogue or noisy, and gives no events")
        levels = np.zeros(1)
    starts = np.flatnonzero(np.diff(levels, prepend=levels[0] + 1))
    codes, lengths = levels[starts], np.diff(starts, append=len(levels))
    usual = pd.Series(lengths).groupby(codes).sum().idxmax()
    others = lengths[codes != usual]
    is_pulsed = not len(others) or np.median(others) < _SECONDS_OF_A_PULSE * table.rate
    is_event = codes != (usual if is_pulsed and 2 * others.sum() < len(levels) else 0)
    # The bits of a code may switch a sample apart, which gives another code for that sample.
    is_held = np.pad(is_event & (lengths > 1), 1)
    durations = lengths / table.rate * is_event.all()
    is_event &= ~((lengths == 1) & (is_held[:-2] | is_held[2:]))
    classes = [f"{prefix}{code:.15g}" for code in codes]
    return events.events_of(starts / table.rate, durations, classes)[is_event]


def _of_epochs(epochs: Any, source: str, options: ReadOptions) -> Table:
    if not len(epochs):
        raise InputError(f"{source} has no epochs left. Reject fewer of them.")
    rate, length, span = float(epochs.info["sfreq"]), len(epochs.times), options.event_span
    times = epochs.times + 0.5 / rate  # To the nearest row, as for other events.
    first, last = (0, length) if span is None else times.searchsorted(span, side="right")
    if first == last:
        raise InputError(
            f"event_span is {list(span or ())}, and the epochs of {source} run from "
            f"{epochs.tmin:g} to {epochs.tmax:g} s. Choose a span within them, or [] for all."
        )
    about = pd.DataFrame() if epochs.metadata is None else epochs.metadata.reset_index(drop=True)
    taken = [*epochs.ch_names, events.EVENT]
    about = about.rename(columns=str).drop(columns=taken, errors="ignore")
    trials = np.arange(len(epochs))
    frame = pd.DataFrame({name: typed(own) for name, own in about.items()}, trials)
    frame = frame.take(trials.repeat(length)).reset_index(drop=True)
    read = end_to_end(partial(epochs.get_data, epochs.ch_names, verbose="error"), length)
    table = Table(source, frame, Signal(epochs.ch_names, read), rate, trial_length=length)
    table.roles |= dict.fromkeys(epochs.ch_names, "feature")
    table.roles |= dict.fromkeys(about, "other")
    if (np.diff(np.sort(epochs.events[:, 0])) > 1).any():  # Else MNE made the onsets up.
        table.trial_onsets = (epochs.events[:, 0] * rate // rate_of_events(epochs)).astype(int)
    names = {code: name for name, code in epochs.event_id.items()}
    classes, onsets = [names[code] for code in epochs.events[:, 2]], trials * length + first
    table.events = events.events_of(onsets / rate, (last - first) / rate, classes)
    table.events.attrs["origin"] = "the epochs' conditions"
    joined = _epochs_with_a_join(epochs, classes, rate)
    table.breaks += zip(joined * length / rate, (joined + 1) * length / rate, strict=True)
    return table


def _name_by_time_zero(table: Table, epochs: Any, notes: Any) -> None:
    """MNE names an EEGLAB epoch by all events in it, as in "left/response/right"."""
    assert table.events is not None
    rows = ((notes.onset + epochs.tmin) * table.rate).round().astype(int)
    trials, offsets = np.divmod(rows + 1, len(epochs.times))  # One may be rounded a row early.
    names = pd.Series(notes.description.tolist(), trials)[offsets <= 2]
    table.events.update({events.EVENT: names.groupby(level=0).agg("/".join)})


def _epochs_with_a_join(epochs: Any, classes: list[str], rate: float) -> np.ndarray:
    if str(epochs.filename).lower().endswith(".set"):  # MNE lists an epoch's events, without times.
        return np.flatnonzero([not _JOINS.isdisjoint(name.split("/")) for name in classes])
    notes = ((own["onset"], own["description"]) for own in epochs.annotations or ())
    joins = [at for at, name in notes if name in _JOINS or re.match(events.JOIN, name)]
    ends = epochs.events[:, :1] / rate_of_events(epochs) + epochs.times[[0, -1]] + 0.25 / rate
    return np.flatnonzero(np.diff(np.searchsorted(sorted(joins), ends)))
