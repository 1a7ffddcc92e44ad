"""A parameter's name holds its current weights, whichever wrapper or type it has had before."""

import copy

import gradmill as gm
import pytest
import safetensors.torch
import torch
from gradmill.torch import DiLoCo, DistributedOptimizer, load_into
from support import DEADLINE, GRADMILL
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


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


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
@pytest.mark.parametrize("wraps_again", [False, True])
def test_a_cast_to_a_wider_type_loses_no_digits(new_job, update, wraps_again):
    # PyTorch's own Adam cannot go on with state of another type.
    steps_before = 0 if update == "local" and not wraps_again else 1

    def cast(kv, model, optimizer):
        model.double()
        return wrap(kv, model, model, update) if wraps_again else optimizer

    def straight(kv):
        model = new_model()
        train(model, optimizer := wrap(kv, model, model, update), steps_before)
        kv.save("a")
        saved = train(model, optimizer := cast(kv, model, optimizer), 2)
        kv.save("a")
        return saved, train(model, optimizer, 2)

    def resumed(kv):
        model = new_model(1)
        train(model, optimizer := wrap(kv, model, model, update), steps_before)
        optimizer = cast(kv, model, optimizer)
        kv.load("a")
        return train(model, optimizer, 2)

    job = new_job(2)
    settings = {"GRADMILL_CHECKPOINT_DIR": job.folder}
    job.settings |= settings
    (saved, expected), _ = job.run(straight)
    torch.testing.assert_close(new_job(2, **settings).run(resumed)[0], expected, rtol=0, atol=0)

    with gm.open_checkpoint("a", settings=settings) as checkpoint:
        load_into(read := new_model(1).double(), checkpoint)
    torch.testing.assert_close(read.state_dict(), saved, rtol=0, atol=0)
    file = job.folder / "model.safetensors"
    job.process(GRADMILL, "checkpoint", "export", "a", file).ends_with(0)
    torch.testing.assert_close(safetensors.torch.load_file(file), saved, rtol=0, atol=0)


@pytest.fixture
def store(tmp_path):
    """Returns a function that opens a store with its checkpoints in `tmp_path`."""
    return lambda: gm.create("local", settings={"GRADMILL_CHECKPOINT_DIR": tmp_path})


def assert_exactly_saved(kv, folder, model, prefix=""):
    kv.save("a")
    read = new_model(1).to(model[2].weight.dtype)
    with gm.open_checkpoint("a", settings={"GRADMILL_CHECKPOINT_DIR": folder}) as saved:
        load_into(read, saved, prefix=prefix)
    assert_same(read.state_dict(), model.state_dict())


@pytest.mark.parametrize("update", ["server", "local", "diloco"])
@pytest.mark.parametrize("cast", [torch.float16, torch.float64])
def test_a_cast_for_the_first_save_alone_leaves_no_trace(store, tmp_path, update, cast):
    with store() as kv:
        train(model := new_model(), optimizer := wrap(kv, model, model, update), 1)
        model.to(cast)
        kv.save("cast")
        train(model.float(), optimizer, 1)
        assert_exactly_saved(kv, tmp_path, model)
        expected = train(model, optimizer, 1)
    with store() as kv:
        optimizer = wrap(kv, model := new_model(1), model, update)
        kv.load("a")
        assert_same(train(model, optimizer, 1), expected)


@pytest.mark.parametrize("update", ["server", "local"])
def test_a_checkpoint_from_before_a_cast_loads_after_it(store, tmp_path, update):
    with store() as kv:
        model = new_model()
        sgd = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer = DistributedOptimizer(sgd, model.named_parameters(), kv, update)
        train(model, optimizer, 1)
        kv.save("best")
        expected = train(model.double(), optimizer, 2)
        assert_exactly_saved(kv, tmp_path, model)
        kv.load("best")
        assert_same(train(model, optimizer, 2), expected)
        assert_exactly_saved(kv, tmp_path, model)


@pytest.mark.filterwarnings("error:the checkpoint has no optimizer state")
def test_a_cast_model_resumes_under_a_wrapper_that_has_taken_over(store):
    def wrap_twice(kv, saves):
        train(model := new_model(), first := wrap(kv, model, model[2]), 1)
        if saves:
            kv.save("a")
        return model, first, wrap(kv, model.double(), model)

    with store() as kv:
        model, _, optimizer = wrap_twice(kv, saves=True)
        saved = train(model, optimizer, 1)
        kv.save("a")
        expected = train(model, optimizer, 1)
    with store() as kv:
        model, _, optimizer = wrap_twice(kv, saves=False)
        kv.load("a")
        assert_same(train(model, optimizer, 1), expected)
    # A model that has not been cast gets the current weights, rounded to its own type.
    with store() as kv:
        train(model := new_model(), optimizer := wrap(kv, model, model), 1)
        kv.load("a", strict=False)
        (rounded := new_model()).load_state_dict(saved)
        assert_same(model.state_dict(), rounded.state_dict())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("update", ["server", "local"])
@pytest.mark.parametrize("last_type", [torch.float64, torch.bfloat16])
def test_a_model_that_was_cast_twice_resumes_with_the_same_bits(store, update, last_type):
    def start(kv, seed):
        model = new_model(seed).bfloat16()
        sgd = torch.optim.SGD(model.parameters(), lr=0.001)
        return model, DistributedOptimizer(sgd, model.named_parameters(), kv, update)

    with store() as kv:
        model, optimizer = start(kv, 0)
        for dtype in [torch.bfloat16, torch.float32, last_type]:
            train(model.to(dtype), optimizer, 2)
            kv.save("a")
        expected = train(model, optimizer, 9)
    with store() as kv:
        model, optimizer = start(kv, 1)
        model.to(last_type)
        kv.load("a", strict=last_type != torch.bfloat16)
        assert_same(train(model, optimizer, 9), expected)


def test_a_parameter_that_is_frozen_during_a_cast_keeps_its_state(kv):
    train(model := new_model(), optimizer := wrap(kv, model, model), 3)
    model[0].requires_grad_(False)
    train(model.double(), optimizer, 2)
    train(model.requires_grad_(True), optimizer, 1)
    assert optimizer.state[model[0].weight]["step"] == 4


@pytest.mark.parametrize("kinds", [["diloco", "server"], ["server", "diloco", "server"]])
def test_the_first_names_stay_exact_through_takeovers_and_casts(store, tmp_path, kinds):
    with store() as kv:
        model = new_model().bfloat16()
        for kind in kinds:
            train(model, optimizer := wrap(kv, model, model, kind), 1)
            assert_exactly_saved(kv, tmp_path, model)
            model.float()
        # These casts replace the buffers with new tensors.
        train(model.double().float(), optimizer, 1)
        assert_exactly_saved(kv, tmp_path, model)


@pytest.mark.parametrize("update", ["server", "local"])
def test_a_new_head_that_is_trained_alone_takes_the_old_head_s_names(store, tmp_path, update):
    with store() as kv:
        train(model := new_model(), first := wrap(kv, model, model, update), 1)
        model.requires_grad_(False)[2] = new_model(2)[2]
        train(model, second := wrap(kv, model, model[2], update), 1)
        for prefix in ["", "2/"]:
            assert_exactly_saved(kv, tmp_path, model, prefix)
        del first, second


@pytest.mark.parametrize("update", ["server", "local"])
def test_a_load_of_other_keys_leaves_the_model_alone(store, update):
    with store() as kv:
        train(model := new_model(), optimizer := wrap(kv, model, model[2], update), 1)
        kv.init("counter", torch.zeros(1))
        kv.save("a")
        model[0].weight.data += 1
        expected = train(model, optimizer, 1)
        kv.load("a", keys=["counter"])
        assert_same(model.state_dict(), expected)


def test_a_new_optimizer_s_loop_does_not_get_the_loaded_schedule(store):
    def rates(optimizer, saves):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        for _ in optimizer.steps(3, state=[schedule]):
            yield optimizer.param_groups[0]["lr"]
            train(model, optimizer, 1)
            schedule.step()
            if saves:
                kv.save("best")

    with store() as kv:
        first = wrap(kv, model := new_model(), model[2], lr=0.5)
        assert list(rates(first, saves=True)) == [0.5, 0.25, 0.125]
        kv.load("best")
        assert list(rates(wrap(kv, model, model, lr=1.0), saves=False)) == [1.0, 0.5, 0.25]


def test_diloco_refuses_a_cast_that_its_keys_would_round(kv):
    model = new_model()
    optimizer = wrap(kv, model, model, "diloco")
    with pytest.raises(gm.InvalidError, match="would round the model's new type"):
        train(model.double(), optimizer, 1)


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
