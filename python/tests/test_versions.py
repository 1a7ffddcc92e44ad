"""Snapshots of a PyTorch model, saves in the background, and serving from checkpoints."""

import copy
import threading
from functools import partial

import gradmill as gm
import gradmill.torch as gt
import numpy as np
import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file
from support import DEADLINE, GRADMILL, eventually, in_thread
from test_gateway import Client, refused, start_gateway, tensor
from torch import nn

IDS = torch.arange(40)


class Model(nn.Module):
    def __init__(self, kv):
        super().__init__()
        options = {} if isinstance(kv, gm.Reader) else {"optimizer": gm.AdaGrad(lr=0.1)}
        self.table = gt.Embedding(kv, "table", 4, **options)
        self.layers = nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 500))

    def forward(self, ids):
        return self.layers(self.table(ids)).mean(1)


def wrap(kv, update="server", has_buffers=True):
    model = Model(kv)
    inner = torch.optim.Adam(model.layers.parameters(), 0.01)
    named, buffers = model.named_parameters(), None if has_buffers else ()
    return model, gt.DistributedOptimizer(inner, named, kv, update, buffers=buffers)


def take_step(model, optimizer, rank):
    optimizer.zero_grad()
    (model.train()(IDS[rank::2]) - 1).square().mean().backward()
    optimizer.step()


@torch.no_grad()
def evaluate(model):
    return model.eval()(IDS)


def test_an_evaluator_gets_weights_statistics_and_rows_of_one_step_while_training_goes_on(new_job):
    job, enough, expected = new_job(2, 2), threading.Event(), {}

    def work(kv):
        model, optimizer = wrap(kv)
        for step in optimizer.steps(10_000):
            take_step(model, optimizer, kv.rank)
            if kv.rank == 0:
                expected[step.number + 1] = evaluate(model)
            if kv.allreduce(np.array([float(enough.is_set())]))[0]:
                break

    def watch():
        with gm.connect(settings=job.settings) as reader:
            reader.snapshot(after=0).close()
            model, seen = Model(reader), {}
            while len(seen) < 8:
                step = gt.load_into(model, reader)
                # The embedding layer must stay at the loaded version while training goes on.
                reader.snapshot(after=step + 1).close()
                seen[step] = evaluate(model)
            return seen

    watching = in_thread(watch)
    watching.add_done_callback(lambda _: enough.set())
    job.run(work)
    seen = watching.result(DEADLINE)
    torch.testing.assert_close(seen, {step: expected[step] for step in seen}, rtol=0, atol=0)


@pytest.mark.parametrize("update", ["server", "local"])
def test_a_delta_in_the_background_resumes_opens_and_exports(new_job, tmp_path, update):
    def train(kv, is_resumed):
        model, optimizer = wrap(kv, update)
        if is_resumed:
            kv.load("step-2")
        outputs = {}
        for step in range(3 * is_resumed, 6):
            take_step(model, optimizer, kv.rank)
            outputs[step] = evaluate(model)
            if not is_resumed:
                kv.save_async(f"step-{step}", delta=True)
        return outputs

    job = new_job(2, 2, GRADMILL_CHECKPOINT_DIR=tmp_path)
    straight, _ = job.run(lambda kv: train(kv, False))
    resumed, _ = new_job(2, 1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(lambda kv: train(kv, True))
    assert torch.equal(resumed[5], straight[5])

    with gm.open_checkpoint("step-2", settings={"GRADMILL_CHECKPOINT_DIR": tmp_path}) as saved:
        model = Model(saved)
        assert gt.load_into(model, saved) == saved.step == 3
        assert torch.equal(evaluate(model), straight[2])
        job.process(GRADMILL, "checkpoint", "export", "step-2", tmp_path / "m").ends_with(0)
        exported = load_file(tmp_path / "m.table-0-0.safetensors")
        assert torch.equal(exported["rows"][exported["ids"].long().argsort()], model.table(IDS))
        assert torch.equal(load_file(tmp_path / "m")["layers.2.weight"], model.layers[2].weight)


@pytest.mark.parametrize(
    ("update", "cause"), [("server", "buffers=model"), ("local", "open_checkpoint")]
)
def test_a_model_that_cannot_be_read_whole_is_refused_and_stays_as_it_was(new_job, update, cause):
    job = new_job(1)

    def work(kv):
        take_step(*wrap(kv, update, has_buffers=False), 0)
        with gm.connect(settings=job.settings) as reader:
            model = Model(reader)
            before = copy.deepcopy(model.layers.state_dict())
            with pytest.raises(gm.InvalidError, match=cause):
                gt.load_into(model, reader)
            torch.testing.assert_close(model.layers.state_dict(), before, rtol=0, atol=0)
            with pytest.raises(gm.NoNewVersionError):
                reader.snapshot(after=1, timeout=0.05)

    job.run(work)


def test_an_evaluator_gets_the_statistics_of_a_checkpoint_that_the_job_has_loaded(new_job):
    job = new_job(1)

    def work(kv):
        model, optimizer = wrap(kv)
        with gm.connect(settings=job.settings) as reader:
            evaluator = Model(reader).requires_grad_(False)
            with pytest.raises(gm.InvalidError, match="first step"):
                gt.load_into(evaluator, reader)
            with pytest.raises(gm.InvalidError, match="prefix="):
                gt.load_into(evaluator, reader, prefix="module.")
            for action in ["step", "save", "step", "failed load", "load", "step"]:
                match action:
                    case "step":
                        take_step(model, optimizer, 0)
                    case "failed load":
                        with pytest.raises(gm.NoCheckpointError):
                            kv.load("absent")
                    case _:
                        getattr(kv, action)("a")
                gt.load_into(evaluator, reader)
                assert torch.equal(evaluate(evaluator), evaluate(model)), action

    job.run(work)


@pytest.mark.parametrize("kind", ["DiLoCo", "two optimizers", "unnamed buffers"])
def test_other_ways_to_train_are_read_whole_from_the_job_and_a_checkpoint(new_job, tmp_path, kind):
    job = new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path)

    def new_model():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))

    def work(kv):
        model = new_model()
        groups = [model[:2], model[2]] if kind == "two optimizers" else [model]
        buffers = list(model.buffers()) if kind == "unnamed buffers" else model
        wrapper = partial(gt.DiLoCo, local_steps=1) if kind == "DiLoCo" else gt.DistributedOptimizer
        inners = [torch.optim.SGD(each.parameters(), 0.1) for each in groups]
        optimizers = [
            wrapper(each, model.named_parameters(), kv, buffers=buffers) for each in inners
        ]
        model(torch.randn(5, 2)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        kv.save("a")
        for source in [gm.connect, gm.open_checkpoint]:
            with source(settings=job.settings) as reader:
                gt.load_into(loaded := new_model(), reader)
                torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    job.run(work)


def test_a_model_gains_a_table_with_a_load_that_is_not_strict(new_job, tmp_path):
    def save(kv):
        model, optimizer = wrap(kv)
        take_step(model, optimizer, 0)
        kv.save("a")
        return evaluate(model)

    def load(kv):
        model = Model(kv)
        model.more = gt.Embedding(kv, "more", 4, optimizer=gm.SGD(lr=0.1))
        inner = torch.optim.Adam(model.layers.parameters(), 0.01)
        optimizer = gt.DistributedOptimizer(inner, model.named_parameters(), kv, buffers=model)
        with pytest.raises(gm.CheckpointError, match="more"):
            kv.load("a")
        kv.load("a", strict=False)
        outputs = evaluate(model)
        take_step(model, optimizer, 0)
        return outputs

    saved = new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(save)
    assert torch.equal(new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(load)[0], saved[0])


def test_a_reader_that_reconnects_reads_the_job_s_successor(new_job):
    job = new_job(1).start()

    def train(kv, value):
        kv.init("w", np.zeros(1), optimizer=gm.SGD(lr=1))
        for _ in kv.steps(1):
            kv.push("w", np.array([-value]))

    first = gm.create("dist_sync", settings=job.settings)
    train(first, 1.0)
    reader = gm.connect(reconnect=True, settings=job.settings)
    assert reader.pull("w") == 1
    version = reader.snapshot()
    first.abort("a restart")
    job.ends_with(1)
    with pytest.raises(gm.SnapshotError):
        version.pull("w")
    job.nodes.clear()
    reading = in_thread(reader.pull, "w")
    job.run(lambda kv: (train(kv, 2.0), reading.result(DEADLINE)))
    assert reading.result() == 2


def follow(job, stubs):
    """Trains and saves deltas, while a client of `gradmill serve --follow` checks every answer."""
    rounds, rows = 12, np.arange(300)

    def work(kv):
        kv.set_optimizer(gm.SGD(lr=1))
        kv.init(["w", "frozen"], [np.zeros(1, np.float32), np.zeros(200_000, np.float32)])
        kv.init_table("t", 1)
        for step in kv.steps(rounds):
            kv.push("w", -np.ones(1, np.float32))
            kv.push_rows("t", rows[step.number :], -np.ones((300 - step.number, 1), np.float32))
            step.commit()
            kv.delete_rows("t", rows[: step.number + 1])
            kv.save_async(f"step-{step.number}", delta=step.number != 6).wait()
            eventually(lambda goal=step.number + 1: reading.done() or goal in seen)

    def read():
        client = Client(stubs, start_gateway(job, "serve", "--follow"))
        table = {"name": "t"}
        while rounds not in seen:
            stream = client("Snapshot")
            version = next(stream)
            request = {"tables": [{"tensor": {"key": table}, "ids": rows}], "as_values": True}
            for snapshot in [0, version.id]:
                values = list(client("PullRows", snapshot=snapshot, **request).tensors[0].values)
                step = int(values[-1])
                assert values == [0] * step + [step] * (300 - step)
            dense = client("Pull", keys=[{"name": "w"}], as_values=True, snapshot=version.id)
            assert step == version.step == dense.tensors[0].values[0]
            assert client("CountRows", key=table, snapshot=version.id).rows == 300 - step
            stream.cancel()
            seen.add(step)
        with refused(StatusCode.INVALID_ARGUMENT, "read-only"):
            client("Push", tensors=[tensor("w", 1)])
        return client

    seen = set()
    reading = in_thread(read)
    job.run(work)
    # `gradmill serve` still answers after the job has ended.
    assert reading.result(DEADLINE).pull("w") == [rounds]


def test_a_follower_switches_to_each_delta_and_no_request_fails(new_job, stubs, tmp_path):
    follow(new_job(1, 2, GRADMILL_CHECKPOINT_DIR=tmp_path, GRADMILL_CHECKPOINT_KEEP=2), stubs)


def test_gateways_save_in_the_background_and_keep_snapshots(new_job, stubs, tmp_path):
    job = new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).start()
    worker = Client(stubs, start_gateway(job))
    worker("Init", tensors=[tensor("w", 0)], options={"optimizer": {"name": "sgd", "lr": 1}})
    worker("PushPull", tensors=[tensor("w", -1)])
    reader = Client(stubs, start_gateway(job, "worker", "--read-only"))
    stream = reader("Snapshot")
    request = {"keys": [{"name": "w"}], "as_values": True, "snapshot": next(stream).id}
    worker("Save", name="a", delta=True, in_background=True)
    worker("PushPull", tensors=[tensor("w", -1)])
    worker("AwaitSave")
    assert (reader("Pull", **request).tensors[0].values, reader.pull("w")) == ([1], [2])
    assert next(reader("Snapshot", after=1)).step == 2
    with refused(StatusCode.ABORTED, "snapshot"):
        reader("Pull", **{**request, "snapshot": 7})

    served = Client(stubs, start_gateway(job, "serve", "--checkpoint=a"))
    assert served.pull("w") == [1]
    assert "absent" in job.process(GRADMILL, "serve", "--checkpoint=absent").ends_with(1)
    worker("Close")
    job.ends_with(0)
