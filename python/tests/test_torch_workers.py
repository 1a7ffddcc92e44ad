"""Workers that differ: in their batches, their decisions and their models."""

import copy
import warnings

import gradmill as gm
import pytest
import torch
from gradmill.torch import DistributedOptimizer, Embedding
from torch import nn

pytestmark = [
    pytest.mark.parametrize("update", ["server", "local"]),
    pytest.mark.filterwarnings("ignore:a DistributedOptimizer was dropped"),
]

START = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def loss(model, step, rank):
    inputs = torch.randn(6, 4, generator=torch.Generator().manual_seed(10 * step + rank))
    return (model(inputs) - 1).square().mean()


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9)


def wrapped(kv, update, start=START):
    model = copy.deepcopy(start)
    return model, DistributedOptimizer(
        momentum(model), model.named_parameters(), kv, update, buffers=model
    )


def reference(ranks_by_step, workers, after_backward=lambda *_: True):
    """Trains in one process on the given ranks' batches in each step, and returns the weights."""
    model = copy.deepcopy(START)
    optimizer = momentum(model)
    for step, ranks in enumerate(ranks_by_step):
        optimizer.zero_grad()
        (sum(loss(model, step, rank) for rank in ranks) / workers).backward()
        if after_backward(model, optimizer, step):
            optimizer.step()
    return model.state_dict()


def assert_all_are(results, expected):
    torch.testing.assert_close(results[0], expected, rtol=0, atol=1e-5)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def clip(model, *_):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return True


def differ(model, optimizer, step, rank=0):
    """Makes edits that differ between the workers, and returns whether this worker steps."""
    if step == 0:
        optimizer.param_groups[0]["lr"] = 0.05 + rank
    elif step == 1:
        model[0].weight.grad.add_(1 + rank)
    elif step == 2 and rank:
        optimizer.state.clear()
        model[2].bias.data.zero_()
    return step != [3, 4][rank]


@pytest.mark.filterwarnings("ignore:the workers' weights")
def test_where_workers_differ_rank_0_decides(new_job, update):
    def work(kv):
        model, optimizer = wrapped(kv, update)
        for step in range(6):
            optimizer.zero_grad()
            loss(model, step, kv.rank).backward()
            if differ(model, optimizer, step, kv.rank):
                optimizer.step()
        return model.state_dict()

    assert_all_are(new_job(2, 2).run(work), reference(6 * [[0, 1]], 2, differ))


def test_frozen_weights_that_come_to_differ_are_rank_0_s_again_with_a_warning(new_job, update):
    def work(kv):
        start = copy.deepcopy(START)
        start[0].requires_grad_(False)
        model, optimizer = wrapped(kv, update, start)
        model[0].weight.data[1, 2] += kv.rank
        loss(model, 0, kv.rank).backward()
        optimizer.step()
        return model[0].weight

    with pytest.warns(match="all now have worker 0's"):
        assert all(torch.equal(each, START[0].weight) for each in new_job(2).run(work))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("clips", [False, True])
def test_a_worker_with_no_batch_follows_the_others(new_job, update, passes, clips):
    ranks_by_step = [[0, 1], [1], [0], [0, 1]]

    def work(kv):
        model, optimizer = wrapped(kv, update)
        for step, ranks in enumerate(ranks_by_step):
            optimizer.zero_grad()
            if kv.rank in ranks:
                for _ in range(passes):
                    (loss(model, step, kv.rank) / passes).backward()
                if clips:
                    clip(model)
            optimizer.step()
        return model.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if clips and update == "local" else "error", "the workers")
        results = new_job(2).run(work)
    assert_all_are(results, reference(ranks_by_step, 2, *[clip] * clips))


@pytest.mark.filterwarnings("error")
def test_under_join_each_takes_its_own_number_of_steps(new_job, update):
    def work(kv):
        model, optimizer = wrapped(kv, update)
        for epoch, lengths in enumerate([[1, 3, 2], [3, 0, 3]]):
            with optimizer.join():
                for step in range(3 * epoch, 3 * epoch + lengths[kv.rank]):
                    optimizer.zero_grad()
                    loss(model, step, kv.rank).backward()
                    clip(model)
                    optimizer.step()
            kv.barrier()
        return model.state_dict()

    ranks_by_step = [[0, 1, 2], [1, 2], [1], *3 * [[0, 2]]]
    assert_all_are(new_job(3, 2).run(work), reference(ranks_by_step, 3, clip))


def test_join_covers_two_optimizers_tables_buffers_and_a_last_edit(new_job, update):
    def work(kv):
        table = Embedding(kv, "t", 4, optimizer=gm.SGD(lr=1), init="zeros")
        stale = Embedding(kv, "s", 4, optimizer=gm.SGD(lr=1), init="zeros", consistency="stale:0")
        pairs = [wrapped(kv, update, each) for each in (nn.BatchNorm1d(4), START)]
        with pairs[0][1].join():
            for step in range(1 + 2 * kv.rank):
                for model, optimizer in reversed(pairs):
                    optimizer.zero_grad()
                    rows = sum(layer(torch.tensor(1)).sum() for layer in (table, stale))
                    (loss(model, step, kv.rank) + rows * (model is pairs[0][0])).backward()
                    optimizer.step()
                    model.state_dict()[next(iter(model.state_dict()))].clamp_(max=0.1)
        assert pairs[0][0].num_batches_tracked == 3 and pairs[1][0][0].weight.max() <= 0.1
        assert kv.pull_rows("t", 1).tolist() == 4 * [-2]
        return [model.state_dict() for model, _ in pairs]

    first, second = new_job(2).run(work)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("lengths", [[2, 4, 3], [4, 1, 1]])
def test_a_worker_that_just_ends_has_the_final_model_once_it_has_closed(new_job, update, lengths):
    def work(kv):
        model, optimizer = wrapped(kv, update)
        for step in range(lengths[kv.rank]):
            optimizer.zero_grad()
            loss(model, step, kv.rank).backward()
            optimizer.step()
        kv.close()
        assert model[2].bias.grad.isfinite()
        return model.state_dict()

    ranks_by_step = [[rank for rank in range(3) if step < lengths[rank]] for step in range(4)]
    assert_all_are(new_job(3).run(work), reference(ranks_by_step, 3))


def test_an_iteration_of_steps_is_skipped_unless_it_steps(new_job, tmp_path, update):
    def work(kv):
        (model, optimizer), numbers = wrapped(kv, update), []
        for stop in [3, None]:
            for step in optimizer.steps(5):
                numbers.append(step.number)
                optimizer.zero_grad()
                loss(model, step.number, kv.rank).backward()
                if step.number == stop:
                    break
                if step.number != 1:
                    optimizer.step()
                    with pytest.raises(gm.InvalidError, match="committed once"):
                        step.commit()
        assert numbers == [0, 1, 2, 3, 3, 4]
        kv.save("a")
        return model.state_dict()

    def resume(kv):
        _, optimizer = wrapped(kv, update)
        kv.load("a")
        return [step.number for step in optimizer.steps(7)]

    expected = reference(5 * [[0, 1]], 2, lambda _, __, step: step != 1)
    assert_all_are(new_job(2, GRADMILL_CHECKPOINT_DIR=tmp_path).run(work), expected)
    assert new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).run(resume) == [[5, 6]]


def test_tensors_are_matched_by_name_and_a_cache_is_each_worker_s_own(new_job, update):
    def work(kv):
        model = nn.Module()
        for value, name in sorted(enumerate("ab"), reverse=bool(kv.rank)):
            setattr(model, name, nn.Parameter(torch.full((3,), value + 5.0 * kv.rank)))
            model.register_buffer(name.upper(), torch.full((3,), value + 5.0 * kv.rank))
        model.register_buffer("cache", torch.ones(1 + kv.rank), persistent=False)
        model, optimizer = wrapped(kv, update, model)
        model.A += 2 + kv.rank
        (model.a.sum() * 10 + model.b.sum() * 20).backward()
        optimizer.step()
        return [getattr(model, name)[0].item() for name in "abAB"], len(model.cache)

    assert new_job(2).run(work) == [([-1, -1, 2, 1], 1), ([-1, -1, 2, 1], 2)]


def test_models_that_differ_are_refused_by_name(new_job, update):
    def work(kv):
        start = nn.Sequential(nn.Linear(2, 3 + kv.rank, bias=False))
        with pytest.raises(gm.InvalidError, match=rf"0\.weight \(float32, \[{3 + kv.rank}, 2\]"):
            wrapped(kv, update, start)
        model, optimizer = wrapped(kv, update)
        model.register_buffer("seen", torch.zeros(1 + kv.rank * 2000))
        loss(model, 0, 0).backward()
        optimizer.step()

    with pytest.raises(gm.InvalidError, match=r"buffers differ.*persistent=False"):
        new_job(2).run(work)


def test_a_name_holds_weights_or_nothing_and_other_keys_are_unseen(new_job, update):
    def work(kv):
        model, optimizer = wrapped(kv, update)
        loss(model, 0, 0).backward()
        optimizer.step()
        with gm.connect(settings=job.settings) as reader:
            seen = {key: torch.from_numpy(reader.pull(key)) for key in reader.keys()}  # noqa: SIM118
        torch.testing.assert_close(seen, dict(model.state_dict()) if update == "server" else {})

    (job := new_job(2)).run(work)


def test_an_idle_worker_has_zeros_in_every_pass_as_under_ddp(new_job, update):
    def work(kv):
        model, optimizer = wrapped(kv, update, nn.Linear(1, 1, bias=False))
        seen = []
        with optimizer.join():
            for number in range(3 * kv.rank):
                model(torch.ones(1)).backward()
                if number:
                    seen.append(model.weight.grad.item())
                    optimizer.step()
        return seen

    assert new_job(2).run(work) == [[], [0.75, 0.875]]


class Centred(nn.Linear):
    """A layer whose forward pass reads a buffer that the previous pass has changed."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("centre", torch.zeros(4))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, inputs):
        outputs = super().forward(self.norm(inputs) - self.centre)
        self.centre.data.lerp_(inputs.mean(0), 0.5)
        return outputs


def test_a_pass_starts_from_rank_0_s_buffers_with_or_without_a_step_before(new_job, update):
    def train(model, optimizer, backward):
        for number in range(8):
            backward(number)
            if number % 2 and number != 3:
                optimizer.step()
            if number % 2:
                model.zero_grad()
        return model.state_dict()

    def as_ddp(number):
        before = {name: each.clone() for name, each in expected.named_buffers()}
        for rank in [1, 0]:
            expected.load_state_dict(before, strict=False)
            (loss(expected, number, rank) / 2).backward()

    def work(kv):
        model, optimizer = wrapped(kv, update, start)
        return train(model, optimizer, lambda number: loss(model, number, kv.rank).backward())

    expected = copy.deepcopy(start := Centred())
    assert_all_are(new_job(2, 2).run(work), train(expected, momentum(expected), as_ddp))
