"""A run's policy as one torch module in the dataset's units, and its conversion to ONNX."""

import logging
import warnings
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from ebpo.algorithms.agent import Agent
from ebpo.algorithms.bcq import VAEActorCritic
from ebpo.data.spec import Spec
from ebpo.errors import UserError
from ebpo.exporting.ood_detector import OODDetector
from ebpo.exporting.ranking import select_best_action
from ebpo.runs.policy import build_limits

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18  # the oldest that torch writes, to support older runtimes
IR_VERSION = 8  # the oldest that supports OPSET; onnxruntime 1.16 rejects torch's default of 10


class ExportedPolicy(nn.Module):
    """The equivalent of `Policy` on tensors, with scaling in `dtype` and networks in float32.

    It cannot call the scaling methods of `Spec`, which need NumPy and float64.
    """

    def __init__(self, agent: Agent, detector: OODDetector | None, dtype: type) -> None:
        super().__init__()
        spec = agent.spec
        if (
            isinstance(agent, VAEActorCritic)
            and type(agent).select_best_action is VAEActorCritic.select_best_action
        ):
            agent = copy(agent)  # the run's own policy remains the reference for verification
            vars(agent)["select_best_action"] = partial(select_best_action, agent.critic)
        self.agent, self.detector = agent, detector
        self.mean, self.mean_residual = _split_offset(spec.observation_mean, dtype)
        self.low, self.low_residual = _split_offset(spec.action_low, dtype)
        self.scale = torch.from_numpy(spec.observation_scale.astype(dtype))
        self.half_range = torch.from_numpy((spec.action_high - spec.action_low).astype(dtype)) / 2
        self.limits, self.spec = build_limits(spec, dtype), spec
        self.examples = {
            "observation": torch.from_numpy(np.tile(spec.observation_mean, (2, 1)).astype(dtype))
        }

    def forward(self, observation: Tensor) -> dict[str, Tensor]:
        scaled = self.scale_observation(observation)
        scaled_action = self.agent.act(scaled)
        action = self.unscale_action(scaled_action.to(observation.dtype))
        action = self.limits(action, observation[:, self.spec.previous_action])
        # A graph cannot raise an error, and tanh or argmax would turn a failed sensor's NaN or
        # infinity into a plausible action.
        valid = scaled.isfinite().all(1)
        outputs = {"action": action.where(valid[:, None], torch.nan)}
        if self.detector:
            if self.spec.has_limits:
                scaled_action = ((action - self.low) / self.half_range - 1).float()
            # A constant action is scaled to 0.
            outputs |= self.detector(scaled, scaled_action.where(self.half_range > 0, 0))
            outputs["familiar"] = outputs["familiar"] & valid
        return outputs

    def scale_observation(self, observation: Tensor) -> Tensor:
        """Scale the first features of an observation, or all of them."""
        size = observation.shape[1]
        offset = observation - self.mean[:size] - self.mean_residual[:size]
        return (offset / self.scale[:size]).float()

    def unscale_action(self, action: Tensor) -> Tensor:
        return self.low + ((action + 1) * self.half_range + self.low_residual)


class ExportedController(nn.Module):
    """The equivalent of `Controller`, with its history in an explicit state.

    A state is [has a history, has an action, the previous action, the older frames].
    """

    def __init__(self, policy: ExportedPolicy) -> None:
        super().__init__()
        self.policy, self.agent, self.spec = policy, policy.agent, policy.spec
        assert self.spec.process is not None
        self.initial_weights = torch.tensor(self.spec.process.initial_action_weights)
        inputs = split_state(policy.examples["observation"].numpy(), self.spec)
        self.examples = {name: torch.from_numpy(value) for name, value in inputs.items()}

    def forward(self, observation: Tensor, state: Tensor) -> dict[str, Tensor]:
        spec, policy, weights = self.spec, self.policy, self.initial_weights
        older_size = spec.observation_size - spec.frame_size
        has_history, has_action, previous, older = state.split(
            [1, 1, spec.action_size, older_size], 1
        )
        estimate = (policy.scale_observation(observation) @ weights[:-1] + weights[-1]).clamp(-1, 1)
        previous = previous.where(has_action > 0, policy.unscale_action(estimate.to(state.dtype)))
        frame = stack = torch.cat([observation, previous], 1)
        if spec.frames > 1:
            older = older.where(has_history > 0, frame.repeat(1, spec.frames - 1))
            stack = torch.cat([frame, older], 1)
        outputs = policy(stack)
        flags, action = torch.ones_like(state[:, :2]), outputs.pop("action")
        next_state = torch.cat([flags, action, stack[:, :older_size]], 1)
        next_state = next_state.where(action[:, :1].isfinite(), state)  # skip an invalid reading
        return {"action": action, "next_state": next_state, **outputs}


def split_state(observations: np.ndarray, spec: Spec) -> dict[str, np.ndarray]:
    """Return the inputs with which the exported model acts on a policy's `observations`."""
    if not spec.past_actions:
        return {"observation": observations}
    newest, history = np.split(observations, [spec.measurement_size], 1)
    state = np.pad(history, [(0, 0), (2, 0)], constant_values=1)
    return {"observation": np.ascontiguousarray(newest), "state": state}


def convert_to_onnx(module: ExportedPolicy | ExportedController) -> "ModelProto":
    # The exporter warns about its own internals, such as the absence of torchvision.
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module,
                tuple(module.examples.values()),
                input_names=list(module.examples),
                output_names=list(module(**module.examples)),
                dynamic_shapes=({0: "batch"},) * len(module.examples),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(
                f"{type(module.agent).__name__}.act cannot be exported to ONNX: it must use only "
                f"torch operations, and not branch on a tensor's value ({reason})"
            ) from error
    assert program is not None
    model = program.model_proto
    model.ir_version, graph = IR_VERSION, model.graph
    values = *graph.input, *graph.output, *graph.value_info, *graph.initializer
    for proto in (graph, *graph.node, *values):
        proto.ClearField("metadata_props")  # stack traces, which contain local paths
    return model


def _split_offset(offset: np.ndarray, dtype: type) -> tuple[Tensor, Tensor]:
    """Return `offset` rounded to `dtype` and the rounding error, which together lose no digits."""
    rounded: np.ndarray = offset.astype(dtype)
    return torch.from_numpy(rounded), torch.from_numpy((offset - rounded).astype(dtype))
