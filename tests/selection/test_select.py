"""`select` on `LineEnv`, with policies whose true returns are known."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import SPEED, STEPS, LineEnv, make_line_dataset, make_small_config

import ebpo
from ebpo.algorithms.bc import BC, BCConfig
from ebpo.algorithms.registry import register
from ebpo.cli import main
from ebpo.config.fields import setting
from ebpo.envs.tasks import Task, register_task
from ebpo.models.dynamics import DynamicsModule
from ebpo.selection.ope_model import MODEL_SEED, get_model_seed
from ebpo.selection.segments import sample_segments
from ebpo.selection.select import select

pytestmark = pytest.mark.xdist_group("select")  # so that the models are trained once

UPDATES, SHORT_UPDATES = 800, 300  # for the shared model, and for the other models
ENDINGS = "failure", "natural"
OFFSET, REWARD_OFFSET = 300.0, -5.0  # of the dataset's observations and rewards


@dataclass
class ProportionalConfig(BCConfig):
    gain: float = setting(0.0, "k", low=-10)
    setpoint: float = setting(0.0, "x*", low=-100)


@register("proportional")
class Proportional(BC):
    """a = k·(x* − x), regardless of the dataset."""

    schema = ProportionalConfig

    def act(self, observation):
        first = slice(self.spec.action_size)
        scale, mean = (
            torch.tensor(values[first], dtype=torch.float32)
            for values in (self.spec.observation_scale, self.spec.observation_mean - OFFSET)
        )
        x = observation[..., first] * scale + mean
        return (self.config.gain * (self.config.setpoint - x)).clamp(-1, 1)


def compute_true_return(starts, gain, setpoint=0.0, discount=1.0):
    x, total = starts, 0.0
    for step in range(STEPS):
        x = x + SPEED * np.clip(gain * (setpoint - x), -1, 1)
        total += discount**step * (REWARD_OFFSET - 10 * np.abs(x).mean())
    return total


def apply_units(arrays):
    shifted = {name: arrays[name] + OFFSET for name in ("observations", "next_observations")}
    return arrays | shifted | {"rewards": REWARD_OFFSET + 10 * arrays["rewards"]}


def make_controller_dataset(controller, dimensions=1):
    """Return a dataset whose actions are `controller(state, uniform_noise)`."""
    arrays = make_line_dataset(dimensions=dimensions)
    shape = -1, STEPS, dimensions
    states, actions, next_states = (
        arrays[name].reshape(shape) for name in ("observations", "actions", "next_observations")
    )
    for step in range(STEPS):
        if step:
            states[:, step] = next_states[:, step - 1]
        actions[:, step] = controller(states[:, step], actions[:, step])
        next_states[:, step] = states[:, step] + SPEED * actions[:, step]
    return apply_units(arrays | {"rewards": -np.abs(arrays["next_observations"]).sum(1)})


def train_candidate(path, data, gain, setpoint=0.0, **settings):
    """Train a run on `data`, or on the setting `data__source` if `data` is None."""
    config = {"run_dir": str(path), "algorithm.gain": gain, "algorithm.setpoint": setpoint}
    ebpo.train(make_small_config("proportional", train__updates=1, **settings) | config, data=data)
    return str(path)


def get_candidates(selection):
    return {Path(item.run).name: item for item in selection.candidates}


DATASET = apply_units(make_line_dataset())
STARTS = DATASET["observations"][::STEPS, 0] - OFFSET
POLICIES = {"fast": (4, 0), "slow": (0.5, 0), "offset": (4, 0.4), "distant": (4, 1.5)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("select")
    np.savez(directory / "log.npz", **DATASET)
    differences = {"slow": {"data__scale_rewards": False}, "offset": {"seed": 1}}
    for name, policy in POLICIES.items():
        settings = {"data__source": str(directory / "log.npz")} | differences.get(name, {})
        train_candidate(directory / "runs" / name, None, *policy, **settings)
    return directory


@pytest.fixture(scope="module")
def selection(directory):
    return select([directory / "runs" / name for name in sorted(POLICIES)], updates=UPDATES)


def test_ranks_policies_and_estimates_returns_in_dataset_units(selection, directory):
    candidates = get_candidates(selection)
    assert list(candidates) == list(POLICIES)
    assert selection.choice == str(directory / "runs/fast")
    assert selection.beats_logged
    assert [item.against_logged for item in candidates.values()] == 3 * ["better"] + ["worse"]
    for name, policy in POLICIES.items():
        expected = compute_true_return(STARTS, *policy)
        assert candidates[name].low < expected
        # All members smooth the reward's peak at 0, so a policy that stays there is underestimated.
        assert expected < candidates[name].high or policy[1] == 0
        assert candidates[name].estimate == pytest.approx(expected, abs=15)  # returns span 260
        assert candidates[name].high - candidates[name].low < 50
    assert (selection.horizon, selection.starts) == (STEPS, 100)
    assert selection.logged.estimate == pytest.approx(DATASET["rewards"].sum() / 100)


def test_second_call_uses_cache_and_estimate_is_independent_of_other_runs(
    selection, directory, monkeypatch
):
    monkeypatch.setattr(DynamicsModule, "update", None)
    before = torch.get_rng_state()
    alone = select(ebpo.load_run(directory / "runs/distant"), updates=UPDATES)
    assert alone.candidates == (get_candidates(selection)["distant"],)
    assert (alone.choice, alone.beats_logged) == (str(directory / "runs/distant"), False)
    assert torch.equal(before, torch.get_rng_state())


def test_documented_commands_run(selection, directory, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/select.md").read_text()
    monkeypatch.chdir(directory)
    printed = []
    for command in re.findall(r"^ebpo (select .*)", page, re.MULTILINE):
        command = command.replace("runs/*", "./runs/distant/ ./runs/fast/")
        assert main([*shlex.split(command), "--updates", str(UPDATES)]) == 0
        printed.append(capsys.readouterr().out)
    text, result = printed[0], json.loads(printed[1])
    assert "Choice: ./runs/fast/. It is estimated to outperform the behavior policy." in text
    assert re.search(rf"behavior policy +{DATASET['rewards'].sum() / 100:.6g}", text)
    assert result["choice"] == "./runs/fast/"
    assert result["candidates"][0]["estimate"] == get_candidates(selection)["fast"].estimate


def test_tie_is_broken_by_path_not_argument_order(directory, tmp_path):
    runs = [train_candidate(tmp_path / name, DATASET, 4) for name in ("a", "b")]
    for order in (runs, runs[::-1]):
        assert select(order, DATASET, updates=UPDATES).choice == runs[0]


def test_estimate_ignores_history_and_seed_of_other_runs(directory, tmp_path):
    fast = directory / "runs/fast"
    longer = train_candidate(tmp_path / "longer", DATASET, 1, data__history=2)
    same_seed = train_candidate(tmp_path / "same_seed", DATASET, 2, seed=MODEL_SEED)
    together = get_candidates(select([longer, same_seed, fast], DATASET, updates=8))
    for run in (fast, longer, same_seed):
        assert select(run, DATASET, updates=8).candidates == (together[Path(run).name],)


def test_differing_endings_require_option(tmp_path):
    data = apply_units(make_line_dataset(cliff=0.8))
    runs = [train_candidate(tmp_path / name, data, 4, 2, data__ending=name) for name in ENDINGS]
    for order in (runs, runs[::-1]):
        with pytest.raises(ebpo.UserError, match=r"ending=failure.*ending=natural.*--ending"):
            select(order, data)
    worst_reward = data["rewards"][~data["terminals"]].min()
    for run, ending, after_end in zip(runs, ENDINGS, (worst_reward, 0), strict=True):
        alone, together = select(run, data, updates=8), select(runs, data, updates=8, ending=ending)
        assert alone.after_end == together.after_end == after_end
        assert [item.estimate for item in together.candidates] == 2 * [alone.candidates[0].estimate]


def test_differing_tasks_require_option(directory, tmp_path, capsys):
    register_task(Task("myopic-line", LineEnv, discount=0.5))
    register_task(Task("bounded-line", LineEnv, terminated=lambda x: x[..., 0] > OFFSET + 5))
    myopic, bounded = (
        train_candidate(
            tmp_path / task, DATASET, 4, task=task, train__episodes=1, train__evaluations=1
        )
        for task in ("myopic-line", "bounded-line")
    )
    command = ["select", str(directory / "runs/fast"), "--updates=8", "--json"]
    for run, reason in {myopic: "on the discount", bounded: "on the termination function"}.items():
        assert main([*command, run]) == 1
        assert reason in capsys.readouterr().err
    for options in ([myopic, "--discount=0.5"], [myopic, bounded, "--task=myopic-line"]):
        assert main([*command, *options]) == 0
        behavior_return = json.loads(capsys.readouterr().out)["logged"]["estimate"]
        expected = DATASET["rewards"].reshape(-1, STEPS).mean(0)[:6] @ 0.5 ** np.arange(6)
        assert behavior_return == pytest.approx(expected)


def test_terminal_flag_read_as_timeout_is_not_a_failure(tmp_path):
    terminals = np.arange(len(DATASET["rewards"])) == STEPS - 1
    data = DATASET | {"terminals": terminals, "timeouts": DATASET["timeouts"] & ~terminals}
    run = train_candidate(tmp_path, data, 4, data__ending="auto")
    assert select(run, data, updates=8).after_end == 0
    assert select(run, data, updates=8, ending="failure").after_end == DATASET["rewards"].min()


def test_uses_task_discount_without_stepping_task(tmp_path, monkeypatch):
    register_task(Task("discounted-line", LineEnv, discount=0.9))
    run = train_candidate(tmp_path, DATASET, 0.5, task="discounted-line", train__episodes=1)
    monkeypatch.setattr(LineEnv, "reset", None)
    result = select(run, DATASET, updates=UPDATES)
    assert result.candidates[0].estimate == pytest.approx(
        compute_true_return(STARTS, 0.5, 0, 0.9), abs=5
    )
    behavior_return = DATASET["rewards"].reshape(-1, STEPS).mean(0) @ 0.9 ** np.arange(STEPS)
    assert result.logged.estimate == pytest.approx(behavior_return)


def test_supports_different_histories_and_single_episode_dataset(tmp_path):
    x, states, actions = 0.0, [], []
    for noise in np.random.default_rng(0).uniform(-1, 1, 1000):
        states.append(x)
        actions.append(np.clip(noise - 0.2 * x, -1, 1))
        x += SPEED * actions[-1]
    next_states = np.array([*states[1:], x])
    arrays = {"observations": np.array(states), "next_observations": next_states}
    data = apply_units(arrays | {"actions": np.array(actions), "rewards": -np.abs(next_states)})
    runs = [
        train_candidate(tmp_path / "offset", data, 4, 0.6, data__history=3),
        train_candidate(tmp_path / "fast", data, 4),
    ]
    result = select(runs, data, updates=SHORT_UPDATES)
    assert (result.choice, result.horizon, result.starts) == (runs[1], 50, 20)
    assert result.logged.estimate == pytest.approx(data["rewards"].sum() / 20)
    offset = get_candidates(result)["offset"]
    assert offset.low < 50 * (REWARD_OFFSET - 10 * 0.6) < offset.high


def test_failure_does_not_avoid_costs(tmp_path):
    data = apply_units(make_line_dataset(cliff=0.8))
    runs = [
        train_candidate(tmp_path / name, data, 4, setpoint, data__ending="failure")
        for name, setpoint in {"terminates": 2, "stays": 0}.items()
    ]
    result = select(runs, data, updates=SHORT_UPDATES)
    assert result.choice == runs[1]
    assert result.after_end == data["rewards"][~data["terminals"]].min()


@pytest.mark.parametrize(
    "controller",
    [lambda x, _: 0.1, lambda x, _: np.clip(-2 * x, -1, 1), lambda x, _: -np.sign(x)],
    ids=["constant", "proportional", "on-off"],
)
def test_abstains_for_deterministic_behavior_policy(controller, tmp_path, capsys):
    np.savez(tmp_path / "log.npz", **make_controller_dataset(controller))
    run = train_candidate(tmp_path / "run", None, 4, data__source=str(tmp_path / "log.npz"))
    assert main(["select", run, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["choice"] is None
    assert "is deterministic" in result["reason"]


def test_unexcited_action_excludes_only_policies_that_change_it(tmp_path):
    data = make_controller_dataset(
        lambda x, noise: np.column_stack([noise[:, 0], np.clip(-x[:, 1], -1, 1)]), 2
    )
    data["actions"][:2, 1] = -1, 1  # the full range, so that policies are not rescaled
    changes, keeps = (
        train_candidate(tmp_path / "a", data, 4),
        train_candidate(tmp_path / "b", data, 1),
    )
    result = select([changes, keeps], data, updates=SHORT_UPDATES)
    assert result.choice == keeps
    assert "action 1" in get_candidates(result)["a"].unsupported
    assert select(changes, data, updates=SHORT_UPDATES).choice is None


def test_extrapolation_is_penalized(tmp_path):
    """The reward increases with x throughout the dataset, which has no data beyond its range."""
    data = make_controller_dataset(lambda x, noise: np.clip(noise - 2 * x, -1, 1))
    data["rewards"] = data["next_observations"][:, 0] - OFFSET
    far, near = (
        train_candidate(tmp_path / "far", data, 4, 50),
        train_candidate(tmp_path / "near", data, 2, 0.2),
    )
    result = select([far, near], data, updates=SHORT_UPDATES)
    assert result.choice == near
    assert get_candidates(result)["far"].energy > 0 > get_candidates(result)["near"].energy
    alone = select(far, data, updates=SHORT_UPDATES)
    assert alone.choice is None
    assert "outside the dataset's range" in alone.reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda arrays: {name: column[:100] for name, column in arrays.items()}, "100 transitions"),
        (lambda arrays: {name: column[::-1] for name, column in arrays.items()}, "not consecutive"),
        (lambda arrays: arrays | {"rewards": np.ones(2000)}, "reward is constant"),
    ],
)
def test_abstains_for_insufficient_dataset(change, reason, tmp_path):
    data = change(DATASET)
    result = select(train_candidate(tmp_path, data, 4), data)
    assert result.choice is None
    assert reason in result.reason


@pytest.mark.parametrize("seed", [0, MODEL_SEED, MODEL_SEED + 1])
def test_model_seed_differs_from_run_seed(seed):
    assert get_model_seed(SimpleNamespace(config=SimpleNamespace(seed=seed))) != seed


def test_short_segment_counts_only_if_terminated():
    indices = np.arange(12)
    arrays = {
        "observations": indices * 1.0,
        "next_observations": indices + 1.0,
        "actions": indices * 1.0,
    }
    arrays |= {"rewards": indices, "terminals": indices == 1, "timeouts": np.isin(indices, [3, 11])}
    arrays["next_observations"][[1, 3]] = -1
    data = ebpo.load_dataset(arrays)
    returns = sample_segments(data, 0.5, 3).compute_returns(data.rewards, absorbing_reward=-8)
    assert sorted(returns) == [0 + 1 / 2 - 8 / 4, 4 + 5 / 2 + 6 / 4, 7 + 8 / 2 + 9 / 4]


def test_invalid_input_is_reported(directory, tmp_path, capsys):
    fast = str(directory / "runs/fast")
    other = train_candidate(tmp_path / "other", apply_units(make_line_dataset(seed=1)), 4)
    unfinished = train_candidate(tmp_path / "unfinished", DATASET, 4)
    next(Path(unfinished).glob("agent-*.ckpt")).unlink()
    for arguments, message in [
        ([fast, other], "trained on different datasets"),
        ([other], "pass it with --data"),
        ([other, "--data", str(directory / "log.npz")], "not the dataset"),
        ([fast, str(tmp_path)], "not a run directory"),
        ([fast, unfinished], "no policy yet"),
        ([fast, "--horizon", "21"], "two segments of 21 steps"),
        ([fast, "--horizon", "0"], "horizon must be"),
        ([fast, "--ending", "goal"], "ending must be"),
        ([fast, "--discount", "nan"], "discount must be"),
    ]:
        assert main(["select", *arguments]) == 1
        assert message in capsys.readouterr().err
