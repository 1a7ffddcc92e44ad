"""Decodes a checkpoint's attachment, which holds the optimizer state that is not in keys.

Decoding never runs code from the checkpoint.
"""

import io
from typing import Any

import torch
from torch.torch_version import TorchVersion

from .. import _encoding
from .._errors import CheckpointError

# Format 1 holds the output of `torch.save`, which is a ZIP file.
_ZIP_MAGIC = b"PK"

# In earlier releases a crafted file can run code even with `weights_only` (CVE-2025-32434 and
# CVE-2026-24747).
_FIRST_SAFE_TORCH = "2.10"


def decode(attachment: bytes) -> Any:
    is_pickle = attachment.startswith(_ZIP_MAGIC)
    if is_pickle and TorchVersion(torch.__version__) < _FIRST_SAFE_TORCH:
        raise CheckpointError(
            f"the checkpoint is of format 1 and holds a pickle, which PyTorch {torch.__version__} "
            f"cannot open safely; load it once with PyTorch {_FIRST_SAFE_TORCH} or later, and save "
            "it again"
        )
    try:
        if is_pickle:
            return torch.load(io.BytesIO(attachment), map_location="cpu", weights_only=True)
        return _encoding.decode(attachment)
    except Exception as error:
        raise CheckpointError(f"the checkpoint's optimizer state is damaged: {error}") from error
