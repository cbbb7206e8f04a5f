"""Starts one process per device, unless torchrun or srun has, and creates the process group.

Lightning's launchers re-execute the user's script or need a fork-safe process, so neither works in
a notebook that has used CUDA. Here the workers receive the pickled job instead.
"""

import atexit
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import torch
from torch import distributed

from ebpo.distributed import DistributedContext
from ebpo.errors import UserError
from ebpo.processes import isolate_child_imports
from ebpo.runs.run import Run
from ebpo.training.allocation import check_network_sizes, wrap_allocation_errors
from ebpo.training.cluster import detect_launcher, get_rendezvous_url
from ebpo.training.runner import execute_runs
from ebpo.training.stages import Job


@isolate_child_imports()
@wrap_allocation_errors()
def launch_jobs(jobs: list[Job]) -> list[Run]:
    job, train = jobs[0], jobs[0].config.train
    gpu_count = torch.cuda.device_count()
    use_gpu = train.accelerator in ("gpu", "cuda") or (
        train.accelerator == "auto" and gpu_count > 0
    )
    external = detect_launcher()
    context = external or DistributedContext(0, train.devices, 0, train.devices)
    context = replace(context, device_type="cuda" if use_gpu else "cpu")
    if train.devices not in (1, context.local_world_size):
        raise UserError(
            f"train.devices={train.devices}, but the launcher started {context.local_world_size} "
            "process(es) on each node; start one for each device"
        )
    if use_gpu and gpu_count < context.local_world_size:
        raise UserError(
            f"{context.local_world_size} GPU(s) are needed and {gpu_count} found; "
            "lower train.devices, or set train.accelerator=cpu"
        )
    if len(jobs) > 1 and context.world_size > 1:
        raise UserError("a population trains on one device; for several devices, use a sweep")
    for stage in (s for member in jobs for s in job.algorithm.get_all_stages(member.config)):
        check_network_sizes(stage.config, stage.module_class.section)
        if stage.config.batch_size < context.world_size:
            raise UserError(
                f"{stage.module_class.section}.batch_size must be >= the number of devices "
                f"({context.world_size}), got {stage.config.batch_size}"
            )
    if external is None and context.world_size > 1:
        with _spawn_workers(job, context):
            return execute_runs(jobs, context)
    if external and not distributed.is_initialized():
        # The group outlives this run: a second group would read stale addresses from the
        # launcher's store, and hang.
        _init_process_group(context, init_method=get_rendezvous_url())
        atexit.register(distributed.destroy_process_group)
    return execute_runs(jobs, context)


def _init_process_group(context: DistributedContext, **rendezvous: Any) -> None:
    if context.device_type == "cuda":
        torch.cuda.set_device(context.device)
    backend = "nccl" if context.device_type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, world_size=context.world_size, rank=context.rank, **rendezvous
    )


@contextmanager
def _spawn_workers(job: Job, context: DistributedContext) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        store_path, ranks = f"{directory}/store", range(1, context.world_size)
        store = distributed.FileStore(store_path, context.world_size)
        workers = []
        for _ in ranks:
            # In their own session, workers do not receive Ctrl-C; rank 0 forwards it.
            command = [sys.executable, "-m", __name__]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(worker.wait)
            stack.callback(worker.kill)  # safe, since workers write no files
            workers.append(worker)
        for rank, worker in zip(ranks, workers, strict=True):
            assert worker.stdin is not None
            cloudpickle.dump(sys.path, worker.stdin)
            worker_context = replace(context, rank=rank, local_rank=rank)
            cloudpickle.dump((job, worker_context, store_path), worker.stdin)
            worker.stdin.flush()
        while not store.check([f"ready {rank}" for rank in ranks]):
            if any(worker.poll() is not None for worker in workers):
                raise UserError("the process for another device failed to start")
            time.sleep(0.05)
        _init_process_group(context, store=store)
        stack.callback(distributed.destroy_process_group)
        try:
            yield
        except (RuntimeError, UserError) as error:
            time.sleep(0.5)  # a dying process closes its sockets before it exits
            statuses = [worker.poll() for worker in workers]
            for worker in workers:  # the group cannot close while they wait for this rank
                worker.kill()
            if status := next(filter(None, statuses), None):
                raise UserError(
                    f"the process for another device ended with status {status}; "
                    "the same command resumes the run"
                ) from error
            raise


def _run_worker() -> None:
    """Train as a rank above 0. The worker exits when rank 0 closes its standard input."""
    sys.path[:] = cloudpickle.load(sys.stdin.buffer)
    job, context, store_path = cloudpickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    logging.getLogger("ebpo").setLevel(logging.ERROR)
    store = distributed.FileStore(store_path, context.world_size)
    store.set(f"ready {context.rank}", "")
    _init_process_group(context, store=store)
    with suppress(UserError):  # rank 0 reports it
        execute_runs([job], context)
    distributed.destroy_process_group()


if __name__ == "__main__":
    _run_worker()
