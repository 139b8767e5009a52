"""Whether W&B can be used, decided from this machine alone: no prompt, and no request."""

from lightning_atlas import compat


def is_switched_off() -> bool:
    """Whether `WANDB_MODE`, `wandb offline` or `wandb disabled` keeps W&B from its server."""
    return compat.wandb_settings().mode in ("offline", "dryrun", "disabled")


def is_logged_in() -> bool:
    """Whether W&B finds a well-formed key. `wandb.login` would prompt, or ask the server."""
    return compat.wandb_credentials() is not None
