"""Times saving and loading 2 GB of weights and rows, against plain files of the same size.

GRADMILL_CHECKPOINT_DIR=FOLDER gradmill launch -n 1 -s 1 -- python bench/checkpoints.py
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gradmill as gm
import numpy as np

FOLDER = Path(os.environ["GRADMILL_CHECKPOINT_DIR"])
DENSE_ELEMENTS = 64 << 20
ROWS = 7_000_000
DIM = 64
BATCH = 8192
CHUNK_BYTES = 16 << 20
REPEATS = 5


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def files_of(name: str) -> list[Path]:
    return [path for path in (FOLDER / name).rglob("*") if path.is_file()]


def bytes_of(name: str) -> int:
    return sum(path.stat().st_size for path in files_of(name))


def write_plainly(size: int) -> None:
    chunk = np.random.default_rng(0).bytes(CHUNK_BYTES)
    with (FOLDER / "plain/bytes").open("wb", buffering=0) as file:
        for _ in range(size // CHUNK_BYTES):
            file.write(chunk)
        os.fsync(file.fileno())


def read_and_discard() -> None:
    """Reads the plain file into one reused buffer. Unlike a load, this needs no new memory."""
    chunk = bytearray(CHUNK_BYTES)
    with (FOLDER / "plain/bytes").open("rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def drop_from_cache(name: str) -> None:
    for path in files_of(name):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_with_plain_files(kv: gm.KVStore) -> None:
    samples = []
    for _ in range(REPEATS):
        for name in ["plain", "full"]:
            shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / "plain").mkdir(parents=True)
        os.sync()
        save = seconds(lambda: kv.save("full"))
        write = seconds(lambda: write_plainly(bytes_of("full")))
        for name in ["plain", "full"]:
            drop_from_cache(name)
        load = seconds(lambda: kv.load("full"))
        read = seconds((FOLDER / "plain/bytes").read_bytes)
        drop_from_cache("plain")
        samples.append((save, write, load, read, seconds(read_and_discard)))
    save, write, load, read, discard = map(statistics.median, zip(*samples, strict=True))
    print(f"{bytes_of('full') / 1e9:.2f} GB")
    print(f"save {save:.2f} s, plain write {write:.2f} s: {write / save:.0%} of its speed")
    print(f"load {load:.2f} s, plain read {read:.2f} s: {read / load:.0%} of its speed")
    print(f"a read that keeps nothing {discard:.2f} s: {discard / load:.0%} of its speed")
    shutil.rmtree(FOLDER / "plain")


def save_while_training(kv: gm.KVStore, step: Callable[[], None]) -> None:
    usual = statistics.median(seconds(step) for _ in range(10))
    pauses = []
    steps = []
    for number in range(REPEATS):
        pauses.append(seconds(partial(kv.save_async, f"async-{number}")))
        while not (FOLDER / f"async-{number}/manifest.json").exists():
            steps.append(seconds(step))
        shutil.rmtree(FOLDER / f"async-{number - 1}", ignore_errors=True)
    print(f"save_async holds training for {1000 * max(pauses):.1f} ms at most")
    print(
        f"a step takes {1000 * usual:.0f} ms, and while it writes "
        f"{1000 * statistics.median(steps):.0f} ms, or {1000 * max(steps):.0f} ms at most"
    )


def follow_deltas(kv: gm.KVStore, change_rows: Callable[[int], None]) -> None:
    kv.save("base")
    command = [sys.executable, "-m", "gradmill", "serve", "--follow", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as follower:
        log = iter(follower.stderr or [])

        def await_switch(name: str) -> None:
            next(line for line in log if re.search(f"serving {name},", line))

        await_switch("base")
        lags = []
        for number in range(REPEATS):
            change_rows(ROWS // 100)
            name = f"delta-{number}"
            kv.save(name, delta=True)
            await_switch(name)
            lags.append(time.time() - (FOLDER / name / "manifest.json").stat().st_mtime)
        follower.terminate()
    print(f"a delta of 1% of the rows is {bytes_of('delta-0') / bytes_of('base'):.2%} of its base")
    print(f"a follower serves it {1000 * max(lags):.0f} ms after its commit at most")


with gm.create("dist_sync") as kv:
    rng = np.random.default_rng(0)
    weights = rng.random(DENSE_ELEMENTS, np.float32)
    gradient = np.ones(DENSE_ELEMENTS, np.float32)
    rows = rng.random((BATCH, DIM), np.float32)
    kv.set_optimizer(gm.SGD(lr=0.1))
    kv.init("w", weights)
    kv.init_table("t", DIM)
    for start in range(0, ROWS, BATCH):
        kv.push_rows("t", np.arange(start, start + BATCH), rows)

    def change_rows(count: int) -> None:
        for _ in range(0, count, BATCH):
            kv.push_rows("t", rng.integers(ROWS, size=BATCH), rows)

    def step() -> None:
        change_rows(BATCH)
        kv.pushpull("w", gradient, out=weights)

    compare_with_plain_files(kv)
    save_while_training(kv, step)
    follow_deltas(kv, change_rows)
