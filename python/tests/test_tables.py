"""Embedding tables."""

import gradmill as gm
import numpy as np
import pytest
import torch


@pytest.mark.parametrize(
    "ids",
    [
        [],
        3,
        [[1, 2**64 - 1], [1, 0]],
        range(4),
        np.int32([[5], [5]]),
        np.arange(6)[::2],
        np.uint64(9),
    ],
)
def test_rows_come_in_the_shape_of_their_ids(kv, ids):
    kv.init_table("t", 3, init="normal", dtype=np.float64)
    rows = kv.pull_rows("t", ids)
    assert (rows.shape, rows.dtype) == ((*np.shape(ids), 3), np.float64)
    each = np.array(ids, dtype=object).reshape(-1)
    assert rows.reshape(-1, 3).tolist() == [kv.pull_rows("t", int(id)).tolist() for id in each]


def test_several_tables_in_one_call_and_tensors(kv):
    kv.init_table("a", 2, dtype=torch.bfloat16)
    kv.init_table(7, 1)
    ids = [torch.tensor([4, 4]), [2]]
    kv.set_rows(["a", 7], ids, [torch.tensor([[1, 1], [2, 3]]).bfloat16(), np.float32([[9]])])
    first, second = kv.pull_rows_async(["a", 7], ids).wait()
    assert (first.dtype, first.tolist(), second.tolist()) == (torch.bfloat16, [[2, 3]] * 2, [[9]])
    assert "a" in kv
    kv.push_rows(7, [], [])


def test_a_table_follows_a_sparse_embedding_under_adagrad(kv):
    torch.manual_seed(0)
    kv.init_table("t", 8, init="normal", optimizer=gm.AdaGrad(lr=0.1))
    everything = torch.arange(50)
    theirs = torch.nn.Embedding.from_pretrained(kv.pull_rows("t", everything), False, sparse=True)
    optimizer = torch.optim.Adagrad(theirs.parameters(), lr=0.1)
    for ids in torch.randint(50, (20, 4, 3)):
        optimizer.zero_grad()
        rows = kv.pull_rows("t", ids).requires_grad_()
        for each in [rows, theirs(ids)]:
            (each - 1).square().mean().backward()
        optimizer.step()
        kv.push_rows("t", ids, rows.grad)
    torch.testing.assert_close(kv.pull_rows("t", everything), theirs.weight.detach())


def test_an_ordinary_key_has_rows_of_any_shape(kv):
    kv.init(["cube", "line"], [torch.arange(12.0).view(3, 2, 2), np.arange(3)])
    kv.set_optimizer(gm.SGD(lr=1))
    kv.push_rows(["cube", "line"], [[2, 2], [1]], [torch.ones(2, 2, 2), np.array([7])])
    cube, line = kv.pull_rows(["cube", "line"], [torch.tensor([[2]]), [1, 0, 1]])
    assert (cube.tolist(), line.tolist()) == ([[[[6, 7], [8, 9]]]], [7, 0, 7])


def test_pushed_rows_may_be_reused_at_once(kv):
    kv.init_table("t", 1000, optimizer=gm.SGD(lr=1))
    rows = np.empty((500, 1000), np.float32)
    for value in range(10):
        rows[:] = value
        kv.push_rows("t", range(500), rows)
    assert (kv.pull_rows("t", range(500)) == -45).all()


def test_a_reader_finds_keys_as_they_come_and_learns_of_the_end(new_job):
    job = new_job(1)
    readers = []

    def work(kv):
        readers.append(reader := gm.connect(f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}"))
        with pytest.raises(gm.InvalidError, match='no key "w" so far'):
            reader.pull("w")
        kv.init("w", np.arange(4.0).reshape(2, 2))
        kv.init_table(3, 2, init="normal")
        kv.allreduce(1)
        assert (reader.keys(), "w" in reader, "v" in reader) == ([3, "w"], True, False)
        assert reader.pull("w").tolist() == [[0, 1], [2, 3]]
        assert reader.pull_rows("w", [1]).tolist() == [[2, 3]]
        assert (reader.pull_rows(3, [9]) == kv.pull_rows(3, [9])).all()

    job.run(work)
    with readers[0] as reader, pytest.raises(gm.FinishedError):
        reader.pull("w")
    with pytest.raises(gm.InvalidError, match="host:port"):
        gm.connect("localhost")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *(
            (lambda kv, ids=ids: kv.pull_rows("t", ids), "ids must be")
            for ids in [
                [1.0],
                [True],
                [[1], [1, 2]],
                np.ones(2),
                "1",
                None,
            ]
        ),
        (lambda kv: kv.push_rows("t", [1, 2], np.ones((1, 2), np.float32)), "each of 2 ids"),
        (lambda kv: kv.push_rows("t", [1], np.ones((1, 2))), "f64"),
        (lambda kv: kv.pull_rows(["t", "t"], [[1]]), "one of each"),
        (lambda kv: kv.push_rows("t", [[1, 2]], np.ones((2, 1, 2), np.float32)), r"\(1, 2, 2\)"),
        (lambda kv: kv.pull("t"), "is a table"),
        (lambda kv: kv.pull_rows("t", [2**64]), "has 64 bits"),
        (lambda kv: kv.pull_rows("t", [1], missing="none"), "missing is"),
        (lambda kv: kv.init_table("u", 1, storage="int8"), "storage is"),
        (lambda kv: kv.init_table("u", 1, storage="f16", dtype=float), "cannot be stored"),
        (lambda kv: kv.init_table("u", 1, admit_after=0), "admit_after must be"),
        (lambda kv: kv.init_table("u", 1, expire_after=1.5), "expire_after"),
        (lambda kv: kv.init_table("u", 1, max_rows=63), "at least 64"),
        (lambda kv: kv.init("w", np.ones(2), optimizer=gm.RowWiseAdaGrad()), "no table"),
        (lambda kv: kv.init_table("u", 0), "a row has"),
        (lambda kv: kv.init_table("u", -1), "dim"),
        (lambda kv: kv.init_table("u", 1, dtype=int), "floating-point"),
        (lambda kv: kv.init_table("u", 1, init="ones"), "unknown init"),
    ],
)
def test_bad_calls_name_their_cause(kv, call, cause):
    kv.init_table("t", 2)
    with pytest.raises(gm.InvalidError, match=cause):
        call(kv)
