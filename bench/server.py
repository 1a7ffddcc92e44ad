"""Measures how evenly a server's threads share its work, and how much memory it keeps.

python bench/server.py
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import gradmill as gm
import numpy as np
from exchange import TABLE, draw_gradients, draw_ids
from jobs import RESNET50_ELEMENTS

GRADMILL = [sys.executable, "-m", "gradmill"]
SECONDS = 10


def seconds_by_thread(process: Path) -> dict[str, float]:
    """Returns the CPU time that each thread of `process` has used."""
    schedstats = {
        task.name: (task / "schedstat").read_text() for task in (process / "task").iterdir()
    }
    return {thread: int(text.split()[0]) / 1e9 for thread, text in schedstats.items()}


def server_process() -> Path:
    """Returns the server's folder in /proc. The server is a child of this worker's launcher."""
    launcher = Path(f"/proc/{os.getppid()}/task")
    children = [
        pid for task in launcher.iterdir() for pid in (task / "children").read_text().split()
    ]
    processes = [Path(f"/proc/{pid}") for pid in children]
    return next(
        each for each in processes if b"DMLC_ROLE=server" in (each / "environ").read_bytes()
    )


def work(workload: str) -> None:
    with gm.create("dist_async" if workload == "sparse" else "dist_sync") as kv:
        gradients = draw_gradients(workload, kv.rank)
        ids = draw_ids(kv.rank)
        keys = list(range(len(gradients)))
        weights = [np.ones_like(gradient) for gradient in gradients]
        if workload == "sparse":
            kv.init_table(0, TABLE[1], init="normal", optimizer=gm.AdaGrad(lr=0.01))
        else:
            kv.init(keys, weights, optimizer=gm.Adam(lr=1e-3))

        server = server_process()
        sizes = []
        before = seconds_by_thread(server)
        end = time.monotonic() + SECONDS
        # The allreduce makes all workers stop after the same round.
        while kv.allreduce(int(time.monotonic() < end)):
            for batch in ids[:10]:
                if workload == "sparse":
                    kv.pull_rows(0, batch)
                    kv.push_rows(0, batch, gradients[0])
                else:
                    kv.pushpull(keys, gradients, out=weights)
            sizes += re.findall(r"VmRSS:\s*(\d+)", (server / "status").read_text())
        spent = [
            total - before.get(thread, 0) for thread, total in seconds_by_thread(server).items()
        ]
        if kv.rank == 0:
            line = f"{workload}, {os.getenv('GRADMILL_THREADS', 'default')} threads: "
            line += f"the busiest has {max(spent) / sum(spent):.0%} of the server's time"
            if workload == "resnet50":
                models = 1024 * int(sizes[-1]) / (4 * RESNET50_ELEMENTS)
                line += f", which holds {models:.2f} times the model"
            print(line)


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1])
    else:
        launch = [*GRADMILL, "launch", "-n2", "-s1", "--transport=grpc", "--device=cpu"]
        for name, flags in [
            ("resnet50", []),
            ("resnet50", ["--threads=8"]),
            ("sparse", ["--threads=8"]),
        ]:
            subprocess.run([*launch, *flags, "--", sys.executable, __file__, name], check=True)
