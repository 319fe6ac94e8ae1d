"""A history keeps whole positions, evenly spaced, in bounded memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pyro_samplers.chains.history import History
from pyro_samplers.target import Layout
from pyro_samplers.transitions import Stats


def layout_of(size):
    return Layout({"x": torch.Size([size])}, {"x": torch.float32}, torch.device("cpu"))


def trace_of(position):
    states = SimpleNamespace(position=position, log_density=position[:, 0])
    return SimpleNamespace(states=states, stats=[position[:, 0]] * len(Stats._fields))


def with_numbered(history, count):
    """Every coordinate of a draw holds the draw's number."""
    numbers = np.arange(history.length, history.length + count, dtype=float)
    return history.added(trace_of(np.broadcast_to(numbers[:, None], (count, len(history.sites)))))


@pytest.mark.parametrize("size, least, most", [(3, 1025, 2048), (1000, 132, 262), (9000, 65, 128)])
@pytest.mark.parametrize("blocks", [[5000], [1, 2, 97, 1900, 3, 2997]])
def test_whole_positions_are_kept_evenly(size, least, most, blocks):
    history = History.empty(layout_of(size))
    for count in blocks:
        history = with_numbered(history, count)
    history = History.from_record(history.record(), layout_of(size))
    assert least <= len(history.kept(5000)) <= most
    for count in 5000, 1234:
        expected = np.tile(np.array(history.kept(count))[:, None], size)
        np.testing.assert_array_equal(history.positions(count), expected)


def test_a_record_of_some_coordinates_goes_on():
    history = History.empty(layout_of(1000))
    history = with_numbered(history, 51)
    record = history.record()
    del record["first"], record["others"]
    record |= {"columns": list(range(0, 1000, 4)), "positions": record["positions"][:, ::4]}
    history = History.from_record(record, layout_of(1000))
    assert history.positions(51).shape == (0, 1000)
    history = with_numbered(history, 400)
    history = History.from_record(history.record(), layout_of(1000))
    assert history.positions(451)[:, -1].tolist() == list(range(51, 451, 2))
    assert history.statistics(451)[0].tolist() == list(range(451))
