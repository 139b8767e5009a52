import json

import pytest
from wandb_workspaces.workspaces import Workspace

from lightning_atlas.cli import main
from lightning_atlas.runs import wandb_account


@pytest.fixture(autouse=True)
def saved(monkeypatch):
    """What would have been saved. The real `save` needs the service."""
    workspaces = []
    monkeypatch.setattr(Workspace, "save", lambda self: workspaces.append(self))
    return workspaces


def pretend(monkeypatch, logged_in):
    monkeypatch.setattr(wandb_account, "is_switched_off", lambda: False)
    monkeypatch.setattr(wandb_account, "is_logged_in", lambda: logged_in)


def test_a_dry_run_prints_what_a_real_one_saves(saved, monkeypatch, capsys):
    command = ["dashboard", "--entity", "team", "--project", "atari"]
    assert main([*command, "--dry-run"]) == 0
    assert not saved
    printed = capsys.readouterr().out.splitlines()
    assert {"Training", "Probes against their controls", "Atlas", "Spectrum"} <= set(printed)

    pretend(monkeypatch, logged_in=True)
    assert main(command) == 0
    (view,) = (workspace._to_model() for workspace in saved)
    assert (view.entity, view.project) == ("team", "atari")
    sent = view.spec.model_dump_json(by_alias=True, exclude_none=True)
    keys = [line.strip() for line in printed if line.startswith("    ")]
    assert "test/untrained/probe/f1" in keys
    assert [key for key in keys if json.dumps(key) not in sent] == []


def test_saving_is_refused_offline_and_without_a_login(saved, monkeypatch, capsys):
    assert main(["dashboard", "--entity", "team"]) == 2
    assert "WANDB_MODE" in capsys.readouterr().err
    pretend(monkeypatch, logged_in=False)
    assert main(["dashboard", "--entity", "team"]) == 2
    assert "wandb login" in capsys.readouterr().err
    assert not saved


def test_a_refusal_from_the_server_is_explained(monkeypatch, capsys):
    def refuse(self):
        raise ValueError("project not found")

    pretend(monkeypatch, logged_in=True)
    monkeypatch.setattr(Workspace, "save", refuse)
    assert main(["dashboard", "--entity", "team"]) == 1
    assert "project not found\nCheck --entity and --project" in capsys.readouterr().err


def test_a_name_that_wandb_refuses(capsys):
    assert main(["dashboard", "--dry-run", "--name", "\N{ROCKET}"]) == 2
    assert "emoji" in capsys.readouterr().err
