"""Files, arrays and data frames as unbroken stretches of signal, with their labels."""

from lightning_atlas.data.recordings.formats.columns import Channels
from lightning_atlas.data.recordings.formats.content import FileContent
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.reading import Recordings, read_recordings

__all__ = ["Channels", "FileContent", "ReadOptions", "Recordings", "read_recordings"]
