"""Groups the runs of a sweep that can train as one population."""

from collections import defaultdict
from itertools import batched

from ebpo.algorithms.registry import BUILT_IN
from ebpo.config.fields import iter_settings
from ebpo.sweeps.grid import GridPoint
from ebpo.training.train import is_member_setting


def group_points(points: list[GridPoint], max_size: int) -> list[list[GridPoint]]:
    """Group the points that differ only in their seeds and their stages' real-valued settings."""
    if max_size == 1:
        return [[point] for point in points]
    groups = defaultdict(list)
    for point in points:
        floats = (e.key for e in iter_settings(point.config) if isinstance(e.value, float))
        batched_keys = {"seed", *filter(is_member_setting, floats)}
        shared = tuple(item for item in point.values.items() if item[0] not in batched_keys)
        # A user's algorithm may branch on tensors, or sample noise in other ways.
        groups[shared if point.config.algorithm.name in BUILT_IN else point].append(point)
    return [list(group) for members in groups.values() for group in batched(members, max_size)]
