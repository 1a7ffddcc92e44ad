"""Workers that are lost and replaced, and DiLoCo."""

import copy
import re
import sys

import gradmill as gm
import pytest
import torch
from gradmill.torch import DiLoCo, DistributedOptimizer
from support import GRADMILL, ROOT
from torch import nn

# `DIE` lists the points at which a worker kills itself. Each point kills once in a job.
TRAINING = """
import hashlib, os, pathlib, torch
import gradmill as gm
from gradmill.torch import DistributedOptimizer
from torch import nn

def reach(point):
    name = f"{kv.rank}:{point}"
    if name in os.environ["DIE"].split() and not (mark := pathlib.Path(name)).exists():
        mark.touch()
        os.kill(os.getpid(), 9)

class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1))

    def forward(self, inputs):
        return inputs - self.mean.lerp_(inputs.detach().mean(0), 0.1)

kv = gm.create("dist_sync")
torch.manual_seed(kv.rank)
layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 1), Centre()
model = nn.Sequential(*layers)
model[2].requires_grad_(False)
inner = torch.optim.Adam(model.parameters())
named, update = model.named_parameters(), os.environ["UPDATE"]
optimizer = DistributedOptimizer(inner, named, kv, update, buffers=model, clip_norm=0.5)
reach("setup")
try:
    kv.load("latest")
except gm.NoCheckpointError:
    pass
for step in (each.number for each in optimizer.steps(12)):
    inner.param_groups[0]["lr"] = 0.1 / (1 + step)
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + kv.rank))
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    reach(f"backward{step}")
    optimizer.step()
    reach(f"step{step}")
    print("loss", step, kv.allreduce(loss.item(), "mean"), flush=True)
    if step % 3 == 2:
        kv.save(f"step {step}")
weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
print("result", hashlib.sha256(weights).hexdigest(), int(model[1].num_batches_tracked))
kv.close()
"""


@pytest.mark.parametrize(
    ("update", "deaths"),
    [
        ("server", "1:setup 0:step2 1:backward4 1:step5 0:step7"),
        ("local", "0:backward3 0:step7"),
    ],
)
def test_a_wrapped_model_ends_with_the_same_bits_when_its_workers_are_killed(
    new_job, update, deaths
):
    def train(folder, deaths):
        job = new_job(2, 2, GRADMILL_CHECKPOINT_DIR=folder, DIE=deaths, UPDATE=update)
        command = [GRADMILL, "launch", "--restart", "--", sys.executable, "-c", TRAINING]
        log = job.process(*command).ends_with(0)
        assert log.count("restarting it") == len(deaths.split())
        return re.findall(r"result (\w+) (\d+)", log), set(re.findall(r"loss .*", log))

    calm = train("calm", "")
    assert calm[0] == 2 * [(calm[0][0][0], "12")] and len(calm[1]) == 12
    assert train("disturbed", deaths) == calm


def test_the_only_worker_s_replacement_gets_the_buffers_and_both_optimizers(new_job):
    job = new_job(1, GRADMILL_ON_WORKER_LOSS="wait").start()

    def train(job, stop):
        kv = gm.create("dist_sync", settings=job.settings)
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        optimizers = [
            DistributedOptimizer(
                torch.optim.Adam(each.parameters()), each.named_parameters(), kv, buffers=each
            )
            for each in layers
        ]
        for step in range(optimizers[0].resume_round(), 4):
            if step == stop:
                return kv.abort("enough")
            layers.zero_grad()
            inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(step))
            layers(inputs)[0].sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        kv.close()
        return layers.state_dict()

    train(job, 2)
    torch.testing.assert_close(train(job, None), train(new_job(1).start(), None), rtol=0, atol=0)


def test_local_updates_cannot_be_resumed(kv):
    model = nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters())
    optimizer = DistributedOptimizer(inner, model.named_parameters(), kv, update="local")
    with pytest.raises(gm.InvalidError, match='use update="server"'):
        optimizer.resume_round()
    optimizer.step()


def local_steps(model, optimizer, rank, steps, **options):
    for step in steps:
        inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(2 * step + rank))
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step(**options)


def test_diloco_is_nesterov_on_the_weighted_mean_of_the_changes(new_job):
    start = nn.Linear(3, 2)

    def work(kv):
        model = copy.deepcopy(start)
        diloco = DiLoCo(torch.optim.Adam(model.parameters(), 0.1), model.named_parameters(), kv, 3)
        local_steps(model, diloco, kv.rank, range(6), weight=1 + 2 * kv.rank)
        kv.save("two rounds")
        local_steps(model, diloco, kv.rank, range(6, 8), weight=1 + 2 * kv.rank)
        diloco.synchronize()
        trained = copy.deepcopy(model)
        kv.load("two rounds")
        assert diloco.resume_round() == 6
        return trained

    results = new_job(2).run(work)

    shared, models = copy.deepcopy(start), [copy.deepcopy(start) for _ in range(2)]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [torch.optim.Adam(model.parameters(), 0.1) for model in models]
    for steps in [range(3), range(3, 6), range(6, 8)]:
        for rank, model in enumerate(models):
            model.load_state_dict(shared.state_dict())
            local_steps(model, inners[rank], rank, steps)
        for anchor, *moved in zip(*(each.parameters() for each in [shared, *models]), strict=True):
            anchor.grad = (anchor - (moved[0] + 3 * moved[1]) / 4).detach()
        outer.step()
    for result in results:
        torch.testing.assert_close(result.state_dict(), shared.state_dict())


def test_diloco_learns_with_compression_under_a_quorum_that_leaves_a_worker_out(new_job):
    def work(kv):
        model = nn.Linear(3, 2)
        inner = torch.optim.SGD(model.parameters(), 0.05)
        options = {"quorum": 1, "grace": 0, "compression": "int8"}
        diloco = DiLoCo(inner, model.named_parameters(), kv, 5, **options)
        local_steps(model, diloco, 0, range(200 if kv.rank == 0 else 0))
        kv.barrier()
        local_steps(model, diloco, 1, range(5 * kv.rank))
        return model.weight.abs().max().item(), kv.take_dropped()

    (fast, kept), (slow, dropped) = new_job(2).run(work)
    assert fast == slow < 0.01
    assert (kept, dropped) == ([], ["bias", "weight"])


def test_diloco_takes_loaded_weights_a_schedule_and_buffers_and_resumes(new_job, tmp_path):
    def start(kv):
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
        inner = torch.optim.Adam(model.parameters(), 0.0)
        return model, DiLoCo(inner, model.named_parameters(), kv, 4, buffers=model)

    def train(kv):
        model, diloco = start(kv)
        schedule = torch.optim.lr_scheduler.StepLR(diloco, 1)
        nn.init.constant_(model[1].weight, 5)
        with diloco.join():
            local_steps(model, diloco, kv.rank, range(6 - 3 * kv.rank))
        schedule.step()
        kv.save("a")
        return model.state_dict(), diloco.state_dict()["state"]

    def resume(kv):
        model, diloco = start(kv)
        kv.load("a")
        assert diloco.resume_round() == 6
        return model.state_dict(), diloco.state_dict()["state"]

    trained = new_job(2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(train)
    assert trained[1][0]["1.weight"].unique() == 5 and trained[1][0]["0.num_batches_tracked"] == 6
    torch.testing.assert_close(trained[0][0], trained[1][0], rtol=0, atol=0)
    resumed = new_job(2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(resume)
    torch.testing.assert_close(resumed, trained, rtol=0, atol=0)


def train_with_diloco(kv, saved_at, resumed_from=None):
    """The fixture `format-3-diloco` was saved by this function, at step 4."""
    model = nn.Linear(3, 2)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1)
    inner = torch.optim.Adam(model.parameters(), 0.1)
    diloco = DiLoCo(inner, model.named_parameters(), kv, 3, compression="int8")
    if resumed_from:
        kv.load(resumed_from)
        assert diloco.resume_round() == saved_at
    else:
        local_steps(model, diloco, kv.rank, range(saved_at))
        kv.save_async("a")
    local_steps(model, diloco, kv.rank, range(saved_at, 9))
    return model.state_dict()


@pytest.mark.parametrize("saved_at", [3, 4])
def test_diloco_resumes_with_the_same_bits_even_within_a_round(new_job, tmp_path, saved_at):
    def run(folder, name=None):
        job = new_job(2, 1 + bool(name), GRADMILL_CHECKPOINT_DIR=folder)
        return job.run(lambda kv: train_with_diloco(kv, saved_at, name))

    straight = run(tmp_path)
    torch.testing.assert_close(run(tmp_path, "a"), straight, rtol=0, atol=0)
    if saved_at == 4:
        # Other processors round differently, and int8 magnifies that.
        of_fixture = run(ROOT / "tests/fixtures", "format-3-diloco")
        torch.testing.assert_close(of_fixture, straight, rtol=0, atol=0.01)


def test_diloco_averages_a_group_that_is_added_within_a_round(new_job):
    def work(kv):
        first, late = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        named = [("first", first), ("late", late)]
        diloco = DiLoCo(torch.optim.SGD([first], 1), named, kv, 2, outer=gm.SGD(lr=1))
        first.grad = late.grad = torch.tensor(-1.0 - 2 * kv.rank)
        diloco.step()
        diloco.add_param_group({"params": [late]})
        diloco.step()
        return first.item(), late.item()

    assert new_job(2).run(work) == [(4, 2), (4, 2)]


def test_diloco_refuses_nonsense(kv):
    model = nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters())
    with pytest.raises(gm.InvalidError, match="local_steps"):
        DiLoCo(inner, model.named_parameters(), kv, 0)
    with pytest.raises(gm.InvalidError, match="lacks a parameter"):
        DiLoCo(inner, [("weight", model.weight)], kv, 1)
    with pytest.raises(gm.InvalidError, match="quorum must be from 1 to 1"):
        DiLoCo(inner, model.named_parameters(), kv, 1, quorum=2)


# A newcomer that starts early and waits for the file `go`. Otherwise the other workers could finish
# before it has imported PyTorch.
STANDBY = """
import os, time, diloco
sys.argv.append("--steps=2000")
while not os.path.exists("go"):
    time.sleep(0.01)
diloco.main()
"""


def test_diloco_with_a_worker_killed_and_another_joining_is_as_good_as_synchronous(new_job):
    def accuracy(log):
        return float(re.search(r"test accuracy: (\S+)", log)[1])

    command = [sys.executable, ROOT / "examples/python/diloco.py", "--steps=2000"]
    synchronous = accuracy(new_job(3, 1).launch(*command, "--local-steps=0"))

    job = new_job(3, 1, GRADMILL_ON_WORKER_LOSS="continue").start()
    workers = [job.process(*command, DMLC_WORKER_ID=rank) for rank in range(3)]
    newcomer = job.script(STANDBY, PYTHONPATH=command[1].parent)
    workers[1].await_log("step 500")
    workers[1].child.kill()
    job.nodes[0].await_log("goes on without it")
    (job.folder / "go").touch()
    logs = [each.ends_with(0) for each in [workers[0], workers[2], newcomer]]
    job.ends_with(0)

    joined_at = int(re.search(r"worker 1 starts at step (\d+)", logs[2])[1])
    print(f"synchronous {synchronous}, DiLoCo {accuracy(logs[0])}, joined at {joined_at}")
    assert 500 <= joined_at < 2000
    assert accuracy(logs[0]) == accuracy(logs[2]) > synchronous - 0.01
