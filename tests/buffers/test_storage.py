"""The model buffer against a deque."""

from collections import deque

import torch
from tensordict import TensorDict

from ebpo.buffers.replay import ModelBuffer
from ebpo.buffers.samplers import WindowSampler


def make_rows(values, is_valid):
    return TensorDict({"value": values[:, None], "valid": is_valid[:, None]}, [len(values)])


def test_buffer_keeps_the_newest_valid_rows_in_order():
    torch.manual_seed(0)
    buffer, expected = ModelBuffer(20, torch.device("cpu")), deque(maxlen=20)
    for values in torch.arange(1.0, 121).split(8):
        is_valid = (torch.rand(8) < 0.6).index_fill(0, torch.tensor(0), True)
        buffer.extend(make_rows(values, is_valid))
        expected.extend(values[is_valid].tolist())
        state, buffer = buffer.export_state(), ModelBuffer(20, torch.device("cpu"))
        buffer.import_state(state)
        stored = buffer[:]["value"].flatten()
        assert stored.roll(-int(stored.argmin())).tolist() == list(expected)
        assert set(buffer.sample(500)["value"].flatten().tolist()) == set(expected)


def test_windows_wrap_around_at_the_filled_length():
    buffer = ModelBuffer(20, torch.device("cpu"))
    buffer.extend(make_rows(torch.arange(8.0), torch.arange(8) < 5))
    buffer.set_sampler(WindowSampler(4))
    windows = buffer.sample(400)["value"].view(-1, 4)
    assert (windows.diff() % 5 == 1).all()
    assert set(windows[:, 0].tolist()) == set(range(5))


def test_emptied_buffer_holds_only_later_rows():
    buffer = ModelBuffer(20, torch.device("cpu"))
    buffer.extend(make_rows(torch.arange(8.0), torch.ones(8, dtype=bool)))
    buffer.empty()
    assert buffer.is_empty
    buffer.add(TensorDict({"value": torch.tensor([9.0])}))
    assert buffer[:]["value"].tolist() == [[9]]
