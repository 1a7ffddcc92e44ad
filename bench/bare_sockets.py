"""Sends the bytes of a `resnet50` step through bare TCP on loopback, with no framing and no sums.

It prints the median step in milliseconds, which is a lower bound for any parameter server that uses
sockets on this machine.
"""

import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jobs import RESNET50_ELEMENTS

SLICE_BYTES = 1 << 20
WORKERS = 2
STEPS = 20


def slices() -> list[memoryview]:
    model = np.ones(RESNET50_ELEMENTS, np.float32).data.cast("B")
    return [model[start : start + SLICE_BYTES] for start in range(0, len(model), SLICE_BYTES)]


def send(connection: socket.socket, parts: list[memoryview]) -> None:
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket, parts: list[memoryview]) -> None:
    for part in parts:
        connection.recv_into(part, flags=socket.MSG_WAITALL)


def main() -> None:
    weights = slices()
    tasks = []
    times = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(WORKERS):
            worker = socket.create_connection(listener.getsockname())
            server, _address = listener.accept()
            # A server needs no more than one slice of a gradient at a time.
            scratch = memoryview(bytearray(SLICE_BYTES))
            tasks += [
                (send, worker, slices()),
                (receive, server, [scratch[: len(part)] for part in weights]),
                (send, server, weights),
                (receive, worker, slices()),
            ]
    with ThreadPoolExecutor(len(tasks)) as threads:
        for _ in range(STEPS):
            start = time.perf_counter()
            for running in [threads.submit(*task) for task in tasks]:
                running.result()
            times.append(time.perf_counter() - start)
    print(1000 * statistics.median(times))


if __name__ == "__main__":
    main()
