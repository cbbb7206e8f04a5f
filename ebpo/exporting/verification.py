"""Comparison of an ONNX model, run by onnxruntime, with the run that it was exported from."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ebpo.data.spec import Spec
from ebpo.errors import UserError
from ebpo.exporting.exported_policy import split_state
from ebpo.exporting.ood_detector import OODDetector
from ebpo.runs.run import Run

ACTION_TOLERANCE = 1e-4  # as a fraction of the action's range, on identical inputs
ROUNDING_TOLERANCE = 1e-3  # the same, including the rounding of inputs and outputs
DETECTOR_TOLERANCE = 1e-2  # absolute and relative, for the energy and the distance
OBSERVATION_RESOLUTION = 1e-4  # in standard deviations
TIE_TOLERANCE = 1e-5  # the relative rounding error of a float32 critic
SAMPLE_SIZE = 500


def verify_model(
    model: bytes, run: Run, dtype: type, detector: OODDetector | None = None
) -> dict[str, float]:
    """Raise UserError unless `model` agrees with the policy on unrounded observations.

    Return the maximum action error, and the fraction of observations that were accepted as ties.
    """
    import onnxruntime

    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # in case it was imported before that was set
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names, spec = [output.name for output in session.get_outputs()], run.spec
    # Test from 0.1 to 3 standard deviations around the mean, with two batch sizes.
    noise = np.random.default_rng(0).normal(size=(SAMPLE_SIZE, spec.observation_size))
    observations = spec.unscale_observations(np.linspace(0.1, 3, SAMPLE_SIZE)[:, None] * noise)
    rounded: np.ndarray = observations.astype(dtype)
    batches = [session.run(names, split_state(batch, spec)) for batch in (rounded[:1], rounded[1:])]
    outputs = dict(zip(names, map(np.concatenate, zip(*batches, strict=True)), strict=True))

    actions = outputs["action"]
    errors = _compute_errors(actions, run.policy(observations), spec)
    if not (
        _matches_policy(actions, run, observations, ROUNDING_TOLERANCE)
        and _matches_policy(actions, run, rounded, ACTION_TOLERANCE, np.spacing(abs(actions)))
    ):
        mismatch = f"action differs from the policy's by {errors.max():.2g} of its range"
        raise _make_mismatch_error(mismatch, spec, dtype)
    if detector:
        scaled = torch.from_numpy(spec.scale_observations(observations))
        scores = {"distance": detector.compute_distance(scaled)[:, 0].numpy()}
        if detector.energy:
            scores["energy"] = run.energy(observations, actions)
        for name, expected in scores.items():
            if not np.allclose(outputs[name], expected, DETECTOR_TOLERANCE, DETECTOR_TOLERANCE):
                raise _make_mismatch_error(f"{name} differs from the run's", spec, dtype)
    return {"error": float(errors.max()), "ties": float((errors > ROUNDING_TOLERANCE).mean())}


def _matches_policy(
    actions: np.ndarray, run: Run, observations: np.ndarray, tolerance: float, margin: Any = 0.0
) -> bool:
    """Return whether each action is the policy's, or a candidate that ties with the policy's."""
    expected, rank = run.policy(observations), 0
    while (is_wrong := ~(_compute_errors(actions, expected, run.spec, margin) <= tolerance)).any():
        rank += 1
        with _TieBreakMode(rank) as mode:
            expected[is_wrong] = run.policy(observations[is_wrong])
        if not mode.has_tie:
            return False
    return True


def _compute_errors(
    actions: np.ndarray, expected: np.ndarray, spec: Spec, margin: Any = 0.0
) -> np.ndarray:
    """Return each row's maximum error beyond `margin`, relative to the action's range.

    For a constant action, it is relative to the magnitude.
    """
    span = spec.action_high - spec.action_low
    scale = np.where(span > 0, span, np.maximum(abs(spec.action_low), 1))
    return (np.maximum(abs(actions - expected) - margin, 0) / scale).max(-1)


def _make_mismatch_error(mismatch: str, spec: Spec, dtype: type) -> UserError:
    hint = "`act` must be deterministic and stay within [−1, 1]"
    if dtype is np.float32:
        columns = ", ".join(_find_imprecise_columns(spec))
        hint = f"float32 has too few digits for {columns}:" if columns else f"{hint}; if it does,"
        hint += " export with --float64 (in Python, float64=True)"
    return UserError(f"the ONNX model's {mismatch}, so nothing was written; {hint}")


def _find_imprecise_columns(spec: Spec) -> list[str]:
    """Return the columns whose offset is too large for float32 to resolve their variation."""
    low, high = spec.action_low, spec.action_high
    kinds = {
        "observation": (spec.observation_mean, OBSERVATION_RESOLUTION * spec.observation_scale),
        "action": (np.maximum(-low, high), ACTION_TOLERANCE * (high - low)),
    }
    names = {"observation": spec.observation_names, "action": spec.action_names}
    return [
        repr(names[kind][index]) if names[kind] else f"{kind} {index}"
        for kind, (offset, resolution) in kinds.items()
        for index in np.flatnonzero(np.spacing(abs(offset).astype(np.float32)) > resolution)
        if resolution[index] > 0
    ]


class _TieBreakMode(TorchFunctionMode):
    """Makes `argmax` select the value at `rank` (0 is the maximum) where it ties with the maximum.

    BCQ and BEAR act with the best of many candidates. Where two values are nearly equal, rounding
    decides, and onnxruntime rounds differently from torch.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank, self.has_tie = rank, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._argmax if func in (torch.argmax, Tensor.argmax) else func
        return function(*args, **(kwargs or {}))

    def _argmax(self, values: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
        ranked, order = values.sort(dim=dim, descending=True, stable=True)
        best = ranked.narrow(dim, 0, 1)
        tie_count = (best - ranked <= TIE_TOLERANCE * (1 + best.abs())).sum(dim, keepdim=True)
        self.has_tie |= bool((tie_count > self.rank).any())
        index = order.gather(dim, torch.where(tie_count > self.rank, self.rank, 0))
        return index if keepdim else index.squeeze(dim)
