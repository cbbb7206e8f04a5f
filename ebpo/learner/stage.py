"""The training of one module within a run."""

from dataclasses import dataclass
from typing import Any

import torch

from ebpo.data.spec import Spec
from ebpo.learner.module import Learner
from ebpo.learner.seeding import use_seed


@dataclass(frozen=True)
class Stage:
    module_class: type[Learner]
    config: Any
    updates: int

    @property
    def name(self) -> str:
        return self.module_class.stage_name

    def build_module(self, spec: Spec, seed: int, **options: Any) -> Learner:
        """Construct the module, with initial weights that depend only on `seed`."""
        with use_seed(torch.device("cpu"), seed, self.name, "start"):
            return self.module_class(spec, config=self.config, seed=seed, **options)
