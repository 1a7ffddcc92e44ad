"""The peers that need a Python environment of their own. Each is installed on first use."""

import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

HOME = Path(__file__).parents[1] / "target/bench"

# The arguments of each `pip install`.
INSTALLS = {
    # MXNet runs only with an old NumPy.
    "mxnet": ["mxnet==1.9.1 numpy==1.23.5"],
    # torchft does not import with the latest OpenTelemetry.
    "torchft": ["torch==2.16.0 numpy torchft==0.2.0 opentelemetry-sdk==1.39.1"],
    # TorchRec's own requirements would bring FBGEMM's build for CUDA.
    "torchrec": [
        "torch==2.14.0 fbgemm-gpu-cpu==1.9.0 torchmetrics==1.0.3",
        "tensordict tqdm pyre-extensions setuptools<80",
        "--no-deps torchrec==1.9.2",
    ],
}


@cache
def python_for(system: str) -> str:
    if system not in INSTALLS:
        return sys.executable
    venv.create(HOME / system, with_pip=True)
    python = str(HOME / system / "bin/python")
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for arguments in INSTALLS[system]:
        subprocess.run([*pip, *arguments.split()], check=True, stdout=sys.stderr)
    return python
