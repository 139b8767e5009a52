import pytest

from lightning_atlas.estimators import basis, models


@pytest.fixture
def small_solver(monkeypatch):
    """For tests of behaviour on a few rows. test_spectrum.py checks the numbers without it."""
    monkeypatch.setattr(basis, "_RIDGES", (1e-4,))
    monkeypatch.setattr(basis, "_ROWS_AT_ONCE", 64)
    monkeypatch.setattr(basis, "_MAX_FEATURES", 16)
    monkeypatch.setattr(models, "_WIDTH", 16)
