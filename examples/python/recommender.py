"""Trains DeepFM on a MovieLens folder, to predict which films a user will rate 4 or more.

gradmill launch -n 2 -s 2 -- python examples/python/recommender.py ml-100k

The data sets are at https://grouplens.org/datasets/movielens/. All of their sizes work.
"""

import argparse
import hashlib
import re
from pathlib import Path
from typing import Any

import gradmill as gm
import numpy as np
import torch
from gradmill.torch import DistributedOptimizer, EmbeddingBag, EmbeddingBagCollection
from torch import Tensor, nn

DIM = 16
BATCH = 1024
TABLE_RATE = 0.05
RATING_FILES = ["u.data", "ratings.dat", "ratings.csv", "*.inter"]


def hashed(feature: str) -> int:
    """Hashes a feature to a row id. Any 64 bits are a valid id, so no vocabulary is needed."""
    return int.from_bytes(hashlib.blake2b(feature.encode(), digest_size=8).digest(), signed=True)


def read_ratings(folder: Path) -> tuple[Tensor, Tensor]:
    """Returns each rating's user and film ids, and whether it is 4 or more, in random order."""
    file = next((each for name in RATING_FILES for each in sorted(folder.glob(name))), None)
    if file is None:
        raise SystemExit(f"{folder} has none of {', '.join(RATING_FILES)}")
    ids = []
    labels = []
    for number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
        fields = [field.strip(' "') for field in re.split(r"\t|::|,|;", line)]
        try:
            user, film, rating = map(float, fields[:3])
        except ValueError:
            user = film = rating = float("nan")
        if user.is_integer() and film.is_integer() and 0 <= rating <= 10:
            ids.append([hashed(f"user {user:.0f}"), hashed(f"film {film:.0f}")])
            labels.append(rating >= 4)
        elif number > 1 and any(fields):
            raise SystemExit(f"{file}, line {number}: expected a user, a film and a rating")
    if not ids:
        raise SystemExit(f"{file} has no ratings")
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return torch.tensor(ids)[order], torch.tensor(labels).float()[order]


class DeepFM(nn.Module):
    """Logistic regression. With `is_deep`, it adds a factorization machine and a perceptron."""

    def __init__(self, tables: nn.Module, *, is_deep: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = tables
        self.bias = nn.Parameter(torch.zeros(()))
        layers = nn.Linear(2 * DIM, 32), nn.ReLU(), nn.Linear(32, 1)
        self.perceptron = nn.Sequential(*layers) if is_deep else None

    def forward(self, ids: Tensor) -> Tensor:
        if self.perceptron is None:
            return self.bias + self.tables({"weights": ids})["weights"].squeeze(1)  # type: ignore[no-any-return]
        rows = self.tables({"weights": ids, "user": ids[:, :1], "film": ids[:, 1:]})
        deep = self.perceptron(torch.cat([rows["user"], rows["film"]], 1))
        pairs = (rows["user"] * rows["film"]).sum(1)
        return self.bias + (rows["weights"] + deep).squeeze(1) + pairs  # type: ignore[no-any-return]


def tables_on(kv: gm.KVStore, storage: Any) -> nn.Module:
    options = {"optimizer": gm.AdaGrad(lr=TABLE_RATE), "storage": storage, "mode": "sum"}
    weights = EmbeddingBag(kv, "weights", 1, init="zeros", **options)
    factors = EmbeddingBag(kv, "factors", DIM, scale=0.01, **options)
    return EmbeddingBagCollection({"weights": weights, "user": factors, "film": factors})


def auc(scores: Tensor, labels: Tensor) -> float:
    """Returns the probability that a good rating has a higher score than a bad one."""
    good = scores[labels == 1].numpy()
    bad = np.sort(scores[labels == 0].numpy())
    below = np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")
    return float(below.mean() / 2 / len(bad))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["deepfm", "logistic"], default="deepfm")
    parser.add_argument("--storage", choices=["bf16", "f16"], help="keep the rows in 16 bits")
    parser.add_argument("--epochs", type=int, default=3)
    flags = parser.parse_args()
    ids, labels = read_ratings(flags.folder)
    train_size = len(ids) * 9 // 10

    with gm.create("dist_sync") as kv:
        model = DeepFM(tables_on(kv, flags.storage), is_deep=flags.model == "deepfm")
        adam = torch.optim.Adam(model.parameters(), lr=3e-3)
        optimizer = DistributedOptimizer(adam, model.named_parameters(), kv)
        for epoch in range(1, flags.epochs + 1):
            for batch in torch.arange(train_size).split(BATCH):
                own = batch[kv.rank :: kv.num_workers]
                optimizer.zero_grad()
                loss = nn.functional.binary_cross_entropy_with_logits(model(ids[own]), labels[own])
                loss.backward()
                optimizer.step()
            if kv.rank == 0:
                with torch.no_grad():
                    scores = model(ids[train_size:])
                print(f"epoch {epoch}: test AUC {auc(scores, labels[train_size:]):.4f}")


if __name__ == "__main__":
    main()
