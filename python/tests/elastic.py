"""A worker script with the features of a real training run, for jobs whose nodes come and go.

test_parts.py launches it, with the name of a `torch.optim` class as its argument. The variable
`DIE` lists the points at which a worker kills itself, and each point kills once in a job. While a
file `hold-N` exists, the job waits in step N.
"""

import hashlib
import os
import pathlib
import sys
import time

import gradmill as gm
import gradmill.torch as gt
import torch
from torch import nn

EXAMPLES, EPOCHS, PARTS = 203, 4, 6


class Examples(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(EXAMPLES, 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        inputs = self.inputs[index] + 0.01 * torch.randn(8)
        return index, inputs, self.inputs[index].sum().tanh()


class Model(nn.Module):
    def __init__(self, kv):
        super().__init__()
        self.table = gt.Embedding(kv, "table", 8, optimizer=gm.AdaGrad(lr=0.1))
        # The middle layer spans two buckets. It is narrow, as Muon is slow on a large square.
        self.layers = nn.Sequential(
            nn.Linear(8, 24, bias=False),
            nn.BatchNorm1d(24, affine=False),
            nn.Dropout(0.2),
            nn.Linear(24, 12_000, bias=False),
            nn.ReLU(),
            nn.Linear(12_000, 1, bias=False),
        )

    def forward(self, ids, inputs):
        return self.layers(inputs + self.table(ids % 50))[:, 0]


def reach(point):
    """Kills this worker if `DIE` lists `point`, and no worker has died there yet."""
    if point in os.environ.get("DIE", "").split():
        try:
            pathlib.Path(point).touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), 9)


def await_release(number):
    """Waits while the test holds this step, and creates `held-N` to tell the test so."""
    while pathlib.Path(f"hold-{number}").exists():
        pathlib.Path(f"held-{number}").touch()
        time.sleep(0.01)


def main(rule):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    kv = gm.create("dist_sync")
    model, examples = Model(kv), Examples()
    inner = getattr(torch.optim, rule)(model.layers.parameters(), lr=0.01)
    optimizer = gt.DistributedOptimizer(inner, model.named_parameters(), kv, buffers=model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    average = torch.optim.swa_utils.AveragedModel(model.layers, use_buffers=True)
    loader = gt.Loader(examples, 5, PARTS, num_workers=int(os.environ.get("LOADERS", 0)))
    print("ready", flush=True)
    total = EPOCHS * loader.steps_per_epoch
    for step in optimizer.steps(total, parts=PARTS, state=[schedule, average]):
        await_release(step.number)
        optimizer.zero_grad()
        for ids, inputs, labels in loader.batches(step):
            loss = (model(ids, inputs) - labels).square().mean()
            loss.backward()
            step.add(loss=loss, **{str(int(each)): 1 for each in ids})
            reach(f"part{step.number}")
        reach(f"parts{step.number}")
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        average.update_parameters(model.layers)
        reach(f"step{step.number}")
        used = [int(name) for name, uses in step.totals.items() if name != "loss" and uses == 1]
        print(f"step {step.number} of {kv.num_workers}: {step.totals['loss']} {used}", flush=True)
        if (step.number + 1) % loader.steps_per_epoch == 0:
            with torch.no_grad():
                outputs = model.eval()(torch.arange(EXAMPLES), examples.inputs)
            print(f"evaluation {step.number}: {outputs.sum().item()}", flush=True)
            model.train()
            kv.save(f"step-{step.number}")
    tensors = [*model.layers.state_dict().values(), *average.state_dict().values()]
    values = [each.numpy() for each in tensors] + [kv.pull_rows("table", list(range(50)))]
    print("hash", hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest())
    kv.close()


if __name__ == "__main__":
    main(sys.argv[1])
