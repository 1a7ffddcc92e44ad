"""A worker script that trains the same model under DDP and under gradmill, and compares them.

test_training.py launches it.
"""

import contextlib
import copy
from pathlib import Path

import gradmill as gm
import torch
from gradmill.torch import DistributedOptimizer, Embedding
from torch import nn

STEPS, PARTS, OVERFLOW_STEP = 12, 3, 4


def train(model, forward, optimizer, no_sync, rank):
    """Trains with accumulation, loss scaling and clipping. Returns the norms and the last scale."""
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    data = torch.randn(STEPS, PARTS, 8, 2, 5, 5, generator=torch.Generator().manual_seed(rank))
    norms = []
    for step, parts in enumerate(data):
        optimizer.zero_grad()
        for number, inputs in enumerate(parts):
            with contextlib.nullcontext() if number == PARTS - 1 else no_sync():
                loss = (forward(inputs) - 1).square().mean()
                overflows = (step, number, rank) == (OVERFLOW_STEP, 1, 1)
                scaler.scale(loss * (1e38 if overflows else 1)).backward()
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        scaler.step(optimizer)
        scaler.update()
    # DDP sends rank 0's batch norm statistics to the other workers only in a forward pass.
    forward.eval()(data[0, 0])
    return norms, scaler.get_scale()


def compare(kv, update):
    """Checks one kind of update against DDP. A local update must give the same bits."""
    torch.manual_seed(kv.rank)
    layers = [
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 2),
    ]
    ours = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    theirs, is_local = copy.deepcopy(ours), update == "local"

    ddp = nn.parallel.DistributedDataParallel(theirs)
    plain = torch.optim.AdamW(theirs.parameters(), lr=0.01)
    expected = train(theirs, ddp, plain, ddp.no_sync, kv.rank)

    inner = torch.optim.AdamW(ours.parameters(), lr=0.01)
    wrapped = DistributedOptimizer(
        inner, ours.named_parameters(), kv, update, buffers=ours.buffers()
    )
    got = train(ours, ours, wrapped, wrapped.no_sync, kv.rank)

    assert max(expected[0][:OVERFLOW_STEP]) > 0.5, "nothing was clipped"
    assert [step for step, norm in enumerate(got[0]) if not norm.isfinite()] == [OVERFLOW_STEP]
    torch.testing.assert_close(got, expected, rtol=0, atol=0 if is_local else 1e-5, equal_nan=True)
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), rtol=0, atol=0 if is_local else 1e-5
    )
    pairs = zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True)
    print(f"{update} matches DDP within {max((a - b).abs().max() for a, b in pairs):.1e}")


def compare_tables(kv):
    """Checks a table on the servers against `nn.Embedding`, each inside a DDP model."""
    everything, table = torch.arange(20), Embedding(kv, "table", 3, optimizer=gm.SGD(lr=0.1))
    plain = nn.Embedding.from_pretrained(kv.pull_rows("table", everything), freeze=False)
    for layer in (table, plain):
        torch.manual_seed(kv.rank)
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(layer, nn.Linear(3, 1)))
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        for parts in torch.randint(20, (STEPS, PARTS, 6)):
            optimizer.zero_grad()
            for number, ids in enumerate(parts):
                with contextlib.nullcontext() if number == PARTS - 1 else ddp.no_sync():
                    ddp(ids).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(kv.pull_rows("table", everything), plain.weight.detach())
    print("a table matches DDP")


with gm.create("dist_sync") as kv:
    torch.distributed.init_process_group(
        "gloo", Path("rendezvous").absolute().as_uri(), rank=kv.rank, world_size=kv.num_workers
    )
    compare_tables(kv)
    compare(kv, "local")
    compare(kv, "server")
    torch.distributed.destroy_process_group()
