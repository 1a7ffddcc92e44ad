"""The image, Compose and Kubernetes. The image uses the binary that `cargo test` has built."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tarfile

import kubernetes_validate
import pytest
import yaml
from support import ROOT, eventually, run

DEPLOY = ROOT / "deploy"


def works(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if not works("docker", "info"):
        pytest.skip("there is no Docker engine")
    context, name = tmp_path_factory.mktemp("context"), f"gradmill-test-{secrets.token_hex(4)}"
    run("strip", "-o", context / "gradmill", ROOT / "target/debug/gradmill")
    shutil.copytree(DEPLOY, context / "deploy")
    shutil.copy(ROOT / ".dockerignore", context)
    # The base image is made from the host's C library, so that no image has to be pulled.
    with tarfile.open(context / "base.tar", "w", dereference=True) as base:
        for library in re.findall(r"/\S+", run("ldd", context / "gradmill")):
            base.add(library)
    run("docker", "import", context / "base.tar", f"{name}-base")
    options = ["--target=prebuilt", f"--build-arg=RUNTIME_IMAGE={name}-base", f"--tag={name}"]
    run("docker", "build", "--file", context / "deploy/Dockerfile", *options, context)
    yield name
    run("docker", "rmi", name, f"{name}-base")


def test_the_documented_build_gives_an_image_with_certificates(image, tmp_path):
    """Rust's image is replaced by a shell and a mock `cargo`, which copies the built binary."""
    (context := tmp_path / "context").mkdir()
    shutil.copytree(DEPLOY, context / "deploy")
    shutil.copy(ROOT / ".dockerignore", context)
    run("strip", "-o", tmp_path / "built", ROOT / "target/debug/gradmill")
    (tmp_path / "cargo").write_text("#!/bin/sh\n/bin/install -D /built target/release/gradmill\n")
    (tmp_path / "cargo").chmod(0o755)
    programs, certificates = ["/bin/sh", "/bin/install"], "/etc/ssl/certs/ca-certificates.crt"
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", *programs)))
    with tarfile.open(tmp_path / "base.tar", "w", dereference=True) as base:
        for file in [*programs, *libraries, certificates]:
            base.add(file)
        base.add(tmp_path / "cargo", "bin/cargo")
        base.add(tmp_path / "built", "built")
    run("docker", "import", "--change=ENV PATH=/bin", tmp_path / "base.tar", f"{image}-rust")
    bases = [f"--build-arg=BUILD_IMAGE={image}-rust", f"--build-arg=RUNTIME_IMAGE={image}-base"]
    try:
        run(
            "docker", "build", "-f", "deploy/Dockerfile", f"-t{image}-all", *bases, ".", cwd=context
        )
        assert "gradmill" in run("docker", "run", f"--name={image}", f"{image}-all", "--version")
        run("docker", "cp", f"{image}:{certificates}", tmp_path / "copied")
        assert "BEGIN CERTIFICATE" in (tmp_path / "copied").read_text()
    finally:
        subprocess.run(["docker", "rm", image], capture_output=True)
        subprocess.run(["docker", "rmi", f"{image}-all", f"{image}-rust"], capture_output=True)


class Compose:
    def __init__(self, image, files, variables):
        program = ["docker", "compose"] if works("docker", "compose") else ["docker-compose"]
        files = [f"--file={DEPLOY / name}" for name in files]
        self._prefix = [*program, f"--project-name={image}", *files]
        self._variables = {**os.environ, "GRADMILL_IMAGE": image, "GRADMILL_TOKEN": "secret"}
        self._variables.update(variables)

    def __call__(self, *arguments):
        return run(*self._prefix, *arguments, env=self._variables).strip()

    def containers(self, *services):
        return [self("ps", "--all", "--quiet", service) for service in services]


@pytest.fixture
def compose(image):
    made = []

    def make(*overrides, base="compose.yaml", **variables):
        made.append(Compose(image, [base, *overrides], variables))
        return made[-1]

    yield make
    for each in made:
        print(each("logs", "--no-color", "--tail=20"))
        each("down", "--volumes", "--timeout=1")


def state(container):
    return json.loads(run("docker", "inspect", container))[0]["State"]


def log(container):
    return run("docker", "logs", container, stderr=subprocess.STDOUT)


def test_compose_trains_through_the_loss_of_a_server(compose):
    job = compose(EPOCHS="200")
    names = ["server-0", "scheduler", "server-1", "worker-0", "worker-1"]
    job("up", "--no-start")
    victim, *others = job.containers(*names)
    run("docker", "start", victim, *others)
    eventually(lambda: "epoch 2/" in log(others[2]))
    run("docker", "kill", victim)

    assert run("docker", "wait", *others).split() == ["0"] * 4
    assert "server 0 was lost" in log(others[0])
    assert float(re.search(r"test accuracy: (\S+)", log(others[2]))[1]) >= 0.95
    assert "round-2400" in job("run", "--rm", "-T", "server-1", "checkpoint", "list")


def test_compose_scales_a_running_job(compose):
    job = compose(base="compose.elastic.yaml", EPOCHS="1000000")

    def scale(workers, servers):
        job("up", "--detach", f"--scale=worker={workers}", f"--scale=server={servers}")
        [scheduler] = job.containers("scheduler")

        def is_reached():
            command = ["docker", "exec", scheduler, "/usr/local/bin/gradmill", "status", "--json"]
            members = json.loads(subprocess.run(command, capture_output=True).stdout or "{}")
            alive = [each for each in members.get("members", []) if each["state"] == "alive"]
            busy = [sum(each[work] > 0 for each in alive) for work in ["parts", "shards"]]
            return busy == [workers, servers]

        eventually(is_reached)
        return scheduler

    assert len({scale(2, 2), scale(4, 3), scale(3, 2)}) == 1
    assert "has drained" in log(*job.containers("scheduler"))


def test_plain_clients_work_through_gateways(compose, stubs, new_job):
    job = compose("compose.gateway.yaml", GATEWAY_PORT_0="", GATEWAY_PORT_1="")
    job("up", "--detach")
    containers = job.containers("scheduler", "server-0", "server-1", "worker-0", "worker-1")
    eventually(lambda: all(state(each)["Health"]["Status"] == "healthy" for each in containers))

    host = new_job(2, GRADMILL_TOKEN="secret", PYTHONPATH=stubs.folder)
    addresses = [run("docker", "port", each, "9092").strip() for each in containers[3:]]
    example = ROOT / "examples/grpc/client.py"
    for client in [host.process(sys.executable, example, address) for address in addresses]:
        assert "round 2: 4 elements, from 7.0 to 7.0" in client.ends_with(0)
    assert run("docker", "wait", *containers).split() == ["0"] * 5


def test_sigterm_ends_a_container_s_first_process(compose):
    job = compose()
    job("up", "--detach", "scheduler", "server-0", "worker-0")
    containers = job.containers("scheduler", "server-0", "worker-0")
    eventually(lambda: all("waiting for" in log(each) for each in containers))
    run("docker", "stop", "--timeout=60", *containers)
    assert [state(each)["ExitCode"] for each in containers] == [143] * 3


def test_the_gpu_override_keeps_the_other_settings(compose):
    server = yaml.safe_load(compose("compose.gpu.yaml")("config"))["services"]["server-1"]
    assert {"GRADMILL_DEVICE", "GRADMILL_REPLICAS"} <= server["environment"].keys()


def test_the_manifests_fit_the_kubernetes_schemas():
    resources = list(yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes")))
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), True)

    [settings] = [each for each in resources if each["kind"] == "ConfigMap"]
    jobs = {each["metadata"]["name"]: each["spec"] for each in resources if each["kind"] == "Job"}
    for role in ["server", "worker"]:
        job, count = jobs[f"gradmill-{role}s"], int(settings["data"][f"DMLC_NUM_{role.upper()}"])
        assert job["completions"] == job["parallelism"] == count
    for job in jobs.values():
        [container] = job["template"]["spec"]["containers"]
        assert container["envFrom"] == [{"configMapRef": {"name": settings["metadata"]["name"]}}]

    jobs["gradmill-workers"]["paralelism"] = 2
    with pytest.raises(kubernetes_validate.ValidationError):
        for resource in resources:
            kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), True)
