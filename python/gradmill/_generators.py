"""Saves, restores and seeds the global random generators.

These are the generators of Python, of NumPy and, if the script has imported it, of PyTorch.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def capture() -> dict[str, Any]:
    """Returns the states of all generators, in a form that `_encoding` can encode."""
    version, words, spare = random.getstate()
    states = {"python": (version, np.array(words), spare), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    version, words, spare = states["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(states["numpy"])
    if "torch" in states:
        sys.modules["torch"].set_rng_state(states["torch"])
    if "cuda" in states:
        sys.modules["torch"].cuda.set_rng_state(states["cuda"])


def seed(*numbers: int | str) -> None:
    """Seeds all generators with a value that depends only on `numbers`."""
    value = int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest())
    random.seed(value)
    np.random.seed([value >> 32, value % 2**32])
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` takes ten times as long, as it records the stack for unused devices.
        torch.default_generator.manual_seed(value)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(value)


@contextmanager
def seeded(*numbers: int | str) -> Iterator[None]:
    """Seeds all generators as `seed` does, and restores their states at the end of the block."""
    before = capture()
    seed(*numbers)
    try:
        yield
    finally:
        restore(before)
