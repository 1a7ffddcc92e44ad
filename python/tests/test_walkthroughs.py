"""The walk-throughs, followed to the letter, give what they promise."""

import json
import re

import pytest
from pages import follow
from support import ROOT

PAGES = ROOT / "docs/walkthroughs"


def test_a_ddp_script_keeps_its_loss_through_both_edits(tmp_path):
    output = follow(PAGES / "ddp.md", tmp_path)
    losses = list(map(float, re.findall(r"loss ([\d.]+), step", output)))
    assert losses == pytest.approx([losses[0]] * 4, abs=2e-4) and losses[0] < 1
    assert output.count("AdamW runs on the servers") == 2


def test_a_job_that_grows_and_loses_nodes_keeps_its_bits(tmp_path):
    output = follow(PAGES / "elastic.md", tmp_path)
    disturbed = re.search(r"^disturbed: (epoch .* weights \w+)$", output, re.M)[1]
    assert f"[worker 0] {disturbed}" in output.rpartition("disturbed:")[2]
    assert "epoch 1 " not in (tmp_path / "worker.log").read_text()
    assert re.search(r"^server 2 +alive +\S+ s +\d+ +[1-9]", output, re.M)


def test_a_recommender_learns_and_its_server_follows(tmp_path):
    output = follow(PAGES / "recommender.md", tmp_path)
    assert float(re.search(r"step 300: accuracy ([\d.]+)", output)[1]) > 0.9
    before, after = (
        json.loads((tmp_path / name).read_text())["tensors"][0]["values"]
        for name in ["before.json", "after.json"]
    )
    assert len(before) == len(after) == 8 and before != after
