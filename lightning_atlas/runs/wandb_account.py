"""Whether W&B can be used, decided from this machine alone: no prompt, and no request."""

from importlib.util import find_spec

from lightning_atlas import compat
from lightning_atlas.errors import InputError


def require_installed(*modules: str) -> None:
    if missing := [name.replace("_", "-") for name in modules if find_spec(name) is None]:
        raise InputError(
            f"This needs the wandb extra, and {missing[0]} is not installed. "
            "Run: pip install wandb wandb-workspaces"
        )


def is_switched_off() -> bool:
    """Whether `WANDB_MODE`, `wandb offline` or `wandb disabled` keeps W&B from its server."""
    return compat.wandb_settings().mode in ("offline", "dryrun", "disabled")


def is_logged_in() -> bool:
    """Whether W&B finds a well-formed key. `wandb.login` would prompt, or ask the server."""
    return compat.wandb_credentials() is not None
