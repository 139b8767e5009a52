"""Fitting the Trainer to whatever starts its processes: Lightning itself, torchrun or SLURM."""

import inspect
import os
import sys
import warnings
from typing import Any

from lightning import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_atlas import compat, distributed
from lightning_atlas.errors import InputError, warn
from lightning_atlas.limits import require_memory

_INHERITED_NAME = "LIGHTNING_ATLAS_RUN_NAME"
_ALL_DEVICES = ("auto", -1, "-1")
_BYTES_PER_PROCESS = 400e6  # Python with torch and Lightning.


def accelerator(given: Any) -> Any:
    """`auto` leaves out Apple's GPU for a run that needs DDP or float64, since it has neither."""
    needs_more = _asks_for_ddp(given) or str(given.precision).startswith("64")
    is_mac = given.accelerator == "auto" and MPSAccelerator.is_available()
    return "cpu" if is_mac and (needs_more or _cluster(given)) else given.accelerator


def trainer_options(given: Any) -> dict[str, Any]:
    """The Trainer arguments that replace those in `given`. Refuses a launch that would go wrong."""
    is_spawned = str(given.strategy).startswith(("ddp_spawn", "ddp_fork", "ddp_notebook"))
    if is_spawned or compat.trains_in_copies(given.strategy):
        raise InputError(
            "That trainer.strategy trains in copies of this process, and the run's summary would "
            "end with them. Use --trainer.strategy ddp."
        )
    cluster = _cluster(given)
    if not cluster and given.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= {*os.environ}:
        raise InputError(
            f"trainer.num_nodes is {given.num_nodes}, and nothing has started the other nodes. "
            "Use torchrun or srun, or set --trainer.num_nodes 1."
        )
    job = f"A run with trainer.devices={given.devices}"
    require_memory(_BYTES_PER_PROCESS * (_count(given.devices) or 1), job, "Lower it.")
    options = _cluster_options(cluster, given) if cluster else {}
    if options or _asks_for_ddp(given):
        # DDP warns about a one-channel first layer, whose two memory layouts are identical.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        if given.strategy == "ddp":
            options["strategy"] = _lean_ddp()
    if given.sync_batchnorm and (given.accelerator == "cpu" or not CUDAAccelerator.is_available()):
        options["sync_batchnorm"] = False
    return options


def shared_name(proposal: str, given: Any) -> str:
    """Give every process the run name that rank 0 proposes. Call it before making the Trainer."""
    if cluster := _cluster(given):
        return _meet(proposal, cluster, cluster.global_rank(), cluster.world_size())
    environment = LightningEnvironment()
    if environment.local_rank() > 0:  # Lightning runs the command again for each further device.
        return os.environ.get(_INHERITED_NAME, proposal)
    name = _meet(proposal, environment, environment.node_rank(), given.num_nodes)
    os.environ[_INHERITED_NAME] = name
    return name


def warn_of_batch_norm(trainer: Trainer, model: nn.Module) -> None:
    """Say so when each process normalises its own share of the batch. Call it as `fit` starts."""
    on_gpus = trainer.strategy.root_device.type == "cuda"
    layers = filter(compat.is_batch_norm, model.modules())
    is_shared = all(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    if trainer.world_size > 1 and trainer.is_global_zero and not is_shared:
        cure = "Add --config ddp.yaml." if on_gpus else "Use GPUs, or an encoder without BatchNorm."
        cause = "BatchNorm sees only each process's share of the batch"
        warn(model, f"{cause}, so the result depends on the number of processes. {cure}")


def _asks_for_ddp(given: Any) -> bool:
    is_ddp = isinstance(given.strategy, DDPStrategy) or str(given.strategy).startswith("ddp")
    return is_ddp or given.num_nodes > 1 or (_count(given.devices) or 1) > 1


def _count(devices: Any) -> int | None:
    """How many devices Lightning's `devices` names. None is all that there are."""
    if devices in _ALL_DEVICES:
        return None
    if isinstance(devices, str):
        return int(devices) if devices.isdigit() else len(devices.rstrip(",").split(","))
    return devices if isinstance(devices, int) else len(devices)


def _cluster(given: Any) -> ClusterEnvironment | None:
    """The environment of processes that torchrun or SLURM has started."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if not SLURMEnvironment.detect():
        return None
    if _asks_for_ddp(given) or given.devices in _ALL_DEVICES:
        return SLURMEnvironment()  # It refuses --ntasks without --ntasks-per-node.
    if (tasks := int(os.environ["SLURM_NTASKS"])) > 1 and "SLURM_STEP_ID" in os.environ:
        raise InputError(
            f"srun started {tasks} processes, and each would train alone. Add --config ddp.yaml, "
            "or use a job array for separate runs."
        )
    return None


def _cluster_options(cluster: ClusterEnvironment, given: Any) -> dict[str, Any]:
    processes = cluster.world_size()
    if isinstance(cluster, SLURMEnvironment):
        launcher, per_node = "SLURM", processes // int(os.environ.get("SLURM_NNODES", 1))
    else:
        launcher, per_node = "torchrun", int(os.environ["LOCAL_WORLD_SIZE"])
    if not per_node or processes % per_node:
        raise InputError(f"{launcher} must start equally many processes on every node.")
    num_nodes, devices = processes // per_node, _count(given.devices)
    if devices not in (None, 1, per_node) or given.num_nodes not in (1, num_nodes):
        raise InputError(
            f"{launcher} started {per_node} process(es) on each of {num_nodes} node(s), "
            f"but trainer.devices is {given.devices} and trainer.num_nodes is {given.num_nodes}. "
            "Start that many, or set --trainer.devices auto --trainer.num_nodes 1 to follow it."
        )
    if launcher == "SLURM" and processes > 1 and "SLURM_STEP_ID" not in os.environ:
        print(f"Waiting for {processes} tasks. Put srun before the command.", file=sys.stderr)
    if processes == 1 and devices == 1:
        return {}
    return {"devices": given.devices if devices == per_node else per_node, "num_nodes": num_nodes}


def _lean_ddp() -> DDPStrategy:
    """DDP that broadcasts buffers only at the start, and keeps no second copy of the gradients."""
    known = inspect.signature(DistributedDataParallel).parameters
    name = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    options: dict[str, Any] = {name: False}
    return DDPStrategy(gradient_as_bucket_view=True, **options)


def _meet(proposal: str, environment: ClusterEnvironment, index: int, count: int) -> str:
    if count == 1:
        return proposal
    os.environ["MASTER_ADDR"] = environment.main_address
    os.environ["MASTER_PORT"] = str(environment.main_port)
    return distributed.first_text_before_start(proposal, index, count)
