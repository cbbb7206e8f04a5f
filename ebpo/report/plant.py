"""Simulations of a plant in a run's dynamics model, in the dataset's units.

Each function returns a table with the columns panel, series, step, value, low and high.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ebpo import keys
from ebpo.buffers.datamodule import get_validation_blocks
from ebpo.data.dataset import Dataset
from ebpo.data.episode_index import get_episode_bounds
from ebpo.models.rollout import rollout_trajectories
from ebpo.runs.run import Run

SAMPLE_COUNT = 20  # rollouts per ensemble member
BAND_QUANTILES = 0.05, 0.95
CLOSED_LOOP_STEPS, MAX_RESPONSE_STEPS = 600, 200
STEP_SIZE = 0.1  # of an action's range
MAX_COLUMNS = 4  # outputs or actions, to keep the page legible


def predict_held_out(run: Run, dataset: Dataset) -> pd.DataFrame:
    """Predict open-loop, under the logged actions, rows that the model was not trained on."""
    blocks = get_validation_blocks(len(dataset)).numpy()
    pieces = (np.split(block, np.flatnonzero(dataset.ends[block]) + 1) for block in blocks)
    rows = max((piece for split in pieces for piece in split), key=len)
    indices = np.tile(rows, (SAMPLE_COUNT, 1))
    frames = _simulate(run, dataset, indices, _replay_actions(run, dataset.actions[indices]))[0]
    tables = []
    for column, name in _get_outputs(run):
        tables.append(_summarize(name, "measured", dataset.next_observations[rows, column]))
        tables.append(_summarize(name, "model", frames[..., column]))
    return pd.concat(tables)


def simulate_step_responses(run: Run, dataset: Dataset) -> pd.DataFrame:
    """Return the change per unit of an action, over ensemble members and operating points."""
    spec, process = run.spec, run.spec.process
    steps = min(2 * (process.settling_time or 1), MAX_RESPONSE_STEPS) if process else 1
    starts = np.linspace(0, len(dataset) - 1, SAMPLE_COUNT).astype(int)
    indices = np.minimum(starts[:, None] + np.arange(max(steps, 10)), len(dataset) - 1)
    actions, tables = dataset.actions[indices], []
    for index, action_name in enumerate(
        _get_names(spec.action_names, spec.action_size)[:MAX_COLUMNS]
    ):
        low, high = spec.action_low[index], spec.action_high[index]
        if low == high:
            continue
        # Both inputs stay within the bounds, and differ by a constant.
        lower = actions.copy()
        lower[..., index] -= STEP_SIZE * (actions[..., index] - low)
        upper = lower + STEP_SIZE * (high - low) * np.eye(spec.action_size)[index]
        before, after = (
            _simulate(run, dataset, indices, _replay_actions(run, values), stochastic=False)[0]
            for values in (lower, upper)
        )
        for column, name in _get_outputs(run):
            response = (after - before)[..., column] / (STEP_SIZE * (high - low))
            tables.append(_summarize(f"{action_name} → {name}", "model", response))
    return pd.concat(tables or [pd.DataFrame()])


def compare_controllers(run: Run, dataset: Dataset) -> pd.DataFrame:
    """Run the policy in the model, on the set points and disturbances of the longest episode."""
    spec, (starts, stops) = run.spec, get_episode_bounds(dataset.ends)
    longest = (stops - starts).argmax()
    rows = np.arange(starts[longest], stops[longest])[-CLOSED_LOOP_STEPS:]
    act = partial(run.policy.act_in_model, model_spec=spec)
    frames, actions = _simulate(run, dataset, np.tile(rows, (SAMPLE_COUNT, 1)), act)
    logged, tables = dataset.next_observations[rows], []
    setpoints = spec.process.setpoints if spec.process else ()
    for column, name in _get_outputs(run):
        tables.append(_summarize(name, "logged controller", logged[:, column]))
        tables.append(_summarize(name, "new controller, in the model", frames[..., column]))
        errors = {i: abs(logged[:, i] - logged[:, column]).mean() for i in setpoints}
        if errors and min(errors.values()) < 2 * dataset.observations[:, column].std():
            tables.append(
                _summarize(name, "set point", logged[:, min(errors, key=errors.__getitem__)])
            )
    for index, name in enumerate(_get_names(spec.action_names, spec.action_size)[:MAX_COLUMNS]):
        tables.append(_summarize(name, "logged controller", dataset.actions[rows, index]))
        tables.append(_summarize(name, "new controller, in the model", actions[..., index]))
    return pd.concat(tables)


@torch.no_grad()
def _simulate(
    run: Run, dataset: Dataset, indices: np.ndarray, policy: Callable, stochastic: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return next observations and actions [members, rollouts, steps, ·] along rows `indices`."""
    spec, model = run.spec, copy(run.models["dynamics"])
    model.limits = None  # logged actions may exceed a limit
    scaled = torch.from_numpy(spec.scale_observations(dataset.next_observations[indices]))
    exogenous = scaled[..., model.process.exogenous].flatten(1).expand(model.members, -1, -1)
    starts = torch.from_numpy(spec.scale_observations(dataset.observations[indices[:, 0]]))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        steps = rollout_trajectories(
            model,
            policy,
            starts.expand(model.members, -1, -1),
            indices.shape[1],
            stochastic,
            exogenous=exogenous if model.process.exogenous else None,
        )
    frames = spec.unscale_frame(steps[keys.NEXT_OBSERVATION].numpy())
    return frames, spec.unscale_actions(steps[keys.ACTION].numpy())


def _replay_actions(run: Run, actions: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Return a policy for one rollout that applies `actions` [rollouts, steps, ·]."""
    scaled, steps = torch.from_numpy(run.spec.scale_actions(actions)), count()
    return lambda observation: scaled[:, next(steps)].expand(len(observation), -1, -1)


def _get_outputs(run: Run) -> Iterator[tuple[int, str]]:
    names = _get_names(run.spec.observation_names, run.spec.measurement_size)
    return ((index, names[index]) for index in run.models["dynamics"].outputs[:MAX_COLUMNS])


def _get_names(names: tuple[str, ...], size: int) -> tuple[str, ...]:
    return names or tuple(f"column {index}" for index in range(size))


def _summarize(panel: str, series: str, values: np.ndarray) -> pd.DataFrame:
    """Summarize `values` [..., steps] over the leading dimensions."""
    samples = values.reshape(-1, values.shape[-1])
    low, high = np.quantile(samples, BAND_QUANTILES, axis=0)
    steps = np.arange(1, samples.shape[1] + 1)
    columns = {"step": steps, "value": samples.mean(0), "low": low, "high": high}
    return pd.DataFrame({"panel": panel, "series": series} | columns)
