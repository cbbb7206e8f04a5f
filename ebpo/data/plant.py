"""Identifies the plant behind a log: the roles of its columns, its history and settling time."""

from dataclasses import replace

from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Bounds, Dataset
from ebpo.data.history import remove_history, stack_history
from ebpo.data.identification import choose_history
from ebpo.data.limits import describe_binary_actions, resolve_limits
from ebpo.data.roles import declare_roles, detect_roles
from ebpo.data.step_response import estimate_settling_time, estimate_step_responses
from ebpo.errors import UserError


def identify_plant(
    data: Dataset, config: DataConfig, task_bounds: Bounds | None = None
) -> tuple[Dataset, list[str]]:
    """Return `data` with its history and a complete Process, and notices for the user.

    Arrays are taken to be Markov states, and are returned unchanged unless `config` describes them.
    """
    data = declare_roles(data, config.columns)
    has_limits = config.action_bounds or config.rate_limits or config.constraints
    if not (data.process or data.past_actions or has_limits):
        return data, []
    if data.frames > 1 and not data.past_actions:
        if has_limits or (data.process and data.process.exogenous):
            raise UserError(
                "set points, disturbances and limits need one frame per row, but the observations "
                f"are stacks of {data.frames} frames; keep only the newest, and set data.history"
            )
        return replace(data, process=None), []

    process = resolve_limits(data, config, task_bounds)
    notices: list[str] = []
    is_table = bool(data.process and data.observation_names)
    if is_table:
        process, notices = detect_roles(remove_history(data), process)
    notices += describe_binary_actions(data, process)
    data, frames = replace(data, process=process), data.frames
    if config.history == "auto" and not data.past_actions and (is_table or process.exogenous):
        frames = max(choose_history(data), 1 + (process.uses_previous_row and not data.ends.all()))
    if (frames > 1 or any(process.rate_limits)) and not data.past_actions:
        data = stack_history(data, frames)
    if frames == 1 and process.uses_previous_row:
        if replace(process, reward=None).uses_previous_row:
            raise UserError("data.constraints uses prev(), which needs data.history >= 2")
        process = replace(process, reward=None)  # it is learned instead
    if ((is_table and frames > 1) or process.exogenous) and not data.ends.all():
        responses = estimate_step_responses(data, frames)
        settling_time = estimate_settling_time(responses)
        process = replace(process, settling_time=settling_time, row_count=len(data))
    return replace(data, process=process), notices
