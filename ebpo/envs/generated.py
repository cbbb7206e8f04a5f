"""Datasets that are simulated from a seed. They follow D4RL's procedures with other policies."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from ebpo.config.build import apply_settings
from ebpo.config.fields import setting
from ebpo.config.read import read_overrides
from ebpo.data.dataset import Dataset
from ebpo.data.readers.hdf5 import open_hdf5, read_hdf5
from ebpo.envs.behavior import INDUSTRIAL_POLICIES, load_tier_phases
from ebpo.envs.collect import (
    CollectionPhase,
    collect_dataset,
    collect_industrial_dataset,
    save_dataset,
)
from ebpo.envs.tasks import find_task
from ebpo.errors import UserError, make_unknown_name_error
from ebpo.io import get_cache_directory, wrap_write_errors

CACHE_VERSION = 1  # increment it whenever the same name and options would generate different data


@dataclass(frozen=True)
class GenerationSpec:
    task: str
    policy: str  # "random", a tier of the task's snapshots, or a key of INDUSTRIAL_POLICIES
    row_count: int
    epsilon: float = 0.0


@dataclass
class GenerationOptions:
    rows: int = setting(0, "Number of transitions", low=2)
    seed: int = setting(0, "Seed of the episodes and of the policy's noise", high=2**63)


_REPLAY_ROW_COUNTS = {"halfcheetah": 202_000, "hopper": 402_000, "walker2d": 302_000}
GENERATION_SPECS = {
    **{
        f"{task}-{tier}": GenerationSpec(task, tier, row_count)
        for task, replay_row_count in _REPLAY_ROW_COUNTS.items()
        for tier, row_count in {
            "random": 1_000_000,
            "medium": 1_000_000,
            "medium-replay": replay_row_count,
            "medium-expert": 2_000_000,
        }.items()
    },
    "halfcheetah-jump": GenerationSpec("halfcheetah-jump", "replay", 1_000_000),
    "ant-angle": GenerationSpec("ant-angle", "replay", 1_000_000),
    **{
        f"ib-{policy}-{epsilon}": GenerationSpec("ib", policy, 100_000, epsilon)
        for policy in INDUSTRIAL_POLICIES
        for epsilon in (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    },
    "ib-global-1.0": GenerationSpec("ib", "bad", 100_000, 1.0),  # at ε = 1 the policy is unused
}


def parse_options(overrides: list[str], default_row_count: int) -> GenerationOptions:
    return apply_settings(GenerationOptions(default_row_count), read_overrides(overrides))


def load_generated(name: str) -> Dataset:
    """Load or simulate `name`, which may have options: `halfcheetah-random,rows=200000,seed=1`."""
    name, *overrides = name.lower().split(",")
    name = name.strip().replace("_", "-")
    if name not in GENERATION_SPECS:
        error = make_unknown_name_error("generated dataset", name, GENERATION_SPECS)
        raise UserError(f"{error} (other tasks need `ebpo collect TASK --policy random|RUN`)")
    spec = GENERATION_SPECS[name]
    options = parse_options(overrides, spec.row_count)
    if spec.task == "ib":  # not cached: simulating is as fast as reading a file
        policy = INDUSTRIAL_POLICIES[spec.policy]
        return collect_industrial_dataset(policy, spec.epsilon, options.rows, options.seed)

    file_name = f"{name}-rows{options.rows}-seed{options.seed}-f{CACHE_VERSION}.hdf5"
    path = get_cache_directory("datasets") / file_name
    with wrap_write_errors(path), FileLock(path.with_suffix(".lock")):
        dataset = _read_cached_dataset(path)
        if dataset is None:
            if spec.policy == "random":
                phases = [CollectionPhase(None, options.rows)]
            else:
                phases = load_tier_phases(spec.task, spec.policy, options.rows)
            dataset = collect_dataset(find_task(spec.task), phases, options.seed)
            save_dataset(
                dataset, path, format=CACHE_VERSION, fingerprint=dataset.compute_fingerprint()
            )
    return replace(dataset, task=spec.task)


def _read_cached_dataset(path: Path) -> Dataset | None:
    """Return None if the file is missing, corrupt or of another version."""
    with suppress(UserError):
        with open_hdf5(path) as file:
            version, fingerprint = file.attrs["format"], file.attrs["fingerprint"]
        dataset = read_hdf5(path)
        if (version, fingerprint) == (CACHE_VERSION, dataset.compute_fingerprint()):
            return dataset
    return None
