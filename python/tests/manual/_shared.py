"""What the setups of several pages need."""

import os

import torch
from torch import nn


def export(job, **more):
    """Puts a job's variables into the environment. The test restores the environment afterwards."""
    os.environ.update({name: str(value) for name, value in (job.settings | more).items()})


class Regression:
    """A small model with buffers, and data that it can fit."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.inputs = torch.randn(512, 2)
        self.labels = self.inputs.sum(1, keepdim=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def loss(self, _step=None):
        return nn.functional.mse_loss(self.model(self.inputs), self.labels)
