"""Measures the cost of slow workers, and of workers and servers that come and go.

python bench/elastic.py [slow] [churn] [servers]

Workers sleep instead of computing, so that eight of them fit on any machine.
"""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from itertools import pairwise

import gradmill as gm
import numpy as np
from replicas import GRADMILL, timed_step

PART_SECONDS = 0.05
KILL_EVERY_SECONDS = 10


def run_steps(kv: gm.KVStore, steps: int, parts: int, slowdown: float) -> list[tuple[float, int]]:
    """Runs the steps. Returns the seconds of each, and the number of workers at its start."""
    gradient = np.ones(1 << 14, np.float32)
    kv.init("w", gradient, optimizer=gm.Adam())
    starts = []
    for step in kv.steps(steps, parts=parts):
        starts.append((time.perf_counter(), kv.num_workers))
        kv.pull("w")
        for _ in step.parts():
            time.sleep(slowdown * PART_SECONDS)
            kv.push("w", gradient)
    return [(end - start, workers) for (start, workers), (end, _) in pairwise(starts)]


def slow(kv: gm.KVStore) -> None:
    """One of three workers runs at a third of the speed of the others."""
    steps = run_steps(kv, 30, 14, slowdown=3 if kv.rank == 2 else 1)
    if kv.rank == 0:
        ideal = 14 * PART_SECONDS / (2 + 1 / 3)
        median = statistics.median(seconds for seconds, _ in steps)
        print(f"one of three at a third of the speed: {median / ideal:.2f} times the ideal step")


def churn(kv: gm.KVStore) -> None:
    """One of 8 workers is killed repeatedly. 56 parts divide evenly among 7 or 8 workers."""
    if kv.rank == 7:
        timer = threading.Timer(KILL_EVERY_SECONDS, os.kill, [os.getpid(), signal.SIGKILL])
        timer.daemon = True
        timer.start()
    steps = run_steps(kv, 170, 56, slowdown=1)
    if kv.rank == 0:
        share = len(steps) * 56 * PART_SECONDS / sum(seconds * count for seconds, count in steps)
        times = [seconds * 1e3 for seconds, _ in steps]
        print(
            f"8 workers, one killed every {KILL_EVERY_SECONDS} s: {share:.1%} of the throughput of "
            f"those alive; median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms"
        )


def servers(kv: gm.KVStore) -> None:
    """A second server joins the job, and then the first is drained."""
    step_ms = timed_step(kv, "resnet50")
    started = []
    for change in [None, None, ["server"], ["drain", "--server=0"]]:
        if change and kv.rank == 0:
            started.append(
                subprocess.Popen([*GRADMILL, *change], env=os.environ | {"DMLC_ROLE": ""})
            )
        times = [step_ms() for _ in range(40)]
        if kv.rank == 0:
            print(
                f"resnet50, {change[0] if change else 'undisturbed'}: usual step "
                f"{statistics.median(times):.0f} ms, longest {max(times):.0f} ms"
            )
    if started and started[1].poll() != 0:
        sys.exit("the drain has not ended well within its steps")


JOBS = [
    (slow, ["-n3", "-s1"]),
    (churn, ["-n8", "-s1", "--restart", "--max-workers=9"]),
    # A job of a fixed size waits longer before it declares a worker lost.
    (churn, ["-n8", "-s1", "--restart", "--on-worker-loss=continue"]),
    (servers, ["-n2", "-s1", "--max-servers=2"]),
]

if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        with gm.create("dist_sync") as kv:
            globals()[sys.argv[2]](kv)
        sys.exit()
    for work, flags in JOBS:
        if not sys.argv[1:] or work.__name__ in sys.argv[1:]:
            print(*flags, flush=True)
            command = ["--", sys.executable, __file__, "worker", work.__name__]
            subprocess.run([*GRADMILL, "launch", *flags, "--device=cpu", *command], check=True)
