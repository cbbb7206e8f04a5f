"""The environments of gymnasium-robotics, an optional dependency."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ebpo.errors import UserError

_ENV_ID = re.compile(r"AntMaze_|PointMaze_|AdroitHand|FrankaKitchen", re.IGNORECASE)


def register_robotics_envs(env_id: str) -> None:
    """Import gymnasium-robotics if `env_id` is one of its mazes, Adroit tasks or Kitchen."""
    if _ENV_ID.match(env_id.strip()):
        try:
            import_module("gymnasium_robotics")
        except ImportError as error:
            hint = 'install it with `pip install "ebpo[robotics]"`'
            raise UserError(f"{env_id} needs gymnasium-robotics; {hint}") from error


def is_robotics_env(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium_robotics.")


def make_robotics_env(spec: EnvSpec) -> gymnasium.Env:
    # In version 1.4.2, these two compare a joint type with an enum, which fails under MuJoCo 4.2.
    utilities: Any = import_module("gymnasium_robotics.utils.mujoco_utils")
    utilities.get_joint_qpos = lambda model, data, name: data.joint(name).qpos.copy()
    utilities.get_joint_qvel = lambda model, data, name: data.joint(name).qvel.copy()
    env = gymnasium.make(spec, disable_env_checker=True)
    if model_path := getattr(env.unwrapped, "tmp_xml_file_path", None):
        Path(model_path).unlink(missing_ok=True)  # each maze would leave one temporary file
    return env
