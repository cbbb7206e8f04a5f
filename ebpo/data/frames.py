"""Observations that are stacks of frames, which shift by one frame at every step."""

import numpy as np

SAMPLE_ROWS = 64  # compared first, which rules out nearly every frame size
CHUNK_VALUES = 1 << 20


def get_newest_frame(observation_size: int, frames: int, newest_first: bool) -> slice:
    frame_size = observation_size // frames
    start = 0 if newest_first else observation_size - frame_size
    return slice(start, start + frame_size)


def detect_frame_stack(
    observations: np.ndarray, next_observations: np.ndarray, has_next: np.ndarray
) -> tuple[int, bool]:
    """Return the number of frames, and whether the newest is first."""
    indices, size = np.flatnonzero(has_next), observations.shape[1]
    sample = indices[:: max(1, len(indices) // SAMPLE_ROWS)]
    chunks = np.array_split(indices, 1 + len(indices) * size // CHUNK_VALUES)
    for frame_size in (divisor for divisor in range(1, size // 2 + 1) if size % divisor == 0):
        head, tail = slice(0, -frame_size), slice(frame_size, None)
        for newest_first, before, after in ((True, head, tail), (False, tail, head)):
            is_shifted = all(
                np.array_equal(observations[chunk, before], next_observations[chunk, after])
                for chunk in (sample, *chunks)
            )
            # Equal constant columns would match every frame size.
            if is_shifted and any((observations[c] != next_observations[c]).any() for c in chunks):
                return size // frame_size, newest_first
    return 1, True
