import gradmill as gm
import numpy as np
import pytest
from support import DEADLINE, GRADMILL, in_thread

from ._shared import export


def check(page, new_job):
    export(job := new_job(1).start())
    names = page.run_next()
    assert names.w == pytest.approx([-1e-3] * 3) and names.loss == 0.25
    job.ends_with(0)

    with gm.create("local") as kv:
        kv.init("w", np.zeros(1, np.float32))
        page.run_next(kv=kv, gradient=lambda w, step: w + 1)
        assert kv.pull("w") == 1000

    def work(kv):
        kv.init("w", np.zeros(1, np.float32))
        kv.push("w", np.full(1, 5, np.float32))
        return kv.pull("w").item(), kv.send_command(1, b"")

    # The block takes its role from the environment, and the job's own settings override that.
    job = new_job(1, DMLC_ROLE="worker")
    export(job, DMLC_ROLE="server")
    scheduler = job.process(GRADMILL, DMLC_ROLE="scheduler")
    server = in_thread(page.run_next)
    assert job.worker(0, work).result(DEADLINE) == (pytest.approx(-0.1), [b"done"])
    server.result(DEADLINE)
    scheduler.ends_with(0)
