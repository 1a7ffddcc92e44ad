"""Starts a scheduler and servers for workers that were started without any, as by torchrun."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from ._errors import InvalidError

_TOKEN_SETTINGS = ("GRADMILL_TOKEN", "GRADMILL_TOKEN_FILE")
_JOB_NUMBERS = count()

# The program that a scheduler or server process runs. Its stdin is a pipe from the worker that
# started it, which writes one byte once the job has formed. If the pipe closes before that, the
# node exits. Afterwards it exits when the job ends.
_NODE = """
import os, sys, threading
from gradmill.__main__ import main
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
main()
"""


def has_scheduler(settings: Mapping[str, str]) -> bool:
    """Returns whether the environment or `settings` gives the address of a scheduler."""
    known = {**os.environ, **settings}
    return any(known.get(name, "").strip() for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"))


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


@cache
def torchrun_store() -> tuple[Any, int, int]:
    """Returns torchrun's rendezvous store, this worker's rank and the number of workers.

    The cache keeps the store alive. Rank 0 may be hosting it, while other workers are connecting to
    it to form a process group.
    """
    from torch.distributed.rendezvous import rendezvous

    store, rank, workers = next(rendezvous("env://"))
    return store, rank, workers


@contextmanager
def own_job(
    store: Any, rank: int, workers: int, settings: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Starts this worker's share of a job's nodes, and yields the settings for joining the job.

    The worker must join inside the block. Rank 0 starts the scheduler, and the lowest rank on each
    host starts a server. `store` is a `torch.distributed` store, which anybody may read, so no
    secret goes through it.
    """
    # The prefix is unique because all of torchrun's restarts, and all jobs of a script, share one
    # store.
    prefix = f"gradmill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_JOB_NUMBERS)}/"
    store.set(f"{prefix}host {rank}", _host_id())
    hosts = [store.get(f"{prefix}host {each}") for each in range(workers)]
    servers = list(dict.fromkeys(hosts))
    given = {**os.environ, **settings}
    has_token = any(given.get(name, "").strip() for name in _TOKEN_SETTINGS)
    if len(servers) > 1 and not has_token and not given.get("GRADMILL_ALLOW_ANONYMOUS"):
        raise InvalidError(
            "a job on several hosts needs a secret: set the same GRADMILL_TOKEN on all of them"
        )
    with ExitStack() as until_formed:
        if rank == 0:
            shared = _choose(until_formed, is_one_host=len(servers) == 1, has_token=has_token)
            store.set(f"{prefix}settings", json.dumps(shared))
        job = {**settings, **json.loads(store.get(f"{prefix}settings"))}
        job |= {"DMLC_NUM_WORKER": str(workers), "DMLC_NUM_SERVER": str(len(servers))}
        nodes = [_start(until_formed, "scheduler", job)] if rank == 0 else []
        if hosts.index(hosts[rank]) == rank:
            reserved = given.get("GRADMILL_RESERVED_GPUS") or str(hosts.count(hosts[rank]))
            own = {"DMLC_SERVER_ID": str(servers.index(hosts[rank]))}
            nodes.append(
                _start(until_formed, "server", job | own | {"GRADMILL_RESERVED_GPUS": reserved})
            )
        yield job | {"DMLC_WORKER_ID": str(rank)}
        for pipe in nodes:
            os.write(pipe, b"\n")


def _choose(until_formed: ExitStack, *, is_one_host: bool, has_token: bool) -> dict[str, str]:
    """On rank 0, chooses the scheduler's address, the job's name and, if needed, a token."""
    # Binding a port keeps the system from assigning it to another socket. The scheduler can still
    # bind it explicitly, because of SO_REUSEADDR.
    reservation = until_formed.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1" if is_one_host else "", 0))
    host = "127.0.0.1" if is_one_host else os.environ.get("MASTER_ADDR") or socket.getfqdn()
    chosen = {
        "DMLC_PS_ROOT_URI": host,
        "DMLC_PS_ROOT_PORT": str(reservation.getsockname()[1]),
        "GRADMILL_JOB": os.environ.get("GRADMILL_JOB") or secrets.token_hex(16),
    }
    if is_one_host and not has_token:
        # A temporary file is readable only by this user.
        file = until_formed.enter_context(tempfile.NamedTemporaryFile("w", prefix="gradmill-"))  # noqa: SIM115
        print(secrets.token_hex(32), file=file, flush=True)
        chosen["GRADMILL_TOKEN_FILE"] = file.name
    return chosen


def _start(until_formed: ExitStack, role: str, settings: dict[str, str]) -> int:
    """Starts a node. Returns the pipe on which to tell it that the job has formed."""
    reader, writer = os.pipe()
    until_formed.callback(os.close, writer)
    # The node does not inherit `PORT`, which is meant for the worker's program. It runs in its own
    # session, so that signals to the worker's process group do not reach it.
    inherited = {name: value for name, value in os.environ.items() if name != "PORT"}
    command, variables = [sys.executable, "-P", "-c", _NODE, role], inherited | settings
    _NODES.append(subprocess.Popen(command, stdin=reader, env=variables, start_new_session=True))
    os.close(reader)
    return writer


def _host_id() -> str:
    """Returns an id that is equal for processes that can reach each other on loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot + str(Path("/proc/self/ns/net").readlink())


# The nodes that this process has started. They are never waited for, because they exit when the job
# ends, which is after this process has.
_NODES: list[subprocess.Popen[bytes]] = []
