from itertools import pairwise

import numpy as np

from lightning_atlas.data.recordings.columns import assign_roles
from lightning_atlas.data.recordings.files import read_recordings
from lightning_atlas.data.recordings.formats.options import ReadOptions


def read(path, **options):
    return list(read_recordings(path, ReadOptions(**options)).values())


def features(table):
    return assign_roles(table, (), None, None).features


def signal(table):
    """`[channels, time]` of the features."""
    return np.stack([table.numbers(name) for name in features(table)])


def stretches(table, name="event"):
    """Each run of labelled rows as (class, start, stop)."""
    codes = table.columns[name]
    edges = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]
    runs = pairwise(edges)
    return [(table.classes[name][codes[a]], a, b) for a, b in runs if codes[a] >= 0]
