"""Makes a Trainer count updates, although each batch is a block of `block_size` updates."""

import math
import warnings

from lightning.pytorch import Trainer

from ebpo.buffers.datamodule import BLOCKS_PER_EPOCH

# These do not apply: optimizers step inside the compiled update, and intervals count updates.
warnings.filterwarnings("ignore", ".*configure_optimizers` returned `None`")
warnings.filterwarnings("ignore", rf"The number of training batches \({BLOCKS_PER_EPOCH}\)")


def set_global_step(trainer: Trainer, step: int) -> None:
    """Set the counters behind `global_step`, `max_steps` and `log_every_n_steps`.

    Lightning has no setter. It counts calls of `LightningOptimizer.step`, whose hooks would add
    overhead to each update.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    epoch_loop._batches_that_stepped = step - 1  # Lightning increments it after the batch


def get_step_limit(trainer: Trainer, block_size: int) -> float:
    """Return the updates that `max_steps` and `max_epochs` allow; infinity if neither is set."""
    batch_limit = trainer.limit_train_batches  # a count or a fraction
    blocks = min(
        batch_limit * (1 if isinstance(batch_limit, int) else BLOCKS_PER_EPOCH), BLOCKS_PER_EPOCH
    )
    step_limits = trainer.max_steps, (trainer.max_epochs or 0) * int(blocks) * block_size
    return min((limit for limit in step_limits if limit >= 0), default=math.inf)
