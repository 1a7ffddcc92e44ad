"""DistributedOptimizer against one PyTorch process."""

import copy
import gc
import io
import re
from collections import defaultdict
from functools import partial

import gradmill as gm
import pytest
import torch
from gradmill.torch import DistributedOptimizer, _lazy
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:a DistributedOptimizer was dropped")

UPDATES = pytest.mark.parametrize("update", ["server", "local"])
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def batches(steps):
    """Returns the inputs of two workers for each step."""
    return torch.randn(steps, 2, 4, 8, generator=torch.Generator().manual_seed(1))


def loss(model, inputs):
    return (model(inputs) - 1).square().mean()


def wrap(model, kv, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    return DistributedOptimizer(optimizer, model.named_parameters(), kv, **options)


def assert_same(model, expected, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def two_groups(model):
    groups = [
        {"params": model[0].parameters()},
        {"params": model[2].parameters(), "lr": 0.002, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "adamw": two_groups,
    "adam": lambda model: torch.optim.Adam(
        model.parameters(), lr=torch.tensor(0.01), weight_decay=0.1
    ),
    "decoupled": lambda model: torch.optim.Adam(
        model.parameters(), weight_decay=1, decoupled_weight_decay=True
    ),
    "amsgrad": lambda model: torch.optim.Adam(model.parameters(), amsgrad=True, maximize=True),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr_decay=0.1),
    "rmsprop": lambda model: torch.optim.RMSprop(
        model.parameters(), lr=0.001, momentum=0.5, centered=True
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("name", "update"), [*((name, "server") for name in OPTIMIZERS), ("adamw", "local")]
)
def test_two_workers_match_one_process_on_the_joined_batches(new_job, name, update, device):
    def train(model, optimizer, inputs):
        # OneCycleLR also changes the momentum, which Adagrad does not have.
        has_momentum = name != "adagrad"
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            [0.02, 0.005][: len(optimizer.param_groups)],
            total_steps=21,
            cycle_momentum=has_momentum,
        )
        for batch in inputs.to(device):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            schedule.step()

    def work(kv):
        model = models[kv.rank]
        train(
            model, wrap(model, kv, OPTIMIZERS[name](model), update=update), batches(20)[:, kv.rank]
        )

    models, expected = [mlp(0).to(device), mlp(1).to(device)], mlp(0).to(device)
    new_job(2, 2).run(work)
    train(expected, OPTIMIZERS[name](expected), batches(20))
    assert_same(models[0], expected)
    assert_same(models[1], models[0], tolerance=0)


class Branches(nn.Module):
    """A model whose parameters are tied, frozen, unused, or used by one worker on some steps."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.tied, self.frozen, self.never, self.sometimes = (
            nn.Linear(8, 8) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("mask", torch.rand(8) < 0.7)

    def loss(self, inputs, rank, step):
        hidden = self.frozen(self.tied(self.first(inputs * self.mask).tanh()))
        return loss(self.sometimes if rank == 1 and step % 3 == 1 else nn.Identity(), hidden)


@UPDATES
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("overlap", [True, False])
def test_frozen_unused_tied_and_thawed_parameters(new_job, update, set_to_none, overlap):
    def train(model, optimizer, ranks):
        for step, batch in enumerate(batches(9)):
            model.frozen.requires_grad_(step >= 5)
            optimizer.zero_grad(set_to_none)
            (sum(model.loss(batch[rank], rank, step) for rank in ranks) / len(ranks)).backward()
            if isinstance(optimizer, DistributedOptimizer):
                optimizer.step()
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()

    def work(kv):
        model = models[kv.rank]
        options = {
            "update": update,
            "overlap": overlap,
            "buffers": model.named_buffers(),
            "clip_norm": 0.5,
        }
        optimizer = wrap(model, kv, torch.optim.AdamW(model.parameters(), lr=0.01), **options)
        assert "frozen.weight" not in kv and "tied.weight" not in kv
        train(model, optimizer, [kv.rank])
        assert model.never.weight.grad is None

    models, expected = [Branches(0), Branches(1)], Branches(0)
    new_job(2, 2).run(work)
    train(expected, torch.optim.AdamW(expected.parameters(), lr=0.01), [0, 1])
    assert_same(models[0], expected)
    assert_same(models[1], models[0], tolerance=0)


def test_an_asynchronous_store_applies_each_workers_whole_gradient(new_job):
    def work(kv):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = wrap(model, kv, torch.optim.SGD(model.parameters(), lr=1))
        for _ in range(3 + kv.rank):
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        kv.barrier()
        with pytest.raises(gm.InvalidError, match="dist_sync"):
            wrap(model, kv, update="local")
        return kv.pull("weight").item()

    assert new_job(2).run(work, "dist_async") == [-7, -7]


@UPDATES
def test_two_optimizers_and_other_keys_share_a_store(kv, update):
    kv.set_optimizer(gm.SGD(lr=2))
    kv.init("mine", torch.zeros(1))
    models, expected = [mlp(0), mlp(1)], [mlp(0), mlp(1)]
    optimizers = [wrap(model, kv, update=update) for model in models]
    optimizers += [torch.optim.SGD(model.parameters(), lr=0.1) for model in expected]
    sum(loss(model, batches(1)) for model in models + expected).backward()
    for optimizer in optimizers:
        optimizer.step()
    for model, reference in zip(models, expected, strict=True):
        assert_same(model, reference)
    assert ("2/0.weight" in kv) == (update == "server") and kv.pushpull("mine", torch.ones(1)) == -2


def test_the_weights_change_in_step_and_16_bit_ones_have_a_master_copy(kv):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    optimizer = wrap(model, kv, torch.optim.SGD(model.parameters(), lr=2**-12))

    def closure():
        optimizer.zero_grad()
        before = model.weight.item()
        model.weight.sum().backward()
        kv.flush()
        assert model.weight.item() == before
        return before

    assert [optimizer.step(closure) for _ in range(64)][-1] == model.weight.item() == 1 - 2**-6


def test_a_group_can_be_added_and_a_dropped_optimizer_lets_go(kv):
    model, expected = mlp(0), mlp(0)
    optimizer = wrap(model, kv, torch.optim.SGD(model[0].parameters(), lr=0.1))
    optimizer.add_param_group({"params": model[2].parameters()})
    for each, its_optimizer in [
        (model, optimizer),
        (expected, torch.optim.SGD(expected.parameters(), lr=0.1)),
    ]:
        loss(each, batches(1)).backward()
        its_optimizer.step()
    del optimizer
    gc.collect()
    loss(model, batches(1)).backward()
    torch.testing.assert_close(kv.pull("2.bias"), expected[2].bias.detach())


def test_local_state_is_saved_and_loaded_and_any_optimizer_steps(kv):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3)

    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            value = loss(model, batches(1))
            value.backward()
            return value

        optimizer.step(closure)

    model, expected = mlp(0), mlp(0)
    first, reference = wrap(model, kv, lbfgs(model), update="local"), lbfgs(expected)
    step(model, first)
    second = wrap(model, kv, lbfgs(model), update="local")
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.param_groups is second.optimizer.param_groups
    step(model, second)
    for _ in range(2):
        step(expected, reference)
    assert_same(model, expected)
    with pytest.raises(gm.InvalidError, match="taken over"):
        first.step()


@UPDATES
@pytest.mark.parametrize("who", ["all", "rank 0, with a broadcast"])
def test_weights_that_are_loaded_after_wrapping_are_trained(new_job, update, who):
    def work(kv):
        model = models[kv.rank]
        optimizer = wrap(model, kv, update=update)
        if who == "all" or kv.rank == 0:
            model.load_state_dict(loaded.state_dict())
        if who != "all":
            optimizer.broadcast_parameters()
        loss(model, batches(1)).backward()
        optimizer.step()

    models, loaded = [mlp(0), mlp(1)], mlp(2)
    new_job(2).run(work)
    loss(loaded, batches(1)).backward()
    torch.optim.SGD(loaded.parameters(), lr=0.1).step()
    assert_same(models[1], loaded)


def test_an_asynchronous_store_takes_edited_gradients_but_no_edited_weights(new_job):
    def work(kv):
        model = nn.Linear(1, 1, bias=False)
        optimizer = wrap(model, kv, torch.optim.SGD(model.parameters(), lr=1))
        nn.init.zeros_(model.weight)
        with pytest.raises(gm.InvalidError, match=r"weight was changed.*broadcast_parameters"):
            optimizer.step()
        optimizer.broadcast_parameters()
        (model.weight.sum() * (4 + 4 * kv.rank)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1 + kv.rank) == 4 + 4 * kv.rank
        optimizer.step()
        kv.close()
        return model.weight.item()

    assert new_job(2).run(work, "dist_async") == pytest.approx([-3, -3], abs=1e-5)


def test_a_gradient_that_is_not_finite_raises_and_training_can_go_on(kv):
    model = mlp(0)
    optimizer = wrap(model, kv, clip_norm=1)
    (loss(model, batches(1)) + model[2].bias.sum() * torch.inf).backward()
    with pytest.raises(gm.NotFiniteError, match=r'worker 0.*"2\.bias"'):
        optimizer.step()
    assert_same(model, mlp(0), tolerance=0)
    optimizer.zero_grad()
    loss(model, batches(1)).backward()
    optimizer.step()
    assert not torch.equal(model[2].bias, mlp(0)[2].bias)


def test_an_ordinary_step_fetches_no_gradient_even_with_a_scaler_and_clipping(kv, monkeypatch):
    def train(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for batch in batches(3):
            optimizer.zero_grad()
            scaler.scale(loss(model, batch)).backward()
            scaler.unscale_(optimizer)
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            scaler.step(optimizer)
            scaler.update()

    model, expected = mlp(0), mlp(0)
    with monkeypatch.context() as patch:
        patch.delattr(_lazy.Source, "read")
        train(model, wrap(model, kv))
    train(expected, torch.optim.SGD(expected.parameters(), lr=0.1))
    assert_same(model, expected)


@UPDATES
def test_one_worker_s_look_at_gradients_and_state_changes_no_bit(new_job, update):
    def work(kv, looks):
        model = copy.deepcopy(start)
        optimizer = wrap(
            model, kv, torch.optim.Adagrad(model.parameters(), 0.1, 0, 0, 0.1), update=update
        )
        for batch in batches(4).bfloat16():
            optimizer.zero_grad()
            loss(model, batch[kv.rank]).backward()
            if looks and kv.rank == 0:
                gradient = model[0].weight.grad
                before = copy.deepcopy(gradient), repr(gradient), gradient.data.tolist()
                torch.save([gradient, optimizer.state_dict()], io.BytesIO())
            optimizer.step()
            if looks and kv.rank == 0:
                assert torch.equal(model[0].weight.grad, before[0])
        return model

    start = mlp(0).bfloat16()
    calm, watched = (new_job(2).run(partial(work, looks=looks)) for looks in (False, True))
    assert_same(watched[1], calm[1], tolerance=0)


@UPDATES
def test_gradients_in_a_flat_buffer_of_the_script_s_are_averaged_there(new_job, update):
    def train(model, optimizer, ranks):
        flat = torch.zeros(sum(each.numel() for each in model.parameters()))
        views = flat.split([each.numel() for each in model.parameters()])
        for parameter, view in zip(model.parameters(), views, strict=True):
            parameter.grad = view.view_as(parameter)
        for batch in batches(3):
            flat.zero_()
            loss(model, batch[ranks]).backward()
            flat.div_(flat.norm())
            optimizer.step()
        return model

    def work(kv):
        return train(model := models[kv.rank], wrap(model, kv, update=update), kv.rank)

    models, expected = [mlp(0), mlp(1)], mlp(0)
    train(expected, torch.optim.SGD(expected.parameters(), lr=0.1), [0, 1])
    assert_same(new_job(2).run(work)[1], expected)


@UPDATES
@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_a_model_may_be_cast_after_wrapping(new_job, tmp_path, update, keeps_gradients):
    def train(model, optimizer):
        types = [torch.float32, torch.float64, torch.float32]
        for batch, dtype in zip(batches(3), types, strict=True):
            if not keeps_gradients:
                optimizer.zero_grad()
            model.to(dtype)
            loss(model, batch.to(dtype)).backward()
            optimizer.step()
            seen.append(copy.deepcopy(model.state_dict()))

    def work(kv):
        train(model, wrap(model, kv, update=update))
        kv.save("a")
        kv.load("a")

    model, expected, seen = mlp(0), mlp(0), []
    new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(work)
    train(expected, torch.optim.SGD(expected.parameters(), lr=0.1))
    torch.testing.assert_close(seen[:3], seen[3:], rtol=0, atol=1e-6)
    assert_same(model, expected)


@UPDATES
def test_complex_parameters_and_their_state(new_job, update):
    def train(model, optimizer, ranks):
        for step, batch in enumerate(batches(4).cfloat()):
            optimizer.zero_grad()
            (model(batch[ranks]).conj() - 1j).abs().square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if step == 2:
                model.bias.grad.mul_(1j)
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    def work(kv):
        model = copy.deepcopy(start)
        adam = torch.optim.Adam(model.parameters(), 0.1)
        return train(model, wrap(model, kv, adam, update=update), kv.rank)

    start = nn.Linear(8, 2, dtype=torch.cfloat)
    got = new_job(2).run(work)[1]
    expected = train(start, torch.optim.Adam(start.parameters(), 0.1), [0, 1])
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)


def test_state_from_before_the_wrapping_is_used_and_the_servers_can_be_reset(kv):
    def train(model, optimizer, steps):
        for batch in batches(steps):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

    pairs = [(model, torch.optim.Adam(model.parameters(), 0.1)) for model in (mlp(0), mlp(0))]
    for is_ours, (model, optimizer) in zip([True, False], pairs, strict=True):
        train(model, optimizer, 2)
        optimizer = wrap(model, kv, optimizer, update="server") if is_ours else optimizer
        optimizer.state[model[0].bias]["note"] = "mine"
        train(model, optimizer, 2)
        assert optimizer.state[model[0].bias]["note"] == "mine"
        assert optimizer.state[model[0].bias]["step"] == 4
        optimizer.state = defaultdict(dict)
        train(model, optimizer, 2)
    assert_same(pairs[0][0], pairs[1][0])


def test_auto_takes_the_servers_where_they_have_the_rule_and_says_so(new_job):
    script = """
        import torch, gradmill.torch
        kv = gm.create("local")
        for rule in torch.optim.AdamW, torch.optim.Muon:
            model = torch.nn.Linear(2, 2, bias=False)
            inner = rule(model.parameters())
            optimizer = gradmill.torch.DistributedOptimizer(inner, model.named_parameters(), kv)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            print("update is", optimizer.update)
    """
    log = new_job(1).script(script).ends_with(0)
    assert re.findall(r"update is (\w+)", log) == ["server", "local"]
    assert "AdamW runs on the servers" in log and "Muon runs on each worker" in log


def test_a_compiled_model_has_the_keys_of_the_plain_one(kv):
    model = torch.compile(mlp(0), backend="eager")
    optimizer = wrap(model, kv, buffers=model)
    loss(model, batches(1)).backward()
    optimizer.step()
    assert kv.keys() == ["0.bias", "0.weight", "2.bias", "2.weight"]


def test_a_graph_from_before_a_step_is_refused_as_in_pytorch(kv):
    optimizer = wrap(model := mlp(0), kv)
    (value := loss(model, batches(1))).backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_without_overlap_gradients_can_be_edited_and_steps_skipped(kv):
    def train(model, optimizer):
        for step, batch in enumerate(batches(4)):
            optimizer.zero_grad()
            loss(model, batch).backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            if step != 1:
                optimizer.step()

    model, expected = mlp(0), mlp(0)
    train(model, wrap(model, kv, overlap=False))
    train(expected, torch.optim.SGD(expected.parameters(), lr=0.1))
    assert_same(model, expected)


def test_a_scaler_without_overlap_and_a_copy_are_refused(kv):
    optimizer, scaler = wrap(model := mlp(0), kv, overlap=False), torch.amp.GradScaler("cpu")
    scaler.scale(loss(model, batches(1))).backward()
    with pytest.raises(gm.InvalidError, match=r"GradScaler.*overlap=False"):
        scaler.step(optimizer)
    with pytest.raises(gm.InvalidError, match="cannot be copied"):
        copy.deepcopy(optimizer)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda model: torch.optim.Adamax(model.parameters()), 'not Adamax; use update="local"'),
        (lambda model: type("Own", (torch.optim.SGD,), {})(model.parameters()), "not Own"),
        (lambda model: torch.optim.Adam(model.parameters(), differentiable=True), "differentiable"),
        (lambda model: torch.optim.SGD(mlp(1).parameters()), "named_parameters lacks"),
        (lambda model: gm.SGD(), "torch.optim"),
    ],
)
def test_an_optimizer_that_the_servers_cannot_run_is_refused(kv, make, cause):
    model = mlp(0)
    with pytest.raises(gm.InvalidError, match=cause):
        wrap(model, kv, make(model), update="server")


def test_what_cannot_mean_the_same_as_in_pytorch_is_refused_by_name(kv):
    model = nn.Linear(2, 1, bias=False)
    adam = torch.optim.Adam(model.parameters())
    optimizer = DistributedOptimizer(adam, model.named_parameters(), kv)
    for _ in range(2):
        kept = optimizer.state[model.weight]
        model(torch.ones(2)).backward()
        optimizer.step()

    assert model.weight.grad.apply_(lambda value: value + 1).tolist() == [[3, 3]]
    (other := torch.zeros(1, 2)).data = model.weight.grad
    with pytest.raises(RuntimeError, match=r"pass \.grad\.detach"):
        other.sum()

    kept["exp_avg"].zero_()
    with pytest.raises(gm.InvalidError, match="weight was edited in a tensor from before"):
        optimizer.step()
    optimizer.step()

    optimizer.zero_grad()
    model.weight.data = torch.zeros(1, 3)
    with pytest.raises(gm.InvalidError, match=r"weight had the shape \[1, 2\]"):
        optimizer.step()
