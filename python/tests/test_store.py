"""The verbs, the optimizers and users' hooks."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import gradmill as gm
import numpy as np
import pytest
import torch

ONE = np.ones(1, np.float32)


def test_two_workers_use_every_verb(new_job):
    def work(kv):
        mine = ONE * (kv.rank + 1)
        assert (kv.num_workers, kv.num_servers, kv.type) == (2, 2, "dist_sync")
        kv.init([1, "1"], [mine, mine], reduce="mean")
        assert kv.pull((np.int64(1), "1")) == [1, 1]
        assert kv.pushpull(1, mine, weight=3.0**kv.rank, priority=1) == 1.75
        kv.push("1", mine) if kv.rank else kv.abstain("1")
        kv.flush()
        assert kv.pull_async("1").wait() == 2
        assert kv.broadcast("b", mine) == 1 and kv.broadcast("b", 5 * mine, out=mine) == 5
        assert [kv.allreduce(kv.rank), kv.allreduce(kv.rank, "mean")] == [1, 0.5]
        assert type(kv.allreduce(np.float32(1))) is np.float32
        assert kv.allreduce(torch.tensor(1.0 + kv.rank, requires_grad=True), "mean") == 1.5
        kv.barrier()
        assert kv.num_dead_nodes("workers", timeout=60) == 0
        assert "b" in kv and "c" not in kv

    new_job(2, 2).run(work)


def test_compression_is_set_for_all_keys_or_for_some(new_job):
    def work(kv):
        kv.init(["a", "b"], [ONE, ONE])
        kv.set_compression("2bit", threshold=0.25)
        kv.set_compression(None, pull="bf16", keys="b")
        assert kv.pushpull(["a", "b"], [ONE / 5, ONE / 20]) == [0, 0.10009765625]
        assert kv.pushpull("a", ONE / 5) == 0.5
        assert kv.allreduce(0.1) == 0.2
        with pytest.raises(gm.Error, match='unknown codec "4bit"'):
            kv.set_compression("4bit")
        return kv.transport

    assert new_job(2).run(work) == ["shm", "shm"]


def test_a_straggler_learns_that_its_push_was_dropped(new_job):
    def work(kv):
        kv.init("w", ONE, mode="quorum:1", grace=0.0)
        if kv.rank == 1:
            kv.barrier()
        kv.pushpull("w", ONE)
        if kv.rank == 0:
            kv.barrier()
        return kv.take_dropped(), kv.take_dropped()

    assert new_job(2).run(work) == [([], []), (["w"], [])]


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (gm.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
        (gm.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": False}),
        (gm.AdaGrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 1}),
        (gm.RMSProp, torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
        (gm.Adam, torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 1e-3, "amsgrad": False}),
        (gm.AdamW, torch.optim.AdamW, {}),
    ],
)
def test_optimizers_take_the_arguments_and_defaults_of_pytorch(kv, ours, theirs, settings):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(50, generator=generator, dtype=torch.float64)
    kv.init("w", weights, optimizer=pickle.loads(pickle.dumps(ours(**settings))))
    reference = theirs([weights], **settings)
    for _ in range(5):
        weights.grad = torch.randn(50, generator=generator, dtype=torch.float64)
        reference.step()
        torch.testing.assert_close(kv.pushpull("w", weights.grad), weights, rtol=0, atol=1e-12)


def test_schedules_rates_and_opting_out(kv):
    kv.set_optimizer(gm.SGD(lr=lambda round: 10.0**round))
    kv.init(["scheduled", "own"], [0 * ONE, 0 * ONE])
    kv.init("plain", 0 * ONE, optimizer=None)
    kv.set_learning_rate(0.5, keys="own")
    for _ in range(3):
        results = kv.pushpull(["scheduled", "own", "plain"], [ONE] * 3)
    assert results == [-111, -1.5, 1]

    kv.set_learning_rate(lambda round: 1 / (3 - round))
    with pytest.raises(gm.InvalidError, match="round 3") as refusal:
        kv.push("scheduled", ONE)
    assert isinstance(refusal.value.__cause__, ZeroDivisionError)


def test_groups_share_one_norm(kv):
    kv.init(["a", "b"], [0 * ONE, 0 * ONE])
    kv.set_optimizer_groups([("a", gm.SGD(lr=1, clip_norm=1)), ("b", gm.SGD(lr=2, clip_norm=1))])
    assert np.allclose(kv.pushpull(["a", "b"], [3 * ONE, 4 * ONE]), [[-0.6], [-1.6]])
    with pytest.raises(gm.InvalidError, match="agree on clip_norm"):
        kv.set_optimizer_groups([("a", gm.SGD(clip_norm=1)), ("b", gm.SGD())])


def test_a_skipped_round_raises_and_leaves_valid_weights(kv):
    kv.init("w", np.ones(2, np.float32), optimizer=gm.Adam())
    out = np.zeros(4, np.float32)[::2]
    with pytest.raises(gm.NotFiniteError, match='key "w", round 0'):
        kv.pushpull("w", np.float32([1, np.nan]), out=out)
    assert out.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda kv: kv.pull("other"), "not initialised"),
        (lambda kv: kv.init("w", ONE), "already initialised"),
        (lambda kv: kv.push(1.5, ONE), "a key is"),
        (lambda kv: kv.push(True, ONE), "a key is"),
        (lambda kv: kv.pull(2**70), "a key is"),
        (lambda kv: kv.pull("\ud800"), "key"),
        (lambda kv: kv.push("w", None), "NoneType"),
        (lambda kv: kv.push("w", ONE, priority="high"), "priority"),
        (lambda kv: kv.push("w", ONE, weight=-1), "weight"),
        (lambda kv: kv.init("x", ONE, mode="eager"), "unknown mode"),
        (lambda kv: kv.init("x", ONE, grace=1), "quorum"),
        (lambda kv: kv.init(["x", "y"], ONE), "one value for each key"),
        (lambda kv: kv.allreduce(ONE, "max"), "sum or mean"),
        (lambda kv: kv.set_optimizer(torch.optim.SGD([torch.ones(1)])), "DistributedOptimizer"),
        (lambda kv: kv.set_optimizer(None), "name the keys"),
        (lambda kv: kv.set_updater(lambda weights: None), "key, gradient, weights"),
        (lambda kv: kv.send_command(1, "text"), "body"),
        (lambda kv: kv.send_command(1), "no controller"),
        (lambda kv: kv.num_dead_nodes("gpus"), "unknown nodes"),
        (lambda kv: kv.pull(np.array(1)), "not initialised"),
        (lambda kv: kv.set_optimizer_groups([1]), "pairs"),
        (lambda kv: gm.create(settings=3), "settings"),
        (lambda kv: gm.create(settings={"GRADMILL_TIMEOUTT": 3}), "TIMEOUTT: there is no such"),
        (lambda kv: gm.KVStore("local"), "gradmill.create"),
        (lambda kv: pickle.dumps(kv), "pickled"),
        (lambda kv: gm.create("nonsense"), "unknown store type"),
        (lambda kv: gm.create("dist_sync"), "DMLC_PS_ROOT_URI"),
        (lambda kv: gm.Adam(lr=-1), "lr"),
        (lambda kv: gm.Adam(eps=float("nan")), "eps"),
        (lambda kv: gm.SGD(amsgrad=True), "amsgrad"),
        (lambda kv: gm.Adam(momentum=0.9), "momentum"),
        (lambda kv: gm.SGD(weight_deacy=0.1), "weight_deacy"),
        (lambda kv: gm.Ftrl(convention="jax"), "jax"),
    ],
)
def test_every_failure_is_an_error_that_names_its_cause(kv, call, cause):
    kv.init("w", ONE)
    with pytest.raises(gm.Error, match=cause):
        call(kv)
    assert kv.pushpull("w", 2 * ONE) == 2


def test_a_closed_store_refuses_calls_and_closes_again(kv):
    kv.close()
    with pytest.raises(gm.Error, match="closed"):
        kv.barrier()


def test_threads_share_a_store(kv):
    def count(key):
        kv.init(key, 0 * ONE, optimizer=gm.SGD(lr=lambda round: 1.0))
        return [kv.pushpull(key, -ONE).item() for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [list(range(1, 101))] * 4


def test_an_updater_changes_or_returns_the_weights_slice_by_slice(kv, capfd):
    seen = []

    def updater(key, gradient, weights, offset, round):
        seen.append((key, round, offset, weights.shape))
        if round == 1:
            return weights + gradient
        weights -= gradient
        if round == 2:
            raise KeyError("not today")

    small, large = np.ones((2, 2)), np.ones(300_000, np.float32)
    kv.init([7, "large"], [small, large])
    kv.set_updater(updater)
    assert not kv.pushpull("large", large).any()
    assert [kv.pushpull(7, 3 * small)[0, 0] for _ in range(2)] == [-2, 1]
    with pytest.raises(gm.RoundError, match="KeyError: 'not today'"):
        kv.pushpull(7, small)
    assert kv.pull(7)[0, 0] == 1 and "in updater" in capfd.readouterr().err
    assert sorted(seen[:2]) == [("large", 0, 0, (262_144,)), ("large", 0, 262_144, (37_856,))]
    assert seen[2:] == [(7, round, 0, (2, 2)) for round in range(3)]


def test_a_server_runs_python_hooks(new_job):
    job = new_job(1)
    source = """
        def updater(key, gradient, weights):
            weights -= np.sign(gradient)
        def controller(id, body, worker):
            return body * id + bytes([worker])
        gm.run_server(updater=updater, controller=controller)
    """
    job.nodes += [job.script(source, DMLC_ROLE=role) for role in ["scheduler", "server"]]

    def work(kv):
        kv.init("w", 5 * ONE)
        return kv.pushpull("w", 100 * ONE), kv.send_command(2, b"ab")

    assert job.worker(0, work).result() == (4, [b"abab\0"])
    job.ends_with(0)


def test_allreduce_pairs_up_only_threads_of_the_same_name(new_job):
    def on_thread(name, call):
        with ThreadPoolExecutor(1, name) as pool:
            return pool.submit(call).result()

    def work(kv):
        assert on_thread("metrics", lambda: kv.allreduce(1)) == 2
        with pytest.raises(gm.InvalidError, match="thread of another name"):
            on_thread(["metrics", "loader"][kv.rank], lambda: kv.allreduce(1))
        assert kv.allreduce(1) == 2

    new_job(2).run(work)


def test_a_list_of_keys_that_is_changed_between_calls_is_read_anew(kv):
    keys, values = list(range(300, 320)), [np.float32([key]) for key in range(20)]
    kv.init(keys, values)
    for _ in range(2):
        assert np.concatenate(kv.pull(keys)).tolist() == [key - 300 for key in keys]
        keys[5], keys[6] = keys[6], keys[5]
    keys[1] = float(keys[1])
    with pytest.raises(gm.InvalidError, match="a key is a string"):
        kv.pull(keys)


def test_a_call_takes_a_priority_for_each_key(kv):
    keys, values = list("abc"), [np.float32([value]) for value in range(3)]
    kv.init(keys, values)
    for priority in [[3, 2, 1], range(3), np.arange(3), np.int64(2)]:
        assert kv.pushpull(keys, values, priority=priority) == values
    with pytest.raises(gm.InvalidError, match="3 keys and 2 priorities"):
        kv.push(keys, values, priority=[1, 2])
