"""Measures the memory of the job's first server, which must run on this host."""

import json
import re
import subprocess
from pathlib import Path


def server_bytes(*, peak: bool = False) -> int:
    """Returns the server's resident memory or, with `peak`, the most that it has had."""
    status = json.loads(subprocess.check_output(["gradmill", "status", "--json"]))
    pid = re.findall(r"\d+", status["members"][0]["process"])[0]
    after_label = Path(f"/proc/{pid}/status").read_text().split("VmHWM:" if peak else "VmRSS:")[1]
    return int(after_label.split()[0]) << 10
