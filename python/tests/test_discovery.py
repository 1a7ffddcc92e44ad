"""The search for the model that a wrapper's parameters belong to."""

import threading

from gradmill.torch._discovery import find_models
from support import DEADLINE, in_thread
from torch import nn


def test_the_search_does_not_break_a_tuple_that_another_thread_is_building():
    model, is_done = nn.BatchNorm1d(2), threading.Event()

    def build_tuples():
        while not is_done.is_set():
            tuple(each for each in range(10_000))

    builder = in_thread(build_tuples)
    try:
        for _ in range(3):
            found = find_models({each: name for name, each in model.named_parameters()})
            assert dict(found.named_buffers()).keys() == dict(model.named_buffers()).keys()
    finally:
        is_done.set()
    builder.result(DEADLINE)
