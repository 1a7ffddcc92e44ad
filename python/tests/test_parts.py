"""Steps with parts, and jobs that change size."""

import copy
import json
import re
import sys
import threading
import zlib
from pathlib import Path

import elastic
import gradmill as gm
import numpy as np
import pytest
import torch
from gradmill.torch import DistributedOptimizer, Embedding, Loader
from support import DEADLINE, GRADMILL, eventually
from torch import nn

SCRIPT = Path(elastic.__file__)
CALM_STORIES = {}


def story(*logs):
    """Returns the distinct lines about steps, evaluations and final weights in the workers' logs.

    The number of workers is left out, so all runs of the same training must give the same set.
    """
    lines = re.findall(r"(?:step|evaluation|hash) \w+(?: of \d+)?(?::.*)?$", "\n".join(logs), re.M)
    return {re.sub(r" of \d+", "", line) for line in lines}


@pytest.fixture(params=["AdamW", "Muon"])
def calm(request, new_job):
    """Gives an optimizer's name, and the `story` of an undisturbed run with it on one worker."""
    if (rule := request.param) not in CALM_STORIES:
        job = new_job(1, GRADMILL_CHECKPOINT_DIR="calm")
        CALM_STORIES[rule] = story(job.launch(sys.executable, SCRIPT, rule))
    return rule, CALM_STORIES[rule]


def status(job):
    asked = job.process(GRADMILL, "status", "--json")
    return json.loads(asked.log) if asked.child.wait() == 0 else {"members": []}


def await_servers(job, count):
    def are_settled():
        found = status(job)
        servers = [each for each in found["members"] if each["role"] == "server"]
        serving = [each for each in servers if each["state"] == "alive"]
        return len(serving) == count and not found["moves"] and not found["replicas_missing"]

    eventually(are_settled)


def test_a_job_that_grows_shrinks_and_loses_every_role_tells_the_story_of_one_worker(new_job, calm):
    rule, expected = calm
    settings = {"GRADMILL_MAX_WORKERS": 5, "GRADMILL_MAX_SERVERS": 4, "GRADMILL_REPLICAS": 2}
    job = new_job(2, 2, GRADMILL_JOB="elastic", DIE="part9 parts12", **settings).start()
    for number in [2, 5, 15, 19, 22]:
        (job.folder / f"hold-{number}").touch()

    def start_worker(**variables):
        return job.process(sys.executable, SCRIPT, rule, **variables)

    def in_step(number, change):
        eventually((job.folder / f"held-{number}").exists)
        change()
        (job.folder / f"hold-{number}").unlink()

    def grow():
        workers.extend(start_worker() for _ in range(3))
        job.nodes.extend(job.process(GRADMILL, "server") for _ in range(2))
        for worker in workers:
            worker.await_log("ready")
        await_servers(job, 4)

    def lose_the_scheduler():
        job.nodes[0].child.kill()
        job.nodes[0].child.wait()
        job.nodes[0] = job.process(GRADMILL, "scheduler")
        await_servers(job, 4)

    def lose_a_server():
        job.nodes.pop(1).child.kill()
        await_servers(job, 3)

    def drain():
        job.nodes[1].child.terminate()
        job.nodes.pop(1).ends_with(0)

    workers = [start_worker(LOADERS=2), start_worker()]
    for number, change in [
        (2, grow),
        (5, lose_the_scheduler),
        (15, lose_a_server),
        (19, drain),
        (22, drain),
    ]:
        in_step(number, change)
    assert sorted(worker.child.wait(DEADLINE) for worker in workers) == [-9, -9, 0, 0, 0]
    job.ends_with(0)

    logs = [worker.log for worker in workers]
    assert story(*logs) == expected
    assert {"2", "5", "3"} <= set(re.findall(r"step \d+ of (\d)", "".join(logs)))
    steps = sorted(
        (int(line.split()[1][:-1]), line) for line in expected if line.startswith("step")
    )
    used = [index for _, line in steps for index in json.loads(line[line.index("[") :])]
    epochs = np.reshape(used, (elastic.EPOCHS, elastic.EXAMPLES))
    assert (np.sort(epochs) == np.arange(elastic.EXAMPLES)).all() and (epochs[0] != epochs[1]).any()


def test_replacements_repeat_their_iteration_and_tell_the_same_story(new_job, calm):
    rule, expected = calm
    job = new_job(2, DIE="part1 parts4 step6 step11")
    log = job.process(
        GRADMILL, "launch", "--restart", "--", sys.executable, SCRIPT, rule
    ).ends_with(0)
    assert log.count("restarting it") == 4
    assert story(log) == expected


@pytest.mark.parametrize("update", ["server", "local"])
def test_the_gradient_is_the_weighted_mean_of_the_parts(new_job, update):
    start, inputs = nn.Linear(3, 1), torch.randn(6, 3)
    pieces = inputs.split([1, 2, 0, 3])

    def work(kv):
        model = copy.deepcopy(start)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, model.named_parameters(), kv, update)
        for step in optimizer.steps(1, parts=4):
            for part in step.parts():
                step.weigh(len(pieces[part]))
                step.add(examples=len(pieces[part]))
                model(pieces[part]).square().mean().backward()
            assert step.totals == {"examples": 6}
            gradient = model.weight.grad.clone()
            optimizer.step()
        return gradient, model.weight.detach()

    start(inputs).square().mean().backward()
    gradient, start.weight.grad, start.bias.grad = start.weight.grad, None, None
    for result in new_job(5).run(work):
        torch.testing.assert_close(result, (gradient, start.weight.detach() - 0.1 * gradient))


def test_sums_of_parts_have_the_same_bits_on_any_number_of_workers(new_job):
    def work(kv):
        kv.init("w", np.ones(1000, np.float32), optimizer=gm.Adam(lr=0.1))
        for step in kv.steps(5, parts=7):
            w = kv.pull("w")
            for part in step.parts():
                noise = np.random.default_rng([step.number, part]).standard_normal(1000, np.float32)
                kv.push("w", w * noise)
                step.add(first=noise[0] / 3)
        return kv.pull("w").tobytes(), step.totals

    assert new_job(3, 2).run(work) == 3 * new_job(1).run(work)


def test_a_part_that_kills_three_workers_fails_the_job_by_its_number(new_job):
    job = new_job(4, GRADMILL_ON_WORKER_LOSS="continue").start()
    script = """
        import os
        kv = gm.create("dist_sync")
        for step in kv.steps(3, parts=8):
            for part in step.parts():
                if (step.number, part) == (1, 5):
                    os.kill(os.getpid(), 9)
    """
    workers = [job.script(script) for _ in range(4)]
    assert "3 workers have died while they ran part 5" in job.ends_with(1)[0]
    assert sorted(worker.child.wait() for worker in workers) == [-9, -9, -9, 1]


def test_launch_keeps_a_job_whose_only_worker_left_was_started_by_hand(new_job):
    script = """
import os, gradmill as gm
with gm.create("dist_sync") as kv:
    for step in kv.steps(10**9, parts=2):
        for _ in step.parts():
            if kv.num_workers == 2 and not kv.is_replacement:
                os.kill(os.getpid(), 9)
        step.commit()
        if os.path.exists("enough"):
            break
"""
    job = new_job(1, GRADMILL_MAX_WORKERS=2, GRADMILL_TOKEN="secret")
    launcher = job.process(GRADMILL, "launch", "--", sys.executable, "-c", script)
    eventually(lambda: status(job).get("expects_replacements"))
    newcomer = job.script(script)
    launcher.await_log("worker 0 was killed by signal 9")
    (job.folder / "enough").touch()
    assert "stopping the job" not in launcher.ends_with(0)
    newcomer.ends_with(0)


def train_with_every_kind_of_push(kv, after_parts=lambda step: None):
    """Runs three steps with parts, and returns a checksum of all weights and the last totals."""
    small = [f"small-{number}" for number in range(5)]
    kv.set_optimizer(gm.Adam(lr=0.1))
    kv.init("large", np.zeros(2**20, np.float32), reduce="mean")
    kv.init("half", np.zeros(1000, np.float16))
    kv.init(small, [np.zeros(10, np.float32)] * 5)
    kv.init("lazy", np.zeros((50, 4), np.float32), reduce="mean", optimizer=gm.SGD(lr=1))
    kv.init_table("table", 4, optimizer=gm.SGD(lr=1))
    for step in kv.steps(3, parts=4):
        for part in step.parts():
            rng = np.random.default_rng([step.number, part])
            kv.push("large", rng.standard_normal(2**20, np.float32))
            kv.push("half", rng.standard_normal(1000).astype(np.float16))
            for _ in range(2):
                kv.push(small, list(rng.standard_normal((5, 10), np.float32)))
            for key in ["lazy", "table"]:
                kv.push_rows(key, rng.integers(50, size=30), rng.random((30, 4), np.float32))
            kv.set_rows("table", [50 + part], rng.random((1, 4), np.float32))
            step.add(noise=rng.random())
        after_parts(step)
    weights = [*kv.pull(["large", "half", "lazy", *small]), kv.pull_rows("table", range(54))]
    return zlib.crc32(b"".join(each.tobytes() for each in weights)), step.totals["noise"]


@pytest.mark.parametrize("victim", [0, 1])
def test_parts_outlive_their_worker_and_a_server_that_are_lost_together(new_job, victim):
    def work(kv):
        def lose_both(step):
            if step.number == 1:
                both_have_run_their_parts.wait(DEADLINE)
                if kv.rank == 1:
                    return kv.abort("enough")
                job.nodes[0].await_log("worker 1 was lost")
                job.nodes.pop(1 + victim).child.kill()

        return train_with_every_kind_of_push(kv, lose_both)

    both_have_run_their_parts = threading.Barrier(2)
    job = new_job(2, 2, GRADMILL_REPLICAS=2, GRADMILL_ON_WORKER_LOSS="continue").start()
    survivor, _ = (job.worker(rank, work) for rank in range(2))
    assert [survivor.result(DEADLINE)] == new_job(1).run(train_with_every_kind_of_push)
    job.ends_with(0)


def test_a_newcomer_runs_the_parts_again_if_the_last_worker_is_lost_before_the_commit(new_job):
    def work(kv):
        def give_up(step):
            if step.number == 1:
                has_run_its_parts.set()
                assert has_joined.wait(DEADLINE)
                kv.abort("enough")

        train_with_every_kind_of_push(kv, give_up)

    has_run_its_parts, has_joined = threading.Event(), threading.Event()
    job = new_job(1, GRADMILL_MAX_WORKERS=2).start()
    job.worker(0, work)
    assert has_run_its_parts.wait(DEADLINE)
    newcomer = job.worker(1, lambda kv: has_joined.set() or train_with_every_kind_of_push(kv))
    assert [newcomer.result(DEADLINE)] == new_job(1).run(train_with_every_kind_of_push)
    job.ends_with(0)


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("way", ["break", "raise"])
def test_parts_outlive_a_worker_that_leaves_the_loop_just_before_the_update(new_job, update, way):
    def work(kv):
        model = copy.deepcopy(first_model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = DistributedOptimizer(optimizer, model.named_parameters(), kv, update=update)
        for step in optimizer.steps(3, parts=4):
            for part in step.parts():
                model(torch.full([2], 1.0 + part)).square().backward()
            if step.number == 1 and kv.rank == 1:
                if way == "raise":
                    raise RuntimeError("enough")
                break
            if step.number == 1 and kv.num_workers == 2:
                assert has_left_the_loop.wait(DEADLINE)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model.weight.tolist()

    def leave(kv):
        try:
            work(kv)
        finally:
            has_left_the_loop.set()

    first_model, has_left_the_loop = nn.Linear(2, 1), threading.Event()
    job = new_job(2, GRADMILL_ON_WORKER_LOSS="continue").start()
    survivor, _ = job.worker(0, work), job.worker(1, leave)
    assert [survivor.result(DEADLINE)] == new_job(1).run(work)
    job.ends_with(0)


def run_with_a_loss(job, work):
    """Runs `work(kv, is_doomed)` as worker 0, as a doomed worker 1, and as its replacement.

    `work` must abort its store if it is doomed. Returns the results of the other two workers.
    """
    survivor = job.start().worker(0, lambda kv: work(kv, False))
    job.worker(1, lambda kv: work(kv, True)).result(DEADLINE)
    replacement = job.worker(1, lambda kv: work(kv, False))
    return [each.result(DEADLINE) for each in (survivor, replacement)]


def test_a_newcomer_does_not_go_on_from_a_setup_that_nobody_has_finished(new_job):
    job = new_job(1, GRADMILL_MAX_WORKERS=2).start()
    founder = gm.create("dist_sync", settings=job.settings)
    newcomer = gm.create("dist_sync", settings=job.settings)
    founder.abort("before its set_rows")
    assert "before its set_rows" in job.ends_with(1)[0]
    newcomer.abort("enough")


def test_a_replacement_passes_the_loops_that_were_left_by_break(new_job):
    def work(kv, is_doomed):
        kv.init("w", np.zeros(1, np.float32), optimizer=gm.SGD(lr=1))
        for epoch in range(3):
            for step in kv.steps(6, parts=2):
                if is_doomed and step.number == 3:
                    return kv.abort("enough")
                for _ in step.parts():
                    kv.push("w", np.float32([-(10**epoch)]))
                step.commit()
                if step.number % 2:
                    break
        return kv.pull("w").item()

    assert run_with_a_loss(new_job(2, GRADMILL_ON_WORKER_LOSS="wait"), work) == [444, 444]


class Norms(list):
    def state_dict(self):
        return list(self)

    def load_state_dict(self, state):
        self[:] = state


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("parts", [None, 3])
@pytest.mark.parametrize("point", ["backward", "step"])
def test_a_repeated_step_has_the_averages_that_the_others_had(new_job, update, parts, point):
    start = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    def work(kv, is_doomed=False):
        model, norms = copy.deepcopy(start), Norms()
        inner = torch.optim.Adam(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, model.named_parameters(), kv, update)
        for step in optimizer.steps(4, parts=parts, state=[norms]):
            optimizer.zero_grad()
            for part in step.parts() if parts else [kv.rank]:
                model[0](torch.full([4], part + 1.0)).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            if is_doomed and (step.number, point) == (2, "backward"):
                return kv.abort("enough")
            assert kv.allreduce(1) == 2
            optimizer.step()
            if is_doomed and step.number == 2:
                return kv.abort("enough")
        return norms, model[0].weight.tolist()

    assert run_with_a_loss(new_job(2, GRADMILL_ON_WORKER_LOSS="wait"), work) == new_job(2).run(work)


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("first_pass", ["kept", "discarded"])
@pytest.mark.parametrize("dies_after", [0, 1])
def test_a_step_of_two_passes_is_repeated_alike(new_job, update, first_pass, dies_after):
    start = nn.Linear(4, 1)

    def work(kv, is_doomed=False):
        model = copy.deepcopy(start)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, model.named_parameters(), kv, update)
        for step in optimizer.steps(3):
            for index in range(2):
                if index == 0 or first_pass == "discarded":
                    optimizer.zero_grad()
                model(torch.full([4], kv.rank + 2.0 * index + 1)).square().sum().backward()
                if is_doomed and (step.number, index) == (1, dies_after):
                    return kv.abort("enough")
            assert kv.allreduce(1) == 2
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model.weight

    repeated = run_with_a_loss(new_job(2, GRADMILL_ON_WORKER_LOSS="wait"), work)
    torch.testing.assert_close(repeated, new_job(2).run(work))


def test_a_repeated_step_reads_the_rows_and_norms_that_it_started_from(new_job):
    def work(kv, is_doomed=False):
        layer, story = Embedding(kv, "t", 2, optimizer=gm.SGD(lr=0.5)), Norms()
        model = nn.Sequential(layer, nn.Linear(2, 1, bias=False))
        nn.init.ones_(model[1].weight)
        inner = torch.optim.SGD(model[1].parameters(), 0.1)
        optimizer = DistributedOptimizer(inner, model.named_parameters(), kv)
        for step in optimizer.steps(4, state=[story]):
            optimizer.zero_grad()
            loss = (model(torch.tensor([kv.rank, 2, step.number])) - 1).square().sum()
            loss.backward()
            story += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
            optimizer.step()
            if is_doomed and step.number == 2:
                return kv.abort("enough")
        return story

    assert run_with_a_loss(new_job(2, GRADMILL_ON_WORKER_LOSS="wait"), work) == new_job(2).run(work)


def test_state_that_nobody_has_any_more_is_named(new_job):
    job = new_job(1, GRADMILL_ON_WORKER_LOSS="wait").start()
    large = nn.Linear(200, 200)
    first = gm.create("dist_sync", settings=job.settings)
    for step in first.steps(5, state=[large]):
        if step.number == 2:
            first.abort("enough")
            break
    second = gm.create("dist_sync", settings=job.settings)
    with pytest.raises(gm.JobError, match="state of the Linear"):
        next(second.steps(5, state=[large]))
    second.abort("enough")


def test_misuse_is_refused_with_the_remedy(kv):
    kv.init("w", np.ones(4, np.float32))
    with pytest.raises(gm.InvalidError, match="parts is a whole number"):
        kv.steps(1, parts=0)
    with pytest.raises(gm.InvalidError, match="lacks state_dict"):
        kv.steps(1, state=[{}])
    for step in kv.steps(1):
        with pytest.raises(gm.InvalidError, match="has no parts"):
            step.parts()
    for step in kv.steps(2, parts=2):
        with pytest.raises(gm.InvalidError, match="inside the loop"):
            kv.push("w", np.ones(4, np.float32))
        with pytest.raises(gm.InvalidError, match="not all parts are in"):
            step.commit()
        kv.set_compression("2bit")
        for _ in step.parts():
            with pytest.raises(gm.InvalidError, match="residual"):
                kv.push("w", np.ones(4, np.float32))
    with pytest.raises(gm.InvalidError, match="gives no batch"):
        Loader([1], 2, 1, drop_last=True)
