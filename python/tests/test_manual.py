"""The code of the manual's reference pages runs as it is written, and the manual's links resolve.

The folder `manual` has each page's setup. The walk-throughs have their own tests.
"""

import importlib
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from pages import blocks_of, run_shell
from support import GRADMILL, ROOT, run

pytest.register_assert_rewrite("manual")

SETUPS = Path(__file__).with_name("manual")
PAGES = {
    page.stem: page
    for page in sorted(ROOT.glob("docs/*.md"))
    if page.stem not in ("architecture", "performance")
}

# The blocks that do not run here, each by its page and some text that only that block has.
NOT_RUN = {
    ("checkpoint-format", "NAME/manifest.json"): "It is a list of files",
    ("deploy", "docker build"): "It pulls base images; test_containers.py builds on local ones",
    ("deploy", "compose.yaml up"): "test_containers.py runs this job",
    ("deploy", "compose.elastic.yaml"): "test_containers.py runs and scales this job",
    ("deploy", "kubectl apply"): "It needs a cluster; test_containers.py validates the manifests",
    ("deploy", "kubectl patch"): "It needs a cluster",
    ("deploy", "sbatch"): "It needs Slurm; test_launchers.py runs the script with a mock srun",
    ("deploy", "--launcher ssh"): "test_launchers.py launches through its own sshd",
    ("deploy", "launch.py"): "It needs MXNet's script and Python 3.8",
    ("devices", "gradmill doctor"): "It needs a GPU; tests/cluster/devices.rs uses a stand-in",
    ("devices", "cargo test"): "It needs a GPU",
    ("frameworks", "torchrun"): "test_frameworks.py runs this example",
    ("gateway", "c++"): "test_gateway.py builds and runs this client",
    ("monitoring", "job: running"): "It is sample output",
    ("network", "sysctl"): "It changes the host's kernel settings",
    ("python", "pip install git+URL"): "It builds the package, as .ci/run does",
    ("python", "pytest"): "It runs these tests",
    ("pytorch", "fashion_mnist.py"): "test_training.py runs this example",
}

# Waits for a line in the log of the latest background job, and fails if that job ends first.
AWAIT_LOG = 'await_log() { until grep -s "$2" "$1"; do kill -0 $!; sleep 0.1; done; }\n'


def is_excused(name, block):
    return any(page == name and text in block for page, text in NOT_RUN)


def blocks(name, language):
    """Returns the blocks of a page that are in `language` and must run."""
    found = blocks_of(PAGES[name])
    return [text for kind, text in found if kind == language and not is_excused(name, text)]


def pages_with(language):
    return [name for name in PAGES if blocks(name, language)]


def test_every_block_is_run_or_has_a_reason_not_to():
    for name, text in NOT_RUN:
        assert sum(text in block.text for block in blocks_of(PAGES[name])) == 1, (name, text)
    for name, page in PAGES.items():
        found = blocks_of(page)
        # `blocks_of` would miss an indented block, or one with another kind of fence.
        assert len(re.findall(r"^\s*(?:```|~~~)", page.read_text(), re.M)) == 2 * len(found), name
        for language, text in found:
            is_tested = language in ("python", "sh", "rust", "json", "yaml")
            assert is_tested or is_excused(name, text), f"nothing tests {name}.md's block:\n{text}"


@pytest.mark.parametrize("name", pages_with("python"))
def test_python_blocks(name, new_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = importlib.import_module("manual").Page(name)
    with mock.patch.dict(os.environ):
        importlib.import_module(f"manual.{name}").check(page, new_job)
    assert not page.remaining, f"manual/{name}.py must run every block"


@pytest.mark.parametrize("name", pages_with("sh"))
def test_shell_blocks(name, tmp_path, monkeypatch):
    script, *pieces = (SETUPS / f"{name}.sh").read_text().split("NEXT_BLOCK")
    assert len(pieces) == len(blocks(name, "sh")), f"manual/{name}.sh must run every block"
    for block, piece in zip(blocks(name, "sh"), pieces, strict=True):
        script += f"{{\n{block}}}{piece}"
    # Some blocks are to be run from a checkout.
    for folder in ["examples", "proto"]:
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_shell(AWAIT_LOG + script, tmp_path)


@pytest.mark.parametrize("name", pages_with("rust"))
def test_rust_blocks_are_in_code_that_cargo_tests(name):
    def without_spacing(code):
        return "".join(code.split())

    files = [ROOT / "tests/manual.rs", *ROOT.glob("examples/*.rs")]
    sources = [without_spacing(file.read_text()) for file in files]
    for block in blocks(name, "rust"):
        is_there = any(without_spacing(block) in source for source in sources)
        assert is_there, f"tests/manual.rs lacks this block:\n{block}"


def test_the_sample_log_line_has_the_fields_of_a_real_one(new_job):
    assert pages_with("json") == ["monitoring"]
    [sample] = map(json.loads, blocks("monitoring", "json"))
    job = new_job(1, GRADMILL_LOG_FORMAT="json")
    log = job.launch(GRADMILL, "train", "--epochs=1")
    [line] = (line for line in log.splitlines() if "epoch 1/1" in line)
    assert json.loads(line).keys() == sample.keys()


def test_prometheus_accepts_the_scrape_config(tmp_path):
    assert pages_with("yaml") == ["monitoring"]
    [config] = blocks("monitoring", "yaml")
    (file := tmp_path / "prometheus.yaml").write_text(config)
    run("promtool", "check", "config", "--syntax-only", file)


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """Returns the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken
