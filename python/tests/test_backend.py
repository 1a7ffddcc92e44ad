"""`init_process_group("gradmill")`, and jobs that torchrun's workers start themselves."""

import re
import sys
from pathlib import Path

import gradmill as gm
import pytest
import torch
from gradmill.torch import DistributedOptimizer
from support import GRADMILL, TORCHRUN, eventually, reserve_port
from torch import nn

COLLECTIVES = Path(__file__).with_name("collectives.py")

JOINED = """
import os, signal, time, torch, torch.distributed as dist
dist.init_process_group("gradmill")
rank = dist.get_rank()
"""


def by_hand(job, source, workers=2, **variables):
    """Starts workers with torchrun's variables, but with no torchrun that could stop them."""
    job.settings = {}
    with reserve_port() as reservation:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reservation.getsockname()[1]}
    return [
        job.script(source, RANK=rank, WORLD_SIZE=workers, **variables) for rank in range(workers)
    ]


def nodes_in(folder):
    """Returns the processes whose working directory is `folder`."""

    def is_there(process):
        try:
            return (process / "cwd").readlink() == folder
        except OSError:
            return False

    return list(filter(is_there, Path("/proc").glob("[0-9]*")))


def test_every_collective_under_launch_with_replicas_and_sockets(new_job):
    job = new_job(3, 2, GRADMILL_TRANSPORT="grpc", GRADMILL_REPLICAS=2)
    assert job.launch(sys.executable, COLLECTIVES).count("all collectives are right") == 3


def test_under_torchrun_the_workers_start_the_job_and_it_ends_with_them(new_job, tmp_path):
    (job := new_job(3)).settings = {}
    log = job.process(*TORCHRUN, "--nproc-per-node=3", COLLECTIVES).ends_with(0)
    assert log.count("all collectives are right") == 3
    eventually(lambda: not nodes_in(tmp_path))


def test_create_starts_the_job_too_and_a_later_process_group_shares_it(new_job):
    source = """
        import torch, torch.distributed as dist
        gm.create("dist_sync").close()
        with gm.create("dist_async") as kv:
            dist.init_process_group("gradmill")
            dist.all_reduce(total := torch.ones(1))
            print("result", kv.rank, kv.num_servers, kv.transport, int(total))
    """
    for rank, worker in enumerate(by_hand(new_job(2), source)):
        assert f"result {rank} 1 shm 2" in worker.ends_with(0)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_others_by_its_name(new_job, tmp_path, victim):
    source = f"""{JOINED}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
for step in range(10**9):
    if (step, rank) == (3, {victim}):
        os.kill(os.getpid(), 9)
    model(torch.ones(2)).sum().backward()
"""
    workers = by_hand(new_job(2), source)
    assert f"worker {victim} was lost" in workers[1 - victim].ends_with(1)
    eventually(lambda: not nodes_in(tmp_path))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            "dist.all_reduce(torch.ones(2 + rank))",
            r"of [23] float32, but worker . calls all_reduce",
        ),
        ("rank or dist.barrier()", "barrier.* has failed: worker 1 has left the job"),
        ("dist.recv(torch.ones(1), 1 - rank)", "deadlock"),
    ],
)
def test_ranks_that_disagree_are_told_so(new_job, call, cause):
    log = new_job(2).process(GRADMILL, "launch", sys.executable, "-c", JOINED + call).ends_with(1)
    assert re.search(cause, log), log


def test_launch_restarts_the_whole_job_of_a_script_that_cannot_replace_a_worker(new_job):
    source = f"""{JOINED}
first = int(open("saved").read()) if os.path.exists("saved") else 0
dist.barrier()
for step in range(first, 4):
    if (step, rank, first) == (2, 1, 0):
        os.kill(os.getpid(), 9)
    dist.barrier()
    if rank == 0:
        with open("saved", "w") as file:
            file.write(str(step + 1))
    dist.barrier()
print("resumed at", first)
"""
    log = (
        new_job(2)
        .process(GRADMILL, "launch", "--restart", sys.executable, "-c", source)
        .ends_with(0)
    )
    assert log.count("restarting the whole job") == 1 and log.count("resumed at 2") == 2


def test_launch_gives_up_on_a_job_that_keeps_failing(new_job):
    source = "import gradmill; gradmill.create('dist_sync').barrier(); 1 / 0"
    log = (
        new_job(2)
        .process(GRADMILL, "launch", "--restart", sys.executable, "-c", source)
        .ends_with(1)
    )
    assert log.count("restarting the whole job") == 3


@pytest.mark.filterwarnings("ignore:a DistributedOptimizer was dropped")
def test_sync_batch_norm_without_a_process_group_is_refused(new_job):
    def work(kv):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(2)))
        optimizer = DistributedOptimizer(
            torch.optim.SGD(model.parameters()), model.named_parameters(), kv
        )
        with pytest.raises(gm.InvalidError, match=r"SyncBatchNorm.*init_process_group"):
            model(torch.rand(3, 2)).sum().backward()
        del optimizer

    new_job(2).run(work)


def test_a_ddp_that_does_not_share_buffers_keeps_the_wrapper_from_it(new_job):
    source = """
import gradmill, gradmill.torch
model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1), broadcast_buffers=False)
sgd, kv = torch.optim.SGD(model.parameters()), gradmill.create("dist_sync")
optimizer = gradmill.torch.DistributedOptimizer(sgd, model.named_parameters(), kv)
model(torch.full((2, 1), 10.0 * rank)).sum().backward()
optimizer.step()
assert model.module.running_mean.item() == rank
"""
    new_job(2).launch(sys.executable, "-c", JOINED + source)
