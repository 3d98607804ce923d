"""A program that loads configs on request, each in a fork whose memory and CPU time are capped.

Each line of its input is a JSON list of a folder and the files to load there. It writes what came of that to
`outcome.txt` in the folder, and answers with the fork's exit code. Only the first load waits for the imports.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from di_mcp import ConfigError, MCPSettings

MEMORY, CPU_SECONDS = 400 * 2**20, 20


def load(folder, *names):
    os.chdir(folder)
    try:
        clients = MCPSettings.load(*names).clients.values()
        outcome = f"arguments of {[len(each) for client in clients for each in client.args]} characters"
    except ConfigError as error:
        outcome = str(error)
    Path("outcome.txt").write_text(outcome, encoding="utf-8")


def load_capped(*request):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    load(*request)


if __name__ == "__main__":
    MCPSettings()  # This builds the validators.
    for request in map(json.loads, sys.stdin):
        if sys.platform == "linux":
            fork = multiprocessing.get_context("fork").Process(target=load_capped, args=request)
            fork.start()
            fork.join()
            print(fork.exitcode, flush=True)
        else:  # Windows has no such caps, and macOS ignores the one on memory. There a load only has to end.
            load(*request)
            print(0, flush=True)
