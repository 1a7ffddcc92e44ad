"""Whole training runs."""

import hashlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from gradmill.torch import DistributedOptimizer
from pages import blocks_of
from support import GRADMILL, ROOT


def test_both_kinds_of_update_match_ddp(new_job):
    job = new_job(2, 2, GLOO_SOCKET_IFNAME="lo")
    log = job.launch(sys.executable, Path(__file__).with_name("against_ddp.py"))
    print(log)
    assert log.count("matches DDP") == 6


def test_scripts_that_are_drawn_from_people_s_habits_match_ddp(new_job):
    job = new_job(2, 2, GLOO_SOCKET_IFNAME="lo")
    log = job.launch(sys.executable, Path(__file__).with_name("habits.py"), "0", "64")
    assert log.count("all scripts match DDP") == 2


def test_the_example_learns_fashion_mnist(new_job):
    log = new_job(2, 2).launch(
        sys.executable, ROOT / "examples/python/fashion_mnist.py", "--epochs=1"
    )
    print(log)
    assert float(re.search(r"test accuracy: (\S+)", log)[1]) > 0.85


@pytest.mark.parametrize(
    "topics", [["computers", "people"], ["computers", "definitions", "politics", "songs-poems"]]
)
def test_logistic_regression_on_real_text_is_as_good_as_scikit_learn(new_job, tmp_path, topics):
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    def features(text):
        digests = (hashlib.sha256(word).digest() for word in re.findall(rb"\w+", text.lower()))
        return {int.from_bytes(digest[:8]): 1 for digest in digests}

    # The task is to tell which file of Debian's `fortunes` a quotation is from.
    examples = [
        (label, features(text))
        for label, topic in enumerate(topics)
        for text in Path("/usr/share/games/fortunes", topic).read_bytes().split(b"\n%\n")
    ]
    lines = [f"{label} {' '.join(f'{id}:1' for id in ids)}\n" for label, ids in examples]
    (tmp_path / "text.libsvm").write_text("".join(lines))
    alone = {"DMLC_PS_ROOT_URI": "", "DMLC_PS_ROOT_PORT": ""}
    command = [GRADMILL, "train", "--model=logistic", "--data=text.libsvm", "--json"]
    log = new_job(2, 2).process(*command, **alone).ends_with(0)
    ours = json.loads(re.search(r"{.*}", log)[0])["test_accuracy"]

    inputs = DictVectorizer().fit_transform([ids for _, ids in examples])
    labels = torch.tensor([label for label, _ in examples]).numpy()
    is_test = torch.arange(len(labels)).numpy() % 5 == 4
    model = LogisticRegression(max_iter=1000).fit(inputs[~is_test], labels[~is_test])
    theirs = model.score(inputs[is_test], labels[is_test])
    print(f"{ours:.4f} against {theirs:.4f}, on {inputs.shape}")
    assert ours == pytest.approx(theirs, abs=0.01)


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
        model = models[kv.rank]
        adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
        optimizer = DistributedOptimizer(
            adamw, model.named_parameters(), kv, buffers=model.buffers()
        )
        return kv.allreduce(train(model, optimizer, tokens[:, kv.rank]), "mean")

    # The models are in evaluation mode, because dropout would differ between the runs.
    pretrained, *models = (
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval() for _ in range(3)
    )
    assert pretrained.lm_head.weight is pretrained.transformer.wte.weight
    # Every step has the same batch, so that each loss shows the effect of the previous step.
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


FINE_TUNING = """
import sys, torch, transformers

name, epochs = "distilbert/distilgpt2", int(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(name)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
text = open("/usr/share/games/fortunes/science").read(2000)
tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
batches = [{"input_ids": each, "labels": each} for each in tokens[:, :72].split(24, dim=1)]

def report(when):
    with torch.no_grad():
        print(when, [model(**batch).loss.item() for batch in batches])

report("before")
%s
report("after")
"""


def test_the_readme_s_lines_fine_tune_save_and_resume(new_job, tmp_path):
    """With three batches, one worker has no batch in each epoch's last step."""
    lines = "".join(text for kind, text in blocks_of(ROOT / "README.md") if kind == "python")

    def losses(folder, epochs):
        job = new_job(2, 2, GRADMILL_CHECKPOINT_DIR=tmp_path / folder, GRADMILL_CHECKPOINT_KEEP=1)
        log = job.launch(sys.executable, "-c", FINE_TUNING % lines, epochs)
        found = [re.findall(rf"{when} (\[.*\])", log) for when in ["before", "after"]]
        assert all(first == second for first, second in found)
        return [json.loads(first) for first, _ in found]

    before, straight = losses("straight", 2)
    _, halfway = losses("in parts", 1)
    assert losses("in parts", 2)[1] == straight
    assert all(a > b > c for a, b, c in zip(before, halfway, straight, strict=True))
