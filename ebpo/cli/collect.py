"""Generate a dataset in a simulator."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ebpo.errors import UserError
from ebpo.outputs import check_output

if TYPE_CHECKING:
    from ebpo.envs.tasks import Task

DEFAULT_ROW_COUNT = 100_000  # with --policy


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="a generated dataset (hopper-medium), or a task with --policy"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="a new HDF5 file to write")
    parser.add_argument(
        "--rows", help=f"default: the dataset's size, or {DEFAULT_ROW_COUNT:,} with --policy"
    )
    parser.add_argument("--seed", help="default: 0")
    parser.add_argument("--policy", metavar="random|RUN", help="uniform actions, or a run's policy")
    parser.add_argument(
        "--epsilon", type=float, default=0.0, help="probability of a uniform action, with --policy"
    )


def run(arguments: Namespace) -> None:
    _check_arguments(arguments)
    from ebpo.envs.collect import CollectionPhase, collect_dataset, save_dataset
    from ebpo.envs.generated import load_generated, parse_options
    from ebpo.envs.tasks import find_task

    values = {"rows": arguments.rows, "seed": arguments.seed}
    overrides = [f"{key}={value}" for key, value in values.items() if value is not None]
    if arguments.policy:
        task, options = find_task(arguments.name), parse_options(overrides, DEFAULT_ROW_COUNT)
        policy = None if arguments.policy == "random" else _load_policy(arguments.policy, task)
        phase = CollectionPhase(policy, options.rows, arguments.epsilon)
        # Worker processes would not have the tasks and algorithms that plugins registered.
        dataset = collect_dataset(task, [phase], options.seed, job_count=1)
    else:
        dataset = load_generated(",".join([arguments.name.removeprefix("generated:"), *overrides]))
        task = find_task(str(dataset.task))
    episode_count = int(dataset.ends.sum())
    mean_return = float(dataset.rewards.sum(dtype=float)) / episode_count
    summary = {"task": task.name, "rows": len(dataset), "episodes": episode_count}
    summary["return"] = mean_return
    if task.reference:
        summary["score"] = task.score(mean_return)
    if arguments.out:
        save_dataset(dataset, check_output(arguments.out, ".hdf5"))  # the path may exist by now
        summary["path"] = str(arguments.out)
    print(json.dumps(summary))


def _check_arguments(arguments: Namespace) -> None:
    if not 0 <= arguments.epsilon <= 1:
        raise UserError(f"--epsilon must be from 0 to 1, got {arguments.epsilon}")
    if arguments.epsilon and not arguments.policy:
        raise UserError(f"--epsilon {arguments.epsilon} needs --policy")
    if arguments.out is not None:
        check_output(arguments.out, ".hdf5")
    elif arguments.policy:
        raise UserError("--policy needs --out FILE.hdf5: only generated datasets are cached")


def _load_policy(run_directory: str, task: "Task") -> Callable:
    from ebpo.runs.run import load_run

    trained_run = load_run(run_directory)
    task.check_sizes(trained_run.spec.observation_size, trained_run.spec.action_size, "the run's")
    policy = trained_run.policy
    return lambda observation, rng: policy(observation)
