"""The hosts of a benchmark job: loopback, or network namespaces with rate-limited links."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

QUEUE = "burst 256k latency 50ms"


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = "lo"
    # The words to put before a command to run it on this host.
    prefix: tuple[str, ...] = ()


def can_shape() -> bool:
    """Returns whether this process can create namespaces and limit their links."""
    return os.geteuid() == 0 and shutil.which("tc") is not None


@contextmanager
def switched(count: int, rate: str) -> Iterator[list[Host]]:
    """Creates `count` network namespaces on one switch, each limited to `rate` both ways."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    switch, *names = (f"gradmill-{os.getpid()}-{index}" for index in range(count + 1))
    with ExitStack() as cleanup:
        for name in [switch, *names]:
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
        run(f"ip -n {switch} link add switch up type bridge")
        hosts = []
        for number, name in enumerate(names, 1):
            host = Host(f"10.0.0.{number}", "net", ("ip", "netns", "exec", name))
            port = f"port{number}"
            run(f"ip -n {switch} link add {port} up master switch type veth peer net netns {name}")
            run(f"ip -n {name} address add {host.address}/24 dev net")
            for device in ["lo", "net"]:
                run(f"ip -n {name} link set {device} up")
            for side, device in [(switch, port), (name, "net")]:
                run(f"tc -n {side} qdisc add dev {device} root tbf rate {rate} {QUEUE}")
            hosts.append(host)
        yield hosts
