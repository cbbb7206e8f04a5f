"""Lookup of the dataset that a run was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from ebpo.config.schema import LenientDataConfig
from ebpo.data.dataset import Dataset
from ebpo.data.history import apply_layout, remove_history
from ebpo.errors import UserError
from ebpo.runs.directory import RunDirectory
from ebpo.runs.run import Run
from ebpo.sources import open_source


def find_dataset(
    run: Run, sources: Sequence[Any] = (), use_run_source: bool = True, stack: bool = True
) -> Dataset:
    """Return the first dataset with the run's fingerprint, from `sources`, then `data.source`.

    It has the run's process and, with `stack`, the run's history.
    """
    fingerprint, spec = RunDirectory(run.path).read_metadata()["dataset"], run.spec
    config = replace(run.config.data, history=1)
    reasons = [] if config.source else ["the run was trained on an in-memory dataset"]
    if config.source and use_run_source:
        sources = [*sources, config.source]
    for source, data_config in product(sources, [config, LenientDataConfig(**vars(config))]):
        try:
            dataset = remove_history(open_source(source, data_config))
            stacked = apply_layout(dataset, spec.frames, spec.past_actions)
        except UserError as error:
            reasons.append(str(error))
            continue
        if stacked.compute_fingerprint() == fingerprint:
            return replace(stacked if stack else dataset, process=spec.process or dataset.process)
        name = source if isinstance(source, str | Path) else "the `data` argument"
        reasons.append(f"{name} is not the dataset that the run was trained on")
    raise UserError("; ".join(dict.fromkeys(reasons)))
