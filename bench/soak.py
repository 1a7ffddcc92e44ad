"""Runs a job with every feature on, and fails if a node that stays keeps growing.

python bench/soak.py [--minutes 15]

The job trains in steps with parts, evicts rows, and saves deltas that a server follows. Meanwhile
workers, readers and a third server come and go, so that shards keep moving.
"""

import argparse
import os
import random
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import gradmill as gm
import numpy as np

PARTS, STEPS_PER_SAVE = 4, 20
MAX_ROWS, NEW_IDS_PER_STEP = 20_000, 200
SIZES = {"large": 1_000_000, **{f"small-{number}": 1000 for number in range(20)}}
# How much the median of the last fifth may exceed that of the second.
SLACK = {"MiB": 8.0, "descriptors": 4.0, "threads": 2.0}
MEMORY_SLACK_SHARE = 0.05


def work(seconds: float) -> None:
    """Trains for so long, and then leaves the job."""
    end = time.monotonic() + seconds
    gradients = [np.ones(size, np.float32) for size in SIZES.values()]
    weights = [gradient.copy() for gradient in gradients]
    with gm.create("dist_sync") as kv:
        kv.set_barrier_before_exit(False)
        kv.set_optimizer(gm.Adam(lr=1e-4))
        kv.init(list(SIZES), weights, reduce="mean")
        kv.init_table("table", dim=16, admit_after=2, expire_after=500, max_rows=MAX_ROWS)
        for step in kv.steps(10**9, parts=PARTS):
            if time.monotonic() > end:
                break
            kv.pull(list(SIZES), out=weights)
            for part in step.parts():
                # The ids drift upwards, so that rows are admitted and evicted all the time.
                rng = np.random.default_rng([step.number, part])
                ids = step.number * NEW_IDS_PER_STEP + rng.integers(MAX_ROWS // 4, size=500)
                kv.push_rows("table", ids, kv.pull_rows("table", ids) + 1)
                kv.push(list(SIZES), gradients)
                time.sleep(0.01)
            step.commit()
            if step.number % STEPS_PER_SAVE == 0:
                kv.save_async(f"step-{step.number}", delta=True)
        # `close` raises the error of a last save that the loss of a server has interrupted.
        with suppress(gm.CheckpointError):
            kv.close()


def usage(pid: int) -> dict[str, float]:
    folder = Path(f"/proc/{pid}")
    pages = int((folder / "statm").read_text().split()[1])
    return {
        "MiB": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": len(list((folder / "task").iterdir())),
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def look_in(settings: dict[str, str]) -> str:
    """Reads as an evaluator and as Prometheus do, and returns the metrics."""
    with gm.connect(f"127.0.0.1:{settings['DMLC_PS_ROOT_PORT']}", settings=settings) as reader:
        reader.pull("large")
        # A shard that moves ends the snapshot.
        with suppress(gm.SnapshotError), reader.snapshot() as version:
            time.sleep(0.2)
            if version.pull("small-0")[0] != version.pull("large")[-1]:
                sys.exit(f"the snapshot of step {version.step} is torn")
            version.count_rows("table")
    headers = {"Authorization": f"Bearer {settings['GRADMILL_TOKEN']}"}
    with urlopen(Request(f"http://{settings['GRADMILL_HTTP']}/metrics", headers=headers)) as reply:
        return str(reply.read().decode())


def soak(seconds: float, cleanup: ExitStack) -> dict[str, list[dict[str, float]]]:
    """Returns what each node that stays has used, second by second."""
    settings = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NUM_WORKER": "3",
        "DMLC_NUM_SERVER": "2",
        "GRADMILL_CHECKPOINT_DIR": cleanup.enter_context(tempfile.TemporaryDirectory()),
        "GRADMILL_CHECKPOINT_KEEP": "2",
        "GRADMILL_HTTP": f"127.0.0.1:{free_port()}",
        "GRADMILL_MAX_SERVERS": "3",
        "GRADMILL_MAX_WORKERS": "4",
        "GRADMILL_REPLICAS": "2",
        "GRADMILL_TOKEN": secrets.token_hex(),
    }
    log, log_name = tempfile.mkstemp(prefix="soak-")
    print(f"the nodes log to {log_name}", file=sys.stderr)

    def start(*arguments: str, **own: str) -> subprocess.Popen[bytes]:
        variables = os.environ | settings | own
        process = subprocess.Popen([sys.executable, *arguments], env=variables, stderr=log)
        cleanup.callback(process.kill)
        return process

    def worker(rank: int, seconds: float) -> subprocess.Popen[bytes]:
        transport = "grpc" if rank == 2 else "auto"
        own = {"DMLC_WORKER_ID": str(rank), "GRADMILL_TRANSPORT": transport}
        return start(__file__, f"--work={seconds}", **own)

    def command(*arguments: str) -> subprocess.Popen[bytes]:
        return start("-m", "gradmill", *arguments)

    staying = {"scheduler": command("scheduler")}
    staying |= {f"server {rank}": command("server") for rank in range(2)}
    staying["worker 0"] = worker(0, 2 * seconds)
    staying["follower"] = command("serve", "--follow", f"--listen=127.0.0.1:{free_port()}")
    passing = {rank: worker(rank, 10) for rank in [1, 2]}
    third_server = None
    rng = random.Random(1)
    events: Counter[str] = Counter()
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in staying}
    end = time.monotonic() + seconds
    time.sleep(10)
    metrics = look_in(settings)
    while time.monotonic() < end:
        time.sleep(1)
        # A job survives the loss of one server at a time.
        is_servers_turn = total(metrics, "replicas_missing") == 0 and rng.random() < 0.1
        for rank, process in passing.items():
            if rng.random() < 0.1:
                process.kill()
            if process.poll() is not None:
                if process.returncode > 0:
                    sys.exit(f"worker {rank} failed")
                events["workers killed" if process.returncode else "workers left"] += 1
                passing[rank] = worker(rank, rng.uniform(2, 10))

        if third_server is None or third_server.poll() is not None:
            third_server = command("server")
        elif is_servers_turn:
            is_drained = rng.random() < 0.5
            third_server.terminate() if is_drained else third_server.kill()
            third_server.wait()
            events["servers drained" if is_drained else "servers killed"] += 1

        metrics = look_in(settings)
        for name, process in staying.items():
            if process.poll() is not None:
                sys.exit(f"{name} has ended")
            samples[name].append(usage(process.pid))
    with gm.open_checkpoint("latest", settings=settings) as saved:
        events["steps saved"] = saved.step
    events["rows evicted"] = round(total(metrics, "rows_evicted_total"))
    print(", ".join(f"{count} {what}" for what, count in sorted(events.items())))
    return samples


def total(metrics: str, name: str) -> float:
    """Adds up a metric over all nodes."""
    lines = (line for line in metrics.splitlines() if line.startswith(f"gradmill_{name}"))
    return sum(float(line.split()[-1]) for line in lines)


def report(samples: dict[str, list[dict[str, float]]]) -> bool:
    """Prints the median of each fifth of the run, and returns whether all stayed flat."""
    is_flat = True
    for name, series in samples.items():
        for measure, slack in SLACK.items():
            parts = np.array_split([sample[measure] for sample in series], 5)
            medians = [statistics.median(part) for part in parts]
            slack += MEMORY_SLACK_SHARE * medians[1] if measure == "MiB" else 0
            grows = medians[-1] > medians[1] + slack
            is_flat &= not grows
            figures = "".join(f"{median:7.0f}" for median in medians)
            print(f"{name:10} {measure:12}{figures}{'  GROWS' if grows else ''}")
    return is_flat


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--work", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.work)
    else:
        with ExitStack() as stack:
            sys.exit(0 if report(soak(60 * options.minutes, stack)) else 1)
