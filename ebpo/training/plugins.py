"""Lightning plugins: checkpoint I/O, and DDP over processes that are already running."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from ebpo.distributed import DistributedContext
from ebpo.runs.checkpoints import Checkpoint, read_checkpoint, write_checkpoint


class AtomicCheckpointIO(CheckpointIO):
    """Writes through a sibling file with fsync, raises on failure, and loads weights-only.

    Lightning's writer is not atomic across filesystems, and ignores an unwritable destination.
    With `distributed`, only rank 0 needs access to the files.
    """

    def __init__(self, distributed: DistributedContext | None = None) -> None:
        self.distributed = distributed or DistributedContext()

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, *args: Any, **kwargs: Any) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        return self.distributed.run_on_rank_zero(lambda: read_checkpoint(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class UnwrappedDDPStrategy(DDPStrategy):
    """Gradients are averaged inside the compiled update, so the module needs no DDP wrapper."""

    def configure_ddp(self) -> None:
        pass


class LaunchedEnvironment(LightningEnvironment):
    """Tells Lightning that the processes exist, so that it neither relaunches nor requeues."""

    def __init__(self, distributed: DistributedContext) -> None:
        super().__init__()
        self.distributed = distributed

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.distributed.local_rank

    def node_rank(self) -> int:
        return self.distributed.rank // self.distributed.local_world_size

    def teardown(self) -> None:
        """Keep the launcher's environment variables for the next stage."""
