"""Trains with Accelerate, which uses the process group that the script has already created.

torchrun --nproc-per-node 2 examples/python/frameworks/with_accelerate.py --on-servers
"""

import accelerate
import torch

import common

flags = common.flags()
torch.distributed.init_process_group(flags.backend)
accelerator = accelerate.Accelerator(
    cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2
)
model = common.tiny_gpt()
optimizer = common.adamw(model)
if flags.on_servers:
    import gradmill.torch

    kv = gradmill.create("dist_sync")
    optimizer = gradmill.torch.DistributedOptimizer(optimizer, model.named_parameters(), kv)

batches = torch.utils.data.DataLoader(common.counting(), 2)  # type: ignore[arg-type, var-annotated]
prepared, optimizer, batches = accelerator.prepare(model, optimizer, batches)
if flags.resume:
    accelerator.load_state(flags.output / "epoch-0")

first_epoch = 1 if flags.resume else 0
for epoch in range(first_epoch, 2):
    for batch in batches:
        with accelerator.accumulate(prepared):
            accelerator.backward(prepared(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(flags.output / f"epoch-{epoch}")

if accelerator.is_main_process:
    model.save_pretrained(flags.output)
accelerator.end_training()
