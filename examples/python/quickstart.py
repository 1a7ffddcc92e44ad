"""Fits a line, with each worker on its own data and Adam on the servers.

gradmill launch -n 2 -s 1 -- python examples/python/quickstart.py
"""

import gradmill as gm
import numpy as np

with gm.create("dist_sync") as kv:
    rng = np.random.default_rng(kv.rank)
    weights = np.zeros(2, np.float32)
    kv.init("w", weights, reduce="mean")
    kv.set_optimizer(gm.Adam(lr=lambda round: 0.1 * 0.99**round))
    for _ in range(500):
        x = rng.standard_normal((32, 2), np.float32)
        error = x @ weights - x @ np.array([3, -2], np.float32)
        kv.pushpull("w", x.T @ error / len(x), out=weights)
    print(f"worker {kv.rank} has weights {weights.round(2)}")
