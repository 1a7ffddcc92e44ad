"""The flags, the tiny language model and the data that the examples in this folder share."""

import argparse
from pathlib import Path

import torch
import transformers

Example = dict[str, torch.Tensor]


def flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="gradmill", help="gradmill, or gloo for comparison")
    parser.add_argument("--on-servers", action="store_true", help="let the servers run AdamW")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder to save to")
    parser.add_argument(
        "--resume", action="store_true", help="resume from the middle of the last run"
    )
    return parser.parse_args()


def tiny_gpt() -> transformers.GPT2LMHeadModel:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    config.update({"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})
    return transformers.GPT2LMHeadModel(config)


def counting() -> list[Example]:
    """Returns the training texts, each of which counts up from a different number."""
    texts = [torch.arange(start, start + 8) for start in range(32)]
    return [{"input_ids": text, "labels": text} for text in texts]


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
