"""A worker script that checks every collective of the gradmill backend, on three ranks.

test_backend.py launches it.
"""

import functools

import gradmill as gm
import pytest
import torch
import torch.distributed as dist
from gradmill.torch import DistributedOptimizer
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gradmill")
RANK, RANKS, OP = dist.get_rank(), range(3), dist.ReduceOp
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def of(rank, dtype=torch.float32, size=6):
    """Returns the input of `rank`, which every rank can compute."""
    values = torch.randint(1, 6, (size,), generator=torch.Generator().manual_seed(rank))
    return values > 2 if dtype is torch.bool else values.to(dtype)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def reductions():
    everywhere = {
        OP.SUM: torch.add,
        OP.PRODUCT: torch.mul,
        OP.MIN: torch.minimum,
        OP.MAX: torch.maximum,
    }
    bitwise = {OP.BAND: torch.bitwise_and, OP.BOR: torch.bitwise_or, OP.BXOR: torch.bitwise_xor}
    for dtype in [torch.bool, *INTEGERS, *FLOATS]:
        for op, combine in (everywhere | ({} if dtype in FLOATS else bitwise)).items():
            dist.all_reduce(value := of(RANK, dtype), op)
            same(value, functools.reduce(combine, [of(rank, dtype) for rank in RANKS]))
    for dtype in [torch.float32, torch.complex64]:
        dist.all_reduce(value := of(RANK, dtype) * 3, OP.AVG)
        same(value, sum(of(rank, dtype) for rank in RANKS))
    dist.all_reduce(value := torch.tensor([100 + RANK**2, -(RANK**2)], dtype=torch.int8), OP.AVG)
    assert value.tolist() == [101, -1]
    dist.all_reduce(value := torch.tensor([0.0, torch.nan, 2.0][RANK]), OP.MAX)
    assert value.isnan()
    # The sum is 0 only if rank 0 is not added last. The tensor spans several segments.
    dist.all_reduce(value := torch.full((700_000,), [1.0, 1e8, -1e8][RANK]))
    assert not value.any()


def roots_and_lists():
    dist.reduce(value := of(RANK), 1)
    same(value, sum(map(of, RANKS)) if RANK == 1 else of(RANK))
    for dtype, size in [
        (torch.bool, 3),
        (torch.float8_e4m3fn, 1),
        (torch.int16, 0),
        (torch.float64, 300_000),
    ]:
        dist.broadcast(value := of(RANK, dtype, size), 2)
        same(value.view(torch.uint8), of(2, dtype, size).view(torch.uint8))
    dist.all_gather(outs := [torch.zeros(1 + rank) for rank in RANKS], of(RANK, size=1 + RANK))
    same(outs, [of(rank, size=1 + rank) for rank in RANKS])
    dist.all_gather_into_tensor(out := torch.zeros(3, 6), of(RANK))
    same(out, torch.stack(list(map(of, RANKS))))
    dist.reduce_scatter_tensor(out := torch.zeros(2), of(RANK))
    same(out, sum(map(of, RANKS)).split(2)[RANK])
    dist.gather(of(RANK), outs := [torch.zeros(6) for _ in RANKS] if RANK == 1 else None, 1)
    same(outs, list(map(of, RANKS)) if RANK == 1 else None)
    dist.scatter(out := torch.zeros(6), list(map(of, RANKS)) if RANK == 2 else None, 2)
    same(out, of(RANK))
    dist.all_to_all_single(out := torch.zeros(6), of(RANK))
    same(out, torch.cat([of(rank).split(2)[RANK] for rank in RANKS]))
    dist.all_reduce(strided := of(RANK).view(2, 3).t())
    same(strided, sum(map(of, RANKS)).view(2, 3).t())


def objects():
    dist.all_gather_object(names := 3 * [None], "r" * RANK)
    dist.broadcast_object_list(first := [{"rank": RANK}], 1)
    dist.scatter_object_list(own := [None], list("abc") if RANK == 0 else None)
    dist.gather_object(RANK, ranks := 3 * [None] if RANK == 2 else None, 2)
    assert (names, first, own) == (["", "r", "rr"], [{"rank": 1}], ["abc"[RANK]])
    assert ranks == ([0, 1, 2] if RANK == 2 else None)


def subgroups_and_waits():
    groups = {ranks: dist.new_group(ranks) for ranks in [(0, 2), (1, 2), (1,)]}
    ours = [ranks for ranks in groups if RANK in ranks]
    values = {ranks: of(RANK) for ranks in ours}
    works = [dist.all_reduce(values[ranks], group=groups[ranks], async_op=True) for ranks in ours]
    works.append(dist.irecv(from_left := torch.zeros(6), (RANK - 1) % 3))
    dist.barrier()
    dist.send(of(RANK), (RANK + 1) % 3)
    assert all(work.wait() for work in reversed(works))
    same([values, from_left], [{ranks: sum(map(of, ranks)) for ranks in ours}, of((RANK - 1) % 3)])
    if RANK:
        dist.broadcast(value := of(RANK), 2, groups[1, 2])
        same(value, of(2))
    same(dist.all_reduce(of(RANK), async_op=True).get_future().wait(), [sum(map(of, RANKS))])


def compression():
    for hook in [default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook]:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1, bias=False))
        model.register_comm_hook(None, hook)
        model(of(RANK) * 3 + 1e-4).backward()
        same(model.module.weight.grad[0], sum(map(of, RANKS)))


def other_parts_of_pytorch():
    sent = dist.P2POp(dist.isend, of(RANK), (RANK + 1) % 3)
    received = dist.P2POp(dist.irecv, torch.zeros(6), (RANK - 1) % 3)
    assert all(work.wait() for work in dist.batch_isend_irecv([sent, received]))
    same(received.tensor, of((RANK - 1) % 3))
    sharded = distribute_tensor(of(0), dist.init_device_mesh("cpu", (3,)), [Shard(0)])
    same(sharded.full_tensor(), of(0))
    model = torch.nn.Linear(6, 1, bias=False)
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
    for _ in range(2):
        compiled(of(RANK) * 3).backward()
    torch.testing.assert_close(model.weight.grad[0], 2 * sum(map(of, RANKS)))


def wrapped(model):
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    return DistributedOptimizer(sgd, model.named_parameters(), gm.create("dist_sync"))


def a_wrapper_stands_in_for_ddp():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    ddp = torch.nn.parallel.DistributedDataParallel(model, static_graph=True)
    with (optimizer := wrapped(model)).join():
        for _ in range(1 + RANK):
            optimizer.zero_grad()
            ddp(of(RANK).view(2, 3)).exp().sum().backward()
            optimizer.step()
    ddp(of(RANK).view(2, 3))
    dist.all_gather(weights := [torch.zeros(3) for _ in RANKS], model[1].weight.detach())
    same(weights, 3 * weights[:1])
    assert (weights[0] != 1).any()

    own = [dist.new_group([rank]) for rank in RANKS][RANK]
    with pytest.raises(gm.InvalidError, match="for a subgroup"):
        torch.nn.parallel.DistributedDataParallel(model, process_group=own)(torch.ones(2, 3))


def refusals():
    for call, cause in [
        (lambda: dist.all_reduce(of(0).to_sparse()), "sparse"),
        (lambda: dist.all_reduce(of(0), OP.BAND), "needs integers"),
        (lambda: dist.all_reduce(of(0, torch.bool), OP.AVG), "AVG of torch.bool"),
        (lambda: dist.all_gather([of(0)], of(0)), "each of 3 ranks"),
        (lambda: dist.recv(of(0)), "no source"),
        (lambda: gm.create("dist_async"), "before it"),
    ]:
        with pytest.raises(gm.InvalidError, match=cause):
            call()


for check in [
    *(refusals, reductions, roots_and_lists, objects, subgroups_and_waits, compression),
    *(other_parts_of_pytorch, a_wrapper_stands_in_for_ddp),
]:
    check()
kv = gm.create("dist_sync")
assert (kv.rank, kv.allreduce(1)) == (RANK, 3)
dist.destroy_process_group()
print("all collectives are right")
