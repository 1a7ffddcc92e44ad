"""Distributed training for PyTorch.

import gradmill.torch

kv = gradmill.create("dist_sync")
optimizer = gradmill.torch.DistributedOptimizer(optimizer, model.named_parameters(), kv)
"""

from . import _process_group
from ._diloco import DiLoCo
from ._embedding import Embedding, EmbeddingBag, EmbeddingBagCollection, accumulate, prefetch
from ._optimizer import DistributedOptimizer

__all__ = [
    "DiLoCo",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "accumulate",
    "prefetch",
]

_process_group.register()
