"""Jobs that ssh, mpirun and Slurm start."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import GRADMILL, ROOT, eventually, run


@pytest.fixture
def through_ssh(new_job, tmp_path):
    """Starts a private sshd, and gives a function that launches a job on it as if on two hosts."""
    keys = tmp_path / "ssh"
    keys.mkdir()
    for name in ["host", "user"]:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    owner = new_job(1)
    port = owner.settings["DMLC_PS_ROOT_PORT"]
    settings = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={keys}/user.pub"]
    settings += [f"HostKey={keys}/host", "StrictModes=no", "PidFile=none"]
    sshd = owner.process("/usr/sbin/sshd", "-De", "-f/dev/null", *(f"-o{x}" for x in settings))
    sshd.await_log("Server listening")

    # This wrapper runs the real ssh, with the test's keys in place of the user's.
    (keys / "known").write_text(f"* {(keys / 'host.pub').read_text()}")
    options = f"-F /dev/null -i {keys}/user -o UserKnownHostsFile={keys}/known"
    (keys / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    (keys / "ssh").chmod(0o755)
    (tmp_path / "hosts").write_text(f"# two hosts\r\n127.0.0.1:{port}\r\nlocalhost:{port}\r\n")

    def launch(*arguments, **variables):
        job = new_job(3, 1, PATH=f"{keys}:{os.environ['PATH']}", DMLC_PS_ROOT_URI="", **variables)
        return job.process(GRADMILL, "launch", "--launcher=ssh", "-Hhosts", *arguments)

    return launch


def command_lines():
    lines = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            lines[int(path.parent.name)] = path.read_bytes()
        except OSError:
            continue
    return lines


REPORT = """
import json, os, sys, gradmill
with gradmill.create("dist_sync") as kv:
    names = ["ALL", "OWN", "THEIRS", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    seen = [kv.allreduce(1), sys.argv[1:], os.getcwd(), open("data").read(), *map(os.getenv, names)]
    print(json.dumps([kv.rank, seen]))
"""


def test_arguments_variables_and_files_arrive_as_they_are(through_ssh, tmp_path_factory, tmp_path):
    (tmp_path / "data").write_text("copied")
    odd = ["a b", "it's", '"$(touch pwned)"', "`id`;*", "", "two\nlines", "\\", "-n"]
    folder = tmp_path_factory.mktemp("remote") / "it's $HOME"
    flags = ["--env=ALL", "--env-worker=OWN:a='$b'", "--env-server=THEIRS=1"]
    command = [f"--sync-dst-dir={folder}", *flags, "--", sys.executable, "-c", REPORT, *odd]
    log = through_ssh(*command, ALL="x\ny").ends_with(0)

    common = [3, odd, str(folder), "copied", "x\ny", "a='$b'", None]
    places = [["0", "2", "0"], ["0", "1", "1"], ["1", "2", "0"]]
    reports = dict(map(json.loads, re.findall(r"^\[worker \d\] (\[.*)", log, re.M)))
    assert reports == {rank: common + place for rank, place in enumerate(places)}
    assert not (folder / "pwned").exists()
    assert not list(folder.glob(".gradmill*"))


def test_a_working_folder_that_the_hosts_share_is_not_copied_onto_itself(through_ssh, tmp_path):
    data = tmp_path / "data"
    data.write_text("original")
    before = data.stat()
    log = through_ssh(f"--sync-dst-dir={tmp_path}", "--", "cat", "data").ends_with(0)
    assert log.count("original") == 3
    assert data.stat().st_ctime_ns == before.st_ctime_ns
    assert not list(tmp_path.glob(".gradmill*"))


def test_the_token_is_on_no_command_line_and_nodes_end_with_the_launcher(through_ssh):
    token, endless = os.urandom(8).hex(), "--epochs=987654321"
    wrapper = ["sh", "-c", 'sleep 999 "$0" & "$@"; wait', "987654321"]
    launcher = through_ssh("--", *wrapper, GRADMILL, "train", endless, GRADMILL_TOKEN=token)
    launcher.await_log("epoch 1/")
    lines = command_lines()
    assert not any(token.encode() in line for line in lines.values())
    workers = {pid for pid, line in lines.items() if b"987654321" in line}
    assert len(workers - {launcher.child.pid}) == 3 * 3

    launcher.child.send_signal(signal.SIGKILL)
    eventually(lambda: not any(command_lines().get(pid) for pid in workers))


def test_more_nodes_than_sshd_lets_log_in_at_once(through_ssh):
    log = through_ssh("-n30", "--", "sh", "-c", "echo here").ends_with(0)
    assert log.count("] here") == 30


def test_a_remote_failure_gives_its_exit_code(through_ssh):
    assert "exited with status 7" in through_ssh("--", "sh", "-c", "exit 7").ends_with(7)


def test_one_mpirun_starts_every_role(new_job):
    script = "import os, gradmill\nwith gradmill.create('dist_sync') as kv:\n"
    script += "    print(f\"mpi {os.environ['OMPI_COMM_WORLD_RANK']} is {kv.rank}\\n\", end='')"
    roles = ["-n", "1", GRADMILL, "scheduler", ":", "-n", "2", GRADMILL, "server", ":"]
    roles += ["-n", "4", sys.executable, "-c", script]
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    log = new_job(4, 2).process("mpirun", *options, *roles).ends_with(0)
    assert sorted(re.findall(r"mpi (\d) is (\d)", log)) == list(zip("3456", "3012", strict=True))


SAY_RANK = "with gm.create('dist_sync') as kv: print('rank', kv.rank)"


@pytest.mark.parametrize(
    ("variable", "values", "ranks"),
    [("SLURM_PROCID", "201", "201"), ("PMI_RANK", "201", "201"), ("SLURM_PROCID", "000", None)],
)
def test_workers_take_their_launcher_s_ranks_unless_all_inherit_one(
    new_job, variable, values, ranks
):
    job = new_job(3).start()
    workers = [job.script(SAY_RANK, **{variable: value}) for value in values]
    taken = "".join(re.search(r"rank (\d)", worker.ends_with(0))[1] for worker in workers)
    assert sorted(taken) == list("012")
    assert ranks in (taken, None)


def test_one_script_serves_every_role_as_under_mxnet_s_launcher(new_job):
    job = new_job(2, 2, GRADMILL_TOKEN="secret", PS_HEARTBEAT_INTERVAL=0, PS_HEARTBEAT_TIMEOUT=0)
    roles = ["worker", "worker", "server", "server", "scheduler"]
    nodes = [job.script(SAY_RANK, DMLC_ROLE=role, DMLC_TASK_ID=n) for n, role in enumerate(roles)]
    logs = "".join(node.ends_with(0) for node in nodes)
    assert sorted(re.findall(r"rank (\d)", logs)) == ["0", "1"]


def test_the_slurm_script_runs_a_job(new_job, tmp_path):
    """A mock `srun` starts both tasks on this host."""
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nshift 3\nSLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!\n'
    )
    (tmp_path / "srun").chmod(0o755)
    job = new_job(2, 2)
    # The script works the scheduler's port out from the job's number.
    port = next(port for port in range(20000, 30000) if is_free(port))
    batch = {"SLURM_JOB_ID": port, "SLURM_JOB_NUM_NODES": 2, "SLURM_PROCID": 0}
    path = f"{tmp_path}:{Path(GRADMILL).parent}:{os.environ['PATH']}"
    script = f"import os, gradmill as gm\n{SAY_RANK[:-1]}, os.environ['GRADMILL_JOB'])"
    command = [ROOT / "deploy/slurm.sh", sys.executable, "-c", script]
    log = job.process("bash", *command, PATH=path, SLURMD_NODENAME="localhost", **batch).ends_with(
        0
    )
    assert log.count(f"slurm-{port}-0") == 2


def is_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True


@pytest.mark.skipif(os.geteuid() != 0, reason="a namespace of process ids needs root")
@pytest.mark.parametrize("role", ["server", "worker"])
def test_sigterm_ends_a_script_that_is_process_1(new_job, role):
    job = new_job(2)
    job.process(GRADMILL, "scheduler")
    script = [sys.executable, "-c", "import gradmill; gradmill.create('dist_sync')"]
    outer = job.process("unshare", "--pid", "--kill-child", *script, DMLC_ROLE=role)
    outer.await_log("waiting for")
    pid = outer.child.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
    outer.ends_with(143)
