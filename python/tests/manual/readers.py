import threading

import gradmill as gm
import numpy as np
import pytest
import torch
from gradmill.torch import DistributedOptimizer, Embedding
from support import DEADLINE, eventually
from torch import nn

from ._shared import export

IDS = np.array([5, 1])


class Model(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.embedding = Embedding(store, "emb", 2, optimizer=gm.SGD(lr=0.1))
        self.norm = nn.BatchNorm1d(2)
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, ids):
        return self.norm(self.embedding(ids)) @ self.w


def check(page, new_job):
    has_started, has_seen_enough = threading.Event(), threading.Event()

    def train(kv):
        model = Model(kv)
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = DistributedOptimizer(sgd, model.named_parameters(), kv)
        has_started.set()
        while not has_seen_enough.is_set():
            optimizer.zero_grad()
            model(torch.from_numpy(IDS)).square().sum().backward()
            optimizer.step()
        kv.save("final")
        return model.state_dict(), kv.pull_rows("emb", IDS)

    steps_seen = set()

    def accuracy(model):
        steps_seen.add(model.norm.num_batches_tracked.item())
        if len(steps_seen) == 3:
            has_seen_enough.set()
        return model(torch.from_numpy(IDS)).mean().item()

    export(job := new_job(1).start())
    training = job.worker(0, train)
    eventually(lambda: has_started.is_set() or (training.done() and training.result()))
    assert page.run_next(ids=IDS).weights.shape == (2,)

    with gm.connect() as reader, pytest.raises(gm.FinishedError):
        page.run_next(reader=reader, Model=Model, accuracy=accuracy)
    state, rows = training.result(DEADLINE)
    job.ends_with(0)

    names = page.run_next()
    assert names.rows.tolist() == rows.tolist()
    assert names.model.w.equal(state["w"])
    assert names.model.norm.running_mean.equal(state["norm.running_mean"])

    with page.run_next().saved as saved:
        assert saved.pull("w").tolist() == state["w"].tolist()
