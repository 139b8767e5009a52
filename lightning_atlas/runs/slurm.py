"""A SLURM job that is requeued runs its command again, and must find its own run and no other.

Lightning would save into the folder that all runs share, and load whatever it finds there.
"""

import json
import os
import subprocess
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment

from lightning_atlas.storage import open_text


def name_suffix(command: object) -> str:
    """Ends the name of a run's folder under SLURM. One job may run several commands."""
    job = os.environ.get("SLURM_JOB_ID")
    digest = sha256(json.dumps(command, default=str).encode()).hexdigest()[:8]
    return f"-job{job}-{digest}" if job else ""


def earlier_run(root: Path, name: str | None, suffix: str, settings: dict[str, Any]) -> Path | None:
    """The folder of this command's run from before the job was requeued, if there is one."""
    if not suffix or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    if name is None:
        return max(root.glob(f"*{suffix}"), default=None)  # Names sort by their time.
    with suppress(OSError, yaml.YAMLError), open_text(root / name / "config.yaml") as config:
        return root / name if yaml.safe_load(config) == settings else None
    return None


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
