"""Where the processes of a measured job run."""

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
    # What goes before a command to run it there.
    prefix: tuple[str, ...] = ()


def can_shape() -> bool:
    return os.geteuid() == 0 and shutil.which("tc") is not None


@contextmanager
def switched(count: int, rate: str) -> Iterator[list[Host]]:
    """Network namespaces on a switch of their own, each with `rate` in either direction."""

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
            host, port = (
                Host(f"10.0.0.{number}", "net", ("ip", "netns", "exec", name)),
                f"port{number}",
            )
            run(f"ip -n {switch} link add {port} up master switch type veth peer net netns {name}")
            run(f"ip -n {name} address add {host.address}/24 dev net")
            for device in ["lo", "net"]:
                run(f"ip -n {name} link set {device} up")
            for side, device in [(switch, port), (name, "net")]:
                run(f"tc -n {side} qdisc add dev {device} root tbf rate {rate} {QUEUE}")
            hosts.append(host)
        yield hosts
