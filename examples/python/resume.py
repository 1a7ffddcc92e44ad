"""Trains with checkpoints. Stop it at any time and run it again: it ends with the same weights.

gradmill launch -n 2 -s 2 --checkpoint-keep 2 -- python examples/python/resume.py
"""

import argparse
import io

import gradmill as gm
import torch
from gradmill.torch import DistributedOptimizer
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=6)
epochs = parser.parse_args().epochs

with gm.create("dist_sync") as kv:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer = DistributedOptimizer(adam, model.named_parameters(), kv)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)

    try:
        # `load` restores the model and the optimizer. It returns the bytes that this script gave to
        # `save`, which hold the state of the schedule.
        schedule.load_state_dict(torch.load(io.BytesIO(kv.load("latest"))))
    except gm.NoCheckpointError:
        print("starting afresh")

    for epoch in range(schedule.last_epoch, epochs):
        torch.manual_seed(epoch * kv.num_workers + kv.rank)
        for inputs in torch.randn(50, 64, 8):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
        schedule.step()
        extra = io.BytesIO()
        torch.save(schedule.state_dict(), extra)
        kv.save(f"epoch-{epoch + 1}", extra.getvalue())
        if kv.rank == 0:
            print(f"epoch {epoch + 1}: last loss {loss.item():.9f}")
