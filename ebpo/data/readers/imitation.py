"""The imitation library's trajectories: a Hugging Face dataset directory, one episode per row."""

from pathlib import Path

import pyarrow as pa

from ebpo.config.schema import DataConfig
from ebpo.data.dataset import Dataset
from ebpo.data.memory import require_memory
from ebpo.data.readers import wrap_parse_errors
from ebpo.data.readers.objects import read_object
from ebpo.data.tabular.cells import to_array
from ebpo.errors import UserError

FIELDS = ("obs", "acts", "rews")
_ERRORS = (pa.ArrowException, ValueError, TypeError, AttributeError)


def read_imitation(directory: Path, config: DataConfig) -> Dataset:
    paths, episodes = sorted(directory.glob("data*.arrow")), []
    require_memory(sum(path.stat().st_size for path in paths), directory)
    for path in paths:
        with wrap_parse_errors(path, "an Arrow stream", *_ERRORS), pa.ipc.open_stream(path) as file:
            if missing := [name for name in (*FIELDS, "terminal") if name not in file.schema.names]:
                raise UserError(
                    f"{directory} has no {missing[0]!r}, which imitation's trajectories with "
                    f"rewards have; its columns are {file.schema.names}"
                )
            table = file.read_all()
            table.validate(full=True)
            for row in range(len(table)):
                arrays = {name: to_array(table[name][row].values) for name in FIELDS}
                # `terminal` is also true at a time limit.
                episodes.append(arrays | {"done": table["terminal"][row].as_py()})
    return read_object(episodes, config, str(directory))
