"""Diagnostics of a run's models on its dataset: prediction error by horizon, and energies."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ebpo.data.dataset import Dataset
from ebpo.data.history import apply_layout
from ebpo.errors import UserError
from ebpo.report import plant
from ebpo.report.summary import GROUP_COLUMNS, filter_finished
from ebpo.runs.dataset import find_dataset
from ebpo.runs.run import Run, load_run

SAMPLE_SIZE = 1000  # transitions
PLANT_TABLES = {
    "predictions": plant.predict_held_out,
    "responses": plant.simulate_step_responses,
    "controllers": plant.compare_controllers,
}


class Diagnostics(NamedTuple):
    errors: pd.DataFrame  # columns: horizon, error, persistence_error, data, method
    energies: pd.DataFrame  # columns: actions, energy, data, method
    missing: pd.DataFrame  # columns: run, cause
    plants: Mapping[str, pd.DataFrame] = {}  # by the keys of PLANT_TABLES, with data and method


def diagnose(runs: pd.DataFrame, sources: Sequence[Any] = ()) -> Diagnostics:
    """Compute diagnostics for each group's first seed. `sources` are tried before `data.source`."""
    errors, energies, missing = [], [], []
    plants: dict[str, list[pd.DataFrame]] = {}
    first_runs = filter_finished(runs).drop_duplicates(GROUP_COLUMNS)
    for name, dataset_runs in first_runs.groupby("data", sort=False):
        dataset = None
        for method, path in dataset_runs[["method", "run"]].to_numpy():
            try:
                run = load_run(path)
                if "agent" not in run.models:
                    raise UserError("its checkpoints are missing")
                if "dynamics" not in run.models:
                    continue
                dataset = dataset or find_dataset(run, sources)
                dataset = apply_layout(dataset, run.spec.frames, run.spec.past_actions)
            except UserError as error:
                missing.append((path, str(error)))
                continue
            errors.append(compute_model_error(run, dataset).assign(data=name, method=method))
            if "energy" in run.models:
                energies.append(sample_energies(run, dataset).assign(data=name, method=method))
            for key, function in PLANT_TABLES.items() if run.spec.is_plant else ():
                plants.setdefault(key, []).append(
                    function(run, dataset).assign(data=name, method=method)
                )
    return Diagnostics(
        pd.concat(errors or [pd.DataFrame()], ignore_index=True),
        pd.concat(energies or [pd.DataFrame()], ignore_index=True),
        pd.DataFrame(missing, columns=["run", "cause"]),
        {key: pd.concat(tables, ignore_index=True) for key, tables in plants.items()},
    )


@torch.no_grad()
def compute_model_error(run: Run, dataset: Dataset, horizon: int = 20) -> pd.DataFrame:
    """Return the open-loop RMSE of the ensemble's mean outputs, in standard deviations, by horizon.

    `persistence_error` is the error of predicting that the observation does not change.
    """
    model, spec, indices = run.models["dynamics"], run.spec, _sample_indices(dataset)
    start = torch.from_numpy(spec.scale_observations(dataset.observations[indices]))
    observation, hidden_state = start.expand(model.members, -1, -1), None  # [members, batch, ·]
    is_valid, rows = np.ones(len(indices), bool), []
    for step in range(1, horizon + 1):
        is_valid &= dataset.next_known[indices]
        if not is_valid.any():
            break
        action = torch.from_numpy(spec.scale_actions(dataset.actions[indices]))
        prediction = model(observation, action, hidden_state)
        target = torch.from_numpy(spec.scale_observations(dataset.next_observations[indices]))
        exogenous = target[:, spec.process.exogenous] if spec.process else None
        observation = model.step(observation, prediction, False, exogenous).observation
        hidden_state = prediction.hidden_state
        errors = model.select_outputs(torch.stack([observation.mean(0), start]) - target)
        errors = errors[:, torch.from_numpy(is_valid)]
        rows.append([step, *errors.square().mean((1, 2)).sqrt().tolist()])
        is_valid &= ~dataset.ends[indices]
        indices = indices + is_valid
    return pd.DataFrame(rows, columns=["horizon", "error", "persistence_error"])


def sample_energies(run: Run, dataset: Dataset) -> pd.DataFrame:
    """Return the energy of the dataset's, the policy's and uniform actions at dataset states."""
    indices, spec = _sample_indices(dataset), run.spec
    states, actions = dataset.observations[indices], dataset.actions[indices]
    uniform = np.random.default_rng(0).uniform(spec.action_low, spec.action_high, actions.shape)
    kinds = {"dataset": actions, "policy": run.policy(states), "uniform": uniform}
    energies = pd.DataFrame({kind: run.energy(states, actions) for kind, actions in kinds.items()})
    return energies.melt(var_name="actions", value_name="energy")


def _sample_indices(dataset: Dataset) -> np.ndarray:
    size = min(SAMPLE_SIZE, len(dataset))
    return np.random.default_rng(0).choice(len(dataset), size, replace=False)
