"""Models on a GPU: the host waits for it a few times in a step, and not inside backward."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from gradmill.torch import DistributedOptimizer
from torch import nn

UPDATES = pytest.mark.parametrize("update", ["server", "local"])

# The host waits to check the weights for edits, to download the gradients, to download the buffers,
# and to read the digest.
MOST_WAITS = 4


def new_model(layers, device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
    model[0].requires_grad_(False)
    for layer in model:
        layer.register_buffer("count", torch.zeros(2))
    return model._apply(lambda tensor: tensor.to(device))


def take_step(model, optimizer, inputs, number):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    if number == 3:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    elif number == 4:
        model[-1].bias.data.add_(1)
        model[-1].weight.grad.data.neg_()
    optimizer.step()


def train(kv, layers, device, update, watch):
    """Trains, and checks the result against the CPU. Returns what `watch` reports of one step."""
    model, expected = new_model(layers, device), new_model(layers, "cpu")
    adam, plain = (torch.optim.Adam(each.parameters(), eps=0.1) for each in (model, expected))
    optimizer = DistributedOptimizer(adam, model.named_parameters(), kv, update, buffers=model)
    inputs = torch.ones(2, 8).to(device)
    for number in range(6):
        if number == 2:
            seen = watch(lambda: take_step(model, optimizer, inputs, 2))
        else:
            take_step(model, optimizer, inputs, number)
        take_step(expected, plain, inputs.cpu(), number)
    got = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(got, expected.state_dict(), rtol=0, atol=1e-5)
    return seen


COUNTING = """
    import json, fake_gpu, test_torch_devices

    def watch(step):
        fake_gpu.waits.clear()
        step()
        return [len(fake_gpu.waits), sum(fake_gpu.waits)]

    with gm.create("dist_sync") as kv, fake_gpu.Running():
        train, device = test_torch_devices.train, fake_gpu.DEVICE
        counts = {
            update: [train(kv, layers, device, update, watch) for layers in (3, 60)]
            for update in ("server", "local")
        }
    print("counts", json.dumps(counts))
"""


def test_the_waits_for_a_stand_in_are_few_however_many_parameters_there_are(new_job):
    job = new_job(2).start()
    workers = [job.script(COUNTING, PYTHONPATH=Path(__file__).parent) for _ in range(2)]
    for log in [worker.ends_with(0) for worker in workers]:
        counts = json.loads(log.partition("counts ")[2].splitlines()[0])
        for small, large in counts.values():
            assert small == large and 0 < large[0] <= MOST_WAITS and large[1] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@UPDATES
def test_the_waits_for_a_real_gpu_are_few(kv, update):
    def watch(step):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in caught)

    assert train(kv, 60, "cuda", update, watch) <= MOST_WAITS
