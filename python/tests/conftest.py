import importlib
import os
import signal
import sys
from types import SimpleNamespace

import gradmill as gm
import pytest
from support import PROTO, Job, run

# Several workers share the machine.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def kv():
    with gm.create("local") as store:
        yield store


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs, and kills what is left of them."""
    jobs = []

    def make(workers, servers=1, **settings):
        jobs.append(Job(workers, servers, tmp_path, settings))
        return jobs[-1]

    yield make
    for job in jobs:
        job.kill()


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    """Those of the gateway's API."""
    folder, outputs = tmp_path_factory.mktemp("stubs"), ["--python_out=.", "--grpc_python_out=."]
    run(sys.executable, "-m", "grpc_tools.protoc", *PROTO, *outputs, cwd=folder)
    sys.path.append(str(folder))
    messages, services = map(importlib.import_module, ["kvstore_pb2", "kvstore_pb2_grpc"])
    return SimpleNamespace(folder=folder, messages=messages, services=services)
