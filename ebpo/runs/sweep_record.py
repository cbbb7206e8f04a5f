"""The status files of a sweep directory.

They are JSON, so that no command loads submitit's pickles from a shared directory.
"""

import json
from pathlib import Path
from typing import Any

from ebpo.errors import UserError

SWEEP_FILE = "sweep.json"
SWEEP_FORMAT = 1
JOB_DIRECTORY = "jobs"  # inside each run directory; holds submitit's scripts and logs
JOB_STATUS_FILE = f"{JOB_DIRECTORY}/outcome.json"


def read_sweep_record(directory: Path) -> dict[str, Any]:
    """Return the record, whose `points` hold each run's values, run_dir, status and cause."""
    try:
        record = json.loads((directory / SWEEP_FILE).read_text())
        is_newer = record["ebpo_format"] > SWEEP_FORMAT
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{directory} is not a sweep: it has no valid {SWEEP_FILE}") from error
    if is_newer:
        raise UserError(f"{directory} was written by a newer ebpo (format {record['ebpo_format']})")
    return record


def read_job_status(run_directory: Path) -> dict[str, str]:
    """Return the last job's `status`, `cause` and `goal`, or an empty dict if it wrote none."""
    try:
        return json.loads((run_directory / JOB_STATUS_FILE).read_text())
    except (OSError, ValueError):
        return {}
