"""Runs Python code in a child whose memory and CPU time are capped, to show that a limit refuses early."""

import subprocess
import textwrap

from tests.support import warm

# Windows has no such caps, and macOS ignores the one on memory. There the code only has to end.
_CAPS = """
import sys
sys.stdout.reconfigure(encoding="utf-8")
sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, ({memory}, {memory}))
    resource.setrlimit(resource.RLIMIT_CPU, ({cpu_seconds}, {cpu_seconds}))
"""


def run_capped(code, *args, megabytes=400, cpu_seconds=18):
    """Return what the code prints. It runs in the current folder, and must end without an error."""
    caps = _CAPS.format(memory=megabytes * 2**20, cpu_seconds=cpu_seconds)
    command = [*warm.python(warm.LIBRARY), "-c", caps + textwrap.dedent(code), *map(str, args)]
    child = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert child.returncode == 0, f"the child ended with {child.returncode}: {child.stderr[-2000:]}"
    return child.stdout
