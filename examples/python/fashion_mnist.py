"""Trains a small CNN on Fashion-MNIST. The three marked lines make it distributed.

apt-get install dataset-fashion-mnist
gradmill launch -n 2 -s 2 -- python examples/python/fashion_mnist.py
"""

import argparse
import gzip
from pathlib import Path

import gradmill as gm
import torch
from gradmill.torch import DistributedOptimizer
from torch import Tensor, nn


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header_bytes: int) -> Tensor:
        content = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--update", choices=["server", "local"], default="server")
    options = parser.parse_args()

    kv = gm.create("dist_sync")  # 1: join the job
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = load(options.data, "train")
    model = nn.Sequential(stage(1, 16), stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    model.to(device)
    adam = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # 2: wrap the optimizer
    optimizer = DistributedOptimizer(adam, model.named_parameters(), kv, options.update)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.3)

    for epoch in range(options.epochs):
        # 3: take a share of the data, of the same size on every worker
        order = torch.randperm(len(images))
        share = order[kv.rank :: kv.num_workers][: len(images) // kv.num_workers]
        for batch in share.split(64):
            optimizer.zero_grad()
            scores = model(images[batch].to(device))
            loss = nn.functional.cross_entropy(scores, labels[batch].to(device))
            loss.backward()
            optimizer.step()
        schedule.step()
        print(f"epoch {epoch + 1}: last loss {loss.item():.3f}")

    if kv.rank == 0:
        images, labels = load(options.data, "t10k")
        model.eval()
        with torch.no_grad():
            guesses = torch.cat([model(chunk.to(device)).argmax(1) for chunk in images.split(500)])
        print(f"test accuracy: {(guesses.cpu() == labels).float().mean():.4f}")


if __name__ == "__main__":
    main()
