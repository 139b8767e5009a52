"""A SLURM job that is requeued runs its command again, and must find its own run and no other.

Lightning would save into the folder that all runs share, and load whatever it finds there.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment

from lightning_atlas.runs.folder import has_settings
from lightning_atlas.runs.observed import digest


def name_suffix(command: object) -> str:
    """Ends the name of a run's folder under SLURM. One job may run several commands."""
    job = os.environ.get("SLURM_JOB_ID")
    return f"-job{job}-{digest(command)}" if job else ""


def earlier_run(root: Path, name: str | None, suffix: str, settings: dict[str, Any]) -> Path | None:
    """The folder of this command's run from before the job was requeued, if there is one."""
    if not suffix or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    if name is None:
        return max(root.glob(f"*{suffix}"), default=None)  # Names sort by their time.
    return root / name if has_settings(root / name, settings) else None


def requeue_signal(plugins: list[Any]) -> int | None:
    """The signal on which Lightning would requeue the job, given the Trainer's plugins."""
    environment = next((p for p in plugins if isinstance(p, ClusterEnvironment)), None)
    if environment is None and SLURMEnvironment.detect():
        environment = SLURMEnvironment()
    is_wanted = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
    return environment.requeue_signal if is_wanted else None  # type: ignore[union-attr]


def requeue() -> str:
    """Ask SLURM to run this job again, and say how that went."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # Its plain id can stand for the whole array.
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"SLURM job {job} could not be requeued: {error}"
    return f"SLURM job {job} is requeued, and will go on with this run."
