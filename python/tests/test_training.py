"""Whole trainings."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
from gradmill.torch import DistributedOptimizer
from support import ROOT


def test_both_kinds_of_update_match_ddp(new_job):
    job = new_job(2, 2, GLOO_SOCKET_IFNAME="lo")
    log = job.launch(sys.executable, Path(__file__).with_name("against_ddp.py"))
    print(log)
    assert log.count("matches DDP") == 4


def test_the_example_learns_fashion_mnist(new_job):
    log = new_job(2, 2).launch(
        sys.executable, ROOT / "examples/python/fashion_mnist.py", "--epochs=1"
    )
    print(log)
    assert float(re.search(r"test accuracy: (\S+)", log)[1]) > 0.85


def test_fine_tuning_a_language_model_follows_one_process(new_job):
    from transformers import AutoModelForCausalLM

    def train(model, optimizer, batches):
        losses = []
        for tokens in batches:
            optimizer.zero_grad()
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    def work(kv):
        model = copy.deepcopy(pretrained)
        adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
        optimizer = DistributedOptimizer(
            adamw, model.named_parameters(), kv, buffers=model.buffers()
        )
        return kv.allreduce(train(model, optimizer, tokens[:, kv.rank]), "mean")

    # In evaluation mode, since dropout would differ.
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    assert pretrained.lm_head.weight is pretrained.transformer.wte.weight
    # The same batch each time, so that each loss shows the step before it.
    tokens = torch.randint(1000, (2, 2, 16), generator=torch.Generator().manual_seed(0)).expand(
        4, -1, -1, -1
    )
    losses = new_job(2, 2).run(work)[0]
    expected = train(
        pretrained, torch.optim.AdamW(pretrained.parameters(), lr=1e-4), tokens.flatten(1, 2)
    )
    print(losses, expected)
    assert losses.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert expected[3] < expected[0] - 1
