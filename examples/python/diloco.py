"""Trains on Fashion-MNIST with DiLoCo, on workers that may come and go.

apt-get install dataset-fashion-mnist
gradmill launch -n 3 -s 1 --restart --on-worker-loss continue -- python examples/python/diloco.py

With --local-steps 0 it trains synchronously, for comparison.
"""

import argparse
from pathlib import Path

import gradmill as gm
import torch
from fashion_mnist import load
from gradmill.torch import DiLoCo, DistributedOptimizer
from torch import nn

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--local-steps", type=int, default=50)
    options = parser.parse_args()

    images, labels = load(options.data, "train")
    kv = gm.create("dist_sync")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
    inner = torch.optim.AdamW(model.parameters())
    optimizer = (
        DiLoCo(inner, model.named_parameters(), kv, options.local_steps)
        if options.local_steps
        else DistributedOptimizer(inner, model.named_parameters(), kv)
    )

    first = optimizer.resume_round()
    print(f"worker {kv.rank} starts at step {first}")
    for step in range(first, options.steps):
        # The learning rate and the batch do not depend on earlier steps, so a worker can start at
        # any step.
        inner.param_groups[0]["lr"] = 1e-3 * min(1, 2 - 2 * step / options.steps)
        generator = torch.Generator().manual_seed(step * kv.num_workers + kv.rank)
        batch = torch.randint(len(images), (BATCH,), generator=generator)

        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        if (step + 1) % 500 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}")

    images, labels = load(options.data, "t10k")
    with torch.no_grad():
        print(f"test accuracy: {(model(images).argmax(1) == labels).float().mean():.4f}")


if __name__ == "__main__":
    main()
