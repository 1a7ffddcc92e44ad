"""How scripts start, end, die, fork and are interrupted."""

import signal
import sys

import gradmill as gm
import numpy as np
import pytest
from support import DEADLINE, GRADMILL, ROOT

JOIN = 'kv = gm.create("dist_sync")\nkv.init("w", np.zeros(1))\n'
SURVIVED = """import code, io
sys.stderr = io.StringIO()
code.InteractiveInterpreter().runsource("typo")"""
THREAD_WAITS = "import threading\nthreading.Thread(target=kv.barrier).start()\n"


def two_rounds(kv):
    kv.init("w", np.zeros(1))
    return [kv.pushpull("w", np.ones(1)).item() for _ in range(2)]


def test_one_script_serves_every_role(new_job):
    job, script = new_job(2), ROOT / "examples/python/quickstart.py"
    roles = ["worker", "server", "worker", "scheduler"]
    nodes = [job.process(sys.executable, script, DMLC_ROLE=role) for role in roles]
    assert "".join(node.ends_with(0) for node in nodes).count("has weights [ 3. -2.]") == 2


def test_the_command_starts_jobs_of_its_own(new_job):
    job = new_job(2)
    job.settings = {}
    assert '"test_accuracy"' in job.process(GRADMILL, "train", "--epochs=1", "--json").ends_with(0)
    assert gm.__version__ in job.process(GRADMILL, "--version").ends_with(0)


@pytest.mark.parametrize("ending", ["", "del kv", "sys.exit(0)", "with kv: sys.exit()", SURVIVED])
def test_a_script_that_ends_well_leaves_behind_its_last_push(new_job, ending):
    job = new_job(2).start()
    script = job.script(f'{JOIN}kv.push("w", np.ones(1))\n{ending}', DMLC_WORKER_ID=1)
    assert job.worker(0, two_rounds).result(DEADLINE) == [2, 1]
    assert script.ends_with(0) == ""
    job.ends_with(0)


@pytest.mark.parametrize(
    ("ending", "code", "reason"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        (f"{THREAD_WAITS}1 / 0", 1, "ZeroDivisionError"),
        ("with kv: [][0]", 1, "IndexError"),
        ("sys.exit(3)", 3, "status 3"),
        ("sys.exit('no data')", 1, "status 1"),
        ("with kv: sys.exit(4)", 4, "SystemExit: 4"),
    ],
)
def test_a_script_that_ends_badly_fails_the_job(new_job, ending, code, reason):
    job = new_job(2).start()
    script = job.script(JOIN + ending, DMLC_WORKER_ID=1)
    with pytest.raises(gm.JobError, match=f"worker 1 gave up: .*{reason}"):
        job.worker(0, two_rounds).result(DEADLINE)
    script.ends_with(code)
    job.ends_with(1)


def test_a_failure_that_no_call_reported_shows_in_the_exit_status(new_job):
    job = new_job(1).start()
    script = job.script(f'{JOIN}kv.set_optimizer(gm.SGD())\nkv.push("w", np.full(1, np.nan))')
    assert "gradmill: key" in script.ends_with(1)


# The thread's line shows that the blocked call has released the GIL.
BLOCKED = """
import threading
threading.Timer(0.3, print, ["blocked"]).start()
"""


@pytest.mark.parametrize(
    "call",
    [
        'kv.pushpull("w", np.ones(1))',
        "kv.barrier()",
        'kv.init("x", 1.0)',
        "kv.allreduce(1)",
        "kv.close()",
    ],
)
def test_ctrl_c_ends_a_wait_for_another_worker(new_job, call):
    job = new_job(2).start()
    job.script(f"{JOIN}import time\ntime.sleep({DEADLINE})", DMLC_WORKER_ID=0)
    script = job.script(JOIN + BLOCKED + call, DMLC_WORKER_ID=1)
    script.await_log("blocked")
    script.child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in script.ends_with(-signal.SIGINT)


@pytest.mark.parametrize("role", ["worker", "server", "scheduler"])
def test_ctrl_c_ends_the_wait_for_a_job(new_job, role):
    script = new_job(2).script(f'{BLOCKED}gm.create("dist_sync")', DMLC_ROLE=role)
    script.await_log("blocked")
    script.child.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in script.ends_with(-signal.SIGINT)


def test_an_interrupted_handle_can_be_waited_for_again(new_job):
    job = new_job(2).start()
    source = f"""{JOIN}handle = kv.pushpull_async("w", np.ones(1)){BLOCKED}
try:
    handle.wait()
except KeyboardInterrupt:
    kv.barrier()
    print(handle.wait())
"""
    script = job.script(source, DMLC_WORKER_ID=1)
    other = job.worker(
        0, lambda kv: (kv.init("w", np.zeros(1)), kv.barrier(), kv.push("w", np.ones(1)))
    )
    script.await_log("blocked")
    script.child.send_signal(signal.SIGINT)
    assert script.ends_with(0).endswith("[2.]\n")
    other.result(DEADLINE)


def test_an_interrupted_close_goes_on_at_the_end_of_the_script(new_job):
    job = new_job(2).start()
    source = f"""{JOIN}kv.push("w", np.ones(1)){BLOCKED}
try:
    kv.close()
except KeyboardInterrupt:
    print("interrupted")
"""
    script = job.script(source, DMLC_WORKER_ID=1)

    def work(kv):
        kv.init("w", np.zeros(1))
        script.await_log("blocked")
        script.child.send_signal(signal.SIGINT)
        script.await_log("interrupted")
        return kv.pushpull("w", np.ones(1))

    assert job.worker(0, work).result(DEADLINE) == 2
    script.ends_with(0)
    job.ends_with(0)


def test_forked_children_do_no_harm(new_job):
    job = new_job(2).start()
    source = f"""{JOIN}
import os, torch
if os.fork() == 0:
    for call in [kv.barrier, lambda: gm.create("local")]:
        try:
            call()
        except gm.Error as error:
            print(error)
    with kv:
        del kv
    sys.exit(5)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 5
options = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
loader = torch.utils.data.DataLoader(torch.ones(2).double(), **options)
for batch in loader:
    kv.push("w", batch)
"""
    script = job.script(source, DMLC_WORKER_ID=1)
    assert job.worker(0, two_rounds).result(DEADLINE) == [2, 2]
    assert script.ends_with(0).count("was forked") == 2
    job.ends_with(0)


def test_an_embedded_store_ends_with_its_last_reference_or_with_the_script(new_job):
    log = new_job(1).script("""
        import gc, os, time
        def use(report):
            kv = gm.create("local")
            kv.init("w", np.zeros(1))
            kv.set_updater(lambda key, gradient, weights: report(kv.type))
            for _ in range(3):
                kv.push("w", np.ones(1))
            return kv
        for _ in range(50):
            use(lambda _: None)
        while len(os.listdir("/proc/self/task")) > 20 + os.cpu_count():
            gc.collect()
        kv = use(lambda text: time.sleep(0.05) or print(text))
    """)
    assert log.ends_with(0) == "local\n" * 3
