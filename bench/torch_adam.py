"""Times torch.optim.Adam(fused=True) as `gradmill bench kernels` times its own Adam."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

SAMPLES = 9
CALLS = 20
SLICE_ELEMENTS = 1 << 18


def median_ms(call: Callable[[], object], device: torch.device) -> float:
    def sample() -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) * 1e3 / CALLS

    sample()
    return statistics.median(sample() for _ in range(SAMPLES))


def adam(elements: int, tensor_elements: int, device: torch.device) -> Callable[[], object]:
    sizes = [min(tensor_elements, elements - at) for at in range(0, elements, tensor_elements)]
    parameters = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.Adam(parameters, lr=0.1, fused=True)
    return lambda: optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--elements", type=int, default=100_000_000)
    options = parser.parse_args()
    elements = options.elements
    device = options.device

    source = torch.randn(elements, device=device)
    target = torch.empty(elements, device=device)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(device)}")
    for name, bytes_per_element, call in [
        ("copy", 8, lambda: target.copy_(source)),
        ("fused Adam, one tensor", 28, adam(elements, elements, device)),
        ("fused Adam, 1 MiB tensors", 28, adam(elements, SLICE_ELEMENTS, device)),
    ]:
        ms = median_ms(call, device)
        print(f"{name:<26} {ms:>9.3f} ms {elements * bytes_per_element / ms / 1e6:>9.1f} GB/s")


if __name__ == "__main__":
    main()
