"""The task definition, the built-in tasks, and lookup by name."""

import json
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box

from ebpo.envs import industrial, locomotion, neorl2, robotics
from ebpo.envs.dict_observations import flatten_dict_observations
from ebpo.envs.locomotion import MUJOCO_ENVS
from ebpo.errors import UserError, flatten_message, make_unknown_name_error

log = logging.getLogger(__name__)

DEFAULT_MAX_STEPS = 10_000  # for an environment without a time limit


@dataclass(frozen=True)
class Task:
    """An environment, with its termination function and score scale."""

    name: str
    make: Callable[[], gymnasium.Env]
    # Maps a tensor of unscaled next observations [..., observation] to booleans [...].
    # If None, termination is learned from the dataset's terminal flags.
    terminated: Callable[[Any], Any] | None = None
    reference: tuple[float, float] | None = None  # the returns that score 0 and 100
    discount: float = 1.0  # of the reported return
    max_steps: int = DEFAULT_MAX_STEPS  # evaluation and collection truncate longer episodes
    can_terminate: bool = True  # if false, a dataset's terminal flags are read as timeouts
    padded_size: int | None = None  # the observation size of datasets that append zero columns
    ending: str = "auto"  # the default of data.ending

    def score(self, episode_return: float) -> float:
        """Return D4RL's normalized score, or `episode_return` if the task has no score scale."""
        if self.reference is None:
            return episode_return
        low, high = self.reference
        return 100 * (episode_return - low) / (high - low)

    def get_spaces(self) -> tuple[Box, Box]:
        """Return the observation and action spaces. Both must be one-dimensional boxes."""
        with self.make() as env:
            observations, actions = env.observation_space, env.action_space
        if not (isinstance(actions, Box) and actions.dtype.kind == "f" and len(actions.shape) == 1):
            raise UserError(
                f"task {self.name} has action space {_describe_space(actions)}; "
                "expected a vector of continuous actions, not discrete ones"
            )
        if not (isinstance(observations, Box) and len(observations.shape) == 1):
            raise UserError(
                f"task {self.name} has observation space {_describe_space(observations)}; "
                "expected a numeric vector, not images or categories"
            )
        return observations, actions

    def check_sizes(self, observation_size: int, action_size: int, owner: str) -> Box:
        """Check the sizes of `owner` (such as "the policy's"), and return the action space."""
        spaces, sizes = self.get_spaces(), (observation_size, action_size)
        for kind, space, size in zip(("observations", "actions"), spaces, sizes, strict=True):
            if space.shape != (size,):
                raise UserError(
                    f"task {self.name} has {kind} of shape {space.shape}, "
                    f"but {owner} have shape {(size,)}"
                )
        return spaces[1]


def _define_d4rl_task(name: str, terminated: Any, reference: Any, **fields: Any) -> Task:
    make_env = partial(locomotion.make_mujoco_env, name)
    return Task(name, make_env, terminated, reference, ending="failure", **fields)


def _make_registered_env(spec: EnvSpec) -> gymnasium.Env:
    try:
        if robotics.is_robotics_env(spec):
            return flatten_dict_observations(robotics.make_robotics_env(spec))
        return flatten_dict_observations(gymnasium.make(spec, disable_env_checker=True))
    except Exception as error:  # a missing package or an invalid argument can raise any type
        raise UserError(f"Gymnasium cannot make {spec.id}: {flatten_message(error)}") from error


_make_industrial_env = partial(_make_registered_env, gymnasium.spec(industrial.ENV_ID))
# The score scales are those of D4RL's infos.py and NeoRL-2's info.py.
_BUILTIN_TASKS = {
    task.name: task
    for task in (
        _define_d4rl_task("halfcheetah", None, (-280.178953, 12135.0), can_terminate=False),
        _define_d4rl_task("hopper", locomotion.is_hopper_terminated, (-20.272305, 3234.3)),
        _define_d4rl_task("walker2d", locomotion.is_walker_terminated, (1.629008, 4592.3)),
        # D4RL's Ant has 84 more columns, for contact forces that its MuJoCo reported as 0.
        _define_d4rl_task("ant", locomotion.is_ant_terminated, (-325.6, 3879.7), padded_size=111),
        Task("ant-angle", locomotion.AntAngle, locomotion.is_ant_terminated, ending="failure"),
        Task("halfcheetah-jump", locomotion.HalfCheetahJump, can_terminate=False),
        Task("ib", _make_industrial_env, discount=0.97, can_terminate=False),
        Task("dmsd", neorl2.DoubleMassSpringDamper, None, (30.60, 849.51), can_terminate=False),
        Task(
            "safety-halfcheetah",
            neorl2.SafetyHalfCheetah,
            None,
            (-283.0, 2507.0),
            can_terminate=False,
        ),
    )
}
_TASKS = dict(_BUILTIN_TASKS)
_NON_TERMINATING = {"HalfCheetah", "HumanoidStandup", "Pendulum", "Pusher", "Reacher", "Swimmer"}
# Dataset names, and the Gym IDs that D4RL used and Gymnasium has removed.
_ALIAS_PATTERN = re.compile(
    f"({'|'.join(MUJOCO_ENVS)})"
    r"(?:-(?:random|medium|expert|mixed|full)(?:[-_](?:replay|expert))?(?:-v[012])?|-v[23])"
    r"|(ib)-[a-z]+-[\d.]+"
)


def register_task(task: Task) -> Task:
    """Make `task.name` a valid value of the `task` setting, replacing any task of that name."""
    _TASKS[task.name.lower()] = task
    return task


def find_task(name: str) -> Task:
    """Look up a task name, a D4RL dataset name, a Gymnasium ID, or a Gymnasium spec in JSON.

    `name` may come from an untrusted file, so it can select only what is already registered.
    """
    if name.lstrip().startswith("{"):
        return _parse_task_spec(name)
    key = name.strip().lower()
    if key not in _TASKS and (alias := _ALIAS_PATTERN.fullmatch(key)):
        key = alias[1] or alias[2]
    return _TASKS.get(key) or _find_gymnasium_task(name, {}, None)


@cache  # logs the warning only once
def _parse_task_spec(spec_json: str) -> Task:
    try:
        spec = json.loads(spec_json)
    except ValueError as error:
        raise UserError(f"task {spec_json!r} is not a Gymnasium spec in JSON: {error}") from error
    env_id, kwargs, limit = spec.get("id"), spec.get("kwargs") or {}, spec.get("max_episode_steps")
    is_valid_limit = limit is None or (type(limit) is int and limit > 0)
    if not (isinstance(env_id, str) and isinstance(kwargs, dict) and is_valid_limit):
        raise UserError(
            "a Gymnasium spec needs a string `id`, a mapping `kwargs` and a positive integer "
            f"or null `max_episode_steps`, got {env_id!r}, {kwargs!r} and {limit!r}"
        )
    kwargs.pop("render_mode", None)
    task = _find_gymnasium_task(env_id, kwargs, limit)
    if spec.get("additional_wrappers"):
        log.warning(
            "%s was recorded with wrappers, which are not restored from a file. "
            "If they changed its observations, actions or rewards, register the task yourself.",
            env_id,
        )
        task = replace(task, can_terminate=True)  # a wrapper may have ended the recorded episodes
    scores = {key: spec[key] for key in ("ref_min_score", "ref_max_score") if key in spec}
    if not scores:
        return task
    values = [value for value in scores.values() if type(value) in (int, float)]
    if len(set(filter(math.isfinite, values))) != 2:
        raise UserError(
            f"ref_min_score and ref_max_score must be two different finite numbers, got {scores}"
        )
    fields = json.loads(task.name) if task.name.startswith("{") else {"id": task.name}
    return replace(task, name=json.dumps(fields | scores), reference=(values[0], values[1]))


def _find_gymnasium_task(env_id: str, kwargs: dict[str, Any], time_limit: int | None) -> Task:
    for value in (env_id, *kwargs.values()):  # some environments take another's ID as an argument
        if isinstance(value, str) and ":" in value:
            raise UserError(
                f"{value!r} names a module, which a task may not import; "
                "import it in a --plugin file, and give only the environment ID"
            )
    robotics.register_robotics_envs(env_id)
    specs = {key.lower(): spec for key, spec in gymnasium.registry.items()}
    default_spec = specs.get(env_id.strip().lower())
    if default_spec is None:
        raise make_unknown_name_error("task", env_id, [*_TASKS, *gymnasium.registry])
    time_limit = time_limit or default_spec.max_episode_steps
    spec = replace(default_spec, kwargs=default_spec.kwargs | kwargs, max_episode_steps=time_limit)
    fields = {"id": spec.id, "kwargs": kwargs, "max_episode_steps": time_limit}
    family = spec.name if spec.namespace is None else ""
    task = Task(
        spec.id if spec == default_spec else json.dumps(fields),  # valid input for find_task
        partial(_make_registered_env, spec),
        max_steps=time_limit or DEFAULT_MAX_STEPS,
        can_terminate=spec.id != industrial.ENV_ID and family not in _NON_TERMINATING,
    )
    task.get_spaces()  # rejects unsupported spaces

    # Arguments other than D4RL's can change the observation, the healthy ranges or the reward.
    name = family.lower()
    if name not in MUJOCO_ENVS or not kwargs.items() <= MUJOCO_ENVS[name][1].items():
        return task
    d4rl_task = _BUILTIN_TASKS[name]
    reference = d4rl_task.reference if time_limit == default_spec.max_episode_steps else None
    return replace(task, terminated=d4rl_task.terminated, reference=reference, ending="failure")


def _describe_space(space: gymnasium.Space) -> str:
    name = type(space).__name__
    return f"{name}({space.dtype}, shape {space.shape})" if isinstance(space, Box) else name
