"""One node of a job that trains a model: `models.py gradmill|ddp MODEL[+local|+backend][+clip]`.

A step is forward, backward, the exchange and AdamW. The batches are tiny, so that the exchange
takes as large a share of a step on a CPU as it would with a GPU.
"""

import os
import sys
from typing import Any

import gradmill as gm
import torch
import transformers
from gradmill.torch import DistributedOptimizer
from timing import measure

Batch = dict[str, torch.Tensor]


def image_batch(count: int, side: int) -> Batch:
    return {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.arange(count)}


def cnn() -> tuple[Any, Batch]:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2], embedding_size=16, hidden_sizes=[16, 32]
    )
    config.num_labels = 10
    return transformers.ResNetForImageClassification(config), image_batch(8, 28)


def resnet50() -> tuple[Any, Batch]:
    config = transformers.ResNetConfig()
    config.num_labels = 1000
    return transformers.ResNetForImageClassification(config), image_batch(2, 64)


def mobilebert() -> tuple[Any, Batch]:
    model = transformers.MobileBertForSequenceClassification(transformers.MobileBertConfig())
    return model, {"input_ids": torch.randint(1000, (1, 32)), "labels": torch.ones(1).long()}


def gpt2() -> tuple[Any, Batch]:
    text = torch.randint(1000, (1, 32))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model, {"input_ids": text, "labels": text}


# For each model, the function that builds it and the number of timed steps.
MODELS = {
    build.__name__: (build, steps)
    for build, steps in [(cnn, 200), (resnet50, 10), (mobilebert, 10), (gpt2, 6)]
}


def main(system: str, workload: str) -> None:
    name, *variants = workload.split("+")
    is_ddp = system == "ddp" or "backend" in variants
    transformers.logging.set_verbosity_error()
    # Random weights give subnormal gradients, on which a CPU is many times slower than a GPU.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    build, steps = MODELS[name]
    model, batch = build()
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    if not is_ddp:
        kv = gm.create("dist_sync")
        update: Any = "local" if "local" in variants else "auto"
        parameters = model.named_parameters()
        optimizer = DistributedOptimizer(optimizer, parameters, kv, update, buffers=model)
    else:
        torch.distributed.init_process_group("gloo" if system == "ddp" else "gradmill")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step(_: int) -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        if "clip" in variants:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    measure(step, int(os.environ["RANK"]), steps)
    if is_ddp:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
