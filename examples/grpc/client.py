"""A worker that needs only grpcio. docs/gateway.md explains how to generate the stubs.

python client.py HOST:PORT [ELEMENTS]
"""

import os
import sys
from array import array
from typing import Any

import grpc
import kvstore_pb2 as pb
from kvstore_pb2_grpc import KVStoreStub

PIECE = 1 << 20
TOKEN = [("authorization", f"Bearer {token}")] if (token := os.getenv("GRADMILL_TOKEN")) else []

kv = KVStoreStub(grpc.insecure_channel(sys.argv[1]))


def transfer(values: "array[float]", **call: Any) -> "array[float]":
    """Streams a call and its tensor in pieces, so that the tensor may have any size."""
    data = values.tobytes()
    pieces = [pb.TransferRequest(data=data[at : at + PIECE]) for at in range(0, len(data), PIECE)]
    responses = kv.Transfer(iter([pb.TransferRequest(**call), *pieces]), metadata=TOKEN)
    return array("f", b"".join(response.data for response in responses))


def main() -> None:
    # This stream stays open. If this process dies, the stream ends, which tells the job.
    # It is a local variable, because grpcio can hang if it drops a stream while Python exits.
    attachment = kv.Attach(pb.AttachRequest(), metadata=TOKEN, wait_for_ready=True)
    rank = next(attachment).info.rank

    elements = int(sys.argv[2]) if len(sys.argv) > 2 else 4
    tensors = [pb.Tensor(key=pb.Key(name="w"), shape=[elements])]
    transfer(array("f", [0.0] * elements), init=pb.InitRequest(tensors=tensors))
    for round in range(3):
        gradient = array("f", [rank + 1.0 + round] * elements)
        total = transfer(gradient, push_pull=pb.PushPullRequest(tensors=tensors, round=round))
        print(f"round {round}: {len(total)} elements, from {min(total)} to {max(total)}")
    kv.Close(pb.CloseRequest(), metadata=TOKEN)


if __name__ == "__main__":
    main()
