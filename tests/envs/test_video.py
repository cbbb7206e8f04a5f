"""Video recording, checked by decoding the files."""

import json
import re
import shlex
import sys
from ctypes.util import find_library
from pathlib import Path

import av
import numpy as np
import pytest
from fixtures import STEPS, LineEnv, make_small_config

import ebpo
from ebpo.cli import main
from ebpo.envs.evaluate import compute_episode_returns
from ebpo.envs.observations import adapt_observations
from ebpo.envs.tasks import Task, find_task
from ebpo.envs.video import record_video
from ebpo.outputs import VIDEO_COMMENT


class RenderedLineEnv(LineEnv):
    """Frames have odd dimensions, and their red channel encodes the position."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((33, 47, 3), [128 + 50 * self.x[0], 0, 0]).astype(np.uint8)


def decode_video(path):
    with av.open(path) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return np.array(frames, float), file.streams.video[0].average_rate


def write_video(path, **metadata):
    with av.open(path, "w") as container:
        container.metadata.update(metadata)
        stream = container.add_stream("h264", 25, height=16, width=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])


def test_video_of_another_program_is_not_replaced(tmp_path):
    write_video(tmp_path / "other.mp4")
    with pytest.raises(ebpo.UserError, match="already exists"):
        record_video(Task("line", RenderedLineEnv), None, 0, tmp_path / "other.mp4")


def test_earlier_recording_is_replaced(tmp_path):
    task, path = Task("line", RenderedLineEnv), tmp_path / "line.mp4"
    record_video(task, np.zeros_like, 0, path)
    content = path.read_bytes()
    record_video(task, np.zeros_like, 1, path)
    assert path.read_bytes() != content


def test_video_shows_the_first_episode_in_real_time(tmp_path):
    task, observed_positions = adapt_observations(Task("line", RenderedLineEnv), 2, 2, True), []

    def policy(observations):
        observed_positions.append(observations[0, 0])
        return np.full((len(observations), 1), 0.25)

    compute_episode_returns(task, policy, 3, seed=7)
    record_video(task, policy, 7, tmp_path / "line.mp4")
    frames, fps = decode_video(tmp_path / "line.mp4")
    positions = (
        observed_positions[0] + np.arange(0, STEPS + 1, 2) / 16
    )  # every second step, at half the rate
    assert fps == 25
    np.testing.assert_allclose(frames[..., 0].mean((1, 2)), 128 + 50 * positions, atol=4)


@pytest.mark.parametrize(
    ("task_name", "message"),
    [("ib", "ib: it has no render mode"), ("hopper", "cannot render task hopper.*MUJOCO_GL=egl")],
)
def test_render_failure_keeps_the_existing_file(task_name, message, tmp_path, monkeypatch):
    tracebacks, output_path = [], tmp_path / "old.mp4"
    task = find_task(task_name)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr(sys, "unraisablehook", tracebacks.append)
    write_video(output_path, comment=VIDEO_COMMENT)
    content = output_path.read_bytes()
    with pytest.raises(ebpo.UserError, match=message):
        record_video(task, None, 0, output_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
    assert tracebacks == []


def test_suffix_and_dependency_are_checked_before_loading_the_run(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    for name, message in {"video.avi": "must end in .mp4", "video.mp4": "pip install av"}.items():
        assert main(["evaluate", "absent", "--video", name]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.skipif(not find_library("EGL_mesa"), reason="needs Mesa's EGL")
def test_documented_command_records_hopper(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/deploy.md").read_text()
    backend, command = re.findall(r"^MUJOCO_GL=(\w+) ebpo (.*)", page, re.MULTILINE)[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", backend)
    # Maximum torque terminates the episode within a few frames.
    arrays = {
        "observations": np.random.default_rng(0).normal(size=(50, 11)),
        "rewards": np.ones(50),
    }
    arrays |= {"actions": -np.ones((50, 3)), "timeouts": np.arange(50) == 49}
    config = make_small_config(
        "bc", algorithm__actor_lr=0.05, train__episodes=1, train__evaluations=1
    )
    run = ebpo.train(config, {"task": "hopper", "run_dir": "runs/hopper"}, arrays)
    assert main(shlex.split(command)) == 0
    assert json.loads(capsys.readouterr().out)["return"] == pytest.approx(run.result["return"])
    frames, _ = decode_video("hopper.mp4")
    red, _, blue = frames[0].transpose(2, 0, 1)
    assert frames.shape[1:] == (480, 480, 3)
    assert 0.005 < (red > blue + 30).mean() < 0.1  # only the hopper is brown
    assert abs(frames[-1] - frames[0]).max() > 50
