"""The dataset and the decision problem on which the runs passed to `select` must agree."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ebpo.data.dataset import Dataset
from ebpo.data.history import apply_layout
from ebpo.envs.tasks import Task, find_task
from ebpo.envs.terminals import convert_terminals_to_timeouts
from ebpo.errors import UserError
from ebpo.runs.dataset import find_dataset
from ebpo.runs.directory import RunDirectory
from ebpo.runs.run import Run

log = logging.getLogger(__name__)

TIMEOUT = "timeout"  # the ending of a run that read its dataset's terminal flags as timeouts


@dataclass(frozen=True)
class Problem:
    dataset: Dataset  # without the history that a run adds
    task: Task | None  # None unless it has a termination function
    discount: float
    ending: str  # "failure" or "natural"


def resolve_problem(
    runs: Mapping[str, Run], data: Any, task: str | None, discount: float | None, ending: str | None
) -> Problem:
    """Replace each argument that is None by the runs' value, or raise UserError if they disagree.

    Tasks are compared by their effect on a return: the termination function and the discount.
    """
    dataset = _load_dataset(list(runs.values()), data)
    names = {name: task or run.config.task for name, run in runs.items()}
    known = {task: find_task(task)} if task else _find_tasks(set(filter(None, names.values())))
    tasks = {name: known.get(task_name or "") for name, task_name in names.items()}
    labels = {name: f"task={task_name or 'null'}" for name, task_name in names.items()}
    functions = {name: value.terminated if value else None for name, value in tasks.items()}
    termination_fn = _require_equal(functions, labels, "the termination function", "task")
    if discount is None:
        discounts = {name: value.discount if value else 1.0 for name, value in tasks.items()}
        labels = {name: f"{labels[name]} (discount {discounts[name]:g})" for name in runs}
        discount = _require_equal(discounts, labels, "the discount", "discount")
    has_terminals = bool(dataset.terminals.any())
    if ending is None and (has_terminals or termination_fn):
        endings = {name: _get_ending(run, has_terminals) for name, run in runs.items()}
        labels = {
            name: "terminal flags read as timeouts" if value == TIMEOUT else f"data.ending={value}"
            for name, value in endings.items()
        }
        ending = _require_equal(endings, labels, "what a termination means", "ending")
    if ending == TIMEOUT:
        dataset = convert_terminals_to_timeouts(dataset)
    shared_task = next(iter(tasks.values())) if termination_fn else None
    return Problem(dataset, shared_task, discount, "natural" if ending == "natural" else "failure")


def _load_dataset(runs: Sequence[Run], source: Any) -> Dataset:
    """Load the runs' common dataset once, without the history that they add."""
    first = runs[0]
    sources = dict.fromkeys(filter(None, (run.config.data.source for run in runs)))
    sources.pop(str(first.config.data.source), None)  # `find_dataset` tries it last
    try:
        dataset = find_dataset(first, list(sources) if source is None else [source], stack=False)
    except UserError as error:
        message = f"cannot find the dataset of {first.path}: {error}; pass it with --data"
        raise UserError(message) from error
    compute_fingerprint = cache(lambda n: apply_layout(dataset, n, False).compute_fingerprint())
    for run in runs:
        frames = dataset.frames if run.spec.past_actions else run.spec.frames
        if RunDirectory(run.path).read_metadata()["dataset"] != compute_fingerprint(frames):
            raise UserError(f"{run.path} and {first.path} were trained on different datasets")
    return dataset


def _find_tasks(names: set[str]) -> dict[str, Task]:
    tasks = {}
    for name in sorted(names):
        try:
            tasks[name] = find_task(name)
        except UserError as error:
            log.warning("Ignoring the task's termination function and discount: %s", error)
    return tasks


def _get_ending(run: Run, has_terminals: bool) -> str:
    if run.spec.can_terminate:
        return "failure" if run.spec.ends_in_failure else "natural"
    if has_terminals:
        return TIMEOUT
    return "natural" if run.config.data.ending == "natural" else "failure"


def _require_equal[T](
    values: Mapping[str, T], labels: Mapping[str, str], subject: str, option: str
) -> T:
    first, *others = values
    for other in others:
        if values[other] != values[first]:
            raise UserError(
                f"the runs disagree on {subject}, so their returns are not comparable: {first} "
                f"has {labels[first]} and {other} has {labels[other]}; "
                f"set --{option} (in Python, {option}=) to use one value for all of them"
            )
    return values[first]
