"""`gradmill worker`, driven by stock gRPC clients."""

import shlex
import sys

import gradmill as gm
import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import DEADLINE, GRADMILL, PROTO, ROOT, eventually, run

EXAMPLES = ROOT / "examples/grpc"


def start_gateway(job, *arguments, **variables):
    process = job.process(
        GRADMILL, *arguments, DMLC_ROLE="worker", GRADMILL_LISTEN="127.0.0.1:0", **variables
    )
    process.address = process.await_log(r"listens on (\S+)\n")[1]
    return process


class Client:
    """Calls a method by name, with the fields of its request."""

    def __init__(self, stubs, gateway):
        self.pb, self.gateway = stubs.messages, gateway
        self.channel = grpc.insecure_channel(gateway.address)
        self.stub = stubs.services.KVStoreStub(self.channel)

    def __call__(self, method, timeout=DEADLINE, **fields):
        return getattr(self.stub, method)(
            getattr(self.pb, f"{method}Request")(**fields), timeout=timeout
        )

    def transfer(self, *requests):
        return list(
            self.stub.Transfer(iter([self.pb.TransferRequest(**each) for each in requests]))
        )

    def pull(self, name):
        return self("Pull", keys=[{"name": name}], as_values=True).tensors[0].values


@pytest.fixture
def client(stubs, new_job):
    client = Client(stubs, start_gateway(new_job(1), GRADMILL_KVSTORE="local"))
    client("Init", tensors=[tensor("w", 1, 2)], options={"optimizer": {"name": "sgd", "lr": 1}})
    yield client
    client("Close")
    client.gateway.ends_with(0)


def tensor(name, *values, **fields):
    return {"key": {"name": name}, "shape": [len(values)], "values": values, **fields}


def refused(code, cause):
    return pytest.raises(
        grpc.RpcError, check=lambda error: error.code() == code and cause in error.details()
    )


@pytest.mark.parametrize("elements", [(1 << 20) - 1, 1 << 20, (1 << 20) + 1])
def test_a_grpcio_client_and_a_native_worker_add_up_tensors_around_4_mib(stubs, new_job, elements):
    def work(kv):
        kv.init("w", np.zeros(elements, np.float32))
        ramp = np.arange(elements, dtype=np.float32)
        return [np.unique(kv.pushpull("w", ramp) - ramp).tolist() for _ in range(3)]

    job = new_job(2, 2, GRADMILL_TOKEN="secret").start()
    gateway = start_gateway(job, DMLC_WORKER_ID=0)
    example = job.process(
        sys.executable, EXAMPLES / "client.py", gateway.address, elements, PYTHONPATH=stubs.folder
    )
    assert job.worker(1, work).result(DEADLINE) == [[1], [2], [3]]
    assert f"round 2: {elements} elements, from 3.0 to {elements + 2}.0" in example.ends_with(0)
    gateway.ends_with(0)
    job.ends_with(0)


def test_steps_and_each_of_their_calls_may_be_repeated(client):
    assert [client("BeginStep").number for _ in range(2)] == [0, 0]
    client("Push", tensors=[tensor("w", 9, 9)])
    client("DiscardStep")
    assert client("BeginStep").number == 0
    client("Push", tensors=[tensor("w", 1, 1)])
    assert client.pull("w") == [1, 2]
    with refused(StatusCode.INVALID_ARGUMENT, "step 7"):
        client("CommitStep", number=7)
    for _ in range(2):
        client("CommitStep", number=0, scale=2)
    assert client.pull("w") == [-1, 0]

    assert client("BeginStep").number == 1
    client("Push", tensors=[tensor("w", 1, np.nan)])
    for _ in range(2):
        with refused(StatusCode.ABORTED, "not finite"):
            client("CommitStep", number=1)
    assert client("BeginStep").number == 2
    client("Push", tensors=[tensor("w", 1, 1)])
    client("CommitStep", number=2, skip=True)
    assert client.pull("w") == [-1, 0]


def test_parts_are_given_out_in_turn_and_a_repeat_gives_the_same(client):
    client("BeginStep", parts=2)
    assert [client("NextPart").part for _ in range(2)] == [0, 0]
    for part in range(2):
        client("Push", tensors=[tensor("w", 1, part)])
        replies = [client("NextPart", finished=part, figures={"loss": 1.5}) for _ in range(2)]
        assert replies[0] == replies[1]
    assert not replies[0].HasField("part") and replies[0].totals == {"loss": 3}
    client("CommitStep", number=0)
    assert client.pull("w") == [-1, 1]


def test_a_stock_client_reaches_the_gateway_by_tls_and_not_without(new_job, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=gradmill"
    run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=tmp_path)
    files = {"GRADMILL_TLS_CERT": "cert.pem", "GRADMILL_TLS_KEY": "key.pem"}
    gateway = start_gateway(new_job(1), "--kvstore=local", **files)

    def close(channel):
        channel.unary_unary("/gradmill.v1.KVStore/Close")(b"", timeout=DEADLINE)

    with refused(StatusCode.UNAUTHENTICATED, "needs TLS"):
        close(grpc.insecure_channel(gateway.address))
    trust = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
    close(grpc.secure_channel(gateway.address, trust))
    gateway.ends_with(0)


def test_the_cpp_example(new_job, tmp_path):
    plugin = run("which", "grpc_cpp_plugin").strip()
    run(
        "protoc",
        *PROTO,
        "--cpp_out=.",
        "--grpc_out=.",
        f"--plugin=protoc-gen-grpc={plugin}",
        cwd=tmp_path,
    )
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "grpc++", "protobuf"))
    run(
        "c++",
        "-std=c++17",
        "-I.",
        EXAMPLES / "client.cc",
        "kvstore.pb.cc",
        "kvstore.grpc.pb.cc",
        *flags,
        "-o",
        "client",
        cwd=tmp_path,
    )

    job = new_job(2, GRADMILL_TOKEN="secret").start()
    gateways = [start_gateway(job, DMLC_WORKER_ID=rank) for rank in range(2)]
    clients = [job.process(tmp_path / "client", gateway.address) for gateway in gateways]
    assert [each.ends_with(0) for each in clients] == [
        f"worker {rank} has w = 3\n" for rank in range(2)
    ]
    job.nodes += gateways
    job.ends_with(0)


def test_the_grpcurl_example(new_job):
    gateway = start_gateway(new_job(1), GRADMILL_KVSTORE="local")
    output = "".join(run(EXAMPLES / "grpcurl.sh", gateway.address).split())
    assert "gradmill.v1.KVStore" in output and '"values":[0.5,1.5]' in output
    gateway.ends_with(0)


def test_every_port_has_health_for_all_and_reflection_for_those_with_the_token(stubs, new_job):
    def health(address):
        stub = health_pb2_grpc.HealthStub(grpc.insecure_channel(address))
        return stub.Check(
            health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=DEADLINE
        ).status

    job, serving = new_job(1, GRADMILL_TOKEN="secret"), health_pb2.HealthCheckResponse.SERVING
    gateway = start_gateway(job)
    assert health(gateway.address) == health_pb2.HealthCheckResponse.NOT_SERVING
    job.start()
    eventually(lambda: health(gateway.address) == serving)
    status = job.process(GRADMILL, "status", "--json")
    ports = {
        "gradmill.v1.KVStore": gateway.address,
        "gradmill.cluster.Scheduler": f"127.0.0.1:{job.settings['DMLC_PS_ROOT_PORT']}",
        "gradmill.cluster.Server": status.await_log(r'"address":"(127[^"]+)"')[1],
    }
    for service, address in ports.items():
        assert health(address) == serving
        described = run(
            "grpcurl", "-plaintext", "-H", "authorization: Bearer secret", address, "describe"
        )
        assert f"{service} is a service" in described
        assert "Unauthenticated" in job.process("grpcurl", "-plaintext", address, "list").ends_with(
            1
        )
    with refused(StatusCode.UNAUTHENTICATED, "GRADMILL_TOKEN"):
        Client(stubs, gateway)("GetInfo")


def test_a_gateway_beyond_loopback_needs_a_token(new_job):
    assert "GRADMILL_TOKEN" in new_job(1).process(
        GRADMILL, "worker", "--listen=0.0.0.0:0"
    ).ends_with(1)


def test_every_verb(client):
    assert client("GetInfo").info.store_type == "local"
    client(
        "SetOptimizer",
        optimizer={"name": "adam", "lr": 0.5, "betas": [0, 0], "convention": "mxnet"},
    )
    half = {"key": {"number": 3}, "data_type": "DATA_TYPE_F16", "data": np.float16(2).tobytes()}
    client(
        "Init", tensors=[half], options={"mode": "quorum:1", "grace_seconds": 0, "reduce": "mean"}
    )
    client("SetLearningRate", lr=0.25)
    assert (
        client("PushPull", tensors=[half], weight=4).tensors[0].data == np.float16(1.75).tobytes()
    )

    client("SetOptimizer", keys=[{"name": "w"}])
    client("Push", tensors=[tensor("w", 1, 1), tensor("w", 2, 3)])
    client("Abstain", keys=[{"name": "w"}])
    client("Flush")
    client("Barrier")
    assert client.pull("w") == [3, 4]
    assert client("Broadcast", tensors=[tensor("b", 7, data_type="DATA_TYPE_I64")]).tensors[
        0
    ].values == [7]
    assert client("AllReduce", tensor={"values": [2.5]}, reduce="mean").tensor.values == [2.5]
    assert "no controller" in client("SendCommand", id=1).replies[0].error
    assert client("CountDeadNodes", nodes="servers").count == 0


def test_the_verbs_of_a_table(client):
    def rows(ids, *values):
        return [{"ids": ids, "tensor": tensor("t", *values, shape=[len(ids), 2])}]

    client(
        "InitTable", keys=[{"name": "t"}], dim=2, options={"optimizer": {"name": "sgd", "lr": 1}}
    )
    client("SetRows", tables=rows([2**64 - 1], 5, 6))
    for _ in range(2):
        client("PushRows", tables=rows([7, 2**64 - 1, 7], 1, 2, 1, 1, 3, 4), round=0)
    pulled = client("PullRows", tables=rows([2**64 - 1, 0, 7]), as_values=True).tensors[0]
    assert (pulled.shape, pulled.values) == ([3, 2], [4, 5, 0, 0, -4, -6])
    with refused(StatusCode.INVALID_ARGUMENT, "is a table"):
        client.pull("t")

    client("InitTable", keys=[{"name": "u"}], dim=2, init="normal", admit_after=2, max_rows=64)
    client("PushRows", tables=[{"ids": [1], "tensor": tensor("u", 1, 1, shape=[1, 2])}])
    asked = [{"ids": [1], "tensor": {"key": {"name": "u"}}}]
    assert client("PullRows", tables=asked, as_values=True, missing="zeros").tensors[0].values == [
        0,
        0,
    ]
    client("DeleteRows", tables=[{"ids": [7], "tensor": {"key": {"name": "t"}}}])
    assert client("CountRows", key={"name": "t"}).rows == 1
    batches = [client("ScanRows", key={"name": "t"}, as_values=True)]
    while batches[-1].HasField("next"):
        batches.append(
            client("ScanRows", key={"name": "t"}, cursor=batches[-1].next, as_values=True)
        )
    found = [(each.rows.ids, each.rows.tensor.values) for each in batches if each.rows.ids]
    assert found == [([2**64 - 1], [4, 5])]


def test_rows_past_a_message_go_by_transfer(client):
    client("InitTable", keys=[{"name": "t"}], dim=1000)
    tables = [{"ids": range(2000), "tensor": {"key": {"name": "t"}, "shape": [2000, 1000]}}]
    for verb, data in [("set_rows", bytes(range(250)) * 32_000), ("push_rows", bytes(8_000_000))]:
        client.transfer({verb: {"tables": tables}}, {"data": data})
        _, *pieces = client.transfer({"pull_rows": {"tables": tables}})
        assert b"".join(piece.data for piece in pieces) == data


def test_a_read_only_gateway_serves_pulls_and_ends_with_the_job(stubs, new_job):
    job = new_job(1)
    client = Client(stubs, start_gateway(job, "worker", "--read-only"))

    def work(kv):
        kv.init("w", np.float32([1, 2]))
        assert client("GetInfo").info.read_only
        assert (
            [(info.key.name, info.shape) for info in client("ListKeys").keys],
            client.pull("w"),
        ) == ([("w", [2])], [1, 2])
        for method, fields in [
            ("Push", {"tensors": [tensor("w", 1, 2)]}),
            ("Init", {"tensors": [tensor("v", 1)]}),
            ("Broadcast", {"tensors": [tensor("w", 1, 2)]}),
            ("AllReduce", {"tensor": tensor("w", 1)}),
            ("SetOptimizer", {"optimizer": {"name": "sgd", "lr": 1}}),
            ("Barrier", {}),
            ("SendCommand", {}),
        ]:
            with refused(StatusCode.INVALID_ARGUMENT, "read-only"):
                client(method, **fields)
        with refused(StatusCode.NOT_FOUND, "no key"):
            client.pull("v")
        doomed = Client(stubs, start_gateway(job, "worker", "--read-only"))
        doomed.pull("w")
        doomed("Abort", reason="enough")
        assert "enough" in doomed.gateway.ends_with(1)
        kv.barrier()

    job.run(work)
    client.gateway.ends_with(0)


def test_a_transfer_cuts_several_tensors_anywhere(client):
    headers = [
        {"key": {"name": name}, "shape": [size]}
        for name, size in [("a", 3), ("none", 0), ("b", 600_000)]
    ]
    data = np.arange(600_003, dtype=np.float32).tobytes()
    client.transfer(
        {"init": {"tensors": headers}}, {"data": data[:5]}, {"data": b""}, {"data": data[5:]}
    )
    first, *pieces = client.transfer({"pull": {"keys": [header["key"] for header in headers]}})
    assert [list(each.shape) for each in first.tensors] == [[3], [0], [600_000]]
    assert b"".join(piece.data for piece in pieces) == data
    assert max(len(piece.data) for piece in pieces) == 1 << 20


def test_a_push_that_names_its_round_counts_once(client):
    for _ in range(2):
        client("Push", tensors=[tensor("w", 1, 1)], round=0)
    assert [
        client("PushPull", tensors=[tensor("w", 1, 1)], round=1).tensors[0].values for _ in range(2)
    ] == [[-1, 0]] * 2
    for _ in range(2):
        with refused(StatusCode.ABORTED, "not finite"):
            client("PushPull", tensors=[tensor("w", 1, np.nan)], round=2)
    with refused(StatusCode.INVALID_ARGUMENT, "shape"):
        client("Push", tensors=[tensor("w", 1)], round=3)
    with refused(StatusCode.FAILED_PRECONDITION, "is 3, not 4"):
        client("Push", tensors=[tensor("w", 1, 1)], round=4)
    for past in [1, 2]:
        with refused(StatusCode.FAILED_PRECONDITION, "no repeat"):
            client("Push", tensors=[tensor("w", 1, 1)], round=past)
    with refused(StatusCode.NOT_FOUND, "other"):
        client("Push", tensors=[tensor("other", 1)], round=3)
    assert client.pull("w") == [-1, 0]


def test_a_replacement_counts_its_rounds_on_from_the_lost_worker_s(stubs, new_job):
    job = new_job(1, GRADMILL_ON_WORKER_LOSS="wait").start()
    for first in [0, 1]:
        client = Client(stubs, start_gateway(job))
        client("Init", tensors=[tensor("w", 0)])
        client("SetOptimizer", optimizer={"name": "sgd", "lr": 1})
        assert client("ResumeRound", keys=[{"name": "w"}]).round == first
        pushed = client("PushPull", tensors=[tensor("w", -1)], round=first)
        assert pushed.tensors[0].values == [first + 1]
        client.gateway.child.kill()


def test_a_retry_after_a_deadline_gets_the_result_of_the_first_call(stubs, new_job):
    def work(kv):
        kv.init("w", np.zeros(1, np.float32))
        kv.barrier()
        kv.push("w", np.ones(1, np.float32))

    job = new_job(2).start()
    client, other = Client(stubs, start_gateway(job, DMLC_WORKER_ID=1)), job.worker(0, work)
    client("Init", tensors=[tensor("w", 0)])
    # The client abandons more calls than the gateway has threads.
    for _ in range(300):
        with pytest.raises(grpc.RpcError):
            client("PushPull", timeout=0.01, tensors=[tensor("w", 2)], round=0)
    with refused(StatusCode.DEADLINE_EXCEEDED, ""):
        client("PushPull", timeout=0.5, tensors=[tensor("w", 2)], round=0)
    client("Barrier")
    assert client("PushPull", tensors=[tensor("w", 2)], round=0).tensors[0].values == [3]
    client("Close")
    other.result(DEADLINE)


def test_bad_requests_get_the_standard_codes_and_change_nothing(client):
    invalid, header = (
        StatusCode.INVALID_ARGUMENT,
        {"tensors": [{"key": {"name": "w"}, "shape": [2]}]},
    )
    for code, cause, call in [
        (StatusCode.NOT_FOUND, "not initialised", lambda: client.pull("é" * 20_000)),
        (StatusCode.ALREADY_EXISTS, "already", lambda: client("Init", tensors=[tensor("w", 1)])),
        (invalid, "key is missing", lambda: client("Push", tensors=[{"values": [1]}])),
        (invalid, "8 bytes, but data has 0", lambda: client("Push", **header)),
        (invalid, "not both", lambda: client("Push", tensors=[tensor("w", 1, 2, data=b"x")])),
        (
            invalid,
            "too large",
            lambda: client("Init", tensors=[tensor("x", 1, shape=[1 << 63] * 2)]),
        ),
        (invalid, "no data type", lambda: client("Init", tensors=[tensor("x", 1, data_type=99)])),
        (
            invalid,
            "no i32",
            lambda: client("Init", tensors=[tensor("x", 0.5, data_type="DATA_TYPE_I32")]),
        ),
        (invalid, "lion", lambda: client("SetOptimizer", optimizer={"name": "lion", "lr": 1})),
        (invalid, "no lr", lambda: client("SetOptimizer", optimizer={"name": "sgd"})),
        (
            invalid,
            "eps",
            lambda: client("SetOptimizer", optimizer={"name": "adam", "lr": 1, "eps": np.nan}),
        ),
        (invalid, "timeout", lambda: client("CountDeadNodes", timeout_seconds=-1)),
        (invalid, "starts with its call", lambda: client.transfer({"data": b"x"})),
        (invalid, "8 bytes, but 7", lambda: client.transfer({"push": header}, {"data": bytes(7)})),
        (invalid, "8 bytes, but 9", lambda: client.transfer({"push": header}, {"data": bytes(9)})),
        (invalid, "but 0", lambda: client.transfer({"init": {"tensors": [{"shape": [1 << 50]}]}})),
        (
            StatusCode.OUT_OF_RANGE,
            "too large",
            lambda: client("Push", tensors=[{"data": bytes(65 << 20)}]),
        ),
    ]:
        with refused(code, cause):
            call()
    assert client.pull("w") == [1, 2]


def test_a_client_that_dies_is_a_lost_worker(stubs, new_job):
    job = new_job(2).start()
    gateway = start_gateway(job, DMLC_WORKER_ID=0)
    example = job.process(
        sys.executable, EXAMPLES / "client.py", gateway.address, PYTHONPATH=stubs.folder
    )

    def work(kv):
        kv.init("w", np.zeros(4, np.float32))
        with refused(StatusCode.ALREADY_EXISTS, "attached"):
            next(Client(stubs, gateway)("Attach"))
        example.child.kill()
        kv.barrier()

    with pytest.raises(gm.JobError, match="worker 0 gave up: its client went away"):
        job.worker(1, work).result(DEADLINE)
    gateway.ends_with(1)
    job.ends_with(1)


@pytest.mark.parametrize("by_client", [False, True])
def test_a_failed_job_ends_the_stream_and_the_gateway(stubs, new_job, by_client):
    job = new_job(1).start()
    client = Client(stubs, start_gateway(job))
    attachment = client("Attach")
    assert next(attachment).info.num_workers == 1
    client("Abort", reason="no data") if by_client else job.nodes[1].child.kill()
    cause = "worker 0 gave up: no data" if by_client else "server 0 was lost"
    with refused(StatusCode.INTERNAL, cause):
        next(attachment)
    assert cause in client.gateway.ends_with(1)


def test_a_client_may_go_away_while_its_close_waits_for_the_others(stubs, new_job):
    job = new_job(2).start()
    client = Client(stubs, start_gateway(job, DMLC_WORKER_ID=1))
    attachment = client("Attach")

    def work(kv):
        next(attachment)
        for _ in range(2):
            with refused(StatusCode.DEADLINE_EXCEEDED, ""):
                client("Close", timeout=0.5)
        # This barrier opens only because the client has left the job.
        kv.barrier()
        attachment.cancel()
        with refused(StatusCode.FAILED_PRECONDITION, "closed"):
            client("Barrier")

    job.worker(0, work).result(DEADLINE)
    client.gateway.ends_with(0)
    job.ends_with(0)


def test_a_client_can_end_its_gateway_before_the_job_has_formed(stubs, new_job):
    client = Client(stubs, start_gateway(new_job(2)))
    client("Abort", reason="no data")
    assert "before the job had formed: no data" in client.gateway.ends_with(1)


def test_compression_is_set_between_the_gateway_and_the_servers(client):
    client("SetCompression", push="2bit", threshold=0.25)
    client("Push", tensors=[tensor("w", 3, 0.1)])
    assert client.pull("w") == [0.75, 2]
    with refused(StatusCode.INVALID_ARGUMENT, "not as 1bit"):
        client("SetCompression", pull="1bit", keys=[{"name": "w"}])


def test_a_client_saves_and_loads(stubs, new_job, tmp_path):
    job = new_job(1, GRADMILL_CHECKPOINT_DIR=tmp_path).start()
    client = Client(stubs, start_gateway(job))
    client("Init", tensors=[{"key": {"name": "w"}, "shape": [1], "values": [1]}])
    with refused(StatusCode.NOT_FOUND, "no checkpoint"):
        client("Load", name="latest")
    client("Save", name="a", extra=b"mine")
    client("Push", tensors=[{"key": {"name": "w"}, "shape": [1], "values": [2]}])
    assert client("Load", name="a").extra == b"mine"
    assert client.pull("w") == [1]


def test_a_small_request_for_a_huge_reply_is_refused(client):
    client("Init", tensors=[{"key": {"name": "big"}, "shape": [1 << 18], "data": bytes(1 << 20)}])
    client("InitTable", keys=[{"name": "t"}], dim=250_000)
    pull = {"keys": [{"name": "big"}] * 20_000}
    rows = {"tables": [{"tensor": {"key": {"name": "t"}}, "ids": range(100_000)}]}
    for method, field, request in [("Pull", "pull", pull), ("PullRows", "pull_rows", rows)]:
        with refused(StatusCode.RESOURCE_EXHAUSTED, "256 MiB"):
            client(method, **request)
        with refused(StatusCode.RESOURCE_EXHAUSTED, "1 GiB"):
            client.transfer({field: request})
    twice = client("Pull", keys=[{"name": "w"}] * 2, as_values=True)
    assert [each.values for each in twice.tensors] == [[1, 2]] * 2


def test_a_request_with_too_many_entries_is_refused_before_it_is_decoded(client):
    empty_tensors = b"\x0a\x00" * (30 << 20)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "1048576"):
        client.channel.unary_unary("/gradmill.v1.KVStore/Push")(empty_tensors)
    inside = client.pb.TransferRequest(push={"tensors": [{}] * (2 << 20)}).SerializeToString()
    with refused(StatusCode.RESOURCE_EXHAUSTED, "1048576"):
        list(client.channel.stream_stream("/gradmill.v1.KVStore/Transfer")(iter([inside])))


@pytest.mark.parametrize("method", ["Pull", "Transfer"])
@pytest.mark.parametrize("messages", [[b"\xff\xff"], [b"\x0a\x09cut"], [], [b"", b""]])
def test_a_malformed_request_does_not_pass_for_a_failed_job(client, method, messages):
    with refused(StatusCode.INVALID_ARGUMENT, ""):
        list(client.channel.stream_stream(f"/gradmill.v1.KVStore/{method}")(iter(messages)))
    assert client.pull("w") == [1, 2]
