"""Learners with different seeds or numeric hyperparameters, trained as one batched model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ebpo.errors import DivergenceError, UserError
from ebpo.learner.block import Metrics, average_metrics, read_metrics
from ebpo.learner.compile.batched import (
    batch_graphs,
    copy_tensors,
    describe_graph,
)
from ebpo.learner.compile.cuda_graphs import CudaGraphs
from ebpo.learner.compile.noise import extract_noise_samplers
from ebpo.learner.compile.trace import Trace
from ebpo.learner.module import Learner
from ebpo.learner.trainer_steps import set_global_step

type Inputs = list[list[Tensor]]  # a block's columns, then each phase's noise: [updates, ...]


class Population(LightningModule):
    """Trains `learners`, on which `prepare_training` has been called.

    Learners whose updates differ in their operators or shapes form separate stacks.
    """

    def __init__(self, learners: Sequence[Learner], labels: Iterable[str]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.learners = nn.ModuleList(learners)
        self.members = [Member(*pair) for pair in zip(learners, labels, strict=True)]
        self.stage_name = learners[0].stage_name
        self.total_updates = max(learner.total_updates for learner in learners)
        self.stacks: dict[tuple[Member, ...], Stack] = {}

    @property
    def completed_updates(self) -> int:
        return min((m.start for m in self.members if m.size), default=self.total_updates)

    @property
    def compile_seconds(self) -> float:
        return sum(member.learner.compile_seconds for member in self.members)

    def training_step(self, block_index: int) -> None:
        self.train_block()
        set_global_step(self.trainer, self.completed_updates)

    def train_block(self) -> None:
        """Train the members with the fewest updates, so that lagging members catch up."""
        start = self.completed_updates
        groups: dict[Any, dict[Member, Inputs]] = defaultdict(dict)
        for member in self.members:
            if member.size and member.start == start:
                inputs = member.sample_inputs()
                groups[member.description, member.size][member] = inputs
        for group in groups.values():
            if (members := tuple(group)) not in self.stacks:
                self.stacks[members] = Stack(members)
            metrics = read_metrics(self.stacks[members].train(list(group.values())))
            for index, member in enumerate(members):
                member.finish_block({name: values[index] for name, values in metrics.items()})

    def teardown(self, stage: str) -> None:
        self.stacks.clear()
        for member in self.members:
            member.learner.teardown(stage)

    def configure_optimizers(self) -> None:
        """Return no optimizer, as in Learner."""


class Member:
    """A learner's traced updates, and its next block: `size` updates from update `start`."""

    def __init__(self, learner: Learner, label: str) -> None:
        self.learner, self.label, self.executor = learner, label, learner.executor
        self.start, self.size = learner.plan_block()
        self.state = [tensor.detach() for tensor in self.executor.scope.get_state().values()]
        self.traces: list[Trace] = []  # by phase

    def sample_inputs(self) -> Inputs:
        """Consume the random numbers that the learner's own block would."""
        with self.learner.enter_block():
            if not self.executor.is_builtin:
                return self._sample_inputs()
            key = self.executor.get_key(self.start, self.size)
            return self.executor.graphs(("inputs", key), self._sample_inputs)

    def finish_block(self, metrics: dict[str, float]) -> None:
        try:
            self.learner.finish_block(metrics)
        except DivergenceError as error:
            raise DivergenceError(f"{self.label}: {error}") from None
        self.start, self.size = self.learner.plan_block()

    def _sample_inputs(self) -> Inputs:
        columns = self.executor.sample(self.start, self.size)
        if not self.traces:
            with self.executor.compiler.count_seconds():
                self._trace_updates(tuple(columns), [column[0] for column in columns.values()])
        noise: list[Inputs] = [[] for _ in self.traces]
        for index in range(self.start, self.start + self.size):
            phase = index % len(self.traces)
            noise[phase].append([sample() for sample in self.noise_samplers[phase]])
        return [list(columns.values()), *map(_stack_lists, noise)]

    def _trace_updates(self, names: tuple[str, ...], batch: list[Tensor]) -> None:
        executor = self.executor
        for phase in range(self.learner.phases):
            self.traces.append(executor.scope.trace(executor.run_update, phase, names, *batch))
        self.noise_samplers: Any = [extract_noise_samplers(trace.graph) for trace in self.traces]
        if None in self.noise_samplers:
            raise UserError(
                "runs cannot train together when an update's noise depends on a tensor; "
                "sample it with normal_like or uniform_like, or use a sweep"
            )
        self.description = tuple((describe_graph(t.graph), t.output_spec) for t in self.traces)


class Stack:
    """Members with equal descriptions. Between blocks, each holds its own state."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.first = members, members[0]
        self.state = _stack_lists([member.state for member in members])
        self.updates: dict[int, Callable] = {}  # by phase
        self.graphs = CudaGraphs(self.first.executor.graphs.is_enabled)

    def train(self, inputs: Sequence[Inputs]) -> Metrics:
        """Return the means [members, metrics], given each member's inputs."""
        start, size = self.first.start, self.first.size
        stacked = [_stack_lists(part, dim=1) for part in zip(*inputs, strict=True)]
        key = start % len(self.first.traces), size
        return self.graphs(key, partial(self._update, start, size), stacked)

    def _update(self, start: int, size: int, inputs: Inputs) -> Metrics:
        for index, stacked in enumerate(self.state):  # sampling may have changed the buffers
            torch.stack([member.state[index] for member in self.members], out=stacked)
        (columns, *noise), history = inputs, []
        for offset in range(size):
            phase = (start + offset) % len(noise)
            tensors = [column[offset] for column in columns]
            tensors += [samples[offset // len(noise)] for samples in noise[phase]]
            if phase not in self.updates:
                with self.first.executor.compiler.count_seconds():
                    self._batch_update(phase, tensors)
            history.append(self.first.traces[phase].unflatten(self.updates[phase](*tensors)))
        for index, member in enumerate(self.members):
            copy_tensors(member.state, [tensor[index] for tensor in self.state])
        return average_metrics(history)

    def _batch_update(self, phase: int, tensors: list[Tensor]) -> None:
        graphs = [member.traces[phase].graph for member in self.members]
        examples = [tensor.clone() for tensor in tensors]
        is_compiled = self.first.executor.compiles_update
        self.updates[phase] = batch_graphs(graphs, self.state, examples, is_compiled)


def _stack_lists(lists: Sequence[Sequence[Tensor]], dim: int = 0) -> list[Tensor]:
    return [torch.stack(tensors, dim) for tensors in zip(*lists, strict=True)]
