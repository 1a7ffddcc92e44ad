"""One node of a job that shows what a model's shape costs: `shapes.py gradmill WORKLOAD`.

The dense workloads move the same number of bytes in different numbers of keys, and so do the table
workloads. Those whose names end in `-x10` move ten times as many bytes.
"""

import sys
from collections.abc import Callable

import gradmill as gm
import numpy as np
from timing import measure

STEPS = 100
# The number of keys, and the elements of each.
DENSE = {
    "one": (1, 1_024_000),
    "many": (1000, 1024),
    "priorities": (1000, 1024),
    "many-x10": (10_000, 1024),
}
# The number of tables, and the ids of each in a step.
TABLES = {"table": (1, 8200), "tables": (100, 82), "tables-x10": (1000, 82)}
ROWS_PER_ID = 100
DIM = 64


def dense(kv: gm.KVStore, workload: str) -> Callable[[int], object]:
    count, elements = DENSE[workload]
    keys = list(range(count))
    random = np.random.default_rng(kv.rank)
    gradients = [random.standard_normal(elements, np.float32) for _ in keys]
    weights = list(map(np.ones_like, gradients))
    kv.init(keys, weights, optimizer=gm.Adam(lr=1e-3))
    priority = [-key for key in keys] if workload == "priorities" else 0
    return lambda _: kv.pushpull(keys, gradients, out=weights, priority=priority)


def tables(kv: gm.KVStore, workload: str) -> Callable[[int], object]:
    count, length = TABLES[workload]
    keys = list(range(count))
    random = np.random.default_rng(kv.rank)
    gradients = [random.standard_normal((length, DIM), np.float32) for _ in keys]
    kv.init_table(keys, DIM, init="normal", mode="async", optimizer=gm.AdaGrad(lr=0.01))
    # Every row is written before the clock starts.
    if kv.rank == 0:
        for ids in np.arange(length * ROWS_PER_ID).reshape(-1, length):
            kv.push_rows(keys, [ids] * count, gradients)
    kv.flush()
    batches = random.integers(length * ROWS_PER_ID, size=(2 * STEPS, count, length))
    ids_by_step = list(map(list, batches))

    def step(number: int) -> None:
        kv.pull_rows(keys, ids_by_step[number])
        kv.push_rows(keys, ids_by_step[number], gradients)

    return step


def main(workload: str) -> None:
    with gm.create("dist_sync") as kv:
        step = (dense if workload in DENSE else tables)(kv, workload)
        kv.barrier()
        measure(step, kv.rank, STEPS, 3)


if __name__ == "__main__":
    main(sys.argv[2])
