"""Helpers that run jobs of real processes on free loopback ports, and wait for their results."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import gradmill as gm

ROOT = Path(__file__).parents[2]
GRADMILL = str(Path(sys.executable).with_name("gradmill"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
PROTO = ["-I", ROOT / "proto/gradmill/v1", "kvstore.proto"]
# The seconds that any wait may take. This is far more than needed, and only turns a hang into a
# failure.
DEADLINE = 400


def run(*command, **options):
    """Runs a command that must succeed, and returns its standard output."""
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=DEADLINE, **options
    ).stdout


def eventually(condition):
    """Polls `condition` until it returns a true value, and returns that value."""
    start = time.monotonic()
    while not (found := condition()):
        assert time.monotonic() - start < DEADLINE
        time.sleep(0.01)
    return found


def in_thread(function, *arguments):
    """Calls `function` on a daemon thread, and returns a future of its result."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def reserve_port():
    """Returns a socket that reserves a free port.

    The socket is bound but does not listen, so only a program that names the port can take it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class Process:
    """A child process whose standard output and standard error go to one log file."""

    def __init__(self, command, folder, variables):
        descriptor, name = tempfile.mkstemp(dir=folder)
        self._log = Path(name)
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        environment.update((name, str(value)) for name, value in variables.items())
        self.child = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, pattern):
        """Waits for `pattern` in the log and returns the match. Fails if the process ends first."""

        def found():
            is_over = self.child.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not is_over, self.log
            return match

        return eventually(found)

    def ends_with(self, code):
        """Waits for the process to exit with `code`, and returns its log."""
        assert self.child.wait(DEADLINE) == code, self.log
        return self.log


class Job:
    """The settings of one job, and the processes that a test starts with those settings.

    `nodes` has the scheduler and then the servers, once `start` has been called.
    """

    def __init__(self, workers, servers, folder, settings):
        self._reservation = reserve_port()
        self.settings = {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self._reservation.getsockname()[1],
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            **settings,
        }
        self.workers, self.servers, self.folder = workers, servers, folder
        self.nodes, self._processes = [], []

    def start(self):
        """Starts the scheduler and the servers."""
        self.nodes += [
            self.process(GRADMILL, role) for role in ["scheduler"] + ["server"] * self.servers
        ]
        return self

    def process(self, *command, **variables):
        """Starts a command with the job's settings and `variables` in its environment."""
        self._processes.append(Process(command, self.folder, {**self.settings, **variables}))
        return self._processes[-1]

    def script(self, source, **variables):
        """Starts Python on `source`, with `sys`, `np` and `gm` already imported."""
        prelude = "import sys, numpy as np, gradmill as gm\n"
        return self.process(sys.executable, "-c", prelude + textwrap.dedent(source), **variables)

    def launch(self, *command):
        """Runs a whole job under `gradmill launch`, which must succeed, and returns its log."""
        return self.process(GRADMILL, "launch", "--", *command).ends_with(0)

    def worker(self, rank, work, store_type="dist_sync"):
        """Runs `work(kv)` as one worker on a thread, and returns a future of its result."""

        def run():
            with gm.create(store_type, settings={**self.settings, "DMLC_WORKER_ID": rank}) as kv:
                return work(kv)

        return in_thread(run)

    def run(self, work, store_type="dist_sync"):
        """Starts the job, runs `work(kv)` as every worker, and returns the results by rank.

        The job must end cleanly. If several workers fail, this prefers to raise an error that is
        not a `JobError`, because a `JobError` usually only follows from another worker's failure.
        """
        self.start()
        futures = [self.worker(rank, work, store_type) for rank in range(self.workers)]
        errors = [error for future in futures if (error := future.exception(DEADLINE))]
        for error in sorted(errors, key=lambda error: isinstance(error, gm.JobError)):
            raise error
        self.ends_with(0)
        return [future.result() for future in futures]

    def ends_with(self, code):
        """Waits for the scheduler and the servers to exit with `code`, and returns their logs."""
        return [node.ends_with(code) for node in self.nodes]

    def kill(self):
        """Kills every process that this object has started, and releases the scheduler's port."""
        for process in self._processes:
            process.child.kill()
            process.child.wait()
        self._reservation.close()
