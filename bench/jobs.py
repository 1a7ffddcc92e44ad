"""Runs one benchmark job of one system, and measures its median step in milliseconds."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from networks import Host, switched
from peers import python_for

RESNET50_ELEMENTS = 25_557_032
DEADLINE_SECONDS = 600


@dataclass(frozen=True)
class Job:
    # The name of the script that the job's nodes run, without `.py`.
    kind: str
    system: str
    workload: str
    transport: str = "grpc"
    codec: str | None = None
    # The speed of each host's link. With a rate, 4 workers and 4 servers each have their own host.
    # Without one, 2 workers and 1 server share loopback.
    rate: str | None = None

    def run(self) -> float:
        """Runs the job, and returns its median step in milliseconds."""
        if self.system == "kernel":
            flags = ["--device=cpu", f"--elements={RESNET50_ELEMENTS}", "--json"]
            report = subprocess.check_output(
                [sys.executable, "-m", "gradmill", "bench", "kernels", *flags]
            )
            return float(json.loads(report)["median_ms"])

        script = str(Path(__file__).with_name(f"{self.kind}.py"))
        arguments = [self.system, self.workload, *filter(None, [self.codec])]
        worker_command = [python_for(self.system), script, *arguments]
        # MXNet's servers run the workers' script.
        server_command = (
            [sys.executable, "-m", "gradmill"] if self.system == "gradmill" else worker_command
        )
        network = switched(8, self.rate) if self.rate else nullcontext([Host()] * 3)
        with network as hosts, ExitStack() as cleanup:
            processes = []
            for host, variables in self._nodes(hosts):
                command = worker_command if variables["DMLC_ROLE"] == "worker" else server_command
                process = subprocess.Popen(
                    [*host.prefix, *command], env=os.environ | variables, stdout=subprocess.PIPE
                )
                cleanup.callback(process.kill)
                processes.append(process)
            printed = b"".join(each.communicate(timeout=DEADLINE_SECONDS)[0] for each in processes)
            if any(process.returncode for process in processes):
                sys.exit(f"{self} failed")
            return float(printed)

    def _nodes(self, hosts: list[Host]) -> list[tuple[Host, dict[str, str]]]:
        """Returns the host and the environment variables of each node, with the workers first."""
        count = 4 if self.rate else 2
        workers = hosts[:count]
        servers = hosts[count:]
        if self.system == "adam":
            # A plain optimizer step has nothing to exchange, so it runs alone.
            workers = workers[:1]
        nodes = [(host, "worker") for host in workers]
        if self.system in ["gradmill", "mxnet"]:
            nodes += [(hosts[0], "scheduler"), *((host, "server") for host in servers)]
        # Two ports are needed, because DDP on the gradmill backend has both a scheduler and
        # PyTorch's own rendezvous.
        any_port = "127.0.0.1", 0
        with socket.create_server(any_port) as first, socket.create_server(any_port) as second:
            ports = [str(probe.getsockname()[1]) for probe in (first, second)]
        common = {
            "DMLC_PS_ROOT_URI": hosts[0].address,
            "MASTER_ADDR": hosts[0].address,
            "DMLC_PS_ROOT_PORT": ports[0],
            "MASTER_PORT": ports[1],
            "DMLC_NUM_WORKER": str(count),
            "WORLD_SIZE": str(count),
            "DMLC_NUM_SERVER": str(len(servers)),
            "GLOO_SOCKET_IFNAME": hosts[0].interface,
            "GRADMILL_DEVICE": "cpu",
            "GRADMILL_TOKEN": secrets.token_hex(),
            "GRADMILL_TRANSPORT": self.transport,
            "OMP_NUM_THREADS": "1",
        }
        return [
            (host, common | {"DMLC_ROLE": role, "DMLC_NODE_HOST": host.address, "RANK": str(rank)})
            for rank, (host, role) in enumerate(nodes)
        ]
