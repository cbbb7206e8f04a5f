"""The docs on the Python API, deployment and settings, and the CSV-to-policy notebook."""

import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from fixtures import make_small_config
from nbclient import NotebookClient
from onnxruntime import InferenceSession

import ebpo
from ebpo.cli import main

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def heater(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal([46, 55, 25], 3, (500, 3))
    pd.DataFrame(rows, columns=["T1", "T2", "Q1"]).to_csv("log.csv", index=False)


def test_python_page_trains_and_deploy_page_runs_policy(heater, monkeypatch):
    def train_small(train, config, overrides, data):
        return train(config, make_small_config(train__updates=50), data)

    monkeypatch.setattr(ebpo, "train", partial(train_small, ebpo.train))
    namespace = {}
    exec(*read_code_blocks("python.md", "python"), namespace)
    assert namespace["energies"].shape == (500,)
    assert len(InferenceSession("policy.onnx").get_outputs()) == 4

    plain, with_energy, _ = (shlex.split(line)[1:] for line in read_code_blocks("deploy.md", "sh"))
    assert main(plain) == 0
    assert main([*with_energy, "--data", "log.csv"]) == 0  # the run's dataset was in memory
    block_imports = (
        "import sys; sys.modules.update(dict.fromkeys(['ebpo', 'torch', 'onnx', 'pandas']))"
    )
    calls = "for row in ([46.5, 55], [90, 55]): print(control(row, lambda _: [-1])[0])"
    script = "\n".join([block_imports, *read_code_blocks("deploy.md", "python"), calls])
    home = Path("home").absolute()  # where onnxruntime's telemetry would store a device ID
    home.mkdir()
    output = subprocess.check_output([sys.executable, "-c", script], env={"HOME": str(home)})
    assert not any(home.iterdir())
    named_action, near, far = output.splitlines()
    assert float(named_action.removeprefix(b"{'Q1':")[:-1]) == pytest.approx(
        namespace["action"][0], abs=1e-4
    )
    assert [float(near), float(far)] == pytest.approx([namespace["action"][0], -1], abs=1e-4)


def test_importing_exporting_package_disables_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    runpy.run_path(ROOT / "ebpo/exporting/__init__.py")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_readme_commands_export_policy_from_csv(heater):
    (commands,) = (block for block in read_code_blocks("../README.md", "sh") if "log.csv" in block)
    audit, fit, export = (shlex.split(line)[1:] for line in commands.splitlines()[1:])
    small = [f"{key}={value}" for key, value in make_small_config(train__updates=50).items()]
    assert [main(audit), main([*fit, *small]), main(export)] == [0, 0, 0]
    (action,) = InferenceSession("policy.onnx").run(None, {"observation": [[46.5, 55.0]]})
    expected = ebpo.load_run("runs/log-ebpo-seed0").policy([46.5, 55.0])
    assert action[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", [name for name in ebpo.__all__ if name.islower()])
def test_python_page_signatures_match(name):
    signature = inspect.signature(getattr(ebpo, name))
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    assert f"`{name}{inspect.Signature(parameters)}`" in (ROOT / "docs/python.md").read_text()


def test_settings_page_is_current():
    expected = runpy.run_path(ROOT / "scripts/write_settings.py")["page"]()
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == expected, "run python scripts/write_settings.py"
    assert "| `data.history` | `auto` | integer, 1 to 1000; or `auto` | Frames in" in page


def test_notebook_exports_policy_from_csv(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/from_csv_to_policy.ipynb", 4)
    small = make_small_config(run_dir="run", train__progress=True, train__updates=50)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    parameters.source = f"steps, overrides, select_options = 1500, {small}, {{'updates': 10}}"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    displayed = [output.get("data", {}) for output in outputs]
    assert any("transitions: 1,499" in output.get("text", "") for output in outputs)
    assert any(
        data.get("text/plain", "").startswith("agent:") for data in displayed
    )  # progress bar
    assert sum("image/png" in data for data in displayed) == 4

    namespace = {"np": np}  # the documented loop gives the controller's actions
    exec(read_code_blocks("deploy.md", "python")[1], namespace)
    step = namespace["make_controller"](InferenceSession(tmp_path / "controller.onnx"), [45])
    controller = ebpo.load_run(tmp_path / "run").make_controller()
    controller.reset(action=[45])
    for readings in ([50, 52, 20], [49, 52, 21], [48, 46, 20]):
        np.testing.assert_allclose(step(readings), controller.step(readings), atol=1e-3)
