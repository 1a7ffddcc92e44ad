"""Unusual training loops, on two workers against one process."""

import copy

import gradmill as gm
import pytest
import torch
from gradmill.torch import DistributedOptimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

UPDATES = pytest.mark.parametrize("update", ["server", "local"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.position, self.segment = (nn.Parameter(torch.randn(64)) for _ in range(2))
        self.single = nn.Parameter(torch.ones(1))

    def loss(self, step, rank, *, checkpoints=False):
        hidden = torch.randn(1, 64, generator=torch.Generator().manual_seed(2 * step + rank))
        hidden = hidden.requires_grad_().clone()
        for number, layer in enumerate(self.layers):
            # Each worker skips a different layer.
            if number != (step + rank) % 4:
                hidden = (
                    checkpoint(layer, hidden, use_reentrant=True) if checkpoints else layer(hidden)
                )
        # `position` and `segment` get views of one gradient, which also flows on to the layers.
        hidden = hidden + self.position.unsqueeze(0) + self.segment.unsqueeze(0)
        # The gradient of `single` has a stride of 2.
        return hidden.square().mean() * torch.stack([self.single, torch.ones(1)], 1).prod()


def plain(model, optimizer, loss):
    loss().backward()
    optimizer.step()


def by_hand(model, optimizer, loss):
    gradients = torch.autograd.grad(loss(), list(model.parameters()), allow_unused=True)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.clone()
    optimizer.step()


def frozen_at_step(model, optimizer, loss):
    model.requires_grad_(True)
    loss().backward()
    model.requires_grad_(False)
    optimizer.step()


def after_a_failed_backward(model, optimizer, loss):
    hook = model.layers[1].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (model.layers[1].weight.sum() + loss()).backward()
    hook.remove()
    model.zero_grad()
    plain(model, optimizer, loss)


@UPDATES
@pytest.mark.parametrize(
    ("take_step", "overlap", "checkpoints"),
    [
        (plain, True, False),
        (plain, True, True),
        (plain, False, True),
        (by_hand, True, False),
        (frozen_at_step, True, False),
        (frozen_at_step, False, False),
        (after_a_failed_backward, True, False),
        (after_a_failed_backward, False, False),
    ],
)
def test_a_loop_matches_one_process(new_job, update, take_step, overlap, checkpoints):
    def train(model, optimizer, ranks):
        for step in range(12):

            def loss(step=step):
                return sum(model.loss(step, rank, checkpoints=checkpoints) for rank in ranks) / len(
                    ranks
                )

            optimizer.zero_grad()
            take_step(model, optimizer, loss)
        return model.state_dict()

    def work(kv):
        model = copy.deepcopy(start)
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        return train(
            model,
            DistributedOptimizer(sgd, model.named_parameters(), kv, update, overlap=overlap),
            [kv.rank],
        )

    start = Model()
    first, second = new_job(2).run(work)
    expected = train(start, torch.optim.SGD(start.parameters(), lr=0.05, momentum=0.5), [0, 1])
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@UPDATES
def test_the_wrapped_optimizers_hooks_run(kv, update):
    model, seen = nn.Linear(1, 1), []
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    sgd.register_step_pre_hook(lambda *_: seen.append(model.bias.item()))
    sgd.register_step_post_hook(lambda *_: seen.append(model.bias.item()))
    optimizer = DistributedOptimizer(sgd, model.named_parameters(), kv, update)
    model.bias.sum().backward()
    optimizer.step()
    assert seen == pytest.approx([seen[0], seen[0] - 1])


def test_a_wrapper_that_is_not_kept_warns(kv):
    model = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="in place of the wrapped one"):
        DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters(), kv)


def test_buffers_that_are_replaced_or_grow_need_the_model(new_job):
    def train(kv, choose):
        model = nn.Linear(1, 1)
        model.register_buffer("seen", torch.zeros(1))
        sgd = torch.optim.SGD(model.parameters())
        optimizer = DistributedOptimizer(sgd, model.named_parameters(), kv, buffers=choose(model))
        model.seen = torch.full((5000,), kv.rank + 1.0)
        optimizer.step()
        return model.seen.unique().tolist()

    def work(kv):
        with pytest.raises(gm.InvalidError, match="buffers=model"):
            train(kv, nn.Module.buffers)
        return train(kv, lambda model: model)

    assert new_job(2).run(work) == [[1], [1]]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_rows_that_change_places_in_a_large_weight_are_noticed(kv, layout):
    model = nn.Linear(254, 254)
    if layout == "transposed":
        model.weight.data = model.weight.data.t()
    optimizer = DistributedOptimizer(
        torch.optim.SGD(model.parameters()), model.named_parameters(), kv
    )
    optimizer.step()
    model.weight.data[[3, 7]] = model.weight.data[[7, 3]]
    edited = model.weight.clone()
    optimizer.step()
    assert torch.equal(model.weight, edited) and torch.equal(kv.pull("weight"), edited)


@UPDATES
def test_a_layer_that_reentrant_checkpoints_share_and_the_script_s_own_hooks(kv, update):
    def train(model, optimizer):
        def halve(parameter):
            parameter.grad.data.mul_(0.5)

        model.layers[0].bias.register_post_accumulate_grad_hook(halve)
        for _ in range(3):
            optimizer.zero_grad()
            hidden = torch.ones(1, 64, requires_grad=True)
            for layer in [*model.layers, *model.layers]:
                hidden = checkpoint(layer, hidden, use_reentrant=True)
            (hidden * model.position * model.segment * model.single).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    model, expected = Model(), Model()
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    got = train(model, DistributedOptimizer(sgd, model.named_parameters(), kv, update))
    torch.testing.assert_close(got, train(expected, torch.optim.SGD(expected.parameters(), 0.1)))


@UPDATES
def test_a_hook_may_edit_a_gradient_that_backward_has_sent_already(new_job, update):
    def train(model, optimizer, ranks):
        def halve_the_last(_):
            model[1].weight.grad.mul_(0.5)

        model[0].weight.register_hook(halve_the_last)
        for step in range(4):
            optimizer.zero_grad()
            inputs = torch.randn(2, 3, 2, generator=torch.Generator().manual_seed(step))
            model(inputs[ranks]).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    def work(kv):
        sgd = torch.optim.SGD((model := copy.deepcopy(start)).parameters(), 0.1)
        return train(
            model, DistributedOptimizer(sgd, model.named_parameters(), kv, update), kv.rank
        )

    # The last layer is a chunk by itself.
    start = nn.Sequential(nn.Linear(2, 1100), nn.Linear(1100, 1000, bias=False))
    got = new_job(2).run(work)[1]
    torch.testing.assert_close(got, train(start, torch.optim.SGD(start.parameters(), 0.1), [0, 1]))


@UPDATES
def test_a_gan_whose_one_loss_passes_through_both_models(new_job, update):
    def train(models, optimizers, ranks):
        for batch in torch.randn(4, 2, 5, 3, generator=torch.Generator().manual_seed(0)):
            fake = models[0](batch[ranks])
            for optimizer, loss in [
                (optimizers[1], lambda fake=fake: models[1](fake.detach()).square().mean()),
                (optimizers[0], lambda fake=fake: (models[1](fake) - 1).square().mean()),
            ]:
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
        return models.state_dict()

    def work(kv):
        models = copy.deepcopy(start)
        adams = [
            (torch.optim.Adam(each.parameters(), 0.01), each.named_parameters()) for each in models
        ]
        return train(models, [DistributedOptimizer(*each, kv, update) for each in adams], kv.rank)

    start = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 1)])
    got = new_job(2).run(work)[1]
    expected = train(start, [torch.optim.Adam(each.parameters(), 0.01) for each in start], [0, 1])
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)
