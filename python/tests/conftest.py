"""The fixtures and process settings that all tests share."""

import importlib
import os
import signal
import sys
from types import SimpleNamespace

import gradmill as gm
import pytest
from support import PROTO, Job, run

# Several workers share the machine, so each gets one compute thread.
os.environ["OMP_NUM_THREADS"] = "1"

# If pytest runs as a shell's background job, it ignores SIGINT. The processes that tests interrupt
# would inherit that, so this restores the usual handler.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def kv():
    """A `local` store, which is closed after the test."""
    with gm.create("local") as store:
        yield store


@pytest.fixture
def new_job(tmp_path):
    """A function that creates a `Job`. Processes that are left after the test are killed."""
    jobs = []

    def make(workers, servers=1, **settings):
        jobs.append(Job(workers, servers, tmp_path, settings))
        return jobs[-1]

    yield make
    for job in jobs:
        job.kill()


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    """The Python gRPC stubs of the gateway's API, generated from its `.proto` file."""
    folder, outputs = tmp_path_factory.mktemp("stubs"), ["--python_out=.", "--grpc_python_out=."]
    run(sys.executable, "-m", "grpc_tools.protoc", *PROTO, *outputs, cwd=folder)
    sys.path.append(str(folder))
    messages, services = map(importlib.import_module, ["kvstore_pb2", "kvstore_pb2_grpc"])
    return SimpleNamespace(folder=folder, messages=messages, services=services)
