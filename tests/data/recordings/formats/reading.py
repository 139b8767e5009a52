from itertools import pairwise

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.reading import read_recordings


def read_all(raw, labels=None, trained=None, **options):
    """Each file's content, with its `signal` as `[channels, time]`."""
    found = read_recordings(raw, ReadOptions(**options), labels, trained).facts["files"]
    for content in found:
        content.signal = np.hstack([piece() for piece in content.pieces])
        content.units = pd.DataFrame(content.units)
        content.file, content.owners = content.units.file[0], pd.DataFrame([*content.units.owners])
    return found


def read(raw, **options):
    (content,) = read_all(raw, **options)
    return content


def trials(content):
    """The signal of each unit."""
    return np.split(content.signal, content.units.length.cumsum()[:-1], axis=1)


def lengths(content):
    return content.units.length.tolist()


def stretches(content, name="event"):
    """Each run of labelled rows as (class, start, stop), by the rows' places in the file."""
    codes, classes = pd.factorize(content.labels[name])
    rows = content.positions
    edges = [0, *np.flatnonzero((np.diff(codes) != 0) | (np.diff(rows) != 1)) + 1, len(codes)]
    runs = [(a, b) for a, b in pairwise(edges) if codes[a] >= 0]
    return [(classes[codes[a]], rows[a], rows[b - 1] + 1) for a, b in runs]
