"""Dataset statistics and warnings. The dataclass fields are the keys of `ebpo inspect --json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from ebpo.data.dataset import Bounds, Dataset
from ebpo.data.episode_index import get_episode_bounds
from ebpo.data.history import remove_history
from ebpo.data.reductions import iter_chunks
from ebpo.data.response_audit import ResponseStatistics, check_responses, summarize_responses
from ebpo.data.roles import find_stepping_columns
from ebpo.data.variation import action_variation, get_min_variation

MIN_TRANSITIONS = 1000
MAX_STEP_RATIO = 10  # of an observation's change in one step to the 90th percentile of the changes
MAX_SATURATED_FRACTION = 0.5  # of an action's values that are at its bounds
EPOCH_RANGE = 1e8, 1e10  # of the times that are printed as dates


@dataclass(frozen=True)
class ColumnStatistics:
    name: str
    low: float
    high: float
    mean: float
    deviation: float  # standard deviation


@dataclass(frozen=True)
class ActionStatistics(ColumnStatistics):
    at_bounds: float  # fraction of transitions; without a task, the bounds are the data's extremes
    past_bounds: float
    variation: float  # see `action_variation`
    is_binary: bool  # an on/off actuator


@dataclass(frozen=True)
class Audit:
    transitions: int
    episodes: int
    terminal_episodes: int
    frames: int
    newest_first: bool
    past_actions: bool
    sample_period: float | None
    lengths: ColumnStatistics
    returns: ColumnStatistics  # undiscounted
    rewards: ColumnStatistics
    observations: list[ColumnStatistics]  # of the newest frame
    actions: list[ActionStatistics]
    responses: list[ResponseStatistics]  # for a table
    warnings: list[str]


def audit_dataset(data: Dataset, bounds: Bounds | None = None) -> Audit:
    layout = {name: getattr(data, name) for name in ("frames", "newest_first", "past_actions")}
    data = remove_history(data)
    indices = range(data.observations.shape[1])
    names = data.observation_names or [f"observation {index}" for index in indices]
    observations = _summarize(names[data.newest_frame], data.observations[:, data.newest_frame])
    actions = list(_summarize_actions(data, bounds))
    [rewards] = _summarize(["reward"], data.rewards[:, None])
    starts, stops = get_episode_bounds(data.ends)
    sums = np.add.reduceat(data.rewards, starts, dtype=np.float64)
    episodes = np.column_stack([stops - starts, sums])
    lengths, returns = _summarize(["episode length", "episode return"], episodes)
    responses = summarize_responses(data, layout["frames"]) if data.process else []
    warnings = [
        *_check_columns([rewards, *observations, *actions], actions, get_min_variation(data)),
        *_check_continuity(data, observations),
        *check_responses(responses, len(data)),
    ]
    if len(data) < MIN_TRANSITIONS:
        warnings.append(f"Only {len(data)} transitions: training is likely to give a poor policy.")
    return Audit(
        transitions=len(data),
        episodes=len(stops),
        terminal_episodes=int(data.terminals.sum()),
        **layout,
        sample_period=data.process.sample_period if data.process else None,
        lengths=lengths,
        returns=returns,
        rewards=rewards,
        observations=observations,
        actions=actions,
        responses=responses,
        warnings=warnings,
    )


def _summarize(names: Sequence[str], values: np.ndarray) -> list[ColumnStatistics]:
    first_row, parts = values[0].astype(np.float64), []
    for chunk in iter_chunks(values):
        columns = chunk.T.astype(np.float64, "C")  # NumPy reduces a contiguous axis much faster
        extremes, sums = (columns.min(1), columns.max(1)), columns.sum(1)
        columns -= first_row[:, None]  # so that a constant's std is exactly 0
        parts.append([*extremes, sums, columns.sum(1), np.vecdot(columns, columns)])
    lows, highs, *sums = np.stack(parts, 1)
    mean, offset, mean_square = (item.sum(0) / len(values) for item in sums)
    std = np.sqrt(np.maximum(mean_square - offset**2, 0))
    rows = np.column_stack([lows.min(0), highs.max(0), mean, std]).tolist()
    return [ColumnStatistics(name, *row) for name, row in zip(names, rows, strict=True)]


def _summarize_actions(data: Dataset, bounds: Bounds | None) -> Iterator[ActionStatistics]:
    low, high = (bound[:, None] for bound in data.compute_action_bounds(bounds))
    tolerance, counts = 1e-6 * (high - low), np.zeros((2, len(low)))
    for chunk in iter_chunks(data.actions):
        values = chunk.T.astype(np.float64, "C")
        excess = np.maximum(low - values, values - high)
        counts += np.count_nonzero([abs(excess) <= tolerance, excess > tolerance], -1)
    names = data.action_names or [f"action {index}" for index in range(len(low))]
    variations, (at_bounds, past_bounds) = action_variation(data), counts / len(data)
    for index, statistics in enumerate(_summarize(names, data.actions)):
        yield ActionStatistics(
            **vars(statistics),
            at_bounds=float(at_bounds[index]),
            past_bounds=float(past_bounds[index]),
            variation=float(variations[index]),
            is_binary=bool(data.process and index in data.process.binary_actions),
        )


def _check_columns(
    columns: list[ColumnStatistics], actions: list[ActionStatistics], min_variation: float
) -> Iterator[str]:
    varying = [action for action in actions if action.low < action.high]
    if names := ", ".join(column.name for column in columns if column.low == column.high):
        yield f"Constant: {names}. The effect of other values cannot be learned."
    if names := ", ".join(action.name for action in actions if action.past_bounds):
        yield f"Past the task's bounds: {names}. Check the units and the clipping of the actions."
    saturated = (a for a in varying if a.at_bounds > MAX_SATURATED_FRACTION and not a.is_binary)
    if names := ", ".join(action.name for action in saturated):
        yield f"Mostly at the bounds: {names}. The dataset has few intermediate values."
    if names := ", ".join(action.name for action in varying if action.variation < min_variation):
        yield (
            f"Too little variation: {names}. The state and the other actions nearly determine "
            "them, so their effect cannot be learned; collect data with action noise or step tests."
        )


def _check_continuity(data: Dataset, columns: list[ColumnStatistics]) -> Iterator[str]:
    if data.discontinuity_count:
        yield (
            f"Broken continuity: after {data.discontinuity_count:,} rows with no end flag, the "
            "next row does not start from their next observation. Each ends an episode."
        )
    scale = np.array([column.deviation or 1.0 for column in columns])
    scale[find_stepping_columns(data)] = np.inf
    before, after = (x[:, data.newest_frame] for x in (data.observations, data.next_observations))
    changes = map(np.subtract, iter_chunks(after), iter_chunks(before))
    norms = np.sqrt(np.concatenate([np.square(x, dtype=np.float64) @ scale**-2 for x in changes]))
    positive = norms[norms > 0]
    threshold = MAX_STEP_RATIO * np.quantile(positive, 0.9) if len(positive) else np.inf
    jumps = np.flatnonzero(norms > threshold)
    largest = (abs(after[jumps] - before[jumps]) / scale).argmax(1)
    for column in np.unique(largest):
        rows = jumps[largest == column]
        yield (
            f"Possibly broken continuity: {columns[column].name} jumps in {len(rows):,} "
            f"transitions, first {_format_time(data, rows[0])}. Check for unflagged resets or "
            "sensor faults."
        )


def _format_time(data: Dataset, index: int) -> str:
    if data.times is None:
        return f"in transition {index}"
    time = float(data.times[index])
    if not EPOCH_RANGE[0] < time < EPOCH_RANGE[1]:
        return f"after time {time:.10g}"
    return f"after {datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}"
