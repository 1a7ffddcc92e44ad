"""Distributed training for PyTorch.

import gradmill.torch

kv = gradmill.create("dist_sync")
optimizer = gradmill.torch.DistributedOptimizer(optimizer, model.named_parameters(), kv)
"""

from . import _process_group
from ._diloco import DiLoCo
from ._embedding import Embedding, EmbeddingBag, EmbeddingBagCollection, accumulate, prefetch
from ._load_into import load_into
from ._loader import Loader
from ._optimizer import DistributedOptimizer
from ._parts import Step

__all__ = [
    "DiLoCo",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Loader",
    "Step",
    "accumulate",
    "load_into",
    "prefetch",
]

_process_group.register()
