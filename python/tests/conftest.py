import os
import signal

import gradmill as gm
import pytest
from support import Job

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
