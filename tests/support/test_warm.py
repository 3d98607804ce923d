"""A program cannot tell that it was started warm, except by what is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.helpers import PATIENCE, eventually, is_running, run_python

PROGRAM = """
import atexit, os, sys, threading
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["PLANTED"], input())
atexit.register(print, "at exit", file=sys.stderr)
threading.Thread(target=lambda: (threading.main_thread().join(), print("last"))).start()
sys.exit(3)
"""


@pytest.mark.parametrize(
    "start",
    [["-c", PROGRAM], ["-m", "program"], ["program.py"], ["-u", "program.py"]],
    ids=["code", "module", "script", "option"],
)
def test_it_runs_as_under_a_new_interpreter(start, monkeypatch):
    Path("program.py").write_text(PROGRAM)
    monkeypatch.setenv("PLANTED", "variable")

    def outcome(*python):
        done = subprocess.run([*python, *start, "é"], input=b"line", capture_output=True, timeout=PATIENCE)
        return done.returncode, done.stdout, done.stderr

    assert outcome(*warm.python()) == outcome(sys.executable)


def test_it_has_the_modules_unless_a_variable_that_they_read_has_changed():
    code = "import sys; print('di_mcp' in sys.modules)"
    said = [
        run_python(code, imported=warm.COMMAND, env=variables).stdout.strip()
        for variables in (None, os.environ, os.environ | {"PYTHONPATH": "other"})
    ]
    assert said == [str(sys.platform == "linux")] * 2 + ["False"]


@pytest.mark.parametrize("end", [subprocess.Popen.terminate, subprocess.Popen.kill])
def test_a_signal_ends_the_program_and_is_its_exit_code(end):
    def exit_code(*python):
        code = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
        with subprocess.Popen([*python, "-c", code], stdout=subprocess.PIPE) as process:
            pid = int(process.stdout.readline())
            end(process)
        eventually(lambda: not is_running(pid))
        return process.returncode

    assert exit_code(*warm.python()) == exit_code(sys.executable)
