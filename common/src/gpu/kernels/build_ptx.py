"""Compiles kernels.c to the PTX that the binary embeds, and checks what ptxas makes of it.

Run it after any change to the kernels, with the packages of .ci/requirements.txt. That file pins
the first NVRTC of CUDA 12, whose PTX every driver of CUDA 12 and 13 accepts.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent
ELEMENTS = ["f32", "f64", "f16", "bf16", "i32", "i64"]
# With --fmad=false, each product and sum carries a rounding mode, so the driver cannot fuse them.
OPTIONS = ["--gpu-architecture=compute_70", "--fmad=false"]
TARGETS = ["sm_80", "sm_90"]


def package_file(package: str, path: str) -> str:
    """Returns the location of a file of an installed package."""
    return str(distribution(package).locate_file(path))


def compile_ptx(element: str) -> str:
    """Compiles the kernels for one element type with NVRTC, and returns their PTX."""
    folder = package_file("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib")
    # NVRTC opens the builtins by name, and their folder is on no search path.
    ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.12.0")
    nvrtc = ctypes.CDLL(f"{folder}/libnvrtc.so.12")
    source = b"".join((HERE / name).read_bytes() for name in ["cuda.h", "elements.h", "kernels.c"])
    options = [option.encode() for option in [*OPTIONS, f"-DELEMENT={element}"]]
    program = ctypes.c_void_p()

    def output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(f"{element}: {output('ProgramLog')}")
    return output("PTX")


def check_instructions(ptx: str) -> None:
    """Exits if a kernel rounds differently from the CPU, or lacks 16-byte loads and stores."""
    for name, body in re.findall(r"\.entry (\w+)(.*?)^}$", ptx, re.DOTALL | re.MULTILINE):
        if re.search(r"\bfma\.|\.approx\b|\.ftz\b", body):
            sys.exit(f"{name} has an instruction that rounds differently from the CPU")
        for access in ["ld"] if name.startswith("norm") else ["ld", "st"]:
            if not re.search(rf"\b{access}\.global\.(v4\.\w32|v2\.\w64)", body):
                sys.exit(f"{name} has no {access} of 16 bytes")


def assemble(path: Path, target: str) -> None:
    """Assembles the PTX for one GPU architecture, and exits if a kernel uses local memory."""
    ptxas = package_file("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "--verbose", f"--gpu-name={target}", f"--output-file={os.devnull}", str(path)]
    report = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    if set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) != {"0"}:
        sys.exit(f"{path.name} uses local memory on {target}:\n{report}")
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    print(f"{path.name} on {target}: no spills, at most {registers} registers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    for element in ELEMENTS:
        path, ptx = HERE / "ptx" / f"{element}.ptx", compile_ptx(element)
        check_instructions(ptx)
        if not check:
            path.write_text(ptx)
        elif path.read_text() != ptx:
            sys.exit(f"{path.name} is out of date; run {__file__}")
        for target in TARGETS:
            assemble(path, target)


if __name__ == "__main__":
    main()
