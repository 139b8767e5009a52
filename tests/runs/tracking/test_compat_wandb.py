"""Canaries for the private modules of W&B that `compat.py` imports."""

import wandb

from lightning_atlas import compat


def test_wandb_setup_singleton():
    assert compat.wandb_settings().base_url == wandb.Settings().base_url


def test_wandb_authenticate_session(monkeypatch):
    assert compat.wandb_credentials() is None
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    assert compat.wandb_credentials() is not None
