"""One observation, which a NumPy trace computes, gives the action that torch gives for a batch."""

import pickle

import numpy as np
import pytest
import torch
from fixtures import make_line_dataset, make_small_config

import ebpo
from ebpo.data.spec import CHUNK_ROWS, Spec
from ebpo.nets.actors import DeterministicActor
from ebpo.nets.incremental import IncrementalActor
from ebpo.nets.limits import ActionLimits
from ebpo.runs.numpy_trace import TracedFunction
from ebpo.runs.policy import Policy

VECTORS = 3 * np.random.default_rng(0).standard_normal((20, 4), np.float32)


def reject_fallback(*rows):
    raise AssertionError("the function was not traced")


def assert_matches_torch(traced, function):
    expected = function(torch.from_numpy(VECTORS)).numpy(force=True)
    np.testing.assert_allclose([traced(vector) for vector in VECTORS], expected, atol=1e-5)


def make_incremental_actor():
    actor = IncrementalActor(torch.randn(4, 3), 2, [8, 8], previous=slice(2, 4))
    for tensor in actor.state_dict().values():
        tensor.normal_(0, 0.3)
    return actor


@pytest.mark.parametrize(
    "make_actor", [lambda: DeterministicActor(4, 2, [8, 8]), make_incremental_actor]
)
def test_trace_follows_changes_of_weights(make_actor):
    actor = make_actor()
    traced = TracedFunction(actor, reject_fallback)
    assert_matches_torch(traced, actor)
    actor.load_state_dict(make_actor().state_dict())
    assert_matches_torch(traced, actor)
    for parameter in actor.parameters():
        parameter.data = -parameter.data
    assert_matches_torch(traced, actor)


def test_trace_applies_bounds_rate_limits_and_binary_actions():
    low, high, max_change = np.zeros(3), np.array([10.0, 10, 1]), np.array([2, np.inf, np.inf])
    limits = ActionLimits(low, high, max_change, is_binary=np.array([False, False, True]))
    traced, previous = TracedFunction(limits, reject_fallback), np.array([5.0, 5, 0])
    assert traced(np.array([9, 11, 0.6]), previous).tolist() == [7, 10, 1]
    assert traced(np.array([0, 0.1, 0.4]), previous).tolist() == [3, 0.1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tanh() if x[0, 0] > 0 else x * 2,
        lambda x: x.sin(),
        lambda x: x.clamp(min=0),
        lambda x: x.clamp(0),
        lambda x: torch.relu_(x[..., :]) + x,
    ],
)
def test_unsupported_function_uses_fallback(function):
    traced = TracedFunction(function, lambda row: function(torch.tensor(row)).numpy())
    for vector in np.array([[-1, 2], [1, -2]], np.float32):
        np.testing.assert_array_equal(traced(vector), function(torch.tensor(vector[None]))[0])


@pytest.mark.parametrize("name", ["sac", "td3_bc", "iql", "ebpo", "bcq"])
def test_policy_gives_same_action_for_vector_and_batch(name, tmp_path):
    config = make_small_config(name, run_dir=tmp_path)
    policy = ebpo.train(config, data=make_line_dataset(dimensions=4)).policy
    expected = policy(VECTORS)
    np.testing.assert_allclose([policy(vector) for vector in VECTORS], expected, atol=1e-5)
    assert policy._act_on_vector.is_supported == (name != "bcq")
    with torch.inference_mode():
        np.testing.assert_allclose(
            ebpo.load_run(tmp_path).policy(VECTORS[0]), expected[0], atol=1e-5
        )


class GainAgent:
    """A user's agent, with Python state and more observations than a chunk has rows."""

    size, gain, device = CHUNK_ROWS + 1, 0.5, torch.device("cpu")
    spec = Spec(
        *(np.ones(size), np.full(size, 2.0), np.zeros(1), np.full(1, 8.0)),
        *(0, 1, 0, 1, False, False, 1, True, (), ()),
    )

    def act(self, observation):
        return observation[..., -1:] * self.gain


def test_policy_calls_user_defined_act_every_time():
    policy, observation = Policy(GainAgent()), np.full(GainAgent.size, 3.0)
    assert policy(observation) == [6]
    policy.agent.gain = -0.5
    assert policy(observation) == pickle.loads(pickle.dumps(policy))(observation) == [2]
