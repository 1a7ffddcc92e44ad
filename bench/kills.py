"""Kills nodes of a training job at random, and compares its weights with an undisturbed run's.

python bench/kills.py [KILLS]
"""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

GRADMILL = str(Path(sys.executable).with_name("gradmill"))

# Enough epochs that the training outlasts the kills.
EPOCHS_FOR_EACH_KILL = 6

ROLES = ["scheduler", *3 * ["server"], *4 * ["worker"]]


def main(kills: int) -> None:
    train = ["train", "--json", "--parts=8", f"--epochs={50 + EPOCHS_FOR_EACH_KILL * kills}"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = os.environ | {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_WORKER": "4",
        "DMLC_NUM_SERVER": "3",
        "GRADMILL_REPLICAS": "2",
        "GRADMILL_ON_WORKER_LOSS": "continue",
        "GRADMILL_JOB": secrets.token_hex(4),
    }

    def start(role: str) -> subprocess.Popen[bytes]:
        command = [GRADMILL, *(train if role == "worker" else [role])]
        return subprocess.Popen(command, env=settings, stdout=subprocess.PIPE)

    def is_repaired() -> bool:
        """Returns whether every process is a member, and every shard has two copies."""
        if any(node.poll() is not None for node in nodes):
            sys.exit("a node has ended before the last kill")
        asked = subprocess.run([GRADMILL, "status", "--json"], env=settings, capture_output=True)
        status: Any = json.loads(asked.stdout or "{}")
        members = [each for each in status.get("members", []) if each["state"] == "alive"]
        pids = {int(each["process"].split()[1]) for each in members}
        is_replicated = status.get("phase") == "running" and not status["replicas_missing"]
        return is_replicated and pids == {node.pid for node in nodes[1:]}

    nodes = [start(role) for role in ROLES]
    rng = random.Random(0)
    try:
        for kill in range(kills):
            while not is_repaired():
                time.sleep(0.02)
            time.sleep(rng.uniform(0.05, 0.15))
            victim = rng.randrange(len(nodes))
            nodes[victim].kill()
            nodes[victim].communicate()
            nodes[victim] = start(ROLES[victim])
            print(f"kill {kill + 1}: a {ROLES[victim]}", file=sys.stderr)
        report = b"".join(node.communicate()[0] for node in nodes)
    finally:
        for node in nodes:
            node.kill()
    undisturbed_report = subprocess.check_output([GRADMILL, *train, "-n1", "-s1"])
    disturbed, expected = (
        json.loads(each)["weights_sha256"] for each in [report, undisturbed_report]
    )
    print(f"after {kills} kills: {disturbed}\nundisturbed: {expected}")
    sys.exit(disturbed != expected)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
