"""The base LightningModule, with its optimizers and compilation."""

from ebpo.learner.batch import Batch
from ebpo.learner.module import Learner
from ebpo.learner.stage import Stage

__all__ = ["Batch", "Learner", "Stage"]
