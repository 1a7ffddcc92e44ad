import gradmill as gm
import numpy as np
import torch
from gradmill.torch import DistributedOptimizer

from ._shared import Regression


def check(page, new_job):
    with gm.create("local") as kv:
        kv.init("w", np.zeros(1, np.float32), optimizer=gm.SGD(lr=1))
        names = page.run_next(kv=kv, evaluate=lambda w, step, part: (part, np.ones_like(w)))
        assert names.step.totals == {"loss": sum(range(8))}
        assert kv.pull("w") == -8000

    with gm.create("local") as kv:
        task = Regression()
        optimizer = DistributedOptimizer(task.optimizer, task.model.named_parameters(), kv)
        before = task.loss().item()
        page.run_next(
            gradmill=gm,
            torch=torch,
            model=task.model,
            optimizer=optimizer,
            schedule=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
            dataset=torch.utils.data.TensorDataset(task.inputs, task.labels),
            criterion=torch.nn.MSELoss(),
            epochs=5,
        )
        assert task.loss() < before / 2
