"""Grows one table to 20 million rows, and reports step times and the server's memory.

gradmill launch -n 1 -s 1 -- python bench/table_growth.py
"""

import time

import gradmill as gm
import numpy as np
from server_memory import server_bytes

DIM = 32
BATCH = 8192
MILLION = 1_000_000


with gm.create("dist_async") as kv:
    kv.init_table("t", DIM, init="normal", optimizer=gm.AdaGrad())
    rng = np.random.default_rng(0)
    rows = 0
    gradients = rng.standard_normal((BATCH, DIM), np.float32)

    def step_ms(ids: object) -> float:
        start = time.perf_counter()
        kv.pull_rows("t", ids)
        kv.push_rows("t", ids, gradients)
        kv.flush()
        return (time.perf_counter() - start) * 1e3

    for goal in [MILLION, 10 * MILLION, 20 * MILLION]:
        starts = range(rows, goal, BATCH)
        longest = max(step_ms(np.arange(start, start + BATCH)) for start in starts)
        rows = starts[-1] + BATCH
        median = np.median([step_ms(rng.integers(rows, size=BATCH)) for _ in range(200)])
        print(
            f"{rows} rows: median step {median:.2f} ms, longest while growing {longest:.1f} ms, "
            f"{server_bytes(peak=True) / (rows * DIM * 4 * 2):.3f} times the weights and state"
        )
