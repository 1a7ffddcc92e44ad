"""How much memory the first server of the job has, which must be on this host."""

import json
import re
import subprocess
from pathlib import Path


def server_bytes(*, peak: bool = False) -> int:
    status = json.loads(subprocess.check_output(["gradmill", "status", "--json"]))
    pid = re.findall(r"\d+", status["members"][0]["process"])[0]
    after = Path(f"/proc/{pid}/status").read_text().split("VmHWM:" if peak else "VmRSS:")[1]
    return int(after.split()[0]) << 10
