"""Migrates checkpoints of format 1, which were not Lightning checkpoints."""

import re
from typing import Any

RENAMED_STATE = {
    r"^(adams\..+)\.mean(\d+)$": r"\1.exp_avg\2",
    r"^(adams\..+)\.square(\d+)$": r"\1.exp_avg_sq\2",
    r"^(adams\..+)\.axes\.(\d+\.\d)\.basis$": r"\1.preconditioners.\2.eigenbasis",
    r"^(adams\..+)\.axes\.(\d+\.\d)\.spread$": r"\1.preconditioners.\2.covariance",
    r"^adams\.": "optimizer_modules.",
    r"\.actuators\.reads$": ".actuators.position_mask",
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = checkpoint["state_dict"]
    for pattern, replacement in RENAMED_STATE.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    if buffer := checkpoint.pop("memory", None):
        checkpoint["model_buffer"] = {"transitions": buffer["rows"], "writer": buffer["writer"]}
        state = {"value_offset" if key == "level" else key: value for key, value in state.items()}
    return checkpoint | {
        "state_dict": state,
        "cache_key": checkpoint.pop("recipe"),
        "step_offset": 0,
        "pytorch-lightning_version": "2.6.0",
        "optimizer_states": [],
        "lr_schedulers": [],
    }
