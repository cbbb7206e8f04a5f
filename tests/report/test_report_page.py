"""Reports on trained runs: the notebook, the docs, the diagnostics and the page in a browser."""

import json
import os
import re
import shlex
import shutil
import subprocess
from itertools import count
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import yaml
from fixtures import SPEED, STEPS, make_line_dataset, make_small_config
from nbclient import NotebookClient

import ebpo
from ebpo.cli import main
from ebpo.envs.collect import save_dataset
from ebpo.report.diagnostics import compute_model_error, diagnose, sample_energies
from ebpo.report.runs import read_runs

pytestmark = pytest.mark.xdist_group("report")  # one process trains the sweep

ROOT = Path(__file__).parents[2]
SOURCE = "generated:ib-mediocre-0.4,rows=1000"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Execute the notebook, which writes a sweep and its page to `notebook.directory`."""
    directory = tmp_path_factory.mktemp("notebook")
    small = make_small_config(
        data__source=SOURCE, train__updates=100, train__episodes=1, train__evaluations=2
    )
    (directory / "small.yaml").write_text(yaml.safe_dump(small))
    notebook = nbformat.read(ROOT / "notebooks/compare_a_sweep.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    parameters.source = "config, seeds = 'small.yaml', '0'"
    NotebookClient(notebook, resources={"metadata": {"path": directory}}).execute()
    notebook.directory = directory
    return notebook


def test_notebook_runs_sweep_and_plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    for name in ("ebpo", "sac"):
        run = notebook.directory / f"runs/quickstart-sweep/algorithm.name={name},seed=0"
        score = ebpo.load_run(run).result["score"]
        assert re.search(rf"{{{name}}} & 100 & 1 & 0 & \$-\${-score:.1f} ", outputs[-1].text)


def test_documented_commands_run(notebook, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(notebook.directory / "runs", "runs")
    Path("moved").mkdir()
    save_dataset(ebpo.load_dataset(SOURCE), Path("moved/log.hdf5"))
    docs, plot_counts = (ROOT / "docs/reports.md").read_text(), []
    for command in re.findall(r"^ebpo (report .*)", docs, re.MULTILINE):
        assert main(shlex.split(command)) == 0
        table = capsys.readouterr().out
        if "--html" in command:
            plot_counts.append(Path("report.html").read_text().count("<img"))
    assert plot_counts == [4, 4, 2]
    exec(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1], {})
    assert capsys.readouterr().out == table
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_diagnostics_require_training_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("log.npz", **make_line_dataset(10))
    ebpo.train(make_small_config(run_dir="run", data__source="log.npz", train__updates=50))

    def render_page(*options):
        assert main(["report", "run", "--html", "page.html", *options]) == 0
        return Path("page.html").read_text()

    Path("log.npz").rename("moved.npz")
    assert "log.npz does not exist" in render_page()
    np.savez("log.npz", **make_line_dataset(10, seed=1))
    assert "log.npz is not the dataset that the run was trained on" in (other := render_page())
    assert "<img" not in other
    assert render_page("--data", "moved.npz").count("<img") == 2
    for checkpoint in Path("run").glob("*.ckpt"):
        checkpoint.unlink()
    assert list(diagnose(read_runs("run")[0]).missing["cause"]) == ["its checkpoints are missing"]


def test_sampled_energies_match_run_energy(notebook):
    run = ebpo.load_run(notebook.directory / "runs/quickstart-sweep/algorithm.name=ebpo,seed=0")
    data = ebpo.load_dataset(SOURCE)  # small enough that every transition is sampled
    samples = sample_energies(run, data).groupby("actions")["energy"]
    for kind, actions in {"dataset": data.actions, "policy": run.policy(data.observations)}.items():
        expected = np.sort(run.energy(data.observations, actions))
        np.testing.assert_allclose(np.sort(samples.get_group(kind)), expected, atol=1e-5)


def test_model_error_is_open_loop_and_stays_within_episodes(tmp_path, monkeypatch):
    arrays = make_line_dataset(20)
    run = ebpo.train(
        make_small_config("wsbc", run_dir=str(tmp_path), train__updates=1), data=arrays
    )
    model, steps = run.models["dynamics"], count()
    forward = model.forward

    def predict_75_percent_of_change(observation, action, hidden_state):
        step = next(steps)
        assert (
            hidden_state is None if step == 0 else (hidden_state == step).all()
        )  # from the last step
        change = (
            0.75 * SPEED * run.spec.unscale_actions(action.numpy()) / arrays["observations"].std()
        )
        prediction = forward(observation, action, hidden_state)
        mean, scale = model.target_mean[0], model.target_scale[0]
        prediction.mean[..., :1] = (torch.tensor(change) - mean) / scale
        return prediction._replace(hidden_state=torch.full_like(prediction.hidden_state, step + 1))

    monkeypatch.setattr(model, "forward", predict_75_percent_of_change)
    model.low[:], model.high[:] = -100, 100
    errors = compute_model_error(run, ebpo.load_dataset(arrays), horizon=STEPS + 5)
    starts, ends = (
        arrays[name].reshape(-1, STEPS) for name in ("observations", "next_observations")
    )
    changes = [ends[:, offset:] - starts[:, : STEPS - offset] for offset in range(STEPS)]
    expected = np.array([np.sqrt(np.mean(change**2)) for change in changes]) / starts.std()
    assert list(errors["horizon"]) == list(range(1, STEPS + 1))
    np.testing.assert_allclose(errors["persistence_error"], expected, rtol=1e-4)
    np.testing.assert_allclose(errors["error"], expected / 4, rtol=1e-3)


class Browser:
    """Headless Chromium, through its DevTools protocol on a pipe. It can resolve no host."""

    def __init__(self, process):
        self.process, self.events, self.ids, self.buffer = process, [], count(1), b""
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.buffer:
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has exited"
            self.buffer += chunk
        message, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        message = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self.receive()).get("id") != message["id"]:
            pass
        return reply["result"]

    def open(self, path):
        """Return the page's external requests, console messages and each image's load status."""
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events):
            self.receive()
        check = "[...document.images].map(image => image.naturalWidth > 0)"
        reply = self.call("Runtime.evaluate", expression=check, returnByValue=True)
        loaded = reply["result"]["value"]

        def get_events(*methods):
            return [event["params"] for event in self.events if event.get("method") in methods]

        urls = [event["request"]["url"] for event in get_events("Network.requestWillBeSent")]
        console = get_events(
            "Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"
        )
        return (
            [url for url in urls if not url.startswith(("data:", path.as_uri()))],
            console,
            loaded,
        )


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    options += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 1>&2', "sh", *options]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Browser(process)  # it exits when its pipe closes


def test_page_loads_without_errors_or_requests(browser, notebook, tmp_path):
    assert browser.open(notebook.directory / "report.html") == ([], [], [True] * 4)

    (tmp_path / "invalid.html").write_text('<!DOCTYPE html><img src="absent.png">')
    requests, console, loaded = browser.open(tmp_path / "invalid.html")
    assert (requests, len(console), loaded) == ([(tmp_path / "absent.png").as_uri()], 1, [False])
