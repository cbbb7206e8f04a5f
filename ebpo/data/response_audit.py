"""The step responses in a dataset's audit, and whether the log is long enough to show them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ebpo.data.dataset import Dataset
from ebpo.data.step_response import DURATION, estimate_step_responses

MAX_RELATIVE_ERROR = 0.25  # of an identified gain; twice that is enough to call a log too short
MIN_SETTLING_TIMES = 10  # that a log must span


@dataclass(frozen=True)
class ResponseStatistics:
    """Times are in steps. The gain is in the output's units per unit of the action."""

    action: str
    output: str
    dead_time: int
    settling_time: int | None
    gain: float  # per step if `is_integrating`
    gain_error: float  # the standard deviation over block bootstrap samples
    is_integrating: bool  # the output does not settle within the simulated steps
    is_too_slow: bool  # for the length of the log
    is_identified: bool  # if false, the values above are unreliable


def summarize_responses(data: Dataset, frames: int) -> list[ResponseStatistics]:
    if data.ends.all() or not data.observation_names:
        return []
    summaries = []
    for response in estimate_step_responses(data, frames):
        gain = float(response.compute_gain(response.values))
        error = float(response.compute_gain(response.samples).std())
        max_error = MAX_RELATIVE_ERROR * abs(gain)
        is_significant = response.is_significant and error < 2 * max_error
        is_short = len(data) < MIN_SETTLING_TIMES * (response.settling_time or DURATION // 2)
        summaries.append(
            ResponseStatistics(
                action=data.action_names[response.action],
                output=data.observation_names[response.output],
                dead_time=response.dead_time,
                settling_time=response.settling_time,
                gain=gain,
                gain_error=error,
                is_integrating=response.settling_time is None,
                is_too_slow=is_significant and is_short,
                is_identified=is_significant and error < max_error and not is_short,
            )
        )
    return summaries


def check_responses(responses: list[ResponseStatistics], row_count: int) -> Iterator[str]:
    if names := ", ".join(dict.fromkeys(item.output for item in responses if item.is_too_slow)):
        yield (
            f"Too short: {row_count:,} transitions span fewer than {MIN_SETTLING_TIMES} settling "
            f"times of {names}, which is too few to identify their step responses."
        )
    effective = {item.action for item in responses if item.is_identified or item.is_too_slow}
    if names := ", ".join(dict.fromkeys(r.action for r in responses if r.action not in effective)):
        yield (
            f"No step response: {names}. No output responds beyond the uncertainty of a linear "
            "model, so the log is too short or has too little excitation, or the plant is far "
            "from linear."
        )
