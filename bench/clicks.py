"""One node of a job that trains a click model: `clicks.py gradmill|torchrec WORKLOAD`.

The model has embedding tables, which AdaGrad trains, and a small dense head, which Adam trains. The
systems have different Python environments, so each is imported only by its own function.
"""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import measure
from torch import Tensor, nn

ROWS = 200_000
DIM = 32
BATCH = 2048
TABLE_RATE = 0.01
# The first steps are not timed, because they create most of the rows that they use.
UNTIMED_STEPS = 30
TIMED_STEPS = 40


class Workload(NamedTuple):
    tables: int
    ids_in_bag: int

    @property
    def names(self) -> list[str]:
        return [f"table{number}" for number in range(self.tables)]

    def draw_ids(self) -> Tensor:
        """Draws a batch of ids by a power law. Multiplying by a prime scatters the popular ids."""
        popularity = ROWS ** torch.rand(self.tables, BATCH, self.ids_in_bag, dtype=torch.float64)
        return popularity.long() * 7919 % ROWS


WORKLOADS = {"onehot": Workload(26, 1), "multihot": Workload(8, 20)}

# The forward pass, from ids to logits, and the optimizer.
Training = tuple[Callable[[Tensor], Tensor], torch.optim.Optimizer]


def gradmill(workload: Workload, head: nn.Module) -> Training:
    import gradmill as gm
    from gradmill.torch import DistributedOptimizer, EmbeddingBag, prefetch

    kv = gm.create("dist_sync")
    adagrad = gm.AdaGrad(lr=TABLE_RATE)
    bags = [
        EmbeddingBag(kv, name, DIM, mode="sum", scale=0.01, optimizer=adagrad)
        for name in workload.names
    ]

    def forward(ids: Tensor) -> Tensor:
        lookups = list(zip(bags, ids, strict=True))
        prefetch(lookups)
        logits: Tensor = head(torch.cat([bag(bag_ids) for bag, bag_ids in lookups], dim=1))
        return logits

    adam = torch.optim.Adam(head.parameters(), fused=True)
    return forward, DistributedOptimizer(adam, nn.ModuleList([head, *bags]).named_parameters(), kv)


def torchrec(workload: Workload, head: nn.Module) -> Training:
    import torchrec as tr
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward

    torch.distributed.init_process_group("gloo")
    tables = [
        tr.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in workload.names
    ]
    bags = tr.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": TABLE_RATE})

    class Values(nn.Module):
        def forward(self, pooled: tr.KeyedTensor) -> Tensor:
            values: Tensor = pooled.values()
            return values

    model = tr.distributed.DistributedModelParallel(
        nn.Sequential(bags, Values(), head), device=torch.device("cpu")
    )
    names = workload.names
    lengths = torch.full([workload.tables * BATCH], workload.ids_in_bag)

    def forward(ids: Tensor) -> Tensor:
        logits: Tensor = model(tr.KeyedJaggedTensor(names, ids.reshape(-1), lengths=lengths))
        return logits

    return forward, torch.optim.Adam(head.parameters(), fused=True)


def main(system: str, name: str) -> None:
    rank = int(os.environ["RANK"])
    workload = WORKLOADS[name]
    torch.manual_seed(rank)
    head = nn.Sequential(nn.Linear(workload.tables * DIM, 64), nn.ReLU(), nn.Linear(64, 1))
    forward, optimizer = {"gradmill": gradmill, "torchrec": torchrec}[system](workload, head)
    batches = [workload.draw_ids() for _ in range(UNTIMED_STEPS + TIMED_STEPS)]
    clicked = torch.randint(2, (BATCH, 1)).float()
    criterion = nn.BCEWithLogitsLoss()

    def step(number: int) -> None:
        optimizer.zero_grad()
        criterion(forward(batches[number]), clicked).backward()
        optimizer.step()

    measure(step, rank, TIMED_STEPS, UNTIMED_STEPS)
    if system == "torchrec":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
