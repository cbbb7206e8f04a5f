"""Runs d3rlpy for `benchmark.py speed` and `measure.py d3rlpy`.

d3rlpy pins an older Gymnasium, so it needs its own environment:

    pip install torch==2.16.0 d3rlpy==2.8.1

`start_peer_process` runs this file under that environment's Python, where it reads one JSON job
per line and writes one JSON result per line. d3rlpy is imported inside functions, so that
ebpo's environment can import this file too.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
import torch

WARMUP_UPDATES = 10
D3RLPY_NAMES = {"td3_bc": "TD3PlusBC", "rebrac": "ReBRAC"}
D3RLPY_ARRAY_NAMES = "observations", "actions", "rewards", "terminals", "timeouts"


@contextmanager
def start_peer_process(python):
    """Yield `run_job(function_name, **job)`, which calls a function below under `python`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, __file__], **pipes) as process:

        def read_result():
            if not (line := process.stdout.readline()):
                sys.exit(f"the peer process under {python} exited with status {process.wait()}")
            return json.loads(line)

        def run_job(function_name, **job):
            print(json.dumps([function_name, job]), file=process.stdin, flush=True)
            return read_result()

        read_result()  # waits for the imports, which would disturb ebpo's timings
        yield run_job


@cache
def load_d3rlpy_dataset(path):
    import d3rlpy

    arrays = np.load(path)
    return d3rlpy.dataset.MDPDataset(*(arrays[name] for name in D3RLPY_ARRAY_NAMES))


def build_d3rlpy_algorithm(job, **settings):
    """Match ebpo's networks. `job["lr"]`, if present, replaces every learning rate."""
    import d3rlpy

    name = job["name"]
    config_class = getattr(d3rlpy.algos, f"{D3RLPY_NAMES.get(name, name.upper())}Config")
    for key in (field.name for field in fields(config_class)):
        if key.endswith("learning_rate") and "lr" in job:
            settings[key] = job["lr"]
        elif key.endswith("encoder_factory"):
            norm = name == "rebrac" and key.startswith("critic")
            settings[key] = d3rlpy.models.VectorEncoderFactory(job["hidden"], use_layer_norm=norm)
    return config_class(batch_size=job["batch_size"], **settings | job["options"]).create()


def fit_d3rlpy(algorithm, dataset, updates):
    import d3rlpy

    adapter = d3rlpy.logging.NoopAdapterFactory()
    algorithm.fit(dataset, updates, updates, logger_adapter=adapter, show_progress=False)


def train_d3rlpy(job):
    """Save the trained policy as TorchScript, and return its path."""
    import d3rlpy

    d3rlpy.seed(job["seed"])
    settings = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if key := {"bc": "optim_factory", "iql": "actor_optim_factory"}.get(job["name"]):
        scheduler = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=job["updates"])
        settings[key] = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=scheduler)
    algorithm = build_d3rlpy_algorithm(job, **settings)
    fit_d3rlpy(algorithm, load_d3rlpy_dataset(job["dataset_path"]), job["updates"])
    policy_path = str(Path(job["dataset_path"]).with_name("policy.pt"))
    algorithm.save_policy(policy_path)
    return policy_path


def measure_update_rate(train, updates):
    train(WARMUP_UPDATES)
    start = time.perf_counter()
    train(updates)
    return updates / (time.perf_counter() - start)


def time_d3rlpy(job):
    algorithm, dataset = build_d3rlpy_algorithm(job), load_d3rlpy_dataset(job["dataset_path"])
    return measure_update_rate(lambda count: fit_d3rlpy(algorithm, dataset, count), job["updates"])


def main():
    # d3rlpy logs to stdout until the interpreter exits, so it is never restored.
    result_stream, sys.stdout = sys.stdout, Path(os.devnull).open("w")  # noqa: SIM115
    import d3rlpy  # noqa: F401

    functions = {f.__name__: f for f in (train_d3rlpy, time_d3rlpy)}
    print(json.dumps("ready"), file=result_stream, flush=True)
    for function_name, job in map(json.loads, sys.stdin):
        torch.set_num_threads(job.get("threads", torch.get_num_threads()))
        print(json.dumps(functions[function_name](job)), file=result_stream, flush=True)


if __name__ == "__main__":
    main()
