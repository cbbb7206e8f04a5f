import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ebpo.envs.behavior import INDUSTRIAL_POLICIES
from ebpo.envs.evaluate import compute_episode_returns
from ebpo.envs.generated import load_generated
from ebpo.envs.industrial import Noise, Plants
from ebpo.envs.tasks import find_task


def test_simulator_reproduces_siemens_traces(reference_data):
    with np.load(reference_data / "ib" / "siemens_reference_traces.npz") as file:
        traces = dict(file)
    states = dict(zip(traces["state_columns"], traces["states"].T, strict=True))  # [step, plant]
    samples = dict(zip(traces["noise_columns"], traces["noise"].T, strict=True))

    def get_noise(step):
        exponential, spike_size, has_spike = (
            np.array([samples[f"{k}_v"][step], samples[f"{k}_g"][step]]) for k in "EUB"
        )
        return Noise(
            exponential, spike_size, 1 - has_spike, samples["xi"][step], samples["n"][step]
        )

    plants, rewards, frames = Plants(traces["setpoints"], get_noise(0)), [], []
    for step in range(1000):
        rewards.append(plants.step(traces["actions"][:, step], get_noise(step + 1)))
        frames.append(plants.observations[:, :6])
    np.testing.assert_allclose(100 * np.array(rewards), states["reward"], rtol=0, atol=1e-9)
    expected = np.stack([states[name] for name in "pvghfc"], axis=-1)
    np.testing.assert_allclose(frames, expected, rtol=1e-6, atol=1e-9)


# Returns in Siemens' simulator, over 50 episodes for "bad" and 500 for the others.
@pytest.mark.parametrize(
    ("policy", "mean", "std"),
    [("bad", -326.8, 0.2), ("mediocre", -78.26, 1.36), ("optimized", -59.70, 0.59)],
)
def test_behavior_returns_match_siemens_simulator(policy, mean, std):
    returns = compute_episode_returns(
        find_task("ib"), INDUSTRIAL_POLICIES[policy], episode_count=20, seed=0
    )
    standard_error = std / 20**0.5
    assert returns.mean() == pytest.approx(mean, abs=3 * standard_error + 0.05)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_environment_follows_the_gymnasium_api():
    check_env(gymnasium.make("ebpo/IndustrialBenchmark-v0").unwrapped, skip_render_check=True)
    observation, _ = gymnasium.make("ebpo/IndustrialBenchmark-v0", set_point=40).reset(seed=0)
    assert observation[:4].tolist() == [40, 50, 50, 50]
    assert (observation.reshape(30, 6) == observation[:6]).all()


def test_dataset_has_stacked_frames_and_epsilon_uniform_actions():
    data = load_generated("ib-mediocre-0.4,rows=4500")
    assert (data.task, data.frames, data.newest_first) == ("ib", 30, True)
    assert np.flatnonzero(data.timeouts).tolist() == [999, 1999, 2999, 3999, 4499]
    assert not data.terminals.any()
    assert (data.next_observations[:, 6:] == data.observations[:, :-6]).all()
    is_within_episode = ~data.timeouts[:-1]
    assert (data.next_observations[:-1] == data.observations[1:])[is_within_episode].all()
    _, velocity, _, _, fatigue, consumption = data.next_observations[:, :6].T
    np.testing.assert_allclose(data.rewards, -(consumption + 3 * fatigue) / 100, rtol=1e-5)
    np.testing.assert_allclose(velocity, data.observations[:, 1] + data.actions[:, 0], rtol=1e-5)
    is_uniform = data.actions != INDUSTRIAL_POLICIES["mediocre"](data.observations)
    assert is_uniform.all(1).mean() == is_uniform.any(1).mean() == pytest.approx(0.4, abs=0.03)


def test_uniform_dataset_matches_the_published_statistics():
    data = load_generated("ib-global-1.0")
    frames = data.observations[:, :6].astype(float)
    assert len(data) == 100_000
    np.testing.assert_allclose(frames.mean(0), [70, 50.2, 48.3, 46.5, 41.3, 188.9], rtol=0.12)
    np.testing.assert_allclose(frames.std(0), [0, 12.0, 30.4, 28.9, 33.0, 135.5], rtol=0.25)
