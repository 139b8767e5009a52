import re
import sys
from urllib.parse import urlsplit

import pytest
import wandb
from lightning_utilities.core.imports import RequirementCache

from lightning_atlas.cli import main
from lightning_atlas.runs import wandb_account

MADE_UP_KEY = "0" * 40


def test_a_new_user_is_not_logged_in():
    assert not wandb_account.is_logged_in()


@pytest.mark.parametrize(("key", "expected"), [(MADE_UP_KEY, True), ("not a key", False)])
def test_a_key_in_the_environment(key, expected, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key)
    assert wandb_account.is_logged_in() is expected


@pytest.mark.parametrize("is_for_wandb", [True, False])
def test_a_key_in_netrc(is_for_wandb, tmp_path):
    host = urlsplit(wandb.Settings().base_url).netloc if is_for_wandb else "other.invalid"
    (tmp_path / "NETRC").write_text(f"machine {host}\n  login user\n  password {MADE_UP_KEY}\n")
    assert wandb_account.is_logged_in() is is_for_wandb


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("dashboard --dry-run", "pip install.*wandb"),
        ("fit --config regions_spectral.yaml --config wandb.yaml", "pip install.*wandb"),
        (
            "fit --config regions_spectral.yaml --trainer.logger TensorBoardLogger "
            "--trainer.logger.save_dir .",
            "pip install.*tensorboard",
        ),
    ],
)
def test_a_missing_package_is_named_before_any_work(command, cure, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    for module, name in [
        ("pytorch.loggers.wandb", "wandb"),
        ("fabric.loggers.tensorboard", "tensorboard"),
    ]:
        missing = RequirementCache(f"{name}>=999")
        monkeypatch.setattr(f"lightning.{module}._{name.upper()}_AVAILABLE", missing)
    assert main(command.split()) == 2
    assert re.search(cure, capsys.readouterr().err)
    assert not (tmp_path / "runs").exists()
