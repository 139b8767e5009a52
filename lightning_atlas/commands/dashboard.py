"""`lightning-atlas dashboard`: save a ready workspace to the user's W&B project."""

import argparse
import os
import sys

from lightning_atlas.errors import AtlasError, InputError, optional_import
from lightning_atlas.runs import wandb_account


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments[1:])
    wandb = optional_import("wandb", "wandb", "The dashboard")
    optional_import("wandb_workspaces", "wandb", "The dashboard")
    from lightning_atlas.reporting.dashboard import build_workspace, outline

    try:
        workspace = build_workspace(options.entity or "YOU", options.project, options.name)
    except ValueError as error:
        raise InputError(f"W&B refuses the name {options.name!r}. Leave out emoji.") from error
    if options.dry_run:
        sys.stdout.write(f"{outline(workspace)}\n")  # One write, so that `| head` breaks no pipe.
        return
    if wandb_account.is_switched_off():
        raise InputError(
            "W&B is set to offline, so the workspace cannot be saved. Unset WANDB_MODE and run "
            "`wandb online`, or add --dry-run to print it."
        )
    if not wandb_account.is_logged_in():
        raise InputError(
            "You are not logged in to W&B. Run `wandb login`, or add --dry-run to print the "
            "workspace."
        )
    try:
        workspace.entity = options.entity or wandb.Api().default_entity or ""
        workspace.save()  # It prints the address.
    except Exception as error:  # The client's errors have no common base.
        raise AtlasError(
            f"W&B did not save the workspace: {error}\nCheck --entity and --project. A project "
            "exists once a run has been logged or synced to it."
        ) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-atlas dashboard",
        description="Save a W&B workspace with panels for training, probes against their "
        "controls, the atlas and the spectrum. Your other workspaces stay as they are.",
    )
    parser.add_argument(
        "--project",
        default=os.environ.get("WANDB_PROJECT") or "lightning-atlas",
        help="The project of your runs. Default: WANDB_PROJECT, or lightning-atlas.",
    )
    parser.add_argument(
        "--entity",
        default=os.environ.get("WANDB_ENTITY"),
        help="The user or team that owns it. Default: WANDB_ENTITY, or your account's default.",
    )
    parser.add_argument("--name", default="lightning-atlas", help="The workspace's name.")
    parser.add_argument(
        "--dry-run", action="store_true", help="Print the workspace, and contact no server."
    )
    return parser
