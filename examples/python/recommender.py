"""Trains a small click model with three embedding tables, on made-up clicks.

gradmill launch -n 2 -s 2 -- python examples/python/recommender.py
"""

import argparse
from typing import NamedTuple

import gradmill as gm
import torch
from gradmill.torch import DistributedOptimizer, Embedding, EmbeddingBag, prefetch
from torch import Tensor, nn

USERS, ITEMS, TAGS, DIM = 2000, 1000, 50, 16
NO_TAG = -1


class Batch(NamedTuple):
    users: Tensor
    items: Tensor
    tags: Tensor
    clicks: Tensor


class Shop:
    """Users click on the items whose tags are to their taste. Ids are any 63-bit numbers."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.user_ids, self.item_ids = (torch.randint(2**63 - 1, (n,)) for n in (USERS, ITEMS))
        self.tags = torch.randint(TAGS, (ITEMS, 3))
        self.tags[::2, -1] = NO_TAG
        self.tastes = torch.randn(USERS, 2)
        self.styles = (torch.randn(TAGS, 2)[self.tags] * (self.tags != NO_TAG)[..., None]).sum(1)

    def batch(self, size: int) -> Batch:
        users, items = torch.randint(USERS, (size,)), torch.randint(ITEMS, (size,))
        clicks = (self.tastes[users] * self.styles[items]).sum(1) > 0
        return Batch(self.user_ids[users], self.item_ids[items], self.tags[items], clicks.float())


class Model(nn.Module):
    def __init__(self, kv: gm.KVStore) -> None:
        super().__init__()
        rule = gm.AdaGrad(lr=0.2)
        self.users = Embedding(kv, "users", DIM, optimizer=rule, scale=0.1)
        self.items = Embedding(kv, "items", DIM, optimizer=rule, scale=0.1)
        self.tags = EmbeddingBag(kv, "tags", DIM, optimizer=rule, scale=0.1, padding_idx=NO_TAG)
        self.head = nn.Sequential(nn.Linear(DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def prefetch(self, batch: Batch) -> None:
        prefetch({self.users: batch.users, self.items: batch.items, self.tags: batch.tags})

    def forward(self, batch: Batch) -> Tensor:
        item = self.items(batch.items) + self.tags(batch.tags)
        logits: Tensor = self.head(self.users(batch.users) * item)
        return logits.squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    with gm.create("dist_sync") as kv:
        shop, model = Shop(), Model(kv)
        adam = torch.optim.Adam(model.parameters(), lr=3e-3)
        optimizer = DistributedOptimizer(adam, model.named_parameters(), kv)
        torch.manual_seed(1 + kv.rank)

        following = shop.batch(512)
        for step in range(1, steps + 1):
            batch, following = following, shop.batch(512)
            # The next batch's rows arrive while this one is computed.
            model.prefetch(following)
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.clicks)
            loss.backward()
            optimizer.step()
            if step % 100 == 0 and kv.rank == 0:
                print(f"step {step}: loss {loss.item():.3f}")

        if kv.rank == 0:
            test = shop.batch(10_000)
            is_right = (model.eval()(test) > 0) == test.clicks.bool()
            print(f"test accuracy: {is_right.float().mean():.4f}")


if __name__ == "__main__":
    main()
