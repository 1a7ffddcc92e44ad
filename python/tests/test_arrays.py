"""What the store takes as an array."""

import array
import tracemalloc

import gradmill as gm
import numpy as np
import pytest
import torch

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3), (300_000,)])
def test_numpy_arrays_of_every_type_and_shape(kv, dtype, shape):
    value = (np.arange(int(np.prod(shape))) % 100 + 1).astype(dtype).reshape(shape)
    kv.init("w", np.zeros_like(value))
    result = kv.pushpull("w", [value, value])
    assert (result.dtype, result.shape) == (value.dtype, shape)
    assert np.array_equal(result, 2 * value)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_tensors_in_and_out(kv, dtype, device):
    value = torch.arange(6, device=device).to(dtype).view(2, 3)
    kv.init(["w", "scalar"], [value, value[1, 1]])
    pulled, scalar = kv.pull(["w", "scalar"])
    assert (pulled.dtype, pulled.device, scalar.item()) == (dtype, value.device, 4)
    assert torch.equal(pulled, value)

    transposed = torch.zeros(3, 2, dtype=dtype, device=device).T
    assert kv.pushpull_async("w", value.T.contiguous().T, out=transposed).wait() is transposed
    assert torch.equal(transposed, value)


def test_a_parameter_can_be_pushed_and_pulled_into(kv):
    parameter = torch.nn.Parameter(torch.ones(3))
    kv.init("w", parameter, optimizer=gm.SGD(lr=0.25))
    kv.pushpull("w", parameter, out=parameter)
    assert parameter.tolist() == [0.75] * 3


def test_strided_swapped_and_unaligned_arrays(kv):
    matrix = np.arange(24, dtype=np.float32).reshape(4, 6)
    unaligned = np.frombuffer(bytearray(49), np.float32, offset=1).reshape(4, 3)
    unaligned[:] = 7
    kv.init("w", np.zeros((4, 3), np.float32))
    for value in [
        matrix[::-1, ::2],
        np.asfortranarray(matrix[:, :3]),
        matrix[:, 3:].astype(">f4"),
        unaligned,
    ]:
        expected, out = value.copy(), np.zeros((4, 6), np.float32)
        kv.pushpull("w", value, out=[out[:, 1::2], value])
        assert np.array_equal(out[:, 1::2], expected) and np.array_equal(value, expected)
        assert not out[:, ::2].any()


def test_buffer_and_dlpack_objects(kv):
    kv.init("w", array.array("f", [1, 2]))
    as_buffer, as_dlpack = array.array("f", [0, 0]), np.zeros(2, np.float32)
    kv.pushpull(
        "w", OnlyDLPack(np.float32([3, 4])), out=[memoryview(as_buffer), OnlyDLPack(as_dlpack)]
    )
    assert as_buffer.tolist() == as_dlpack.tolist() == [3, 4]


def test_contiguous_memory_is_not_copied(new_job):
    job = new_job(1).start()
    log = job.script("""
        mib = lambda name: int(open("/proc/self/status").read().split(name)[1].split()[0]) >> 10
        # The server's pages, in which the worker reads the result, count as resident here too.
        peak = lambda: mib("VmHWM:") - mib("RssShmem:")
        kv, value = gm.create("dist_sync"), np.ones(100 << 20, np.float32)
        before = peak()
        kv.init("w", value)
        kv.pushpull("w", value, out=value)
        print("grew by", peak() - before)
    """).ends_with(0)
    assert int(log.split()[-1]) < 200, "MiB, for an array of 400"


def test_push_is_done_with_its_value_when_it_returns(new_job):
    def work(kv):
        value = np.ones(1 << 22, np.float32)
        kv.init("w", value)
        kv.push("w", value)
        value[:] = 100
        return np.unique(kv.pull("w")).tolist()

    assert new_job(2).run(work) == [[2], [2]]


def test_outputs_may_overlap_values_in_any_way(kv):
    size = 12 << 20
    memory = np.arange(2 * size, dtype=np.int32)
    first, second = memory[:size], memory[size:]
    kv.init(["a", "b"], [first, second])
    kv.pushpull(["a", "b"], [first, second], out=[second, first])
    assert np.array_equal(memory, np.roll(np.arange(2 * size), size))
    kv.pushpull("a", second, out=memory[size // 2 :][:size])
    assert np.array_equal(memory[size // 2 :][:size], np.arange(size))


def test_a_call_keeps_its_arrays_alive_and_then_lets_go(kv):
    kv.init("w", np.zeros(1 << 20, np.float32))
    tracemalloc.start()
    for _ in range(20):
        handle = kv.pushpull_async("w", np.full(1 << 20, 5, np.float32))
        assert (handle.wait() == 5).all() and handle.wait() is handle.wait()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 5 * (4 << 20)


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (np.broadcast_to(np.float32(0), (4,)), "read-only"),
        (np.frombuffer(bytes(16), np.float32), "read-only"),
        (memoryview(bytes(16)).cast("f"), "read-only"),
        (torch.zeros(1).expand(4), "expanded"),
        (np.zeros((2, 2), np.float32), r"shape \[4\], got f32 of shape \[2, 2\]"),
        (np.zeros(4), "expected f32 .* got f64"),
        (np.zeros(4, np.uint8), "uint8"),
        (torch.zeros(4, dtype=torch.bool), "bool"),
        (torch.zeros(4).to_sparse(), "dense"),
        (1.0, "must be an array"),
        ("text", "str cannot be used"),
    ],
)
def test_a_bad_output_is_refused_and_does_not_use_the_turn(kv, out, cause):
    ones = np.ones(4, np.float32)
    kv.init("w", ones, optimizer=gm.SGD(lr=1))
    with pytest.raises(gm.InvalidError, match=cause):
        kv.pushpull("w", ones, out=out)
    assert np.array_equal(kv.pull("w"), ones)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_an_unaligned_tensor_is_a_value_and_an_output_like_any_other(kv, dtype):
    tensor = torch.frombuffer(bytearray(1 + 3 * dtype.itemsize), dtype=dtype, offset=1)
    tensor.copy_(torch.arange(3))
    kv.init("w", tensor, optimizer=gm.SGD(lr=2))
    kv.pushpull("w", tensor, out=tensor)
    assert tensor.tolist() == [0, -1, -2]


def test_every_refusal_of_an_array_names_its_key(kv):
    good, keys, ids = np.zeros((1, 2), np.float32), ["fine", "culprit"], [[0], [0]]
    kv.init(keys, [good, good])
    for bad in ["text", np.zeros((1, 2), bool), torch.zeros(1, 2).to_sparse(), np.zeros(3)]:
        arrays = [good.copy(), bad]
        calls = [
            (kv.push, keys, arrays),
            (kv.pull, keys, arrays),
            (kv.pushpull, keys, arrays),
            (kv.pushpull_async, keys, [good, good], arrays),
            (kv.push, "culprit", arrays),
            (kv.broadcast, keys, arrays),
            (kv.push_rows, keys, ids, arrays),
            (kv.pull_rows, keys, ids, arrays),
        ]
        for call, *arguments in calls:
            with pytest.raises(gm.InvalidError, match=r"key .culprit."):
                call(*arguments)
    with pytest.raises(gm.InvalidError, match=r"key .new."):
        kv.init("new", np.zeros(1, bool))
