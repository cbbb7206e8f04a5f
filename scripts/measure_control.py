"""Measures control and selection on the simulated process plants (docs/control.md)."""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
from process_plants import (
    PLANTS,
    evaluate_controller,
    generate_log,
    get_column_settings,
    make_logging_controller,
    make_tuned_controller,
)

import ebpo

HELD_OUT_PLANTS = ("column", "tank")
QUIET_SETTINGS = {"train.progress": False, "wandb.mode": "disabled"}
SELECTION_LOG_SEED = 11

MODELS = {"dynamics.updates": 1500, "energy.updates": 300}  # shared through the model cache
SMALL = {"algorithm.hidden": [64, 64], "algorithm.actor_lr": 1e-3, "algorithm.batch_size": 128}
CANDIDATES = {
    "ebpo-25": MODELS | {"train.updates": 25},
    "ebpo-100": MODELS | {"train.updates": 100},
    "ebpo-300": MODELS | {"train.updates": 300},
    "ebpo-1500": MODELS | {"train.updates": 1500},
    "ebpo-1-frame": {
        "dynamics.updates": 300,
        "energy.updates": 100,
        "train.updates": 600,
        "data.history": 1,
    },
    "ebpo-4-frames": {
        "dynamics.updates": 300,
        "energy.updates": 100,
        "train.updates": 600,
        "data.history": 4,
    },
    "ebpo-myopic": MODELS | {"train.updates": 1000, "algorithm.horizon": 8},
    "ebpo-high-lr": MODELS | {"train.updates": 200, "algorithm.actor_lr": 0.5},
    "bc": SMALL | {"algorithm.name": "bc", "train.updates": 1500},
    "bc-1-frame": SMALL | {"algorithm.name": "bc", "train.updates": 1500, "data.history": 1},
    "sac-1-frame": SMALL | {"algorithm.name": "sac", "train.updates": 500, "data.history": 1},
}


class OnnxController:
    """Runs an exported file with onnxruntime alone."""

    def __init__(self, path):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)

    def reset(self, action):
        self.state = np.zeros((len(action), self.session.get_inputs()[1].shape[1]), np.float32)
        self.state[:, 1], self.state[:, 2 : 2 + action.shape[1]] = 1, action

    def step(self, observation):
        inputs = {"observation": observation.astype(np.float32), "state": self.state}
        action, self.state = self.session.run(["action", "next_state"], inputs)
        return action


def write_log(plant, directory, dither_scale, seed):
    """Return the settings of a log, which is written unless it exists."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (path := directory / "log.csv").exists():
        generate_log(plant, dither_scale=dither_scale, seed=seed).to_csv(path, index=False)
    return QUIET_SETTINGS | get_column_settings(plant) | {"data.source": str(path)}


def append_rows(rows, path):
    table = pd.DataFrame(rows)
    print(table.to_string(header=False, index=False), flush=True)
    table.to_csv(path, mode="a", header=not path.exists(), index=False, float_format="%.4g")


def measure_control(plant, seed, arguments):
    """Train the default on a new log, and compare it with the logging and tuned controllers."""
    directory = arguments.runs / f"{plant}-{seed}"
    settings = write_log(plant, directory, 1.0, seed)
    run = ebpo.train(settings | {"seed": seed, "run_dir": directory / "run"}, arguments.overrides)
    ebpo.export(run, directory / "policy.onnx")
    controllers = {
        "logging": make_logging_controller(plant),
        "tuned": make_tuned_controller(plant),
        "ebpo": run.make_controller(),
        "onnx": OnnxController(directory / "policy.onnx"),
    }
    row = {"plant": plant, "seed": seed, "frames": run.spec.frames}
    for name, controller in controllers.items():
        metrics = evaluate_controller(plant, controller)
        row |= {name: metrics["mean_reward"], f"{name}_alarms": metrics["alarm_episodes"]}
    append_rows([row | {"seconds": round(run.result["seconds"])}], arguments.out)


def measure_selection(plant, dither_scale, arguments):
    """Train CANDIDATES on one log, and compare `ebpo select` with the simulator."""
    directory = arguments.runs / f"{plant}-dither{dither_scale:g}"
    settings = write_log(plant, directory, dither_scale, SELECTION_LOG_SEED)
    settings["data.constraints"] = PLANTS[plant].alarm_constraints
    runs = {
        str(directory / name): ebpo.train(settings | overrides | {"run_dir": directory / name})
        for name, overrides in CANDIDATES.items()
    }
    selection = ebpo.select(runs.values())
    candidates = {candidate.run: candidate for candidate in selection.candidates}
    logged = evaluate_controller(plant, make_logging_controller(plant, dither_scale))
    rows = []
    for path, run in runs.items():
        true, candidate = evaluate_controller(plant, run.make_controller()), candidates.get(path)
        row = {"plant": plant, "dither": dither_scale, "candidate": Path(path).name}
        row |= {"logged": logged["mean_reward"], "true": true["mean_reward"]}
        row |= {"alarms": true["alarm_episodes"]}
        for name in ("estimate", "low", "high"):
            row[name] = getattr(candidate, name) / selection.horizon if candidate else np.nan
        rows.append(row | {"verdict": candidate.against_logged if candidate else "abstained"})
    append_rows(rows, arguments.out)


def summarize_selection(path):
    table = pd.read_csv(path)
    is_better, gain = table["verdict"] == "better", 1 - table["true"] / table["logged"]
    counts = pd.DataFrame(
        {
            "candidates": True,
            "unsafe": table["alarms"] > 0,
            "false better": is_better & ((gain <= 0) | (table["alarms"] > 0)),
            "gain 20%": (gain >= 0.2) & (table["alarms"] == 0),
            "of those, better": (gain >= 0.2) & (table["alarms"] == 0) & is_better,
            "covered": table["true"].between(table["low"], table["high"]),
        }
    )
    split = table["plant"].isin(HELD_OUT_PLANTS).map({False: "tuning", True: "held out"})
    print(counts.groupby([split, table["plant"]]).sum(), counts.sum(), sep="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["control", "selection", "summary"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--runs", type=Path, default=Path("runs/control"))
    parser.add_argument("--out", type=Path, help="a CSV file to append to")
    arguments = parser.parse_args()
    name = "control" if arguments.command == "control" else "control-selection"
    arguments.out = arguments.out or Path(f"docs/results/{name}.csv")
    logging.getLogger("ebpo").setLevel(logging.ERROR)
    if arguments.command == "summary":
        summarize_selection(arguments.out)
        return
    is_control = arguments.command == "control"
    for plant in arguments.plants:
        for value in arguments.seeds if is_control else (1.0, 0.0):
            (measure_control if is_control else measure_selection)(plant, value, arguments)


if __name__ == "__main__":
    main()
