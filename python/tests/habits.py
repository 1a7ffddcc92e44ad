"""A worker script that runs random training loops under DDP and gradmill, and compares them.

Each loop is drawn from the habits of real scripts, such as clipping, skipping a step or editing a
weight. test_training.py launches this script. The arguments are the first seed, and the seed after
the last.
"""

import contextlib
import copy
import random
import sys
import warnings
from pathlib import Path

import gradmill as gm
import torch
from gradmill.torch import DistributedOptimizer, _averaging, _outbox
from torch import nn, optim

STEPS = 8

# A large eps keeps a rounding error in a tiny gradient from growing into a whole step.
OPTIMIZERS = [
    lambda groups: optim.SGD(groups, 0.05),
    lambda groups: optim.SGD(groups, 0.05, 0.9, 0.1, weight_decay=0.1),
    lambda groups: optim.SGD(groups, 0.005, 0.9, nesterov=True, maximize=True),
    lambda groups: optim.Adam(groups, 0.01, eps=0.01, weight_decay=0.1),
    lambda groups: optim.AdamW(groups, 0.01, (0.8, 0.7), eps=0.01, amsgrad=True),
    lambda groups: optim.Adagrad(groups, 0.05, 0.1, initial_accumulator_value=0.1),
    lambda groups: optim.RMSprop(groups, 0.002, eps=0.01, momentum=0.5),
    lambda groups: optim.RMSprop(groups, 0.002, eps=0.01, centered=True),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)
        self.tied, self.branch, self.never = (nn.Linear(6, 6) for _ in range(3))
        self.tied.weight, self.head = self.first.weight, nn.Linear(6, 2)

    def forward(self, inputs, takes_branch):
        hidden = self.tied(self.norm(self.first(inputs)).tanh())
        return (self.head(self.branch(hidden) if takes_branch else hidden) - 1).square().mean()


class Script:
    """A random training loop, which records in `seen` every value that it looks at.

    The same seed makes the same choices on every worker.
    """

    def __init__(self, seed, rank, model, forward, optimizer, no_sync):
        self.random, self.rank = random.Random(seed), rank
        self.model, self.forward, self.optimizer, self.no_sync = model, forward, optimizer, no_sync
        self.data = torch.Generator().manual_seed(2 * seed + rank)
        self.scaler = torch.amp.GradScaler("cpu", 1024, enabled=self.chance(0.3), growth_interval=3)
        self.schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.7) if self.chance(0.5) else None
        self.seen, self.saved = [], None

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, probability, *habits):
        for habit in habits:
            if self.chance(probability):
                habit()

    def run(self):
        for _ in range(STEPS):
            self.maybe(
                0.1, self.freeze_or_thaw, self.edit_weights, self.save_or_load, self.edit_state
            )
            self.clear()
            for _ in range(self.random.choice([0, 0, 0, 1, 2])):
                with self.no_sync() if self.chance(0.5) else contextlib.nullcontext():
                    self.backward()
            self.backward()
            if self.scaler.is_enabled():
                self.scaler.unscale_(self.optimizer)
            self.maybe(0.25, self.clip_norm, self.look)
            self.maybe(
                0.1, self.clip_value, self.edit_gradients, self.edit_weights, self.change_rate
            )
            if self.chance(0.85):
                self.scaler.step(self.optimizer)
                if self.schedule:
                    self.schedule.step()
            self.scaler.update()
            self.maybe(0.15, self.look, self.keep)
        self.optimizer.zero_grad()
        self.forward(torch.randn(8, 6, generator=self.data), True).backward()
        self.optimizer.step()
        # DDP sends rank 0's batch norm statistics to the other workers only in a forward pass.
        with torch.no_grad():
            self.forward.eval()(torch.zeros(2, 6), False)
        state = self.optimizer.state_dict()
        return self.seen, self.model.state_dict(), state["state"], self.scaler.get_scale()

    def backward(self):
        takes_branch = [self.chance(0.4), self.chance(0.4)][self.rank]
        overflows = self.chance(0.1) and self.scaler.is_enabled() and self.rank == 1
        loss = self.forward(torch.randn(8, 6, generator=self.data), takes_branch)
        self.scaler.scale(loss * (1e38 if overflows else 1)).backward()

    def clear(self):
        if self.scaler.is_enabled() or self.chance(0.9):
            self.random.choice([self.optimizer, self.model]).zero_grad(self.chance(0.7))

    def clip_norm(self):
        options = self.random.choice([{}, {}, {"foreach": False}, {"norm_type": 1}])
        limit = self.random.choice([0.1, 100])
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), limit, **options)
        self.seen.append(norm.nan_to_num(-1, -1) / 10)

    def clip_value(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.05)

    def look(self):
        gradients = [each.grad for each in self.model.parameters()]
        self.seen.append([None if each is None else each.tolist() for each in gradients])

    def keep(self):
        self.seen.append(self.model.head.weight.grad)

    def edit_gradients(self):
        weight, bias = self.model.head.weight, self.model.head.bias
        self.random.choice(
            [
                lambda: weight.grad.data.add_(0.1),
                lambda: weight.grad[0].zero_(),
                lambda: weight.grad.numpy().fill(0.01),
                lambda: weight.grad.div_(3),
                lambda: setattr(weight.grad, "data", weight.grad.sign() / 10),
                lambda: setattr(weight, "grad", weight.grad * 2),
                lambda: setattr(bias, "grad", None),
            ]
        )()

    @torch.no_grad()
    def edit_weights(self):
        weight = self.model.head.weight
        self.random.choice(
            [
                lambda: weight.mul_(0.9),
                lambda: weight.data.clamp_(-0.3, 0.3),
                lambda: weight.data[1, 3].zero_(),
                lambda: setattr(weight, "data", weight.data.flip(0)),
            ]
        )()

    def change_rate(self):
        self.random.choice(self.optimizer.param_groups)["lr"] *= 0.5

    def freeze_or_thaw(self):
        self.model.norm.requires_grad_(not self.model.norm.weight.requires_grad)

    def save_or_load(self):
        owner = getattr(self.optimizer, "optimizer", self.optimizer)
        owner = self.random.choice([owner, self.optimizer])
        if self.saved is not None and self.chance(0.7):
            owner.load_state_dict(copy.deepcopy(self.saved))
        self.saved = copy.deepcopy(owner.state_dict())

    def edit_state(self):
        state, weight = self.optimizer.state, self.model.head.weight
        if isinstance(getattr(self.optimizer, "optimizer", self.optimizer), optim.Adagrad):
            state[weight]["sum"].add_(1)
        elif self.chance(0.5):
            self.random.choice([state.clear, lambda: state.pop(weight, None)])()
        else:
            for name, value in state.get(weight, {}).items():
                value.data.mul_(1 if name == "step" else 0.5)


def compare(kv, seed):
    def optimizer_of(model):
        others = [each for name, each in model.named_parameters() if "head" not in name]
        groups = [{"params": others}, {"params": model.head.parameters(), "weight_decay": 0.01}]
        return OPTIMIZERS[seed % len(OPTIMIZERS)](groups)

    torch.manual_seed(2 * seed + kv.rank)
    start = Model()
    model = copy.deepcopy(start)
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    expected = Script(seed, kv.rank, model, ddp, optimizer_of(model), ddp.no_sync).run()

    # For a third of the seeds, act as if the servers were on other hosts, which turns on previews.
    _averaging.Averaging._has_links = lambda _: seed % 3 == 0
    _averaging._PASSES_WITHOUT_PREVIEWS = 1
    # With tiny chunks, the head's gradients are sent during backward, as in a large model.
    _outbox._CHUNK_BYTES = 1
    for update in ["server", "local"]:
        model = copy.deepcopy(start)
        ours = DistributedOptimizer(
            optimizer_of(model), model.named_parameters(), kv, update, buffers=model
        )
        got = Script(seed, kv.rank, model, model, ours, ours.no_sync).run()
        assert_close(got, expected, f"seed {seed}, {update}")


def assert_close(got, expected, where):
    if isinstance(expected, dict):
        # Looking at a parameter's state leaves an empty entry.
        got, expected = ({k: v for k, v in each.items() if v != {}} for each in (got, expected))
        assert got.keys() == expected.keys(), f"{where}: {got} is not {expected}"
        for key in expected:
            assert_close(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_close(*pair, f"{where}[{index}]")
    elif expected is None or got is None:
        assert got is expected, where
    else:
        got, expected = torch.as_tensor(got).clone(), torch.as_tensor(expected)
        # An overflow leaves huge numbers, NaNs or infinities by chance, so all count as equal.
        got, expected = (each.where(each.abs() < 1e6, 1e6) for each in (got, expected))
        assert torch.allclose(got, expected, rtol=1e-6, atol=1e-5), f"{where}: {got} {expected}"


warnings.filterwarnings("error", "the workers' weights")
warnings.filterwarnings("ignore", ".*lr_scheduler")
with gm.create("dist_sync") as kv:
    torch.distributed.init_process_group(
        "gloo", Path("rendezvous").absolute().as_uri(), rank=kv.rank, world_size=kv.num_workers
    )
    for seed in range(*map(int, sys.argv[1:])):
        compare(kv, seed)
    print("all scripts match DDP")
    torch.distributed.destroy_process_group()
