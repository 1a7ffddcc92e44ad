"""Reads the code blocks of the manual, and runs them as a reader would."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from support import DEADLINE, reserve_port

# The ports that the pages name. A test uses free ones in their place.
PORTS = re.compile(r"\b909[0-3]\b")


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.S | re.M)
    return [Block(*each) for each in found]


def run_shell(script, folder, deadline=DEADLINE):
    """Returns the output of a script that must succeed, and kills whatever it leaves running."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with ExitStack() as stack:
        free = {port: stack.enter_context(reserve_port()) for port in set(PORTS.findall(script))}
        script = PORTS.sub(lambda port: str(free[port[0]].getsockname()[1]), script)
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            shell.wait(deadline)
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    logs = "".join(file.read_text()[-2000:] for file in folder.glob("*.log"))
    assert shell.wait() == 0, output + logs
    return output


def follow(page, folder):
    """Does all that a walk-through says, in one shell, and returns the output.

    A Python block is saved under the name in its first line, and a diff edits the last such file.
    """
    script, name, source = [], None, None
    for language, text in blocks_of(page):
        if language == "sh":
            script.append(text)
            continue
        if language == "python":
            name, source = re.match(r"# (\S+\.py)\n", text)[1], text
        else:
            assert language == "diff"
            lines = text.splitlines()
            old, new = (
                "".join(f"{line[1:]}\n" for line in lines if not line.startswith(other))
                for other in "+-"
            )
            assert source.count(old) == 1
            source = source.replace(old, new)
        script.append(f"printf %s {shlex.quote(source)} >{name}\n")
    return run_shell("".join(script), folder, deadline=2 * DEADLINE)
