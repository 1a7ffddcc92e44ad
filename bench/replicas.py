"""Measures the cost of a backup of each shard, and how long the loss of a server delays rounds.

python bench/replicas.py
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gradmill as gm
import numpy as np
from exchange import draw_gradients

GRADMILL = [sys.executable, "-m", "gradmill"]
REPEATS = 5
KILLS = 6
STEPS_BETWEEN_KILLS = {"resnet50": 25, "tiny": 20_000}


def run_json(*arguments: str) -> Any:
    """Runs a gradmill command with `--json`, and returns its parsed output."""
    return json.loads(
        subprocess.check_output([*GRADMILL, *arguments, "--json"], stderr=subprocess.DEVNULL)
    )


def compare_steps(transport: str) -> None:
    def step_ms(replicas: int) -> float:
        flags = ["-s2", f"--replicas={replicas}", f"--transport={transport}", "--device=cpu"]
        return float(run_json("bench", "resnet50", *flags)["median_ms"])

    pairs = [(step_ms(1), step_ms(2)) for _ in range(REPEATS)]
    one, two = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(second / first for first, second in pairs)
    print(
        f"resnet50, transport {transport}: {one:.0f} ms alone, {two:.0f} ms with backups: "
        f"{two / one:.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f} in single turns)"
    )


def timed_step(kv: gm.KVStore, workload: str) -> Callable[[], float]:
    """Creates the workload's keys. Returns a function that times one step, in milliseconds."""
    gradients = draw_gradients(workload, kv.rank)
    keys = list(range(len(gradients)))
    weights = [np.ones_like(gradient) for gradient in gradients]
    kv.init(keys, weights, optimizer=gm.Adam(lr=1e-3))

    def step_ms() -> float:
        start = time.perf_counter()
        kv.pushpull(keys, gradients, out=weights)
        return (time.perf_counter() - start) * 1e3

    return step_ms


def kill_servers(workload: str) -> None:
    """Runs as a worker. Rank 0 repeatedly kills a server, and times the steps that follow."""
    with gm.create("dist_sync") as kv:
        step_ms = timed_step(kv, workload)
        runs = []
        # The first run has no kill, and measures the usual step.
        for kill in range(-1, KILLS):
            if kv.rank == 0 and kill >= 0:
                while (status := run_json("status"))["replicas_missing"]:
                    time.sleep(0.1)
                process = status["members"][kill % 2]["process"]
                os.kill(int(re.findall(r"\d+", process)[0]), signal.SIGKILL)
            runs.append([step_ms() for _ in range(STEPS_BETWEEN_KILLS[workload])])
        if kv.rank == 0:
            first = sorted(run[0] for run in runs[1:])
            print(
                f"{workload}: usual step {statistics.median(runs[0]):.1f} ms; after a kill "
                f"{first[0]:.0f} to {first[-1]:.0f} ms; longest during a repair "
                f"{max(max(run[1:]) for run in runs[1:]):.0f} ms"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        kill_servers(sys.argv[1])
    else:
        for transport in ["auto", "grpc"]:
            compare_steps(transport)
        for workload in STEPS_BETWEEN_KILLS:
            launch = ["launch", "-n2", "-s2", "--replicas=2", "--restart", "--device=cpu"]
            command = [*GRADMILL, *launch, "--", sys.executable, __file__, workload]
            subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
