"""Trains on a synthetic stream of drifting ids, and reports step times, memory and the AUC.

gradmill launch -n 1 -s 1 --memory-limit 2GiB -- python bench/table_stream.py

Each example has two ids. The first comes from a window of popular ids, which moves forward with
every step, and the second never occurs again. The label depends only on the popular id.
"""

import argparse
import time

import gradmill as gm
import numpy as np
from numpy.typing import NDArray
from server_memory import server_bytes

DIM = 64
BATCH = 8192
WINDOW = 2_000_000
# How far the window moves in each step.
DRIFT = 2048
REPORTS = 10


def auc(scores: NDArray[np.float32], labels: NDArray[np.bool_]) -> float:
    """Returns the probability that a positive example scores higher than a negative one."""
    good = scores[labels]
    bad = np.sort(scores[~labels])
    below = np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")
    return float(below.mean() / 2 / len(bad))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ids", type=float, default=100e6, help="the minimum number of distinct ids")
parser.add_argument("--max-rows", type=int, default=10_000_000, help="0 for no cap")
parser.add_argument("--admit-after", type=int, default=1)
flags = parser.parse_args()

with gm.create("dist_sync") as kv:
    kv.init_table(
        "t",
        DIM,
        optimizer=gm.RowWiseAdaGrad(lr=0.05),
        storage="bf16",
        max_rows=flags.max_rows or None,
        admit_after=flags.admit_after,
    )
    random = np.random.default_rng(0)
    head = np.full(DIM, DIM**-0.5, np.float32)
    initial_memory = server_bytes()
    for steps in np.array_split(np.arange(np.ceil(flags.ids / BATCH), dtype=np.int64), REPORTS):
        times = []
        scores = []
        labels = []
        for step in steps:
            popular = step * DRIFT - (WINDOW ** random.random(BATCH) * 2).astype(np.int64)
            ids = np.stack([popular, (1 << 62) + step * BATCH + np.arange(BATCH)], 1)
            labels.append(random.random(BATCH) < 0.5 + 0.4 * np.sin(popular * 1.1))
            start = time.perf_counter()
            scores.append((kv.pull_rows("t", ids) @ head).sum(1))
            errors = 1 / (1 + np.exp(-scores[-1])) - labels[-1]
            kv.push_rows("t", ids, np.repeat(errors, 2).astype(np.float32)[:, None] * head)
            kv.flush()
            times.append((time.perf_counter() - start) * 1e3)
        rows = kv.count_rows("t")
        memory = server_bytes()
        print(
            f"{(step + 1) * BATCH / 1e6:.0f} million ids: median step {np.median(times):.1f} ms, "
            f"longest {max(times):.0f} ms, {rows} rows, {memory >> 20} MiB, "
            f"{(memory - initial_memory) / rows:.0f} bytes a row, "
            f"AUC {auc(np.concatenate(scores), np.concatenate(labels)):.4f}"
        )
