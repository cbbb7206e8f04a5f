"""Step responses of a linear ARX model: the dead time, settling time and gain of a plant."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from ebpo.data.dataset import Dataset
from ebpo.data.identification import BLOCK_COUNT, PlantLog

DURATION, RISE_STEPS = 600, 60  # the latter replaces the settling time of an integrator
BOOTSTRAP_COUNT = 20
SETTLING_BAND, DEAD_TIME_LEVEL = 0.1, 0.03  # fractions of the settled value
MIN_SETTLED_LEVEL = 0.3  # of the final value, so that the dead time does not count as settled
MAX_RESPONSE = 1e6  # in standard deviations; keeps an unstable model's response finite


@dataclass(frozen=True)
class StepResponse:
    """An output's response to a unit step of an action, in the dataset's units."""

    action: int
    output: int  # the index among the observations
    values: np.ndarray  # [DURATION]: item t is the change after t + 1 steps
    samples: np.ndarray  # [BOOTSTRAP_COUNT, DURATION]: block bootstrap estimates of `values`
    effect_size: float  # the largest change, in output deviations per action deviation

    @cached_property
    def settling_time(self) -> int | None:
        """The first t such that steps t to 2t are within SETTLING_BAND of step 2t, or None.

        The final value is no reference, because unmeasured drift adds a slow, spurious tail.
        """
        for steps in range(1, DURATION // 2 + 1):
            window = self.values[steps - 1 : 2 * steps]
            has_responded = abs(window[-1]) >= MIN_SETTLED_LEVEL * abs(self.values[-1])
            if (
                has_responded
                and (abs(window - window[-1]) <= SETTLING_BAND * abs(window[-1])).all()
            ):
                return steps
        return None

    def compute_gain(self, values: np.ndarray) -> np.ndarray:
        """Return the settled level of `values` or `samples`, or else their slope."""
        if self.settling_time:
            return values[..., 2 * self.settling_time - 1]
        return (values[..., 2 * RISE_STEPS] - values[..., RISE_STEPS]) / RISE_STEPS

    @property
    def dead_time(self) -> int:
        """The steps by which the response lags one that shows in the next row."""
        early = np.abs(self.values[: self.settling_time or RISE_STEPS])
        return int(np.argmax(early > DEAD_TIME_LEVEL * early.max()))

    @property
    def is_significant(self) -> bool:
        """Whether the bootstrap estimates agree on the sign of the response while it rises."""
        totals = self.samples[:, : self.settling_time or RISE_STEPS].sum(1)
        return bool(abs(np.sign(totals).mean()) == 1)


def estimate_step_responses(data: Dataset, frames: int) -> list[StepResponse]:
    """Return a response for each pair of an action and an output, from `frames` lags."""
    log, action_count = PlantLog(data), data.actions.shape[1]
    frames = min(frames, log.get_max_history())
    regression, rng = log.build_regression(frames), np.random.default_rng(0)
    block_weights = [np.ones(BLOCK_COUNT), *rng.exponential(size=(BOOTSTRAP_COUNT, BLOCK_COUNT))]
    weights = np.stack([regression.solve(item)[1:] for item in block_weights])

    width, count = log.rows.shape[1], log.output_count
    # [models, stepped action, time, column], with time reversed so that windows are newest first.
    rows = np.zeros((len(weights), action_count, DURATION + frames, width))
    rows[:, :, : DURATION + 1, -action_count:] = np.eye(action_count)[:, None]
    for index in range(DURATION, 0, -1):
        change = rows[:, :, index : index + frames].reshape(*rows.shape[:2], -1) @ weights
        outputs = rows[:, :, index, :count] + change
        rows[:, :, index - 1, :count] = outputs.clip(-MAX_RESPONSE, MAX_RESPONSE)

    responses = []
    for action, (column, output) in product(range(action_count), enumerate(log.outputs)):
        scaled = rows[:, action, DURATION - 1 :: -1, column]
        values = scaled * log.scale[column] / log.scale[action - action_count]
        responses.append(
            StepResponse(action, output, values[0], values[1:], float(np.abs(scaled[0]).max()))
        )
    return responses


def estimate_settling_time(responses: list[StepResponse]) -> int:
    """Return the slowest settling time among each output's strongest response."""
    strongest = {item.output: item for item in sorted(responses, key=lambda r: r.effect_size)}
    significant = [item for item in strongest.values() if item.is_significant]
    return max(item.settling_time or DURATION for item in significant or strongest.values())
