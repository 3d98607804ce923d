"""Schemas, and ways to generate, import and type-check a module."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import MYPY, ROOT, cli, write_config

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(required=None, optional=None, **keywords):
    properties = (required or {}) | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required or {}), **keywords}


def tool(name, inputs=None, outputs=None, **more):
    """The scriptable server answers with the tool's name as text, and the arguments as structured content."""
    output = {} if outputs is None else {"outputSchema": outputs}
    return {"name": name, "inputSchema": inputs or record(), **output, **more}


def generate(folder, clients, name="typed"):
    """Run the command on live servers, and return the module that it wrote."""
    write_config(folder / "mcp.yaml", clients=clients)
    done = cli("generate", "--output", f"{name}.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    return load(folder / f"{name}.py")


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def methods(cls):
    return {name: method for name, method in vars(cls).items() if not name.startswith("_")}


def assert_mypy_accepts(*paths):
    """`--strict` reports an ignore that is not needed, so each one in a file asserts a rejection."""
    done = subprocess.run(
        [sys.executable, "-m", *MYPY, *map(str, paths)],
        capture_output=True,
        text=True,
        cwd=Path(paths[0]).parent,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        timeout=110,
    )
    assert done.returncode == 0, done.stdout[:5000] + done.stderr
