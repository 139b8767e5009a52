import pytest

from lightning_atlas.data.recordings import spill
from lightning_atlas.data.recordings.formats import signals, text


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch, tmp_path_factory):
    """Small files take the route of large ones: read in many pieces, and kept on disk."""
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    monkeypatch.setattr(spill, "data_folder", lambda _: tmp_path_factory.getbasetemp())
    for module in (signals, text):
        monkeypatch.setattr(module, "VALUES_AT_ONCE", 1000)
