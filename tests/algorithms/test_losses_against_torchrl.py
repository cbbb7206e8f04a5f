"""Losses that TorchRL also has, on the same weights, batch and noise."""

import pytest
import torch
from oracles import assert_losses, build_frozen_module, sample_normal, sample_uniform
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchrl")


class ReferenceMLP(nn.Sequential):
    """A copy of an MLP, or of one ensemble member, built from torch.nn layers."""

    def __init__(self, mlp, member=..., head=None):
        super().__init__()
        self.head = head or (lambda output: output)
        for weight, bias in zip(mlp.weights, mlp.biases, strict=True):
            linear = nn.Linear(*weight[member].shape)
            linear.load_state_dict({"weight": weight[member].T, "bias": bias[member][0]})
            norm = nn.LayerNorm(linear.out_features, elementwise_affine=False)
            self.extend([linear, nn.ReLU(), norm if mlp.norm else nn.Identity()])
        del self[-2:]

    def forward(self, *inputs):
        return self.head(super().forward(torch.cat(inputs, dim=-1)))


def make_critics(mlp):
    return [
        ValueOperator(ReferenceMLP(mlp, k), in_keys=["observation", "action"]) for k in range(2)
    ]


def make_deterministic_actor(actor):
    return TensorDictModule(ReferenceMLP(actor.net, head=torch.tanh), ["observation"], ["action"])


def make_stochastic_actor(actor, head, distribution):
    module = TensorDictModule(ReferenceMLP(actor.net, head=head), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=distribution)


def make_tanh_normal_actor(actor):
    return make_stochastic_actor(
        actor, lambda output: (output[..., :2], output[..., 2:].exp()), TanhNormal
    )


def copy_target_critics(loss, agent):
    loss.make_value_estimator(gamma=agent.config.discount)
    targets = [TensorDict.from_module(critic) for critic in make_critics(agent.target_critic.net)]
    loss.target_qvalue_network_params.data.update_(torch.stack(targets).data)
    return loss


def sample_in_torchrl_layout(sample, row_count):
    """Map [samples, batch] to TorchRL's layout, in which a state's samples are consecutive."""
    if row_count == 64:
        return sample(64, 2)
    return sample(row_count // 64, 64, 2).transpose(0, 1).reshape(row_count, 2)


@pytest.fixture(autouse=True)
def fix_noise(monkeypatch):
    def sample_noise(shape, **_):
        return sample_in_torchrl_layout(sample_normal, shape[0])

    monkeypatch.setattr("torch.distributions.normal._standard_normal", sample_noise)
    monkeypatch.setattr(torch, "randn_like", lambda tensor: sample_normal(*tensor.shape))


@pytest.mark.parametrize("name", ["sac", "mopo"])
def test_sac_losses_match_torchrl(name, monkeypatch):
    agent, transitions, batch = build_frozen_module(monkeypatch, name)
    options = {"loss_function": "l2", "alpha_init": float(agent.temperature())}
    loss = objectives.SACLoss(
        make_tanh_normal_actor(agent.actor),
        make_critics(agent.critic),
        target_entropy=-2,
        **options,
    )
    output = copy_target_critics(loss, agent)(transitions)
    expected = {"critic": "loss_qvalue", "actor": "loss_actor", "temperature": "loss_alpha"}
    assert_losses(agent, batch, **{name: output[key] for name, key in expected.items()})


def test_cql_losses_match_torchrl(monkeypatch):
    agent, transitions, batch = build_frozen_module(
        monkeypatch, "cql", algorithm__conservative_weight=3
    )
    options = {"loss_function": "l2", "alpha_init": float(agent.temperature()), "num_random": 3}
    loss = objectives.CQLLoss(
        make_tanh_normal_actor(agent.actor),
        make_critics(agent.critic),
        min_q_weight=3,
        target_entropy=-2,
        **options,
    )
    copy_target_critics(loss, agent)
    monkeypatch.setattr(
        torch.Tensor,
        "uniform_",
        lambda t, *_: 2 * sample_in_torchrl_layout(sample_uniform, len(t)) - 1,
    )
    transitions["action"].clamp_(-0.99, 0.99)  # the two libraries clamp actions at different bounds
    output = loss(transitions)
    critic = output["loss_qvalue"] + output["loss_cql"]
    assert_losses(agent, batch, critic=critic, actor=output["loss_actor_bc"])
    agent.clock.fill_(agent.config.warmup)
    assert_losses(agent, batch, actor=output["loss_actor"])


def test_td3_bc_losses_match_torchrl(monkeypatch):
    agent, transitions, batch = build_frozen_module(monkeypatch, "td3_bc")
    actor = make_deterministic_actor(agent.actor)
    loss = objectives.TD3BCLoss(
        actor, make_critics(agent.critic), bounds=(-1, 1), loss_function="l2"
    )
    target = TensorDict.from_module(make_deterministic_actor(agent.target_actor.net))
    loss.target_actor_network_params.data.update_(target.data)
    output = copy_target_critics(loss, agent)(transitions)
    assert "actor_loss" not in agent(batch, 0)
    assert_losses(agent, batch, 1, critic=output["loss_qvalue"], actor=output["loss_actor"])


def test_iql_losses_match_torchrl(monkeypatch):
    agent, transitions, batch = build_frozen_module(monkeypatch, "iql")
    scale = agent.actor.log_std.detach().exp()
    actor = make_stochastic_actor(
        agent.actor, lambda output: (output.tanh(), scale.expand(64, 2)), IndependentNormal
    )
    value = ValueOperator(ReferenceMLP(agent.value), in_keys=["observation"])
    loss = objectives.IQLLoss(
        actor, make_critics(agent.critic), value, loss_function="l2", temperature=3, expectile=0.7
    )
    output = copy_target_critics(loss, agent)(transitions)
    assert_losses(
        agent,
        batch,
        critic=output["loss_qvalue"],
        value=output["loss_value"],
        actor=output["loss_actor"],
    )


def test_bc_losses_match_torchrl(monkeypatch):
    agent, transitions, batch = build_frozen_module(monkeypatch, "bc")
    output = objectives.BCLoss(make_deterministic_actor(agent.actor), loss_function="mse")(
        transitions
    )
    assert_losses(agent, batch, actor=output["loss_bc"])
