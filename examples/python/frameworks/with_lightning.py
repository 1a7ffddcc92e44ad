"""Trains with Lightning, whose DDP strategy takes the name of the backend.

torchrun --nproc-per-node 2 examples/python/frameworks/with_lightning.py --on-servers
"""

import os
from typing import Any

import gradmill.torch
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import common

flags = common.flags()


class Counter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = common.tiny_gpt().train()

    def training_step(self, batch: common.Example) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = common.adamw(self)
        if flags.on_servers:
            kv = gradmill.create("dist_sync")
            optimizer = gradmill.torch.DistributedOptimizer(optimizer, self.named_parameters(), kv)
        return optimizer


trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend=flags.backend),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    callbacks=[ModelCheckpoint(flags.output, "{epoch}", save_top_k=-1)],
    logger=False,
)
counter = Counter()
batches = torch.utils.data.DataLoader(common.counting(), 2)  # type: ignore[arg-type, var-annotated]
trainer.fit(counter, batches, ckpt_path=flags.output / "epoch=0.ckpt" if flags.resume else None)
if trainer.is_global_zero:
    counter.model.save_pretrained(flags.output)
