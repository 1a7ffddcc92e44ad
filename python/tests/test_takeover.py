"""A parameter's name holds its current weights, whichever wrapper or type it has had before."""

import copy

import gradmill as gm
import pytest
import torch
from gradmill.torch import DiLoCo, DistributedOptimizer, load_into
from support import DEADLINE
from torch import nn


def new_model(seed=0):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model


def wrap(kv, model, trained, kind="server", lr=0.1):
    adam = torch.optim.Adam(trained.parameters(), lr=lr)
    if kind == "plain":
        return adam
    if kind == "diloco":
        return DiLoCo(adam, model.named_parameters(), kv, local_steps=1)
    return DistributedOptimizer(adam, model.named_parameters(), kv, kind)


def backward(model):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    model.zero_grad()
    model(inputs.to(model[2].weight.dtype)).square().mean().backward()


def train(model, optimizer, steps):
    for _ in range(steps):
        backward(model)
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def assert_read(reader, model):
    load_into(read := new_model(1), reader)
    torch.testing.assert_close(read.state_dict(), model.state_dict(), check_dtype=False)


def assert_saved(kv, job, model):
    kv.save("a")
    with gm.open_checkpoint("a", settings={"GRADMILL_CHECKPOINT_DIR": job.folder}) as saved:
        assert_read(saved, model)


@pytest.mark.parametrize("ends_with_backward", [False, True])
@pytest.mark.parametrize("drops_first", [False, True])
def test_a_second_optimizer_reuses_the_keys_with_fresh_state(kv, ends_with_backward, drops_first):
    def run(kind):
        model = new_model()
        train(model, first := wrap(kv, model, model[2], kind), 3)
        if ends_with_backward:
            backward(model)
        if drops_first:
            first = None
        weights = train(model, wrap(kv, model, model, kind), 2)
        return weights, None if drops_first else first.state_dict()["state"]

    torch.testing.assert_close(run("server"), run("plain"))
    assert "0.weight" in kv and "2/2.weight" not in kv


def test_a_parameter_that_the_second_optimizer_unfreezes_starts_with_fresh_state(kv):
    def run(kind):
        model = new_model()
        train(model, wrap(kv, model, model, kind), 2)
        model[0].requires_grad_(False)
        model.zero_grad()
        train(model, second := wrap(kv, model, model, kind), 1)
        model[0].requires_grad_(True)
        return train(model, second, 2)

    torch.testing.assert_close(run("server"), run("plain"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("server", "server"),
        ("local", "server"),
        ("server", "local"),
        ("server", "diloco"),
        ("diloco", "server"),
        ("diloco", "diloco"),
    ],
)
def test_readers_and_checkpoints_get_the_second_optimizer_s_weights(new_job, first, second):
    def work(kv):
        model = new_model()
        train(model, optimizer := wrap(kv, model, model[2], first), 2)
        kv.save("a")
        train(model, optimizer := wrap(kv, model, model, second), 2)
        with gm.connect(settings=job.settings) as reader:
            if second == "local":
                with pytest.raises(gm.InvalidError, match='update="local"'):
                    assert_read(reader, model)
            else:
                assert_read(reader, model)
        assert_saved(kv, job, model)
        return optimizer

    job = new_job(2)
    job.settings["GRADMILL_CHECKPOINT_DIR"] = job.folder
    job.run(work)


@pytest.mark.parametrize("change", ["cast", "another optimizer"])
def test_a_name_stays_current_when_its_key_cannot_be_reused(new_job, change):
    def work(kv):
        model = new_model()
        train(model, first := wrap(kv, model, model[2]), 1)
        kv.save("a")
        if change == "cast":
            train(model.double(), first, 2)
        else:
            second = wrap(kv, model, model[:2])
            backward(model)
            second.step()
            first.step()
        with gm.connect(settings=job.settings) as reader:
            # The buffers of a cast model are too large for their packed key.
            load_into(read := new_model(1), reader, strict=change != "cast")
        torch.testing.assert_close(
            list(read.parameters()), list(model.parameters()), check_dtype=False
        )
        assert_saved(kv, job, model)

    job = new_job(2)
    job.settings["GRADMILL_CHECKPOINT_DIR"] = job.folder
    job.run(work)


@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("wraps_both", [False, True])
def test_a_job_resumes_with_both_optimizers_or_only_the_second(new_job, update, wraps_both):
    def finish(model, optimizer):
        return [train(model, optimizer, 1) for _ in optimizer.steps(4)]

    def straight(kv):
        model = new_model()
        train(model, wrap(kv, model, model[2], update), 3)
        train(model, optimizer := wrap(kv, model, model, update, lr=0.01), 2)
        kv.save("a")
        return finish(model, optimizer)

    def resumed(kv):
        model = new_model(1)
        optimizers = [wrap(kv, model, model[2], update)] if wraps_both else []
        optimizers.append(wrap(kv, model, model, update))
        kv.load("a")
        return finish(model, optimizers[-1])

    expected = new_job(2).run(straight)
    torch.testing.assert_close(new_job(2).run(resumed), expected, rtol=0, atol=0)


def test_two_dilocos_may_train_the_same_parameters_in_turns(new_job):
    def work(kv):
        model = new_model()
        first, second = (wrap(kv, model, model, "diloco") for _ in range(2))
        for optimizer in [first, second, first]:
            train(model, optimizer, 1)
            assert_saved(kv, job, model)

    job = new_job(2)
    job.settings["GRADMILL_CHECKPOINT_DIR"] = job.folder
    job.run(work)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_asynchronous_store_saves_the_second_optimizer_s_weights(new_job):
    def work(kv):
        model = new_model()
        for trained in [model, model[2]]:
            train(model, optimizer := wrap(kv, model, trained), 2)
        kv.save("a")
        kv.load("a")
        torch.testing.assert_close(kv.pull("2.weight"), model[2].weight)
        kv.barrier()
        return optimizer.state[model[2].weight]["step"]

    assert new_job(2).run(work, "dist_async") == [4, 4]


def test_a_replacement_that_repeats_the_takeover_keeps_the_job_s_progress(new_job):
    def work(kv, dies=False):
        model = new_model()
        for trained in [model[2], model]:
            optimizer = wrap(kv, model, trained)
            for step in optimizer.steps(3):
                if dies and trained is model and step.number == 2:
                    raise ZeroDivisionError
                train(model, optimizer, 1)
        return list(model.parameters())

    expected = new_job(2).run(work)
    job = new_job(2, GRADMILL_ON_WORKER_LOSS="wait").start()
    survivor = job.worker(1, work)
    with pytest.raises(ZeroDivisionError):
        job.worker(0, lambda kv: work(kv, dies=True)).result(DEADLINE)
    weights = [job.worker(0, work).result(DEADLINE), survivor.result(DEADLINE)]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_a_checkpoint_in_which_the_second_optimizer_has_its_own_keys_still_loads(new_job):
    def work(kv, is_resumed):
        model = new_model(int(is_resumed))
        first = wrap(kv, model, model[2])
        if is_resumed:
            second = wrap(kv, model, model)
            kv.load("a")
        else:
            train(model, first, 3)
            adam = torch.optim.Adam(model.parameters(), lr=0.1)
            # These are the keys that the first release chose.
            second = DistributedOptimizer(adam, model.named_parameters(), kv, prefix="2/")
            train(model, second, 2)
            kv.save("a")
        return train(model, second, 2)

    expected = new_job(1).run(lambda kv: work(kv, False))
    torch.testing.assert_close(new_job(1).run(lambda kv: work(kv, True)), expected, rtol=0, atol=0)
