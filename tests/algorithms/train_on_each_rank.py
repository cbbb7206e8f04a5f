"""Run by torchrun: trains each config in a directory, and saves every rank's own final state."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

import ebpo
from ebpo.algorithms.agent import Agent
from ebpo.training.cluster import detect_launcher

directory = Path(sys.argv[1])


def save_state(agent):
    torch.save(dict(agent.state_dict()), f"{config['run_dir']}-rank{os.environ['RANK']}.pt")


Agent.finalize = save_state
for config in json.loads((directory / "configs.json").read_text()):
    ebpo.train(config, data=dict(np.load(directory / "log.npz")))

# Rank 0 may evaluate for longer than the timeout of the gradients' group.
torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
detect_launcher().run_on_rank_zero(lambda: time.sleep(2))
