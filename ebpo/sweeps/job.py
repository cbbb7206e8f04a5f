"""The job that trains one run of a sweep, or a population of them, and writes their statuses."""

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from pathlib import Path

from filelock import FileLock
from submitit.helpers import Checkpointable

from ebpo.config.read import Settings
from ebpo.errors import InterruptError, UserError, flatten_message
from ebpo.io import write_text
from ebpo.plugins import load_plugins
from ebpo.runs.sweep_record import JOB_STATUS_FILE
from ebpo.signals import STOP_SIGNALS, SignalAbort, StopRequest
from ebpo.training.train import is_member_setting, train, train_population


@contextmanager
def block_child_signals() -> Iterator[None]:
    """Block every stop signal except SIGTERM. Processes started in this context inherit that."""
    blocked = [getattr(signal, name) for name in STOP_SIGNALS if name != "SIGTERM"]
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@dataclass
class SweepRun:
    path: Path
    overrides: Settings
    fingerprint: str

    def write_status(self, status: str, reason: str | None = None) -> None:
        record = {"status": status, "cause": reason, "goal": self.fingerprint}
        write_text(self.path / JOB_STATUS_FILE, json.dumps(record))


@dataclass
class SweepJob(Checkpointable):
    """Unpickling it does not import torch, so `environment` can still select the GPUs."""

    runs: list[SweepRun]  # several are a population
    settings: Settings
    plugins: list[Path]
    environment: dict[str, str] = field(default_factory=dict)
    parent_lock: Path | None = None  # held by a local sweep until its jobs must stop

    def __call__(self) -> None:
        for run in self.runs:
            (run.path / JOB_STATUS_FILE).unlink(missing_ok=True)
        os.environ.update(self.environment)
        # Slurm signals every process of a job, and a killed resource tracker logs tracebacks.
        with block_child_signals():
            resource_tracker.ensure_running()
        try:
            is_finished = self._run_training()
        except InterruptError as error:
            for run in self.runs:
                if not (run.path / JOB_STATUS_FILE).exists():
                    run.write_status("stopped", f"received {signal.Signals(error.signal).name}")
            if error.signal == signal.SIGUSR2:
                # The time limit is near and the run is saved: submitit's handler requeues the job.
                signal.raise_signal(signal.SIGUSR2)
            raise SystemExit(128 + error.signal) from None
        if not is_finished:
            raise SystemExit(1)

    def _run_training(self) -> bool:
        # submitit ignores SIGTERM. Until `train` installs its handlers, there is nothing to save.
        stop = StopRequest()
        try:
            with stop.install_handlers():
                stop.set_interruptible(True)
                if lock := self.parent_lock:
                    threading.Thread(target=_terminate_on_release, args=[lock], daemon=True).start()
                if len(self.runs) > 1 and self._train_population():
                    return True
                are_finished = [self._train_run(run) for run in self.runs]
                return all(are_finished)
        except SignalAbort:
            raise InterruptError("stopped before training", stop.signal) from None

    def _train_population(self) -> bool:
        """Return False after an error, which separate runs then attribute to its member."""
        shared = {k: v for k, v in self.runs[0].overrides.items() if not is_member_setting(k)}
        members = [{k: v for k, v in r.overrides.items() if k not in shared} for r in self.runs]
        try:
            load_plugins(self.plugins)
            train_population(self.settings, shared, members=members)
        except InterruptError:
            raise
        except Exception:
            traceback.print_exc()
            return False
        for run in self.runs:
            run.write_status("finished")
        return True

    def _train_run(self, run: SweepRun) -> bool:
        try:
            load_plugins(self.plugins)
            train(self.settings, run.overrides)
        except InterruptError:
            raise
        except UserError as error:
            run.write_status("failed", flatten_message(error))
            print(f"ebpo: {error}", file=sys.stderr)
        except Exception as error:
            run.write_status("failed", f"{type(error).__name__}: {flatten_message(error)}")
            traceback.print_exc()
        else:
            run.write_status("finished")
            return True
        return False


def _terminate_on_release(lock: Path) -> None:
    """Send SIGTERM to this process once the sweep releases `lock`, as it does even if killed."""
    with FileLock(lock).acquire(poll_interval=0.2):
        os.kill(os.getpid(), signal.SIGTERM)
