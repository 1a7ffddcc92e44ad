"""Checkpoints of PyTorch models, and their export."""

import copy
import gc
import re
import sys
import warnings
from unittest.mock import Mock

import gradmill as gm
import numpy as np
import pytest
import torch
from gradmill import _encoding
from gradmill.torch import DiLoCo, DistributedOptimizer, _attachment
from safetensors import safe_open
from safetensors.torch import load_file
from support import DEADLINE, GRADMILL, ROOT
from torch import nn


def new_model(seed):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("mask", torch.tensor([seed == 0, True]))
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    model[0].requires_grad_(False)
    return model


def train(kv, model, optimizer, steps):
    for step in steps:
        model[0].requires_grad_(step >= 2)
        if step == 1:
            optimizer.param_groups[0]["lr"] = np.float64(0.05)
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + kv.rank))
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("saved_at", [2, 4])
def test_a_model_resumes_with_the_same_bits_and_exports(new_job, tmp_path, update, saved_at):
    def start(kv, seed):
        kv.set_compression("bf16", pull="bf16" if saved_at == 2 else None)
        model = new_model(seed)
        adam = torch.optim.Adam(model.parameters(), lr=0.1)
        parameters = model.named_parameters()
        return model, DistributedOptimizer(adam, parameters, kv, update, buffers=model)

    def straight(kv):
        pair = start(kv, 0)
        halfway = train(kv, *pair, range(saved_at))
        kv.save("a", bytes([kv.rank]))
        return halfway, train(kv, *pair, range(saved_at, 6))

    def resumed(kv):
        pair = start(kv, 1)
        assert kv.load("a") == bytes([kv.rank])
        return train(kv, *pair, []), train(kv, *pair, range(saved_at, 6))

    expected = new_job(2, 2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(straight)
    job = new_job(2, 1, GRADMILL_CHECKPOINT_DIR=tmp_path)
    torch.testing.assert_close(job.run(resumed), expected, rtol=0, atol=0)

    job.process(GRADMILL, "checkpoint", "export", "latest", tmp_path / "m").ends_with(0)
    (model := new_model(2)).load_state_dict(load_file(tmp_path / "m"))
    # The servers' weights are more exact than those that the workers have pulled.
    tolerance = 2**-8 if update == "server" else 0
    torch.testing.assert_close(model.state_dict(), expected[0][0], rtol=tolerance, atol=0)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_objects_of_a_loop_resume_with_it(new_job, is_async):
    def work(kv, is_resumed):
        model = new_model(int(is_resumed))
        optimizer = wrap(kv, model, torch.optim.SGD(model.parameters(), lr=0.1))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
        average = new_model(int(is_resumed))[2]
        if is_resumed:
            kv.load("a")
        for step in optimizer.steps(5, state=[schedule, average]):
            train(kv, model, optimizer, [step.number])
            schedule.step()
            average.weight.data.lerp_(model[2].weight.data, 0.5)
            if step.number == 2:
                kv.save_async("a").wait() if is_async else kv.save("a")
        return schedule.get_last_lr(), average.state_dict(), model.state_dict()

    expected = new_job(2).run(lambda kv: work(kv, False))
    torch.testing.assert_close(new_job(2).run(lambda kv: work(kv, True)), expected, rtol=0, atol=0)


def wrap(kv, model, optimizer, update="server"):
    return DistributedOptimizer(optimizer, model.named_parameters(), kv, update, buffers=model)


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_model_of_each_format_still_loads(new_job, update, version):
    def work(kv, is_resumed):
        model = new_model(int(is_resumed))
        optimizer = wrap(kv, model, torch.optim.Adam(model.parameters(), lr=0.1), update)
        if is_resumed:
            kv.load(f"format-{version}-{update}")
        return train(kv, model, optimizer, range(3 * is_resumed, 5))

    job = new_job(1, GRADMILL_CHECKPOINT_DIR=ROOT / "tests/fixtures")
    straight = new_job(1).run(lambda kv: work(kv, False))
    # Other processors round differently, and Adam magnifies that where a gradient is nearly zero.
    [resumed] = job.run(lambda kv: work(kv, True))
    for name in ["2.weight", "2.bias", "1.weight", "1.num_batches_tracked", "mask"]:
        torch.testing.assert_close(resumed[name], straight[0][name], rtol=0, atol=1e-3)


def create_aged_table(kv):
    """Creates the table of the fixture `format-2-tables`, which `push_to_aged_table` filled."""
    retention = {"admit_after": 2, "max_candidates": 1024, "expire_after": 6, "max_rows": 128}
    rule = gm.RowWiseAdaGrad(lr=0.1)
    kv.init_table("t", 2, init="normal", storage="bf16", optimizer=rule, **retention)


def push_to_aged_table(kv, rounds):
    for round in rounds:
        ids = (torch.arange(80) * (2 * round + 1) + 10 * round) % 300
        kv.push_rows("t", ids, torch.stack([ids % 7 - 3, ids % 5 + round], 1).float())
    return kv.pull_rows("t", torch.arange(300), missing="zeros")


def test_a_table_with_ages_candidates_and_row_wise_state_still_loads(new_job):
    def work(kv, first):
        create_aged_table(kv)
        if first:
            kv.load("format-2-tables")
        return push_to_aged_table(kv, range(first, 13))

    [straight] = new_job(1).run(lambda kv: work(kv, 0))
    job = new_job(1, 2, GRADMILL_CHECKPOINT_DIR=ROOT / "tests/fixtures")
    assert straight.any() and torch.equal(job.run(lambda kv: work(kv, 10))[0], straight)


def test_an_old_pytorch_opens_no_pickle_and_the_load_changes_nothing(new_job, monkeypatch):
    def work(kv):
        model = new_model(1)
        optimizer = wrap(kv, model, torch.optim.Adam(model.parameters(), lr=0.1))
        before = model[2].weight.clone()
        with pytest.raises(gm.CheckpointError, match=r"pickle.*2\.9\.1.*2\.10 or later"):
            kv.load("format-1-server")
        assert torch.equal(kv.pull("2.weight"), before)
        kv.load("format-2-server")
        assert not torch.equal(model[2].weight, before)
        train(kv, model, optimizer, range(1))

    monkeypatch.setattr(torch, "__version__", "2.9.1")
    monkeypatch.delattr(torch, "load")
    new_job(1, GRADMILL_CHECKPOINT_DIR=ROOT / "tests/fixtures").run(work)


def test_every_kind_of_optimizer_state_comes_back_as_it_was():
    plain = {
        0: (1, 2.5, None, True, "é\n", [2**70, float("inf")]),
        "tensor": {(1, 2): {3}, "b": b"\n\0", "c": 1 - 2j},
        "types": [torch.bfloat16, torch.device("cpu")],
    }
    tensors = [
        torch.tensor(3.0),
        torch.empty(0, 3),
        torch.tensor([True, False, True]),
        torch.rand(3, 5).bfloat16().t(),
        torch.rand(8)[::2],
        torch.rand(8)[::8],
        torch.rand(2, dtype=torch.complex64).conj(),
        torch.eye(3).to_sparse(),
    ]
    decoded = _attachment.decode(encoded := _encoding.encode([plain, tensors]))
    assert decoded[0] == plain
    torch.testing.assert_close(decoded[1], tensors, rtol=0, atol=0)
    for damaged in [encoded[:-1], encoded[1:], b'{"tensor":["torch.int8",[99999999999]]}\n']:
        with pytest.raises(gm.CheckpointError, match="damaged"):
            _attachment.decode(damaged)


def test_a_load_warns_when_an_optimizer_starts_afresh(new_job, tmp_path):
    def work(kv):
        kv.init(["a", "b"], [np.zeros(1), np.zeros(1)], optimizer=gm.Adam())
        kv.push(["a", "b"], [np.ones(1), np.ones(1)])
        kv.save("adam")
        with warnings.catch_warnings(action="error"):
            kv.load("adam")
        kv.set_optimizer(gm.AdaGrad(), keys=["a", "b"])
        with pytest.warns(match='state of adam .*key "a".*adagrad.*starts afresh.*1 more'):
            kv.load("adam")

    new_job(1, 2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(work)


def test_two_optimizers_keep_their_own_parameters(new_job, tmp_path):
    def work(kv):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizers = [wrap(kv, model, torch.optim.SGD(each.parameters(), 0.1)) for each in model]

        def step():
            model(torch.ones(2)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        step()
        kv.save("a")
        step()
        kv.load("a")
        kv.barrier()
        saved = kv.pull("2/1.weight")
        assert torch.equal(model[0].weight, kv.pull("0.weight")) and "1.weight" not in kv
        kv.barrier()
        step()
        return saved

    job = new_job(2, GRADMILL_CHECKPOINT_DIR=tmp_path)
    saved, _ = job.run(work, "dist_async")
    job.process(GRADMILL, "checkpoint", "export", "--prefix=2/", "a", tmp_path / "m").ends_with(0)
    exported = load_file(tmp_path / "m")
    assert (tmp_path / "m").stat().st_mode == (tmp_path / "a/manifest.json").stat().st_mode
    assert sorted(exported) == ["1.bias", "1.weight"] and torch.equal(exported["1.weight"], saved)


def test_a_refusal_reaches_every_worker_and_another_optimizer_starts_afresh(new_job, tmp_path):
    def save(kv):
        model = new_model(0)
        optimizer = wrap(kv, model, torch.optim.Adam(model.parameters()))
        optimizer.param_groups[0]["note"] = ROOT if kv.rank == 1 else None
        with pytest.raises(gm.Error, match=["worker 1 cannot", "holds a PosixPath"][kv.rank]):
            kv.save("a")
        optimizer.param_groups[0]["note"] = (np.float64(1),)
        weights = train(kv, model, optimizer, range(1))
        kv.save("a")
        return weights

    def load(kv):
        model = new_model(1)
        optimizer = wrap(kv, model, torch.optim.SGD(model.parameters(), 0.1, 0.9), "local")
        with pytest.warns(match="checkpoint has Adam"):
            kv.load("a")
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
        train(kv, model, optimizer, range(1))

    saved, _ = new_job(2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(save)
    new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(load)


def test_export_gives_each_keys_own_type_and_a_tables_rows(new_job, tmp_path):
    job, ids = new_job(1, 2, GRADMILL_CHECKPOINT_DIR=tmp_path), np.array([5, 2**64 - 1], np.uint64)

    def work(kv):
        kv.set_optimizer(gm.Adam())
        kv.init([3, "other"], [torch.rand(700, 1000).bfloat16(), np.zeros(1)])
        kv.init_table("a/../table", 3, init="normal", dtype="float16")
        kv.push(3, torch.ones(700, 1000).bfloat16())
        kv.push_rows("a/../table", ids, np.ones((2, 3), np.float16))
        kv.save("a")
        return kv.pull(3), kv.pull_rows("a/../table", ids)

    [(dense, rows)] = job.run(work)
    export = [GRADMILL, "checkpoint", "export", "a", tmp_path / "out.safetensors", "--keys"]
    # An earlier export of more and larger tables has left these files.
    for numbers in ["0-1", "1-0", "1-1", "2-0"]:
        (tmp_path / f"out.table-{numbers}.safetensors").touch()
    job.process(*export, "3,a/../table").ends_with(0)
    assert [each.name for each in tmp_path.glob("out.table-*")] == ["out.table-0-0.safetensors"]
    torch.testing.assert_close(load_file(export[4]), {"3": dense}, rtol=0, atol=0)
    with safe_open(tmp_path / "out.table-0-0.safetensors", "np") as shard:
        order = shard.get_tensor("ids").argsort()
        assert shard.metadata()["key"] == "a/../table"
        np.testing.assert_array_equal(shard.get_tensor("ids")[order], ids, strict=True)
        np.testing.assert_array_equal(shard.get_tensor("rows")[order], rows, strict=True)
    assert 'no key "absent"' in job.process(*export, "absent").ends_with(1)


def test_the_example_ends_alike_when_it_is_run_in_parts(new_job, tmp_path):
    def run(folder, epochs):
        job = new_job(2, 2, GRADMILL_CHECKPOINT_DIR=tmp_path / folder)
        log = job.launch(sys.executable, ROOT / "examples/python/resume.py", f"--epochs={epochs}")
        return re.findall(r"epoch \d: .*", log)

    whole = run("whole", 3)
    assert len(whole) == 3
    assert run("parts", 1) + run("parts", 3) == whole


def test_a_full_server_saves_the_tensors_that_only_workers_had(new_job, tmp_path):
    def work(kv):
        model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
        optimizer = wrap(kv, model, torch.optim.Adam(model[1].parameters()))
        model(torch.ones(600)).backward()
        optimizer.step()
        kv.save("a")
        frozen = model[0].weight.clone()
        model[0].weight.zero_()
        kv.load("a")
        assert torch.equal(model[0].weight, frozen)

    new_job(2, GRADMILL_MEMORY_LIMIT="100kB", GRADMILL_CHECKPOINT_DIR=tmp_path).run(work)


def test_a_save_takes_edits_but_a_frozen_base_travels_only_when_it_has_changed(new_job, tmp_path):
    def work(kv):
        model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
        optimizer = wrap(kv, model, torch.optim.SGD(model[1].parameters(), 0.1, 0.9))
        series = optimizer._replica._own_series = Mock(wraps=optimizer._replica._own_series)
        for _ in range(2):
            kv.save("a")
        series.write_weights.assert_not_called()
        for each in model.parameters():
            each.data.view(-1)[0] = 7
        optimizer.state[model[1].bias]["momentum_buffer"] = torch.ones(1)
        kv.save("a")
        for each in model.parameters():
            each.data.zero_()
        optimizer.state.clear()
        kv.load("a")
        assert [each.view(-1)[0] for each in model.parameters()] == [7, 7, 7, 7]
        assert optimizer.state[model[1].bias]["momentum_buffer"] == 1

    new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(work)


@pytest.mark.parametrize("quorum", [None, 2])
def test_diloco_saves_frozen_parameters_and_can_train_them_later(new_job, quorum):
    def work(kv, role):
        model = new_model(int(role == "resumed"))
        sgd = torch.optim.SGD(model[1:].parameters(), lr=0.1)
        optimizer = DiLoCo(sgd, model.named_parameters(), kv, local_steps=2, quorum=quorum)
        if role == "resumed":
            kv.load("a")
        else:
            train(kv, model, optimizer, range(2))
        if role == "saving":
            kv.save("a")
        optimizer.add_param_group({"params": model[0].parameters()})
        train(kv, model, optimizer, range(2, 6))
        return list(model.parameters())

    expected = new_job(2).run(lambda kv: work(kv, "plain"))
    for role in ["saving", "resumed"]:
        found = new_job(2).run(lambda kv, role=role: work(kv, role))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_diloco_checkpoint_may_lack_the_frozen_parameters(new_job):
    def work(kv, seed):
        model = new_model(seed)
        named = model.named_parameters() if seed else model[2].named_parameters("2")
        optimizer = DiLoCo(torch.optim.SGD(model[2].parameters()), named, kv, 1, buffers=())
        train(kv, model, optimizer, range(1))
        kv.load("a") if seed else kv.save("a")
        assert torch.equal(model[0].weight, new_model(seed)[0].weight)
        return model[2].weight

    [saved] = new_job(1).run(lambda kv: work(kv, 0))
    assert torch.equal(new_job(1).run(lambda kv: work(kv, 1))[0], saved)


def test_a_save_on_rank_0_alone_is_a_deadlock_in_the_user_s_words(new_job):
    def work(kv):
        model = new_model(0)
        optimizer = wrap(kv, model, torch.optim.Adam(model.parameters()))
        train(kv, model, optimizer, range(1))
        if kv.rank == 0:
            kv.save("a")
        train(kv, model, optimizer, range(1))

    job = new_job(2).start()
    for worker in [job.worker(rank, work) for rank in range(2)]:
        with pytest.raises(gm.JobError, match=r"0 is in save, and worker 1 is in optimizer\.step"):
            worker.result(DEADLINE)


def named_after_freezing_all_but_the_head(model):
    gc.freeze()
    model[2] = copy.deepcopy(model[2])
    return model.named_parameters()


@pytest.mark.parametrize(
    ("named", "prefix"),
    [
        (nn.Module.named_parameters, ""),
        (lambda model: list(torch.compile(model).named_parameters()), ""),
        (lambda model: model.named_parameters("net"), "net."),
        (lambda model: gc.freeze() or model.named_parameters(), ""),
        (named_after_freezing_all_but_the_head, ""),
        (lambda model: [*model[2].named_parameters("2"), *model[:2].named_parameters()], ""),
    ],
    ids=["plain", "compiled", "with a prefix", "frozen", "partly frozen", "in pieces"],
)
def test_a_batch_norm_is_shared_and_saved_without_being_named(new_job, named, prefix):
    def work(kv, seed):
        model = new_model(seed)
        names = named(model)
        # The workers share one process, so neither may freeze objects while the other searches.
        kv.barrier()
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), names, kv)
        if seed == 0:
            train(kv, model, optimizer, range(2))
            kv.save("a")
        else:
            kv.load("a")
        assert f"{prefix}1.running_mean" in kv
        return model[1].running_mean

    first, second = new_job(2).run(lambda kv: work(kv, 0))
    [loaded] = new_job(1).run(lambda kv: work(kv, 1))
    gc.unfreeze()
    assert first.any() and torch.equal(first, second) and torch.equal(first, loaded)


def test_the_search_for_a_model_freezes_nothing_if_only_python_has(monkeypatch):
    count = gc.get_freeze_count
    before = count()
    # Python 3.12 starts with this many frozen objects.
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)
    model = new_model(0)
    with gm.create("local") as kv:
        DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters("net"), kv)
    assert count() <= before


def test_buffers_that_are_registered_after_wrapping_are_saved(new_job):
    def work(kv):
        model = nn.Sequential(nn.Linear(4, 4))
        optimizer = DistributedOptimizer(
            torch.optim.SGD(model.parameters()), model.named_parameters(), kv
        )
        model.register_buffer("late", torch.ones(2))
        model.append(nn.BatchNorm1d(4, affine=False))
        saved = train(kv, model, optimizer, [2])
        kv.save("a")
        for buffer in model.buffers():
            buffer.zero_()
        kv.load("a")
        return saved, model.state_dict()

    (saved, _), (_, loaded) = new_job(2).run(work)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_a_checkpoint_may_lack_buffers_only_if_the_script_has_not_asked_for_them(new_job):
    def work(kv, buffers):
        model = new_model(int(buffers != ()))
        sgd, named = torch.optim.SGD(model.parameters()), model.named_parameters()
        given = model if buffers == "model" else buffers
        optimizer = DistributedOptimizer(sgd, named, kv, buffers=given)
        train(kv, model, optimizer, range(1))
        model[1].running_mean.fill_(3)
        kv.save("a") if buffers == () else kv.load("a")
        return model[2].weight, model[1].running_mean

    saved = new_job(1).run(lambda kv: work(kv, ()))
    torch.testing.assert_close(new_job(1).run(lambda kv: work(kv, None)), saved, rtol=0, atol=0)
    with pytest.raises(gm.CheckpointError, match="has no key"):
        new_job(1).run(lambda kv: work(kv, "model"))
