"""Measures gradmill and its peers in turns, and prints a table and a chart."""

import argparse
import statistics
import sys
from collections import defaultdict
from typing import NamedTuple

from jobs import Job
from networks import can_shape

PEERS = {"ddp": "DDP", "torchrec": "TorchRec", "mxnet": "MXNet", "gloo": "Gloo", "adam": "PyTorch"}
SLOW = "400mbit"
BAR_WIDTH = 50


class Row(NamedTuple):
    ours: Job
    theirs: Job
    # How many times as fast gradmill is meant to be.
    goal: float


def versus(peer: str, workload: str, goal: float, **settings: str) -> Row:
    kind = {"ddp": "models", "torchrec": "clicks"}.get(peer, "exchange")
    ours = Job(kind, "gradmill", workload, **settings)
    plain = workload.replace("+local", "").replace("+backend", "")
    return Row(ours, Job(kind, peer, plain, rate=ours.rate), goal)


def shapes(workload: str, base: str, most_times_as_long: float) -> Row:
    ours, theirs = (Job("shapes", "gradmill", each) for each in [workload, base])
    return Row(ours, theirs, 1 / most_times_as_long)


# The goals on one host.
MODELS = {"cnn": 1.1, "resnet50": 1.1, "mobilebert": 1.25, "gpt2": 1.15}

ROWS = {
    # Whole training steps, which are what users get.
    **{
        f"step-{model}{suffix}": versus("ddp", model + variant, goal, transport=transport)
        for model, on_one_host in MODELS.items()
        for suffix, variant, transport, goal in [
            ("", "", "auto", on_one_host),
            ("-grpc", "", "grpc", 0.9),
            ("-local", "+local", "auto", 1),
            ("-clip", "+clip", "auto", 1),
            ("-backend", "+backend", "auto", 1),
        ]
    },
    **{
        f"step-{workload}{suffix}": versus("torchrec", workload, goal, transport=transport)
        for workload in ["onehot", "multihot"]
        for suffix, transport, goal in [("", "auto", 1.5), ("-grpc", "grpc", 1.2)]
    },
    "step-slow": versus("ddp", "resnet50", 1.35, rate=SLOW),
    "step-slow-backend": versus("ddp", "resnet50+backend", 1.35, rate=SLOW),
    # The exchange and the update alone.
    "resnet50": versus("mxnet", "resnet50", 2.7),
    "resnet50-shm": versus("gloo", "resnet50", 1.8, transport="auto"),
    "many": versus("gloo", "many", 2),
    "tiny": versus("mxnet", "tiny", 3),
    "sparse": versus("mxnet", "sparse", 3),
    "slow": versus("gloo", "resnet50", 1.35, rate=SLOW),
    "slow-bf16": versus("gloo", "resnet50", 2.5, rate=SLOW, codec="bf16"),
    "adam": Row(Job("exchange", "kernel", "resnet50"), Job("exchange", "adam", "resnet50"), 1),
    # gradmill against itself, with another number of keys.
    "keys": shapes("many", "one", 1.3),
    "keys-priorities": shapes("priorities", "one", 1.3),
    "keys-x10": shapes("many-x10", "many", 11),
    "tables": shapes("tables", "table", 1.5),
    "tables-x10": shapes("tables-x10", "tables", 11),
}


def peer_of(job: Job) -> str:
    return PEERS.get(job.system, job.workload)


def report(rows: dict[str, Row], times: dict[Job, list[float]]) -> None:
    medians = {job: statistics.median(each) for job, each in times.items()}
    print("| Row | gradmill, ms | Peer, ms | Times as fast | In single turns | Goal |")
    print("|---|---|---|---|---|---|")
    for name, (ours, theirs, goal) in rows.items():
        ratio = medians[theirs] / medians[ours]
        turns = [peer / own for own, peer in zip(times[ours], times[theirs], strict=True)]
        print(
            f"| `{name}` | {medians[ours]:.4g} | {peer_of(theirs)} {medians[theirs]:.4g} "
            f"| {ratio:.2f} | {min(turns):.2f} to {max(turns):.2f} "
            f"| {goal:.3g}{', missed' if ratio < goal else ''} |"
        )

    print("\nStep time, scaled within each row. Shorter is better.")
    for name, (ours, theirs, _) in rows.items():
        longest = max(medians[ours], medians[theirs])
        for label, system, job in [(name, "gradmill", ours), ("", peer_of(theirs), theirs)]:
            bar = "█" * max(1, round(BAR_WIDTH * medians[job] / longest))
            print(f"{label:<22}{system:<9}{bar} {medians[job]:.4g} ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--turns", type=int, default=5, help="runs of each system for each row")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")

    rows = {name: ROWS[name] for name in options.rows if can_shape() or not ROWS[name].ours.rate}
    for name in sorted(set(options.rows) - set(rows)):
        print(f"skipping {name}, which needs root and iproute2", file=sys.stderr)
    times = defaultdict(list)
    for turn in range(1, options.turns + 1):
        for job in dict.fromkeys(job for row in rows.values() for job in row[:2]):
            times[job].append(job.run())
            print(f"turn {turn}: {times[job][-1]:.4g} ms for {job}", file=sys.stderr)
    report(rows, times)


if __name__ == "__main__":
    main()
