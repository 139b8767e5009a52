import pytest

from lightning_atlas.data.recordings.formats import table


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    """Small files take the route of large ones, and are read in many pieces."""
    monkeypatch.setattr(table, "VALUES_AT_ONCE", 1000)
