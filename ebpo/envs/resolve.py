"""Resolution of the `task` setting against a dataset."""

from dataclasses import dataclass

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.history import remove_history
from ebpo.envs.observations import adapt_observations
from ebpo.envs.tasks import Task, find_task
from ebpo.envs.terminals import convert_terminals_to_timeouts, has_only_mislabeled_timeouts
from ebpo.errors import UserError


@dataclass(frozen=True)
class TaskResolution:
    name: str | None  # the value of `task` that a run stores
    task: Task | None
    action_bounds: tuple[np.ndarray, np.ndarray] | None
    dataset: Dataset  # with corrected terminal flags, so its fingerprint may not be the source's
    notices: list[str]  # for the caller to log
    ending: str  # the value of `data.ending`, or the task's default for it


def load_task(name: str, observation_size: int, frame_count: int, newest_first: bool) -> Task:
    """Return the task `name`, adapted to the observation layout of a dataset or a policy."""
    return adapt_observations(find_task(name), observation_size, frame_count, newest_first)


def resolve_task(
    task_setting: str | None,
    dataset: Dataset,
    ending: str = "auto",
    *,
    required: bool = True,
    correct_terminals: bool = True,
) -> TaskResolution:
    """Resolve the values of `task` and `data.ending` for `dataset`.

    An unusable task raises UserError if it is `required` and named explicitly. Otherwise the
    result has a notice and no task.
    """
    name = (dataset.task if task_setting == "auto" else task_setting) or None
    observed = remove_history(dataset)  # a Controller adds the history to a task's observations
    observation_size, action_size = observed.observations.shape[1], dataset.actions.shape[1]
    task, bounds, notices = None, None, []
    if name:
        try:
            _check_padding(find_task(name), observed)
            task = load_task(name, observation_size, observed.frames, dataset.newest_first)
            action_space = task.check_sizes(observation_size, action_size, "the data's")
            bounds = action_space.low, action_space.high
        except UserError as error:
            if required and task_setting != "auto":
                raise
            notices.append(f"Continuing without the recorded task, which cannot be used: {error}")
            name, task = None, None
    if correct_terminals and (reason := _explain_invalid_terminals(dataset, task, ending)):
        notices.append(f"{dataset.terminals.sum():,} terminal flag(s) read as timeouts: {reason}.")
        dataset = convert_terminals_to_timeouts(dataset)
    ending = task.ending if task and ending == "auto" else ending
    return TaskResolution(name, task, bounds, dataset, notices, ending)


def _check_padding(task: Task, dataset: Dataset) -> None:
    frames = dataset.observations.reshape(len(dataset), dataset.frames, -1)
    if frames.shape[-1] != task.padded_size:
        return
    size = task.get_spaces()[0].shape[0]
    if frames[..., size:].any():
        raise UserError(
            f"task {task.name} zero-pads its {size} observation features to {task.padded_size}, "
            f"but the dataset has nonzero values from column {size} on; "
            "set task to the Gymnasium environment that recorded it"
        )


def _explain_invalid_terminals(dataset: Dataset, task: Task | None, ending: str) -> str | None:
    if task and not task.can_terminate and dataset.terminals.any():
        return f"task {task.name} never terminates"
    expects_terminations = (task and task.terminated) or ending != "auto"
    if not expects_terminations and has_only_mislabeled_timeouts(dataset):
        return (
            "they occur only at the time limit that truncates the other episodes; "
            "if they are real terminations, set data.ending"
        )
    return None
