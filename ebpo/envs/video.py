"""Video recording of an evaluation episode."""

import itertools
import math
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.wrappers import TransformObservation
from tqdm.auto import tqdm

from ebpo.envs.evaluate import compute_episode_returns
from ebpo.envs.tasks import Task
from ebpo.errors import UserError, flatten_message
from ebpo.io import write_atomically
from ebpo.outputs import VIDEO_COMMENT, check_output

MAX_FPS = 30  # rendering dominates the cost, so frames above this rate are skipped


def record_video(
    task: Task, policy: Callable[[np.ndarray], np.ndarray], seed: int, path: str | Path
) -> None:
    """Write the first evaluation episode of `seed` as an MP4 file that plays in real time."""
    # Gymnasium's RecordVideo keeps all frames in memory, cannot skip any, and requires MoviePy.
    path = check_output(path, ".mp4")
    import av

    env = task.make()
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        raise UserError(f"cannot render task {task.name}: it has no render mode rgb_array")
    env.unwrapped.render_mode = "rgb_array"
    step_rate = Fraction(env.metadata.get("render_fps", MAX_FPS)).limit_denominator(1000)
    stride, steps = math.ceil(step_rate / MAX_FPS), itertools.count()
    with (
        write_atomically(path) as temporary_path,
        av.open(str(temporary_path.absolute()), "w", format="mp4") as container,
        tqdm(desc="recording", unit=" frames", leave=False, disable=None) as progress,
    ):
        container.metadata["comment"] = VIDEO_COMMENT

        def capture_frame(observation: np.ndarray) -> np.ndarray:
            if next(steps) % stride == 0:
                frame = av.VideoFrame.from_ndarray(_render_frame(env, task.name), "rgb24")
                if not container.streams:  # H.264 requires even dimensions
                    height, width = (size + size % 2 for size in (frame.height, frame.width))
                    container.add_stream("h264", step_rate / stride, height=height, width=width)
                container.mux(container.streams.video[0].encode(frame))
                progress.update()
            return observation

        recorded_env = TransformObservation(env, capture_frame, None)
        compute_episode_returns(replace(task, make=lambda: recorded_env), policy, 1, seed)
        container.mux(container.streams.video[0].encode())


def _render_frame(env: gymnasium.Env, task_name: str) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(env.render())
    except Exception as error:  # each OpenGL backend raises a different type
        # Gymnasium's partly initialized viewer prints a traceback when it is finalized.
        original_hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        traceback.clear_frames(error.__traceback__)
        sys.unraisablehook = original_hook
        message = f"cannot render task {task_name}: {flatten_message(error).rstrip('.')}"
        if isinstance(env.unwrapped, MujocoEnv):
            message += (
                ". Without a display, set MUJOCO_GL=egl (requires libegl1 and a driver) "
                "or MUJOCO_GL=osmesa (requires libosmesa6)"
            )
        raise UserError(message) from error
