"""Which rows a table keeps, and in what form."""

import json
import re
import time
import urllib.request
from datetime import timedelta

import gradmill as gm
import numpy as np
import pytest
from support import GRADMILL, eventually


def push(kv, *ids):
    """Adds 1 to each row of a table from `counting`."""
    kv.push_rows("t", list(ids), -np.ones((len(ids), 1), np.float32))


def counting(kv, **options):
    kv.init_table("t", 1, optimizer=gm.SGD(lr=1), **options)


def contents(kv):
    return {
        int(id): row.tobytes()
        for batch in kv.scan_rows("t")
        for id, row in zip(*batch, strict=True)
    }


def counts(kv):
    return {id: np.frombuffer(row, np.float32)[0] for id, row in contents(kv).items()}


def test_a_signed_id_is_its_64_bits(kv):
    counting(kv)
    push(kv, -1, 2**64 - 1, -(2**63))
    assert kv.pull_rows("t", np.int8([-1])).item() == 2
    assert counts(kv) == {2**64 - 1: 2, 2**63: 1}


@pytest.mark.parametrize("mode", ["sync", "async", "stale:1", "quorum:1"])
def test_rows_are_admitted_expire_and_are_deleted_by_rounds_and_not_by_reads(kv, mode):
    counting(kv, admit_after=2, expire_after=3, mode=mode)
    push(kv, 1, 1, 2, 3)
    assert kv.count_rows("t") == 0
    push(kv, 1, 2)
    kv.delete_rows("t", [2, 3, 4])
    push(kv, 2, 3)
    kv.set_rows("t", [5], np.float32([[7]]))
    push(kv, 3)
    assert counts(kv) == {1: 1, 3: 1, 5: 7}
    push(kv)
    assert counts(kv) == {3: 1, 5: 7}


def test_rows_expire_by_time(kv):
    counting(kv, expire_after=timedelta(seconds=0.2))
    start = time.time()
    push(kv, 1)
    eventually(lambda: push(kv, 2) or 1 not in counts(kv))
    assert time.time() - start >= 0.199 and list(counts(kv)) == [2]


def test_a_row_that_goes_takes_its_state_along_and_a_missing_one_may_read_as_zeros(kv):
    kv.init_table("t", 1, init="uniform", optimizer=gm.AdaGrad(lr=1))
    first = kv.pull_rows("t", [1, 2])
    for _ in range(2):
        push(kv, 1)
        assert kv.pull_rows("t", [1, 2], missing="zeros").tolist() == [[first[0] + 1], [0]]
        kv.delete_rows("t", [1])


def test_in_a_step_rows_are_deleted_and_set_in_their_order_after_the_update(kv):
    counting(kv)
    for step in kv.steps(2):
        kv.delete_rows("t", [1, 2])
        kv.set_rows("t", [2], np.float32([[5]]))
        push(kv, 1, 2, 3)
        assert kv.count_rows("t") == 0
        if step.number == 0:
            step.skip()
    assert counts(kv) == {2: 5, 3: 1}


@pytest.mark.parametrize("dim", [1, 21])
def test_row_wise_adagrad_follows_its_formula(kv, dim):
    kv.init_table("t", dim, optimizer=gm.RowWiseAdaGrad(lr=0.1, weight_decay=0.01), dtype=float)
    weights, squares = np.zeros((3, dim)), np.zeros((3, 1))
    for gradient in np.random.default_rng(0).normal(size=(5, 3, dim)):
        kv.push_rows("t", range(3), gradient)
        gradient = gradient + 0.01 * weights
        squares += np.mean(gradient**2, 1, keepdims=True)
        weights -= 0.1 * gradient / (np.sqrt(squares) + 1e-8)
    np.testing.assert_allclose(kv.pull_rows("t", range(3)), weights, 1e-12)


@pytest.mark.parametrize("storage", ["bf16", "f16"])
def test_rows_in_16_bits_keep_updates_that_are_too_small_for_them(kv, storage):
    kv.init_table("t", 999, storage=storage, optimizer=gm.SGD(lr=1e-4))
    kv.set_rows("t", [0], np.ones((1, 999), np.float32))
    for _ in range(500):
        kv.push_rows("t", [0], -np.ones((1, 999), np.float32))
    row = kv.pull_rows("t", 0)
    assert row.mean() == pytest.approx(1.05, abs=0.003) and not (row.view(np.uint32) & 0x1FFF).any()
    with pytest.raises(gm.InvalidError, match="cannot hold"):
        kv.set_rows("t", [0], np.full((1, 999), 3.4e38, np.float32))


STREAM = {
    **{"init": "normal", "storage": "bf16", "optimizer": gm.RowWiseAdaGrad(lr=0.1)},
    **{"admit_after": 2, "expire_after": 6, "max_rows": 1500, "max_candidates": 1024},
}


def stream(kv, steps):
    for step in steps:
        random = np.random.default_rng([step, kv.rank])
        ids = random.integers(3000, size=600) + 100 * step
        kv.push_rows("t", ids, kv.pull_rows("t", ids) + random.normal(size=(600, 5)).astype("f"))
        if step % 7 == 0:
            kv.barrier()
            kv.set_rows("t", ids[:9] * (1 - kv.rank), np.zeros((9, 5), np.float32))
            kv.barrier()


def test_the_bits_are_the_same_on_any_servers_across_kills_and_across_a_load(new_job, tmp_path):
    def whole(kv):
        kv.init_table("t", 5, **STREAM)
        stream(kv, range(15))
        kv.save("half")
        stream(kv, range(15, 30))
        return contents(kv)

    def resumed(kv):
        kv.init_table("t", 5, **STREAM)
        kv.load("half")
        stream(kv, range(15, 30))
        return contents(kv)

    def is_protected():
        status = json.loads(job.process(GRADMILL, "status", "--json").ends_with(0))
        return not status["replicas_missing"] and {each["state"] for each in status["members"]} == {
            "alive"
        }

    def disturbed(kv):
        kv.init_table("t", 5, **STREAM)
        for first in [0, 10, 20]:
            stream(kv, range(first, first + 10))
            if kv.rank == 0 and first < 20:
                eventually(is_protected)
                (victim := servers[first // 10]).child.kill()
                victim.child.wait()
                job.process(GRADMILL, "server", DMLC_SERVER_ID=first // 10)
        return contents(kv)

    expected, _ = new_job(2, 1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(whole)
    assert 1000 < len(expected) <= 1500
    assert new_job(2, 4, GRADMILL_CHECKPOINT_DIR=tmp_path).run(resumed)[0] == expected
    job = new_job(2, 2, GRADMILL_REPLICAS=2)
    job.process(GRADMILL, "scheduler")
    servers = [job.process(GRADMILL, "server", DMLC_SERVER_ID=rank) for rank in range(2)]
    workers = [job.worker(rank, disturbed) for rank in range(2)]
    assert [each.result() for each in workers] == [expected, expected]


def test_a_deleted_row_is_in_no_later_checkpoint_and_a_load_may_change_the_options(
    new_job, tmp_path
):
    secret = 0x5EC2E7_5EC2E7_5EC2

    def save(kv):
        counting(kv)
        push(kv, secret, *range(1000))
        kv.save("before")
        kv.delete_rows("t", [secret])
        kv.save("after")

    def load(kv):
        counting(kv, storage="f16", max_rows=64, expire_after=timedelta(days=1))
        kv.load("after")
        loaded = counts(kv)
        push(kv)
        return loaded, kv.count_rows("t")

    new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(save)
    for name in ["before", "after"]:
        data = b"".join(file.read_bytes() for file in (tmp_path / name).rglob("*.safetensors"))
        assert (secret.to_bytes(8, "little") in data) == (name == "before")
    assert new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(load) == [
        (dict.fromkeys(range(1000), 1), 64)
    ]


def test_at_the_memory_limit_a_step_counts_what_it_leaves_out_and_a_backup_agrees(new_job):
    def work(kv):
        kv.init("w", np.zeros(1, np.float32), optimizer=gm.SGD(lr=1))
        kv.init_table("t", 256, optimizer=gm.SGD(lr=1))
        for step in kv.steps(1):
            kv.push("w", np.ones(1, np.float32))
            kv.push_rows("t", range(20_000), np.ones((20_000, 256), np.float32))
            with pytest.raises(gm.TableFullError) as raised:
                step.commit()
        before = contents(kv)
        assert (len(before), kv.pull("w")) == (20_000 - raised.value.rows, -1)
        kv.save("full")
        job.nodes[1].child.kill()
        assert contents(kv) == before

    job = new_job(1, 2, GRADMILL_REPLICAS=2, GRADMILL_MEMORY_LIMIT="8MiB").start()
    job.worker(0, work).result()


def test_rows_show_in_the_status_the_metrics_and_the_page(new_job):
    def work(kv):
        counting(kv, max_rows=64)
        push(kv, *range(1000))
        assert kv.count_rows("t") == 64
        line = "table rows: 64, admitted: 1000, evicted: 936, refused: 0"
        eventually(lambda: line in job.process(GRADMILL, "status").ends_with(0))
        address = re.search(r"http://\S+\d", job.nodes[0].log)[0]
        metrics = urllib.request.urlopen(f"{address}/metrics").read().decode()
        assert re.search(r"gradmill_rows_evicted_total.* 936\n", metrics)
        assert '"evicted":936' in urllib.request.urlopen(f"{address}/next.json").read().decode()

    (job := new_job(1, GRADMILL_HTTP="127.0.0.1:0")).run(work)
