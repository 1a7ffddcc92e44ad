"""The Python loop of `kv.steps`. The Rust tests cover what a step does."""

import gradmill as gm
import numpy as np
import pytest
from support import DEADLINE

ONE = np.ones(1, np.float32)


def set_up(kv):
    kv.init("w", 0 * ONE, optimizer=gm.SGD(lr=lambda step: 10**step))


def test_an_iteration_commits_at_its_end_unless_it_has_ended_otherwise(new_job):
    def work(kv):
        set_up(kv)
        for step in kv.steps(4):
            kv.push("w", -ONE)
            if step.number == 1:
                step.skip()
            elif step.number == 2:
                step.commit(scale=2)
                assert kv.pull("w") == 402
        return kv.pull("w").item()

    assert new_job(2, 2).run(work) == [2402, 2402]


def test_a_break_or_an_exception_discards_the_step_and_a_nan_uses_its_number(kv):
    set_up(kv)
    for _ in kv.steps(9):
        kv.push("w", ONE)
        break
    with pytest.raises(ZeroDivisionError):
        for step in kv.steps(9):
            kv.push("w", ONE)
            step.commit(scale=1 / step.number)
    with pytest.raises(gm.NotFiniteError, match=r'step 0 .* key "w"'):
        for _ in kv.steps(9):
            kv.push("w", ONE * np.nan)
    for _ in kv.steps(2):
        kv.push("w", -ONE)
    assert kv.pull("w") == 10 and kv.keys() == ["w"]


def test_nonsense_is_refused_and_leaves_the_step_open(kv):
    set_up(kv)
    for total in [-1, 1.5, None]:
        with pytest.raises(gm.InvalidError, match="whole number"):
            kv.steps(total)
    for step in kv.steps(1):
        kv.push("w", -ONE)
        for call, cause in [
            (lambda step=step: step.commit(scale=np.inf), "finite"),
            (lambda step=step: step.commit(scale="2"), "scale"),
            (lambda: next(kv.steps(5)), "nested"),
            (lambda: kv.pushpull("w", ONE), "step.commit"),
        ]:
            with pytest.raises(gm.InvalidError, match=cause):
                call()
    assert kv.pull("w") == 1


def test_a_replacement_goes_on_at_the_step_that_was_open(new_job):
    job = new_job(2, 2, GRADMILL_ON_WORKER_LOSS="wait").start()

    def work(kv, stop=None):
        set_up(kv)
        for step in kv.steps(4):
            kv.push("w", -ONE)
            if step.number == stop:
                return kv.abort("enough")
        return kv.pull("w").item()

    survivor = job.worker(0, work)
    work(gm.create("dist_sync", settings={**job.settings, "DMLC_WORKER_ID": 1}), stop=2)
    assert job.worker(1, work).result(DEADLINE) == survivor.result(DEADLINE) == 2222


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("saved_at", [1, 2, 3, 5])
def test_a_checkpoint_has_each_worker_s_state_of_the_loop_that_saved_it(new_job, saved_at):
    def work(kv, is_resumed):
        set_up(kv)
        if is_resumed:
            kv.load("a")
            # A save before the loop must pass the loaded state on.
            kv.save("b")
            kv.load("b")
        counters = Counter(), Counter()
        for total, counter in zip([2, 5], counters, strict=True):
            for step in kv.steps(total, state=[counter]):
                step.commit()
                counter.count += 1 + kv.rank
                if step.number + 1 == saved_at:
                    kv.save("a")
        return [each.count for each in counters]

    assert new_job(2).run(lambda kv: work(kv, False)) == [[2, 3], [4, 6]]
    expected = [[2, 3], [4, 6]] if saved_at <= 2 else [[0, 3], [0, 6]]
    assert new_job(2).run(lambda kv: work(kv, True)) == expected


def test_a_state_that_one_worker_cannot_save_is_refused_on_all(new_job):
    def work(kv):
        set_up(kv)
        counter = Counter()
        for _ in kv.steps(1, state=[counter]):
            counter.count = object() if kv.rank else 0
        with pytest.raises(gm.Error, match=["worker 1 cannot", "holds a object"][kv.rank]):
            kv.save("a")

    new_job(2).run(work)
