"""An ordinary DDP script. Only the name of the backend refers to gradmill.

torchrun --nproc-per-node 2 examples/python/frameworks/with_ddp.py
"""

import contextlib

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import common

flags = common.flags()
dist.init_process_group(flags.backend)
model = common.tiny_gpt()
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = common.adamw(model)
if flags.on_servers:
    import gradmill.torch

    kv = gradmill.create("dist_sync")
    optimizer = gradmill.torch.DistributedOptimizer(optimizer, model.named_parameters(), kv)

if flags.resume:
    saved = torch.load(flags.output / "epoch-0.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

data = common.counting()
sampler: DistributedSampler[common.Example] = DistributedSampler(data)  # type: ignore[arg-type]
first_epoch = 1 if flags.resume else 0
for epoch in range(first_epoch, 2):
    sampler.set_epoch(epoch)
    for number, batch in enumerate(DataLoader(data, 2, sampler=sampler)):  # type: ignore[arg-type]
        # Gradients accumulate over two batches, and only the second synchronizes them.
        ends_step = number % 2 == 1
        with contextlib.nullcontext() if ends_step else ddp.no_sync():
            loss = ddp(**batch).loss
            loss.backward()
        if ends_step:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    total = loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {total / dist.get_world_size():.4f}")
        flags.output.mkdir(exist_ok=True)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, flags.output / f"epoch-{epoch}.pt")

if dist.get_rank() == 0:
    model.save_pretrained(flags.output)
dist.destroy_process_group()
