"""Checkpoints in S3."""

import http.client
import json
import os
import shutil
import socket
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gradmill as gm
import numpy as np
import pytest
from support import DEADLINE, GRADMILL, eventually, reserve_port
from test_versions import follow


@pytest.fixture
def s3(new_job, tmp_path, monkeypatch):
    """Points the environment at a bucket of a local SeaweedFS."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    roles = [f"{role}.port" for role in ["master", "volume", "filer", "s3"]]
    roles += [f"{role}.grpc" for role in roles]
    reservations = {role: reserve_port() for role in roles}
    ports = {role: each.getsockname()[1] for role, each in reservations.items()}
    credentials = [{"accessKey": "key", "secretKey": "secret"}]
    identity = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    new_job(1).process(
        *[
            "weed",
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ],
        *["-master.volumeSizeLimitMB=100", "-volume.max=20", "-master.peers=none"],
        *[f"-dir={tmp_path}", f"-s3.config={tmp_path}/s3.json"],
        *[f"-{role}={port}" for role, port in ports.items()],
    )

    def has_bucket():
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            url = f"http://127.0.0.1:{ports['filer.port']}/buckets/bucket/"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(urllib.request.Request(url, method="POST")).status == 201

    eventually(has_bucket)
    variables = {
        "GRADMILL_CHECKPOINT_DIR": "s3://bucket/my run",
        "AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    for each in reservations.values():
        each.close()


def test_checkpoints_in_s3(new_job, s3, monkeypatch):
    def create(kv):
        kv.init("w", np.zeros(700_000, np.float32), optimizer=gm.Adam())
        kv.init_table("t", 2)

    def step(kv):
        kv.push_rows("t", [1], np.ones((1, 2), np.float32))
        return kv.pushpull("w", np.arange(700_000, dtype=np.float32) - kv.pull("w") * 1e9)

    def save(kv):
        create(kv)
        with pytest.raises(gm.NoCheckpointError, match="s3://bucket/my run"):
            kv.load("latest")
        for name in ["a", "b=1", "c", "b=1"]:
            step(kv)
            kv.save(name)
        return step(kv)

    def load(kv):
        create(kv)
        assert kv.load("latest") == b""
        assert kv.pull_rows("t", [1]).tolist() == [[2, 2]]
        return step(kv)

    def be_refused(kv):
        with pytest.raises(gm.CheckpointError, match=r"cannot write s3://bucket/my run/d/.*403"):
            kv.save("d")

    job = new_job(2, 2, GRADMILL_CHECKPOINT_KEEP=2)
    np.testing.assert_array_equal(job.run(save), new_job(2, 3).run(load))
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        new_job(1).run(be_refused)
    listed = json.loads(job.process(GRADMILL, "checkpoint", "list", "--json").ends_with(0))
    assert [each["name"] for each in listed["checkpoints"]] == ["c", "b=1"]


def test_a_follower_reads_deltas_from_s3(new_job, s3, stubs):
    follow(new_job(1, 2, GRADMILL_CHECKPOINT_KEEP=2), stubs)


class Link(BaseHTTPRequestHandler):
    """Passes requests on to the bucket. A test overrides a method to spoil some of them."""

    protocol_version = "HTTP/1.1"

    def read_body(self, length):
        return self.rfile.read(length)

    def forward(self):
        body = self.read_body(int(self.headers.get("Content-Length", 0)))
        bucket = http.client.HTTPConnection(self.server.bucket, timeout=DEADLINE)
        bucket.request(self.command, self.path, body, dict(self.headers))
        reply = bucket.getresponse()
        content = reply.read()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if "Content-Length" not in reply.headers:
            self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)
        bucket.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@pytest.fixture
def through(s3, monkeypatch):
    """Puts a `Link` in front of the bucket."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Link) as server:
        server.bucket = os.environ["AWS_ENDPOINT"].removeprefix("http://")
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda link: setattr(server, "RequestHandlerClass", link)
        server.shutdown()


def saves_and_loads(megabytes, names=("a",)):
    def work(kv):
        weights = np.arange(megabytes << 18, dtype=np.float32)
        kv.init("w", weights)
        for name in names:
            kv.save(name, name.encode())
        kv.push("w", -weights)
        assert kv.load("latest") == names[-1].encode()
        np.testing.assert_array_equal(kv.pull("w"), weights)

    return work


def test_a_save_survives_a_link_of_2_megabits(new_job, through):
    """The upload outlasts the 30 s after which the S3 client would give up by default."""

    class Slow(Link):
        def read_body(self, length):
            body = bytearray()
            while chunk := self.rfile.read(min(25_000, length - len(body))):
                body += chunk
                time.sleep(len(chunk) * 8 / 2e6)
            return body

    through(Slow)
    new_job(1).run(saves_and_loads(8))


def test_a_save_survives_refused_deletes(new_job, through):
    class AppendOnly(Link):
        def refuse(self):
            self.send_error(403)

        do_POST = do_DELETE = refuse

    through(AppendOnly)
    new_job(1, 2, GRADMILL_CHECKPOINT_KEEP=1).run(saves_and_loads(1, ["a", "b", "b"]))


def test_a_server_uploads_several_files_at_once(new_job, through):
    both_files = threading.Barrier(2, timeout=DEADLINE / 4)

    class Paired(Link):
        def read_body(self, length):
            if self.command == "PUT" and self.path.endswith(".safetensors"):
                both_files.wait()
            return super().read_body(length)

    through(Paired)
    new_job(1).run(saves_and_loads(20))
    assert not both_files.broken


def test_plain_http_needs_no_certificates(new_job, s3, tmp_path, monkeypatch):
    (empty := tmp_path / "no certificates").mkdir()
    monkeypatch.setenv("SSL_CERT_DIR", str(empty))
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    new_job(1).run(saves_and_loads(1))
