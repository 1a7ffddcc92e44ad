"""`Embedding` and `EmbeddingBag`, against PyTorch's own on the joined batches."""

import contextlib
import copy

import gradmill as gm
import pytest
import torch
from gradmill.torch import (
    DistributedOptimizer,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    accumulate,
    prefetch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

ALL = torch.arange(30)


def random(seed):
    return torch.Generator().manual_seed(seed)


def descending(kv, name="t", **options):
    """Returns a layer of one value per row, under SGD with a rate that halves in every step."""
    rule = gm.SGD(lr=lambda round: 0.5**round)
    return Embedding(kv, name, 1, optimizer=rule, init="zeros", **options)


def read(kv, *ids, name="t"):
    return kv.pull_rows(name, ids).ravel().tolist()


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted", "lines"])
def test_a_bag_follows_pytorch_under_adagrad(new_job, kind, padding):
    options = {"mode": "sum" if kind in ("sum", "weighted") else "mean", "padding_idx": padding}

    def loss(bag, step, rank):
        ids = torch.randint(30, (12,), generator=random(2 * step + rank))
        weights = torch.rand(12, generator=random(step)) if kind == "weighted" else None
        inputs = [ids.view(4, 3)] if kind == "lines" else [ids, torch.tensor([0, 5, 5, 6]), weights]
        return (bag(*inputs) - 1).square().mean()

    def work(kv):
        bag = EmbeddingBag(kv, "t", 4, optimizer=gm.AdaGrad(lr=0.1), **options)
        history = [kv.pull_rows("t", ALL)]
        for step in range(20):
            loss(bag, step, kv.rank).backward()
            history.append(kv.pull_rows("t", ALL))
        return history

    first, *history = new_job(2, 2).run(work)[0]
    theirs = nn.EmbeddingBag.from_pretrained(first, freeze=False, sparse=True, **options)
    optimizer = torch.optim.Adagrad(theirs.parameters(), lr=0.1)
    for step, rows in enumerate(history):
        optimizer.zero_grad()
        ((loss(theirs, step, 0) + loss(theirs, step, 1)) / 2).backward()
        optimizer.step()
        torch.testing.assert_close(rows, theirs.weight.detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("update", ["server", "local"])
def test_beside_a_distributed_optimizer_with_accumulation_and_an_idle_table(new_job, update):
    def loss(layers, step, rank, part):
        first, second, head = layers
        ids = torch.randint(30, (2, 5), generator=random(4 * step + 2 * rank + part))
        # Worker 1 looks nothing up in step 2, and nobody uses the second table in odd steps.
        rows = torch.ones(5, 4) if (step, rank) == (2, 1) else first(ids[0]) * first(ids[1])
        rows = rows + second(ids[0]) if (step % 2, rank) == (0, 0) else rows
        return head(rows).square().mean()

    def dense():
        head = nn.Linear(4, 1, bias=False)
        nn.init.ones_(head.weight)
        return head

    def work(kv):
        rule = gm.AdaGrad(lr=0.1, lr_decay=0.5)
        layers = [*(Embedding(kv, name, 4, optimizer=rule) for name in "ab"), dense()]
        start = kv.pull_rows(["a", "b"], [ALL, ALL])
        sgd = torch.optim.SGD(layers[2].parameters(), lr=0.01)
        optimizer = DistributedOptimizer(sgd, layers[2].named_parameters(), kv, update)
        for step in range(6):
            with optimizer.no_sync():
                loss(layers, 99, kv.rank, 0).backward()
                optimizer.zero_grad()
                loss(layers, step, kv.rank, 0).backward()
            loss(layers, step, kv.rank, 1).backward()
            optimizer.step()
        return start, [*kv.pull_rows(["a", "b"], [ALL, ALL]), layers[2].weight]

    start, got = new_job(2, 2).run(work)[0]
    layers = [*(nn.Embedding.from_pretrained(rows, False, sparse=True) for rows in start), dense()]
    weights = [layer.weight for layer in layers]
    optimizers = [torch.optim.Adagrad(weights[:2], 0.1, 0.5), torch.optim.SGD(weights[2:], 0.01)]
    for step in range(6):
        sum(loss(layers, step, rank, part) / 2 for rank in (0, 1) for part in (0, 1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(got, weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_push_for_each_step_however_many_lookups(kv, reentrant):
    layer, one = descending(kv), torch.ones(1, requires_grad=True)

    def look_up(factor):
        return layer(torch.tensor([1, 1])).add_(1).sum() * factor

    for is_last in [False, True]:
        inner = (
            look_up(one) if reentrant is None else checkpoint(look_up, one, use_reentrant=reentrant)
        )
        with contextlib.nullcontext() if is_last else accumulate(kv):
            (inner + layer(torch.tensor(2)) + layer(torch.tensor(1))).backward()
    assert read(kv, 1, 2) == [-6, -2]
    layer(torch.tensor(2)).backward()
    assert read(kv, 1, 2) == [-6, -2.5]


def test_evaluation_pushes_nothing(kv):
    layer, ids, one = descending(kv), torch.tensor([1]), torch.ones(1, requires_grad=True)
    with torch.no_grad():
        layer(ids)
    with torch.inference_mode():
        layer(ids)
    torch.autograd.grad(layer(ids) * one, one)
    (layer.eval()(ids) * one).backward()
    layer.train()(ids).backward()
    assert read(kv, 1) == [-1]


def test_padding_is_zeros_and_any_id_will_do(kv):
    layer = Embedding(kv, "t", 2, optimizer=gm.SGD(lr=1), padding_idx=-1, dtype=torch.float64)
    ids, before = torch.tensor([[2**63 - 1, -1]]), kv.pull_rows("t", 2**63 - 1).tolist()
    rows = layer(ids)
    assert rows.tolist() == [[before, [0, 0]]]
    ids.zero_()
    rows.sum().backward()
    huge = torch.tensor([2**63 - 1, 2**64 - 1], dtype=torch.uint64)
    assert layer(huge)[0].tolist() == [value - 1 for value in before]
    assert layer(torch.zeros(0, 3, dtype=torch.long)).shape == (0, 3, 2)


def test_prefetched_rows_are_used_once_and_are_at_most_one_step_old(kv):
    first, second, ids = descending(kv), descending(kv, "u"), torch.tensor([1])
    prefetch({first: ids, second: ids})
    first(torch.tensor([1, 1])).sum().backward()
    assert [first(ids.clone()).item(), first(ids).item()] == [0, -2]
    second(torch.tensor([1, 1])).sum().backward()
    assert second(ids).item() == -1


def wrap(kv, model, **options):
    sgd = torch.optim.SGD(model.parameters(), lr=0)
    return DistributedOptimizer(sgd, model.named_parameters(), kv, **options)


def test_a_gradient_that_shares_memory_with_a_parameters_is_kept(kv):
    layer, position = descending(kv), torch.zeros(1, 1, requires_grad=True)
    with accumulate(kv):
        ((layer(torch.tensor([[1]])) + position[None]) * 2).sum().backward()
    position.grad.zero_()
    layer(torch.tensor(2)).backward()
    assert read(kv, 1) == [-2]


def test_each_optimizer_steps_and_clears_the_layers_of_its_own_model(kv):
    models = [nn.Sequential(descending(kv, name)) for name in "ab"]
    optimizers = [wrap(kv, model, overlap=False) for model in models]
    models[0](torch.tensor(2)).backward()
    models[0].zero_grad()
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.zero_grad()
        model(torch.tensor(1)).backward()
    optimizers[1].step()
    assert [read(kv, 1, 2, name=name) for name in "ab"] == [[0, 0], [-1, 0]]
    optimizers[0].step()
    assert read(kv, 1, 2, name="a") == [-1, 0]

    assert not models[0].requires_grad_(False).train()(torch.tensor(1)).requires_grad


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_nan_is_one_error_however_many_tables_it_reaches(kv, has_optimizer):
    model = nn.ModuleList([descending(kv, "a"), descending(kv, "b"), nn.Linear(1, 1)])
    optimizer, errors = wrap(kv, model) if has_optimizer else None, 0
    for factor in [torch.nan, 1, 1, 1]:
        try:
            model.zero_grad()
            (model[2](model[0](ALL) + model[1](ALL)) * factor).sum().backward()
            if optimizer:
                optimizer.step()
        except gm.NotFiniteError:
            errors += 1
    assert errors == 1


def test_a_reader_serves_a_table_that_is_being_trained(new_job):
    job = new_job(1)

    def work(kv):
        descending(kv)(torch.tensor([7])).backward()
        kv.flush()
        with gm.connect(settings=job.settings) as reader:
            with pytest.raises(gm.InvalidError, match="no table of 2"):
                Embedding(reader, "t", 2)
            return EmbeddingBag(reader, "t", 1, mode="sum")(torch.tensor([[7, 7, 8]])).tolist()

    assert job.run(work) == [[[-2]]]


def test_mistakes_are_named(kv):
    layer, head = descending(kv), nn.Linear(1, 1)
    sgd = torch.optim.SGD(head.parameters(), lr=1)
    optimizer = DistributedOptimizer(sgd, head.named_parameters(), kv, "local")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(head(layer(ALL)).sum()).backward()
    for call, cause in [
        (lambda: scaler.step(optimizer), "GradScaler"),
        (lambda: Embedding(kv, "bare", 1)(ALL), "no optimizer"),
        (lambda: Embedding(kv, "none", 1, optimizer=None), "leave the argument out"),
        (lambda: descending(kv), "another optimizer"),
        (lambda: Embedding(kv, "t", 2), "no table of 2"),
        (lambda: copy.deepcopy(layer), "layer of table 't' cannot be copied"),
        (lambda: nn.utils.clip_grad_value_(layer.parameters(), 1), "clip_value="),
        (lambda: nn.utils.clip_grad_norm_(layer.parameters(), 1, 1), "by its 2-norm"),
        (lambda: next(layer.parameters()).grad.nan_to_num_(), "can only be cleared"),
        (lambda: Embedding.from_pretrained(kv, "p", torch.ones(99, 1), max_rows=99), "kept only"),
        (lambda: EmbeddingBagCollection({"a": layer})({"b": ALL}), "no feature 'b'"),
        (lambda: layer(torch.ones(1)), "ids must be"),
        (lambda: layer([1]), "tensor of integers"),
        (lambda: EmbeddingBag(kv, "bag", 1, mode="async"), "consistency="),
        (lambda: prefetch({head: ALL}), "embedding layer"),
        (lambda: Embedding(None, "t", 1), "gradmill.create"),
    ]:
        with pytest.raises(gm.InvalidError, match=cause):
            call()
    assert read(kv, 1) == [0]


class Clicks(nn.Module):
    """Three features on two tables. `make` builds the layers from each feature's table and mode."""

    def __init__(self, make):
        super().__init__()
        self.bags = make(
            {"user": ("users", None), "item": ("items", "max"), "seen": ("items", "mean")}
        )
        self.head = nn.Linear(12, 1)
        nn.init.constant_(self.head.weight, 0.5)
        nn.init.zeros_(self.head.bias)

    def forward(self, seed):
        ids = torch.randint(30, (3, 4, 3), generator=random(seed))
        inputs = {
            "user": (ids[0, :, 0],),
            "item": (ids[1],),
            "seen": (ids[2].flatten(), torch.tensor([0, 1, 1, 7])),
        }
        if isinstance(self.bags, EmbeddingBagCollection):
            rows = self.bags(inputs).values()
        else:
            rows = [self.bags[name](*arguments) for name, arguments in inputs.items()]
        return self.head(torch.cat(list(rows), 1)).square().mean()


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("habit", ["clip_norm", "clip_grad_norm_", "scaler", "accumulate"])
def test_a_collection_under_a_wrapper_trains_as_pytorch_s_layers_do(new_job, update, habit):
    start = {
        name: torch.randn(30, 4, generator=random(len(name + name[0] * 9)))
        for name in ["users", "items"]
    }

    def train(model, optimizer, ranks, clips):
        scaler = torch.amp.GradScaler("cpu", enabled=habit == "scaler")
        schedule, norms = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step), []
        for step in range(5):
            optimizer.zero_grad(set_to_none=step != 3)
            for part in range(1 + (habit == "accumulate")):
                for rank in ranks:
                    overflow = 1e38 if (habit, step, rank) == ("scaler", 2, 1) else 1
                    loss = model.eval()(100 * step + 10 * part + rank) * overflow / len(ranks)
                    scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clips:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2).nan_to_num(0, 0))
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        return norms

    def work(kv):
        def make(features):
            layers, rule = {}, {"optimizer": gm.SGD(lr=0.1), "follow_scheduler": True}
            for feature, (name, mode) in features.items():
                kind, options = (EmbeddingBag, {"mode": mode}) if mode else (Embedding, {})
                layers[feature] = kind.from_pretrained(
                    kv, name, start[name], False, **rule, **options
                )
            return EmbeddingBagCollection(layers)

        model, limit = Clicks(make), 2 if habit == "clip_norm" else None
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(sgd, model.named_parameters(), kv, update, clip_norm=limit)
        norms = train(model, optimizer, [kv.rank], clips=not limit)
        return [*kv.pull_rows(list(start), [ALL, ALL]), model.head.weight], norms

    def plain(features):
        weights, layers = {name: nn.Parameter(rows.clone()) for name, rows in start.items()}, {}
        for feature, (name, mode) in features.items():
            layers[feature] = nn.EmbeddingBag(30, 4, mode=mode) if mode else nn.Embedding(30, 4)
            layers[feature].weight = weights[name]
        return nn.ModuleDict(layers)

    model = Clicks(plain)
    norms = train(model, torch.optim.SGD(model.parameters(), 0.1), [0, 1], clips=True)
    expected = [model.bags["user"].weight, model.bags["item"].weight, model.head.weight]
    for weights, seen in new_job(2, 2).run(work):
        torch.testing.assert_close(
            [weights, seen], [expected, norms if seen else []], rtol=1e-5, atol=1e-5
        )


def test_a_layer_follows_a_cast_of_its_model(kv):
    model = nn.Sequential(descending(kv), nn.Linear(1, 1)).to(torch.bfloat16)
    nn.init.ones_(model[1].weight)
    model(torch.tensor([-3, -3])).sum().backward()
    assert model[0](torch.tensor(-3)).dtype == torch.bfloat16 and read(kv, -3) == [-2]


def test_a_state_dict_loads_only_beside_the_rows_that_it_was_made_with(kv):
    model = nn.Sequential(descending(kv))
    model.load_state_dict({"0.weight": torch.tensor([[1.0], [2.0]])})
    best = model.state_dict()
    kv.save("best")
    model(torch.tensor(1)).backward()
    with pytest.raises(RuntimeError, match=r"table 't'.*after 0 steps, not 1.*kv\.load"):
        model.load_state_dict(best)
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict({})
    kv.load("best")
    model.load_state_dict(best)
    assert read(kv, 0, 1) == [1, 2]


def test_the_error_of_a_table_outside_the_step_is_raised_by_that_step(kv):
    model = nn.Sequential(descending(kv, consistency="async"))
    optimizer = wrap(kv, model)
    (model(ALL) * torch.nan).sum().backward()
    with pytest.raises(gm.NotFiniteError):
        optimizer.step()


def test_what_would_miss_the_table_is_refused(kv):
    layer, scaler = descending(kv), torch.amp.GradScaler("cpu")
    with pytest.raises(gm.InvalidError, match="GradScaler needs a DistributedOptimizer"):
        scaler.scale(layer(ALL).sum()).backward()
    optimizer = wrap(kv, layer)
    layer(ALL).sum().backward()
    for parameter in layer.parameters():
        parameter.grad = parameter.grad / 4
    with pytest.raises(gm.InvalidError, match="scaled in place"):
        optimizer.step()
    assert kv.count_rows("t") == 0


def test_unaligned_ids_are_read_and_those_inside_a_transform_are_refused(kv):
    layer = Embedding(kv, "t", 3, optimizer=gm.SGD(lr=0.1))
    ids = torch.frombuffer(bytearray(20), dtype=torch.int64, offset=4).fill_(7)
    assert torch.equal(layer(ids), layer(torch.tensor([7, 7])))
    with pytest.raises(gm.InvalidError, match="outside a transform"):
        torch.func.grad(lambda scale: (layer(torch.tensor([1])) * scale).sum())(torch.ones(1))
