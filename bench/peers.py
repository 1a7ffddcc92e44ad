"""Installs the systems that gradmill is compared with, where they need their own environment."""

import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

ENVIRONMENTS = Path(__file__).parents[1] / "target/bench"

# For each system, the arguments of each `pip install` command.
INSTALLS = {
    # MXNet runs only with an old NumPy.
    "mxnet": ["mxnet==1.9.1 numpy==1.23.5"],
    # torchft does not import with the latest OpenTelemetry.
    "torchft": ["torch==2.16.0 numpy torchft==0.2.0 opentelemetry-sdk==1.39.1"],
    # TorchRec's own requirements would install the CUDA build of FBGEMM.
    "torchrec": [
        "torch==2.14.0 fbgemm-gpu-cpu==1.9.0 torchmetrics==1.0.3",
        "tensordict tqdm pyre-extensions setuptools<80",
        "--no-deps torchrec==1.9.2",
    ],
}


@cache
def python_for(system: str) -> str:
    """Returns the Python that runs `system`, and installs its environment on first use."""
    if system not in INSTALLS:
        return sys.executable
    venv.create(ENVIRONMENTS / system, with_pip=True)
    python = str(ENVIRONMENTS / system / "bin/python")
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for arguments in INSTALLS[system]:
        subprocess.run([*pip, *arguments.split()], check=True, stdout=sys.stderr)
    return python
