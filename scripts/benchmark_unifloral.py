"""Times Unifloral's updates with ebpo's network and batch sizes, and prints one JSON line.

It imports neither torch nor ebpo, and runs in its own environment (on a GPU, "jax[cuda13]"):

    pip install jax==0.12.2 flax==0.12.13 optax==0.2.9 distrax==0.1.9 tyro==1.0.17
    git clone https://github.com/EmptyJackson/unifloral CHECKOUT
    git -C CHECKOUT checkout f2dc1278eae18ed3e22c92255119c54885414d17
    python scripts/benchmark_unifloral.py CHECKOUT sac --dataset FILE.npz --seconds 3 --runs 16

The rate counts critic updates (actor updates for bc), summed over runs, and excludes compilation.
Networks that have three hidden layers in Unifloral are replaced by equivalents with two.
CQL is omitted: Unifloral's update has a fixed 3 sampled actions per state, where ebpo's has 9.
On a GPU, JAX multiplies float32 matrices in TF32 unless JAX_DEFAULT_MATMUL_PRECISION=highest.
"""

import argparse
import importlib
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import distrax
import jax
import numpy as np
from flax import linen
from jax import numpy as jnp

MODULE_NAMES = {name: name for name in ("bc", "td3_bc", "iql", "rebrac", "mopo")} | {"sac": "sac_n"}
HIDDEN_SIZES, BATCH_SIZE, CRITIC_COUNT, ENSEMBLE_SIZE = (256, 256), 256, 2, 5
MOPO_SETTINGS = {
    "rollout_batch_size": 5000,
    "rollout_length": 5,
    "rollout_interval": 250,
    "dataset_sample_ratio": 0.05,
}
SCAN_LENGTH = MOPO_SETTINGS["rollout_interval"]  # so that every scan has one rollout round


def apply_hidden_layers(features, layer_norm=False):
    for size in HIDDEN_SIZES:
        features = linen.relu(linen.Dense(size)(features))
        if layer_norm:  # without affine parameters, as in ebpo
            features = linen.LayerNorm(use_bias=False, use_scale=False)(features)
    return features


class Critic(linen.Module):
    layer_norm: bool

    @linen.compact
    def __call__(self, observation, action):
        features = apply_hidden_layers(jnp.concatenate([observation, action], -1), self.layer_norm)
        return linen.Dense(1)(features)[..., 0]


class Actor(linen.Module):
    action_size: int
    is_stochastic: bool

    @linen.compact
    def __call__(self, observation):
        features = apply_hidden_layers(observation)
        mean = linen.Dense(self.action_size)(features)
        if not self.is_stochastic:
            return distrax.Transformed(distrax.Deterministic(mean), distrax.Tanh())
        log_std = linen.Dense(self.action_size)(features).clip(-5, 2)
        return distrax.Transformed(distrax.Normal(mean, jnp.exp(log_std)), distrax.Tanh())


def import_algorithm(checkout, name):
    """Call this before any JAX computation, because the module sets XLA_FLAGS."""
    sys.modules.update({stub: ModuleType(stub) for stub in ("d4rl", "gym", "wandb")})
    sys.path.insert(0, str(checkout / "algorithms"))
    jax.tree_map = jax.tree.map  # an alias that JAX 0.6 removed
    return importlib.import_module(MODULE_NAMES[name])


def load_transitions(module, path):
    with np.load(path) as arrays:
        columns = {
            "obs": arrays["observations"],
            "action": arrays["actions"],
            "reward": arrays["rewards"],
            "next_obs": arrays["next_observations"],
            "next_action": np.roll(arrays["actions"], -1, 0),
            "done": arrays["terminals"],
        }
    return module.Transition(*(jnp.asarray(columns[key]) for key in module.Transition._fields))


def build_networks(module, name, dataset):
    """Return {role: (network, example inputs)}, in the order of `make_train_step`'s parameters."""
    observation, action = dataset.obs[0], dataset.action[0]
    statistics = dataset.obs.mean(0), dataset.obs.std(0)
    if name in ("bc", "td3_bc", "iql"):  # Unifloral's own networks have HIDDEN_SIZES
        actor_class = module.TanhGaussianActor if name == "iql" else module.DeterministicTanhActor
        actor = actor_class(len(action), *statistics)
        critic = None if name == "bc" else module.DualQNetwork(*statistics)
    else:
        actor = Actor(len(action), is_stochastic=name != "rebrac")
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        ensemble_class = linen.vmap(
            Critic, in_axes=None, out_axes=-1, axis_size=CRITIC_COUNT, **axes
        )
        critic = ensemble_class(layer_norm=name == "rebrac")
    networks = {"actor": (actor, [observation])}
    if name in ("sac", "mopo"):
        networks |= {"vec_q": (critic, [observation, action]), "alpha": (module.EntropyCoef(), [])}
    elif name != "bc":
        networks["dual_q"] = critic, [observation, action]
    if name == "iql":
        networks["value"] = module.StateValueFunction(*statistics), [observation]
    return networks


def build_rollout_function(module, config, dataset):
    """Use an untrained ensemble whose members are all elite."""
    sizes = dataset.obs.shape[1], dataset.action.shape[1]
    model = module.EnsembleDynamicsModel(*sizes, ENSEMBLE_SIZE, n_layers=4, layer_size=200)
    parameters = model.init(jax.random.key(0), jnp.zeros(sum(sizes)))
    # Terminations do not change the work, because all shapes are static.
    termination_fn = importlib.import_module("termination_fns").get_termination_fn("halfcheetah")
    dynamics = module.EnsembleDynamics(model, parameters, jnp.arange(ENSEMBLE_SIZE), termination_fn)
    dynamics.dataset = dataset
    return dynamics.make_rollout_fn(
        config.rollout_batch_size, config.rollout_length, config.step_penalty_coef
    )


def build_training(module, name, config, dataset):
    """Return Unifloral's train step, and a function from a seed to its initial carry."""
    networks = build_networks(module, name, dataset)
    step_arguments = [*(network.apply for network, _ in networks.values()), dataset]
    if name == "mopo":
        step_arguments.append(build_rollout_function(module, config, dataset))

    def create_carry(seed):
        rng, *network_rngs = jax.random.split(jax.random.PRNGKey(seed), 1 + len(networks))
        states = {
            role: module.create_train_state(config, network_rng, *networks[role])
            for role, network_rng in zip(networks, network_rngs, strict=True)
        }
        roles = (field.removesuffix("_target") for field in module.AgentTrainState._fields)
        agent_state = module.AgentTrainState(*(states[role] for role in roles))
        if name != "mopo":
            return rng, agent_state
        capacity = config.rollout_batch_size * config.rollout_length * config.model_retain_epochs
        model_buffer = jax.tree.map(lambda array: jnp.zeros((capacity, *array.shape[1:])), dataset)
        return rng, agent_state, model_buffer

    return module.make_train_step(config, *step_arguments), create_carry


def compile_scan(train_step, create_carry, run_count):
    """Return a compiled function that runs SCAN_LENGTH steps of every run, and its first carry."""

    def run_scan(carry):
        return jax.lax.scan(train_step, carry, length=SCAN_LENGTH)

    if run_count == 1:
        carry = jax.jit(create_carry)(0)
    else:
        # Runs share their step counters, the only int32 leaves. With a batched counter, vmap would
        # convert MOPO's `cond` to a `select`, which generates rollouts at every step.
        carry = jax.jit(jax.vmap(create_carry))(jnp.arange(run_count))
        axes = jax.tree.map(lambda leaf: None if leaf.dtype == jnp.int32 else 0, carry)
        carry = jax.tree.map(lambda leaf, axis: leaf[0] if axis is None else leaf, carry, axes)
        run_scan = jax.vmap(run_scan, in_axes=(axes,), out_axes=(axes, 0))
    return jax.jit(run_scan, donate_argnums=0).lower(carry).compile(), carry


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="the root directory of Unifloral's repository")
    parser.add_argument("algorithm", choices=MODULE_NAMES)
    parser.add_argument("--dataset", type=Path, required=True, help="an .npz file of transitions")
    parser.add_argument("--seconds", type=float, default=3, help="the minimum timed duration")
    parser.add_argument("--runs", type=int, default=1, help="independent runs under jax.vmap")
    arguments = parser.parse_args()
    if arguments.runs < 1 or not arguments.seconds > 0:
        parser.error("--runs and --seconds must be positive")
    if not (arguments.checkout / "algorithms").is_dir():
        parser.error(f"checkout {arguments.checkout} has no directory 'algorithms'")

    name = arguments.algorithm
    module = import_algorithm(arguments.checkout, name)
    config = module.Args(batch_size=BATCH_SIZE, **(MOPO_SETTINGS if name == "mopo" else {}))
    training = build_training(module, name, config, load_transitions(module, arguments.dataset))
    run_scan, carry = compile_scan(*training, arguments.runs)
    carry, losses = jax.block_until_ready(run_scan(carry))  # warm-up

    scan_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < arguments.seconds:
        previous_losses = losses
        carry, losses = run_scan(carry)
        jax.block_until_ready(previous_losses)  # one scan stays queued, so the device never idles
        scan_count += 1
    jax.block_until_ready(carry)
    seconds = time.perf_counter() - start

    updates_per_step = getattr(config, "num_critic_updates_per_step", 1)
    update_count = scan_count * SCAN_LENGTH * updates_per_step * arguments.runs
    result = {
        "algorithm": name,
        "runs": arguments.runs,
        "updates_per_second": update_count / seconds,
        "updates": update_count,
        "seconds": seconds,
        "losses_are_finite": all(bool(np.isfinite(loss).all()) for loss in losses.values()),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
