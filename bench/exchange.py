"""One node of a job that only exchanges gradients: `exchange.py SYSTEM WORKLOAD [CODEC]`.

The systems need different versions of NumPy, so each is imported only by its own function.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timing

UNTIMED_STEPS = 3
TIMED_STEPS = {"resnet50": 10, "many": 20, "tiny": 1000, "sparse": 40}
TABLE = (1_000_000, 64)
BATCH = (8192, 64)
# The default bucket size of DistributedDataParallel.
BUCKET_BYTES = 25 << 20


def draw_gradients(workload: str, rank: int) -> list[Any]:
    listing = json.loads((Path(__file__).parents[1] / "data/resnet50.json").read_text())
    shapes = {
        "resnet50": [parameter["shape"] for parameter in listing],
        "many": 1000 * [1024],
        "tiny": [256],
        "sparse": [BATCH],
    }
    random = np.random.default_rng(rank)
    return [random.standard_normal(shape, np.float32) for shape in shapes[workload]]


def draw_ids(rank: int) -> list[Any]:
    """Draws the row ids of each step. They are sorted and distinct, as MXNet requires."""
    random = np.random.default_rng(rank)
    steps = UNTIMED_STEPS + TIMED_STEPS["sparse"]
    return [np.unique(random.choice(TABLE[0], BATCH[0], replace=False)) for _ in range(steps)]


def measure(workload: str, rank: int, step: Callable[[int], object]) -> None:
    timing.measure(step, rank, TIMED_STEPS[workload], UNTIMED_STEPS)


def gradmill(workload: str, codec: Any = None) -> None:
    import gradmill as gm

    with gm.create("dist_async" if workload == "sparse" else "dist_sync") as kv:
        gradients = draw_gradients(workload, kv.rank)
        ids = draw_ids(kv.rank)
        keys = list(range(len(gradients)))
        weights = [np.ones_like(gradient) for gradient in gradients]
        if workload == "sparse":
            kv.init_table(0, TABLE[1], init="normal", optimizer=gm.AdaGrad(lr=0.01))
            # MXNet's table has all its rows from the start, so every row is written here too.
            if kv.rank == 0:
                for chunk in np.arange(TABLE[0]).reshape(-1, 5000):
                    kv.push_rows(0, chunk, gradients[0][: len(chunk)])
            kv.flush()
        else:
            kv.init(keys, weights, optimizer=gm.Adam(lr=1e-3))
            kv.set_compression(codec, pull=codec)

        def step(number: int) -> None:
            if workload == "sparse":
                # The pull waits for the previous step's push.
                kv.pull_rows(0, ids[number])
                kv.push_rows(0, ids[number], gradients[0])
            else:
                kv.pushpull(keys, gradients, out=weights)

        kv.barrier()
        measure(workload, kv.rank, step)


def mxnet(workload: str) -> None:
    import mxnet as mx

    kv = mx.kv.create("dist_async" if workload == "sparse" else "dist_sync")
    gradients = list(map(mx.nd.array, draw_gradients(workload, kv.rank)))
    keys = list(range(len(gradients)))
    weights = [mx.nd.ones_like(gradient) for gradient in gradients]
    if workload == "sparse":
        ids = [mx.nd.array(each, dtype=np.int64) for each in draw_ids(kv.rank)]
        pushes = [mx.nd.sparse.row_sparse_array((gradients[0], each), TABLE) for each in ids]
        pulled = mx.nd.sparse.zeros("row_sparse", TABLE)
        kv.init(0, mx.nd.ones(TABLE).tostype("row_sparse"))
        kv.set_optimizer(mx.optimizer.AdaGrad(learning_rate=0.01))
    else:
        kv.init(keys, weights)
        kv.set_optimizer(mx.optimizer.Adam(learning_rate=1e-3))

    def step(number: int) -> None:
        if workload == "sparse":
            kv.row_sparse_pull(0, pulled, row_ids=ids[number])
            pulled.wait_to_read()
            kv.push(0, pushes[number])
        else:
            kv.pushpull(keys, gradients, weights)
        mx.nd.waitall()

    kv._barrier()
    measure(workload, kv.rank, step)


def fused_adam(workload: str, rank: int) -> tuple[Any, Any]:
    """Returns the optimizer, and one flat tensor of which all its gradients are views."""
    import torch

    torch.set_num_threads(1)
    gradients = draw_gradients(workload, rank)
    flat = torch.from_numpy(np.concatenate(gradients, axis=None))
    parameters = [torch.ones(gradient.shape) for gradient in gradients]
    start = 0
    for parameter in parameters:
        parameter.grad = flat[start : start + parameter.numel()].view(parameter.shape)
        start += parameter.numel()
    return torch.optim.Adam(parameters, lr=1e-3, fused=True), flat


def gloo(workload: str) -> None:
    from torch import distributed

    distributed.init_process_group("gloo")
    optimizer, flat = fused_adam(workload, distributed.get_rank())
    buckets = flat.split(BUCKET_BYTES // flat.itemsize)

    # The sum is not divided by the number of workers, which saves Gloo some time.
    def step(_: int) -> None:
        reductions = [distributed.all_reduce(bucket, async_op=True) for bucket in buckets]
        for reduction in reductions:
            reduction.wait()
        optimizer.step()

    distributed.barrier()
    measure(workload, distributed.get_rank(), step)
    distributed.destroy_process_group()


def adam(workload: str) -> None:
    optimizer, _ = fused_adam(workload, 0)
    measure(workload, 0, lambda _: optimizer.step())


if __name__ == "__main__":
    systems: dict[str, Any] = {each.__name__: each for each in [gradmill, mxnet, gloo, adam]}
    systems[sys.argv[1]](*sys.argv[2:])
