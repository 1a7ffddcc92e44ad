"""Runs the `churn` job of `elastic.py` under torchft, with the timeouts of torchft's DDP example.

python bench/torchft_churn.py

In each step, each of 8 workers sleeps for as long as 7 parts take. torchft has no parts, so a step
has fewer examples while a worker is missing, and a step during which a worker dies is discarded.
"""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from datetime import timedelta
from typing import Any

from peers import python_for

WORKERS = 8
STEP_SECONDS = 7 * 0.05
KILL_EVERY_SECONDS = 10
RUN_SECONDS = 60
LOOPBACK = "127.0.0.1"


def work(rank: int, lighthouse: str) -> None:
    import torch
    import torchft

    weights = torch.nn.Parameter(torch.ones(1 << 14))
    inner = torch.optim.Adam([weights])

    def load_state(state: dict[str, Any]) -> None:
        weights.data.copy_(state["weights"])
        inner.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore(LOOPBACK, 0, is_master=True)  # type: ignore[attr-defined]
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state,
        lambda: {"weights": weights.data, "optimizer": inner.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(rank),
        hostname=LOOPBACK,
    )
    if rank == WORKERS - 1:
        threading.Timer(KILL_EVERY_SECONDS, os.kill, [os.getpid(), signal.SIGKILL]).start()
    # The steps since all workers first took part. Each has its duration in seconds, its number of
    # workers, and whether it was committed.
    steps: list[tuple[float, int, bool]] = []
    while rank != 0 or sum(seconds for seconds, _, _ in steps) < RUN_SECONDS:
        start = time.perf_counter()
        manager.start_quorum()
        time.sleep(STEP_SECONDS)
        weights.grad = torch.ones_like(weights)
        manager.allreduce(weights.grad).wait()
        if is_committed := manager.should_commit():
            inner.step()
        if steps or manager.num_participants() == WORKERS:
            steps.append((time.perf_counter() - start, manager.num_participants(), is_committed))
    useful_seconds = sum(STEP_SECONDS * count for _, count, is_committed in steps if is_committed)
    share = useful_seconds / sum(seconds * count for seconds, count, _ in steps)
    times = [seconds * 1e3 for seconds, _, _ in steps]
    print(
        f"torchft: {share:.1%} of the throughput of those alive; "
        f"median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms",
        flush=True,
    )
    os._exit(0)


def supervise() -> None:
    """Starts the lighthouse and the workers, and restarts the last worker whenever it dies."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=1, join_timeout_ms=10_000)
    address = f"http://{LOOPBACK}:{lighthouse.address().rpartition(':')[2]}"

    def start(rank: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, __file__, "worker", str(rank), address])

    workers = [start(rank) for rank in range(WORKERS)]
    try:
        while workers[0].poll() is None:
            if workers[-1].poll() is not None:
                workers[-1] = start(WORKERS - 1)
            time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
    sys.exit(workers[0].returncode)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", rank, lighthouse]:
            work(int(rank), lighthouse)
        case ["supervisor"]:
            supervise()
        case _:
            subprocess.run([python_for("torchft"), __file__, "supervisor"], check=True)
