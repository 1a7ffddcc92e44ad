"""Trains with Hugging Face's Trainer, which uses the process group that the script has created.

torchrun --nproc-per-node 2 examples/python/frameworks/with_trainer.py --on-servers
"""

import torch
import transformers

import common

flags = common.flags()
torch.distributed.init_process_group(flags.backend)
model = common.tiny_gpt()
optimizer = common.adamw(model)
if flags.on_servers:
    import gradmill.torch

    kv = gradmill.create("dist_sync")
    optimizer = gradmill.torch.DistributedOptimizer(optimizer, model.named_parameters(), kv)

arguments = transformers.TrainingArguments(
    str(flags.output),
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_steps=4,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=common.counting(), optimizers=(optimizer, None)
)
trainer.train(str(flags.output / "checkpoint-4") if flags.resume else None)
trainer.save_model()
torch.distributed.destroy_process_group()
