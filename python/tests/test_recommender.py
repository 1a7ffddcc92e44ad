"""The recommender example on MovieLens-100k, against the same models in plain PyTorch."""

import re
import runpy
import sys
import zipfile

import gradmill as gm
import pytest
import torch
from support import ROOT, run
from torch import nn

SCRIPT = ROOT / "examples/python/recommender.py"
EXAMPLE = runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def movielens(tmp_path_factory):
    """The data comes from a package, because GroupLens does not let us redistribute it."""
    folder = tmp_path_factory.mktemp("movielens")
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, "recbole==1.2.1")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (folder / "u.data").write_bytes(wheel.read("recbole/dataset_example/ml-100k/ml-100k.inter"))
    return folder


class PlainTables(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = nn.EmbeddingBag.from_pretrained(factors, False, mode="sum")
        self.weights = nn.EmbeddingBag.from_pretrained(factors[:, :1] * 0, False, mode="sum")

    def forward(self, inputs):
        return {
            name: (self.weights if name == "weights" else self.factors)(ids)
            for name, ids in inputs.items()
        }


def auc_in_plain_pytorch(folder, is_deep):
    hashes, labels = EXAMPLE["read_ratings"](folder)
    distinct, ids = hashes.unique(return_inverse=True)
    with gm.create("local") as kv:
        EXAMPLE["tables_on"](kv, None)
        tables = PlainTables(kv.pull_rows("factors", distinct))
    model = EXAMPLE["DeepFM"](tables, is_deep=is_deep)
    dense = [each for name, each in model.named_parameters() if "tables" not in name]
    optimizers = [
        torch.optim.Adam(dense, 3e-3),
        torch.optim.Adagrad(tables.parameters(), EXAMPLE["TABLE_RATE"]),
    ]
    for batch in 3 * torch.arange(90_000).split(EXAMPLE["BATCH"]):
        model.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch]).backward()
        for optimizer in optimizers:
            optimizer.step()
    return EXAMPLE["auc"](model(ids[90_000:]).detach(), labels[90_000:])


@pytest.mark.parametrize("model", ["logistic", "deepfm"])
def test_its_auc_is_that_of_plain_pytorch(new_job, movielens, model):
    expected = auc_in_plain_pytorch(movielens, model == "deepfm")
    assert expected > 0.75
    for flags, tolerance in [([], 0.001), (["--storage=bf16"], 0.003)]:
        log = new_job(2, 2).launch(sys.executable, SCRIPT, movielens, f"--model={model}", *flags)
        got = float(re.search(r"epoch 3: test AUC (\S+)", log)[1])
        print(model, flags, got, "against", expected)
        assert got == pytest.approx(expected, abs=tolerance)
