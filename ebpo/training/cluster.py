"""Reads this process's rank and rendezvous address from torchrun or srun."""

import os

import psutil
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from ebpo.distributed import DistributedContext
from ebpo.errors import UserError


def detect_launcher() -> DistributedContext | None:
    """Return the DistributedContext, if a launcher has started several processes."""
    if TorchElasticEnvironment.detect():
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        rank, world_size, local_rank, local_size = (int(os.environ[name]) for name in names)
    elif "SLURM_STEP_NUM_TASKS" in os.environ and not _is_interactive_step():
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES"
        rank, world_size, local_rank, node_count = (int(os.environ[name]) for name in names)
        local_size = world_size // node_count
    else:
        return None
    if world_size % local_size or rank % local_size != local_rank:
        raise UserError(
            "every node must run the same number of processes with contiguous ranks, got "
            f"{world_size=}, {local_size=}, {rank=}, {local_rank=}"
        )
    return DistributedContext(rank, world_size, local_rank, local_size) if world_size > 1 else None


def get_rendezvous_url() -> str:
    if TorchElasticEnvironment.detect():
        return "env://"
    # SLURMEnvironment rejects `srun --ntasks`, and gives all steps of a job the same port.
    host = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    job_id, step_id = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    port = 15000 + (101 * job_id + step_id) % 10000
    return f"tcp://{os.environ.get('MASTER_ADDR', host)}:{os.environ.get('MASTER_PORT', port)}"


def _is_interactive_step() -> bool:
    """Return whether this process is in the shell of `srun --pty`, whose other tasks never join."""
    try:
        return psutil.Process(int(os.environ["SLURM_TASK_PID"])).terminal() is not None
    except (KeyError, psutil.Error):
        # Fall back to Lightning's check of SLURM_JOB_NAME, which srun steps inherit from salloc.
        return not SLURMEnvironment.detect()
