"""Minari datasets, read without the minari package, which may import code that they name."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebpo.config.schema import DataConfig
from ebpo.data.arrays.load import load_store
from ebpo.data.arrays.store import MAX_DEPTH, Arrays, open_mapping
from ebpo.data.dataset import Dataset
from ebpo.data.memory import require_memory
from ebpo.data.readers.hdf5 import open_hdf5, read_arrays
from ebpo.errors import UserError, make_unknown_name_error

STEP_FIELDS = ("actions", "rewards", "terminations")  # observations have one more row


def read_minari_id(name: str, config: DataConfig) -> Dataset:
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    if (root / name).is_dir():
        return read_minari(root / name, config)
    names = [str(file.parents[1].relative_to(root)) for file in root.glob("**/data/metadata.json")]
    reason = make_unknown_name_error("Minari dataset", name, names) if names else None
    hint = f"searched {root}; download it with `minari download {name}`"
    raise UserError(f"{reason or f'no Minari dataset {name!r}'} ({hint})")


def read_minari(path: Path, config: DataConfig) -> Dataset:
    directory = path / "data" if (path / "data").is_dir() else path
    if not (directory / "metadata.json").is_file():
        raise UserError(f"the directory {path} is not a Minari dataset: it has no metadata.json")
    try:
        metadata = json.loads((directory / "metadata.json").read_bytes())
        spaces = [json.loads(metadata.get(f"{n}_space", "{}")) for n in ("action", "observation")]
        _check_space(spaces[0], "actions", path)
        fields = [*_iter_observation_keys(spaces[1], "observations", path, config), *STEP_FIELDS]
        task = _read_task(metadata)
        count, storage = metadata["total_episodes"], metadata.get("data_format", "hdf5")
        if storage == "hdf5":
            with open_hdf5(directory / "main_data.hdf5") as file:
                keys = (f"episode_{index}/{field}" for index in range(count) for field in fields)
                arrays = read_arrays(file, keys)
        else:
            arrays = _read_arrow_episodes(directory, count, storage, fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is a corrupt Minari dataset: {error!r}") from error
    return replace(load_store(open_mapping(arrays, str(path)), config), task=task)


def _iter_observation_keys(
    space: dict[str, Any], key: str, path: Path, config: DataConfig
) -> Iterator[str]:
    """Yield the key of each array in `space` that `data.keys.observations` does not exclude."""
    if space.get("type") == "Dict" and key.count("/") < MAX_DEPTH:
        for name, subspace in space["subspaces"].items():
            yield from _iter_observation_keys(subspace, f"{key}/{name}", path, config)
    elif f"{key}/".startswith(tuple(f"{name}/" for name in config.keys.observations) or ""):
        _check_space(space, key, path)
        yield key


def _check_space(space: dict[str, Any], key: str, path: Path) -> None:
    if (space_type := space.get("type", "Box")) != "Box":
        raise UserError(f"{path} has {space_type} {key}; only Box spaces are supported")
    if len(shape := tuple(space.get("shape", []))) > 1:
        raise UserError(f"{path} has {key} of shape {shape}; only vectors are supported")


def _read_task(metadata: dict[str, Any]) -> str | None:
    """Return the evaluation environment's ID if that identifies it, or else its spec as JSON.

    The spec includes the reference scores, so that a run stores them with its task.
    """
    spec_json = metadata.get("eval_env_spec") or metadata.get("env_spec")
    if spec_json is None:
        return None
    import gymnasium

    spec = json.loads(spec_json)
    registered = gymnasium.registry.get(spec["id"])  # unlike `gymnasium.spec`, this imports nothing
    is_default = (
        registered is not None
        and (spec.get("kwargs") or {}).items() <= registered.kwargs.items()
        and spec.get("max_episode_steps") == registered.max_episode_steps
        and not spec.get("additional_wrappers")
    )
    scores = {key: metadata.get(key) for key in ("ref_min_score", "ref_max_score")}
    if None in scores.values():
        return spec["id"] if is_default else spec_json
    return json.dumps(({"id": spec["id"]} if is_default else spec) | scores)


def _read_arrow_episodes(directory: Path, count: int, storage: str, fields: list[str]) -> Arrays:
    """Read one table per episode. Its last row contains only the final observation."""
    from pyarrow.dataset import dataset, field

    from ebpo.data.tabular.cells import to_array

    scanners, byte_count, arrays = [], 0, {}
    for index in range(count):
        table = dataset(directory / str(index), format=storage, ignore_prefixes=[".", "metadata"])
        scanner = table.scanner(columns={key: field(*key.split("/")) for key in fields})
        row_size = sum(getattr(kind, "list_size", 1) for kind in scanner.projected_schema.types)
        byte_count += table.count_rows() * row_size * 8
        require_memory(byte_count, directory)
        scanners.append(scanner)
    for index, scanner in enumerate(scanners):
        for key, column in zip(fields, scanner.to_table(), strict=True):
            arrays[f"episode_{index}/{key}"] = to_array(column)[
                : -1 if key in STEP_FIELDS else None
            ]
    return arrays
