import gradmill as gm
import numpy as np
import torch
from gradmill.torch import DistributedOptimizer

from ._shared import Regression


def check(page, new_job):
    with gm.create("local") as kv:
        task = Regression()
        optimizer = DistributedOptimizer(task.optimizer, task.model.named_parameters(), kv)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        ema = torch.optim.swa_utils.AveragedModel(task.model)
        names = page.run_next(optimizer=optimizer, total=3, schedule=schedule, ema=ema)
        assert names.step.number == 2

    with gm.create("local") as kv:
        w = np.full(1, 8, np.float32)
        kv.init("w", w, optimizer=gm.SGD(lr=0.5))
        page.run_next(kv=kv, w=w, steps=3, gradient=lambda w, step: w)
        assert w == 1

    with gm.create("local") as kv:
        task = Regression()
        before = task.loss().item()
        page.run_next(
            torch=torch, kv=kv, model=task.model, steps=120, loss_of=task.loss, batch_size=512
        )
        assert task.loss() < before
