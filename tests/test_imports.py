import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import di_mcp


def test_no_module_is_in_an_import_circle():
    """import-linter sees circles between siblings. This sees those through a package's own `__init__` too."""
    graph = grimp.build_graph("di_mcp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("di_mcp.errors") < order.index("di_mcp.api")


@pytest.mark.parametrize("setup", ["pass", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_garbage_collector_as_the_application_set_it(setup):
    program = f"""
import gc
ours = []
{setup}
def state():
    return gc.isenabled(), any(each is ours for each in gc.get_objects())
before = state()
from di_mcp import MCPContainer
assert state() == before, (before, state())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_asking_for_a_name_that_is_missing_does_not_load_the_api_again(monkeypatch):
    monkeypatch.setattr(di_mcp, "MCPClient", "patched")
    assert not hasattr(di_mcp, "missing")
    assert "MCPClient" in dir(di_mcp)
    assert di_mcp.MCPClient == "patched"
