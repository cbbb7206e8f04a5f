"""Train SAC online, and select the snapshots that generate a task's datasets.

    python scripts/train_behavior_policies.py hopper

The same command resumes the run, and a larger `--steps` extends it. To ship the result, pass
`--out ebpo/envs/snapshots` and increment `CACHE_VERSION` in ebpo/envs/generated.py.
"""

import argparse
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDict
from torch import Tensor

from ebpo import keys
from ebpo.algorithms.sac import SAC, SACConfig
from ebpo.buffers.datamodule import OfflineDataModule
from ebpo.config.schema import DataConfig
from ebpo.data.spec import compute_dataset_spec
from ebpo.envs.behavior import SnapshotPolicy
from ebpo.envs.collect import CollectionPhase, collect_dataset
from ebpo.envs.generated import GENERATION_SPECS
from ebpo.envs.locomotion import HalfCheetahJump
from ebpo.envs.tasks import Task, find_task
from ebpo.io import write_atomically
from ebpo.learner import Stage
from ebpo.learner.batch import get_columns
from ebpo.learner.block import read_metrics

DISCOUNT = 0.99
REWARD_SCALE = 0.1
ENV_COUNT = 8
# In environment steps, summed over the environments.
STEPS_PER_BLOCK = 200
WARMUP_STEPS = 6000
SNAPSHOT_INTERVAL = 2000
LOG_INTERVAL = 20_000
CHECKPOINT_INTERVAL = 200_000

# Mean returns of D4RL's v2 datasets: medium-replay, medium and expert.
D4RL_RETURNS = {
    "halfcheetah": (3093.3, 4770.3, 10656.4),
    "hopper": (467.3, 1422.1, 3511.4),
    "walker2d": (682.7, 2852.1, 4920.5),
}
# The last step in each relabeled replay dataset. Ant's is before convergence, so that its dataset,
# like MOPO's, contains no good policy for the new task.
REPLAY_END_STEPS = {"halfcheetah-jump": 500_000, "ant-angle": 460_000}
REPLAY_SNAPSHOT_COUNT = 14
# (candidates, transitions per candidate) for each round. A medium policy's returns vary more.
MEDIUM_ROUNDS = ((10, 5000), (4, 15_000), (2, 50_000))
EXPERT_ROUNDS = ((6, 4000), (2, 12_000))
EVALUATION_SEED = 1234


@dataclass(frozen=True)
class TrainingSpec:
    task: Task
    steps: int
    steps_per_update: int
    n_step: int  # rewards per TD target; more propagate a termination in fewer updates


TRAINING_SPECS = {
    "halfcheetah": TrainingSpec(find_task("halfcheetah"), 2_000_000, 4, 1),
    "hopper": TrainingSpec(find_task("hopper"), 500_000, 4, 4),
    "walker2d": TrainingSpec(find_task("walker2d"), 1_000_000, 4, 4),
    "halfcheetah-jump": TrainingSpec(
        Task("halfcheetah-capped", partial(HalfCheetahJump, height_weight=0.0)), 500_000, 5, 1
    ),
    "ant-angle": TrainingSpec(find_task("ant"), 700_000, 4, 2),
}


class AnnealedSAC(SAC):
    """SAC whose learning rates decay to 10% over the last third of training, for a stable gait."""

    def minimise(self, name: str, loss: Tensor, rate: Tensor | float = 1.0) -> None:
        super().minimise(name, loss, (3 * (1 - self.progress)).clamp(0.1, 1))


class NStepReplayBuffer:
    """All transitions of the run, as unscaled tensors [time, environment, features]."""

    def __init__(self, capacity: int, observation_size: int, action_size: int) -> None:
        sizes = {"observation": observation_size, "next_observation": observation_size}
        sizes |= {"action": action_size, "reward": 1, "terminal": 1, "done": 1}
        shape = capacity // ENV_COUNT, ENV_COUNT
        self.storage = {name: torch.zeros(*shape, size) for name, size in sizes.items()}
        self.length = 0  # along the time axis
        self.mean, self.std = torch.zeros(observation_size), torch.ones(observation_size)

    def add_step(self, **values: np.ndarray) -> None:
        for name, value in values.items():
            self.storage[name].numpy()[self.length] = value.reshape(ENV_COUNT, -1)
        self.length += 1

    def fit_normalizer(self) -> None:
        observations = self.storage["observation"][: self.length : 1 + self.length // 10_000]
        self.mean, self.std = observations.mean((0, 1)), observations.std((0, 1)) + 0.01

    def sample_batches(self, batch_count: int, batch_size: int, n_step: int) -> TensorDict:
        """Sample transitions that span `n_step` steps, or fewer at the end of an episode."""

        def gather_field(name: str, indices: Tensor) -> Tensor:
            return self.storage[name].flatten(0, 1).index_select(0, indices)

        start_count = (self.length - n_step + 1) * ENV_COUNT
        first = last = torch.randint(start_count, (batch_count * batch_size,))
        reward = gather_field("reward", first)
        for step in range(1, n_step):
            not_done = 1 - gather_field("done", last)
            last = last + ENV_COUNT * not_done[:, 0].long()
            reward += DISCOUNT**step * not_done * gather_field("reward", last)
        fields = {
            keys.OBSERVATION: (gather_field("observation", first) - self.mean) / self.std,
            keys.ACTION: gather_field("action", first),
            keys.REWARD: REWARD_SCALE * reward,
            keys.NEXT_OBSERVATION: (gather_field("next_observation", last) - self.mean) / self.std,
            keys.TERMINATED: gather_field("terminal", last).bool(),
        }
        return TensorDict(fields, [len(first)]).reshape(batch_count, batch_size)


def build_agent(spec: TrainingSpec, steps: int, seed: int) -> SAC:
    config = SACConfig(
        hidden=[128, 128],
        batch_size=128,
        discount=DISCOUNT**spec.n_step,
        actor_lr=1e-3,
        critic_lr=1e-3,
        target_rate=0.01,
        temperature=0.02,
        temperature_lr=1e-3,
    )
    # This dataset only provides the sizes: all batches come from NStepReplayBuffer.
    dataset = collect_dataset(spec.task, [CollectionPhase(None, 100)], seed)
    dataset_spec = compute_dataset_spec(dataset, DataConfig(scale_rewards=False))
    stage = Stage(AnnealedSAC, config, steps // spec.steps_per_update)
    agent = stage.build_module(dataset_spec, seed, precision="float32")
    agent.prepare_training(OfflineDataModule(dataset, spec=dataset_spec), stage.updates)
    return agent


def export_actor(agent: SAC, buffer: NStepReplayBuffer) -> dict[str, np.ndarray]:
    """Return the actor's parameters, with observation normalization folded into the first layer."""
    net = agent.actor.net
    tensors = {f"weight{i}": weight.detach() for i, weight in enumerate(net.weights)}
    tensors |= {f"bias{i}": bias.detach()[0] for i, bias in enumerate(net.biases)}
    tensors["weight0"] = tensors["weight0"] / buffer.std[:, None]
    tensors["bias0"] = tensors["bias0"] - buffer.mean @ tensors["weight0"]
    return {name: tensor.numpy().copy() for name, tensor in tensors.items()}


def train_agent(spec: TrainingSpec, directory: Path, steps: int, seed: int) -> None:
    """Train until `steps` environment steps, and write float16 snapshots to `directory`."""
    checkpoint_path = directory / "checkpoint.pt"
    checkpoint = torch.load(checkpoint_path) if checkpoint_path.exists() else None
    if checkpoint and checkpoint["length"] * ENV_COUNT >= steps:
        return
    agent = build_agent(spec, steps, seed)
    buffer = NStepReplayBuffer(steps, *agent.sizes)
    if checkpoint:
        agent.load_state_dict(checkpoint["agent"])
        buffer.length = checkpoint["length"]
        for name, values in checkpoint["storage"].items():
            buffer.storage[name][: buffer.length] = values[: buffer.length]
        buffer.storage["done"][buffer.length - 1] = 1  # the environments are reset

    rng = np.random.default_rng([seed, buffer.length])
    envs = SyncVectorEnv([spec.task.make] * ENV_COUNT, autoreset_mode=AutoresetMode.DISABLED)
    observations, _ = envs.reset(seed=int(rng.integers(2**31)))
    partial_returns, recent_returns = np.zeros(ENV_COUNT), deque([0.0], maxlen=2 * ENV_COUNT)
    for step in range(buffer.length * ENV_COUNT, steps, STEPS_PER_BLOCK):
        if step % SNAPSHOT_INTERVAL == 0 and step:
            buffer.fit_normalizer()
        parameters = export_actor(agent, buffer)
        policy = SnapshotPolicy(parameters)
        for _ in range(STEPS_PER_BLOCK // ENV_COUNT):
            actions = policy(observations.astype(np.float32), rng)
            next_observations, rewards, terminals, timeouts, _ = envs.step(actions)
            done = terminals | timeouts
            buffer.add_step(
                observation=observations,
                action=actions,
                reward=rewards,
                next_observation=next_observations,
                terminal=terminals,
                done=done,
            )
            observations, partial_returns = next_observations, partial_returns + rewards
            if done.any():
                recent_returns.extend(partial_returns[done])
                partial_returns[done] = 0
                observations, _ = envs.reset(options={"reset_mask": done})
        if step >= WARMUP_STEPS:
            update_count = STEPS_PER_BLOCK // spec.steps_per_update
            with agent.enter_block():
                block = buffer.sample_batches(update_count, agent.config.batch_size, spec.n_step)
                metrics = agent.executor.update(agent.completed_updates, get_columns(block))
                agent.finish_block(read_metrics(metrics))

        step_count, mean_return = step + STEPS_PER_BLOCK, np.mean(recent_returns)
        if step_count % SNAPSHOT_INTERVAL == 0:
            arrays = {name: array.astype(np.float16) for name, array in parameters.items()}
            np.savez(directory / f"{step_count:08}.npz", recent_return=mean_return, **arrays)
        if step_count % LOG_INTERVAL == 0:
            seconds = time.process_time()
            print(f"{step_count:,} steps, {seconds:.0f} s, return {mean_return:.0f}", flush=True)
        if step_count % CHECKPOINT_INTERVAL == 0 or step_count == steps:
            state = {"agent": agent.state_dict(), "storage": buffer.storage}
            with write_atomically(checkpoint_path) as path:
                torch.save(state | {"length": buffer.length}, path)


class SnapshotSelector:
    """Selection among a run's snapshots, by the returns of their stochastic float16 policies."""

    def __init__(self, task_name: str, directory: Path) -> None:
        self.task = find_task(task_name)
        paths = sorted(directory.glob("*.npz"))
        self.snapshots = {int(path.stem): dict(np.load(path)) for path in paths}
        self.training_returns = {
            step: float(arrays.pop("recent_return")) for step, arrays in self.snapshots.items()
        }

    def select_tiers(self) -> dict[str, dict[int, int]]:
        """Return each tier's snapshot weights, by training step."""
        name, all_steps = self.task.name, list(self.snapshots)
        if name in REPLAY_END_STEPS:
            steps, weights = self.select_replay_steps(min(REPLAY_END_STEPS[name], all_steps[-1]))
            return {"replay": round_weights(steps, weights, name)}
        replay_return, medium_return, expert_return = D4RL_RETURNS[name]
        # A medium policy must be stopped early, not a later one whose return has regressed.
        better = [step for step in all_steps if self.training_returns[step] > 1.1 * medium_return]
        early_steps = [step for step in all_steps if not better or step <= better[0]]
        medium_step = self.find_nearest_step(medium_return, early_steps, MEDIUM_ROUNDS)
        expert_step = self.find_nearest_step(expert_return, all_steps, EXPERT_ROUNDS)
        steps, weights = self.select_replay_steps(medium_step)
        weights = self.match_mean_return(steps, weights, replay_return)
        return {
            "medium": {medium_step: 1},
            "medium-expert": {medium_step: 1, expert_step: 1},
            "medium-replay": round_weights(steps, weights, f"{name}-medium-replay"),
        }

    def save_tiers(self, tiers: dict[str, dict[int, int]], path: Path) -> None:
        """Write the file that `ebpo.envs.behavior` reads."""
        steps = sorted({step for tier in tiers.values() for step, weight in tier.items() if weight})
        arrays = {name: [tier.get(step, 0) for step in steps] for name, tier in tiers.items()}
        for name in self.snapshots[steps[0]]:
            arrays[name] = [self.snapshots[step][name] for step in steps]
        np.savez_compressed(path, steps=steps, **arrays)

    def measure_rates(self, step: int, row_count: int) -> np.ndarray:
        """Return the reward and the number of episodes per transition."""
        phase = CollectionPhase(SnapshotPolicy(self.snapshots[step]), row_count)
        dataset = collect_dataset(self.task, [phase], EVALUATION_SEED + row_count, job_count=1)
        return np.array([dataset.rewards.mean(), dataset.ends.mean()])

    def find_nearest_step(
        self, target_return: float, steps: list[int], rounds: Sequence[tuple[int, int]]
    ) -> int:
        """Rank `steps` by training return, then evaluate fewer candidates in each longer round."""
        returns = {step: self.training_returns[step] for step in steps}
        totals = {step: np.zeros(2) for step in steps}  # reward and episodes, over all rounds
        for count, row_count in rounds:
            steps = sorted(returns, key=lambda step: abs(returns[step] - target_return))[:count]
            for step in steps:
                totals[step] += row_count * self.measure_rates(step, row_count)
            returns = {step: float(np.divide(*totals[step])) for step in steps}
            print({step: round(value) for step, value in returns.items()}, flush=True)
        return min(returns, key=lambda step: abs(returns[step] - target_return))

    def select_replay_steps(self, last_step: int) -> tuple[list[int], np.ndarray]:
        """Return steps up to `last_step`, denser early, and the interval length around each."""
        all_steps = np.array(list(self.snapshots))
        target_steps = last_step * np.linspace(0, 1, REPLAY_SNAPSHOT_COUNT) ** 1.5
        steps = np.unique(all_steps[abs(all_steps - target_steps[:, None]).argmin(1)])
        return steps.tolist(), np.diff([0, *(steps[1:] + steps[:-1]) / 2, last_step])

    def match_mean_return(
        self, steps: list[int], weights: np.ndarray, target_return: float
    ) -> np.ndarray:
        """Scale `weights` exponentially along `steps`, to a mean return of `target_return`."""
        rewards, episodes = np.array([self.measure_rates(step, 4000) for step in steps]).T
        exponents = np.linspace(-8, 8, 1601)
        candidates = weights * np.exp(exponents[:, None] * np.linspace(0, 1, len(steps)))
        index = abs(candidates @ rewards / (candidates @ episodes) - target_return).argmin()
        print(f"the last snapshot's replay weight is multiplied by e^{exponents[index]:.2f}")
        return candidates[index]


def round_weights(steps: list[int], weights: np.ndarray, dataset_name: str) -> dict[int, int]:
    """Convert `weights` to thousands of transitions, so that full episodes are not truncated."""
    row_count = GENERATION_SPECS[dataset_name].row_count
    boundaries = np.rint(weights.cumsum() / weights.sum() * row_count / 1000).astype(int)
    return dict(zip(steps, np.diff(boundaries, prepend=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TRAINING_SPECS)
    parser.add_argument("--runs", type=Path, default="runs/behavior", help="directory of the runs")
    parser.add_argument("--out", type=Path, help="directory for TASK.npz; default: --runs")
    parser.add_argument("--steps", type=int, help="total environment steps; default: per task")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    spec = TRAINING_SPECS[arguments.task]
    steps = spec.steps if arguments.steps is None else arguments.steps
    if steps <= 0 or steps % SNAPSHOT_INTERVAL:
        parser.error(f"--steps must be a positive multiple of {SNAPSHOT_INTERVAL}, got {steps}")
    run_directory = arguments.runs / arguments.task
    output_directory = arguments.out or arguments.runs
    for directory in (run_directory, output_directory):
        directory.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    train_agent(spec, run_directory, steps, arguments.seed)
    selector = SnapshotSelector(arguments.task, run_directory)
    tiers = selector.select_tiers()
    print(tiers)
    selector.save_tiers(tiers, output_directory / f"{arguments.task}.npz")


if __name__ == "__main__":
    main()
