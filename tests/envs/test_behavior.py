import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch

from ebpo import keys
from ebpo.envs import behavior
from ebpo.envs.behavior import SnapshotPolicy, load_tier_phases
from ebpo.envs.generated import GENERATION_SPECS, load_generated
from ebpo.envs.resolve import resolve_task
from ebpo.envs.tasks import find_task


@pytest.fixture(scope="module")
def script():
    path = Path(__file__).parents[2] / "scripts" / "train_behavior_policies.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", [name for name in GENERATION_SPECS if not name.startswith("ib-")])
def test_small_generated_dataset_matches_its_task(name):
    dataset = load_generated(f"{name},rows=5")
    low, high = resolve_task(dataset.task, dataset).action_bounds
    assert len(dataset) == 5
    assert ((low <= dataset.actions) & (dataset.actions <= high)).all()


# D4RL's medium scores. The full datasets are within 5 points; a few episodes have more variance.
@pytest.mark.parametrize(
    ("task_name", "expected_score", "tolerance"),
    [("halfcheetah", 40.7, 5), ("hopper", 44.3, 20), ("walker2d", 62.1, 20)],
)
def test_medium_expert_has_medium_then_expert_scores(task_name, expected_score, tolerance):
    dataset = load_generated(f"{task_name}-medium-expert,rows=8000")
    rewards, ends = dataset.rewards.reshape(2, -1), dataset.ends.reshape(2, -1)
    scores = [find_task(task_name).score(mean) for mean in rewards.sum(1) / ends.sum(1)]
    assert scores[0] == pytest.approx(expected_score, abs=tolerance)
    assert scores[1] > scores[0] + 15


@pytest.mark.parametrize("task_name", ["halfcheetah", "hopper", "walker2d"])
def test_medium_replay_ends_with_the_medium_policy(task_name):
    row_count = GENERATION_SPECS[f"{task_name}-medium-replay"].row_count
    *earlier_phases, last_phase = load_tier_phases(task_name, "medium-replay", row_count)
    (medium_phase,) = load_tier_phases(task_name, "medium", 10)
    assert len(earlier_phases) > 5
    assert sum(phase.row_count for phase in earlier_phases) + last_phase.row_count == row_count
    assert (last_phase.policy.layers[0][0] == medium_phase.policy.layers[0][0]).all()


def test_jump_dataset_has_relabeled_rewards():
    dataset = load_generated("halfcheetah-jump,rows=3000")
    start = np.flatnonzero(dataset.ends)[-2] + 1  # the final snapshot's episode
    height_change = dataset.next_observations[start:, 8] - dataset.observations[start, 8]
    velocity = (
        dataset.rewards[start:] + 0.1 * (dataset.actions[start:] ** 2).sum(1) - 15 * height_change
    )
    assert velocity.max() == pytest.approx(3, abs=1e-4)
    assert np.median(velocity) > 2.5


def test_snapshot_policy_matches_the_exported_actor(script):
    agent = script.build_agent(script.TRAINING_SPECS["hopper"], 1000, 0)
    buffer = script.NStepReplayBuffer(8, 11, 3)
    buffer.mean, buffer.std = torch.randn(11), torch.rand(11) + 0.1
    agent.actor.net.biases[-1].data[0, 3:] = torch.tensor([-9.0, -1.0, 4.0])  # two are clamped
    observations = torch.randn(6, 11)
    mean, log_std = agent.actor.compute_distribution((observations - buffer.mean) / buffer.std)
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((6, 3)))
    policy = SnapshotPolicy(script.export_actor(agent, buffer))
    actions = policy(observations.numpy(), np.random.default_rng(0))
    np.testing.assert_allclose(actions, (mean + log_std.exp() * noise).tanh().detach(), atol=1e-4)


def test_n_step_transitions_stop_at_episode_boundaries(script):
    buffer = script.NStepReplayBuffer(4 * script.ENV_COUNT, 1, 1)
    for step in range(4):
        values = {"observation": step, "next_observation": step + 1, "reward": 10**step}
        values["terminal"] = values["done"] = step == 1
        buffer.add_step(**{key: np.full(script.ENV_COUNT, value) for key, value in values.items()})
    batch = buffer.sample_batches(1, 100, n_step=2)[0]
    columns = keys.OBSERVATION, keys.NEXT_OBSERVATION, keys.TERMINATED, keys.REWARD
    transitions = torch.cat([batch[key].float() for key in columns], 1).unique(dim=0)
    expected = [[0, 2, 1, 0.1 * (1 + 9.9)], [1, 2, 1, 0.1 * 10], [2, 4, 0, 0.1 * (100 + 990)]]
    np.testing.assert_allclose(transitions, expected, rtol=1e-6)


def test_script_resumes_training_and_writes_loadable_snapshots(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "WARMUP_STEPS", 1800)
    monkeypatch.setattr(behavior, "SNAPSHOT_DIRECTORY", tmp_path)
    for steps in (2000, 4000):
        script.train_agent(script.TRAINING_SPECS["halfcheetah-jump"], tmp_path, steps, seed=0)
    assert torch.load(tmp_path / "checkpoint.pt")["agent"]["clock"] == 440
    selector = script.SnapshotSelector("halfcheetah-jump", tmp_path)
    selector.save_tiers(selector.select_tiers(), tmp_path / "halfcheetah-jump.npz")
    phases = load_tier_phases("halfcheetah-jump", "replay", 100)
    assert [phase.row_count for phase in phases] == [75, 25]
