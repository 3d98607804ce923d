"""The plugin as another project's pytest loads it."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import di_mcp
import di_mcp.testing
from tests.support.helpers import run_python, write_config


def run_pytest(code):
    Path("test_theirs.py").write_text(textwrap.dedent(code))
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    # The other plugins here import some of the same packages.
    others = [f"-pno:{name}" for name in ("anyio", "langsmith_plugin", "xdist", "xdist.looponfail")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *others], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_loading_the_plugin_imports_nothing_heavy():
    run_pytest("""
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.startswith("di_mcp")}
            assert ours == {"di_mcp", "di_mcp.testing", "di_mcp.testing.plugin"}
            assert not {"pydantic", "mcp_types", "dependency_injector", "httpx", "yaml"} & sys.modules.keys()
    """)


def test_each_test_gets_a_fresh_application_container_that_is_closed_and_unwired():
    write_config(clients={"srv": {"url": "${UNSET_ADDRESS}"}})
    run_pytest("""
        import pytest
        from dependency_injector import containers, providers
        from dependency_injector.wiring import Provide, inject
        from di_mcp import ClientClosedError, MCPContainer

        log, used = [], []

        def pool():
            yield
            log.append("closed")

        class App(containers.DeclarativeContainer):
            mcp = providers.Container(MCPContainer)
            own = providers.Resource(pool)

        @inject
        def injected(tools=Provide[App.mcp.sync_tools]):
            return tools

        @pytest.fixture
        def mcp_container_factory():
            return App

        @pytest.mark.parametrize("answer", ["one", "two"])
        def test_use(mcp_container, fake_mcp, answer):
            def ask():
                return answer

            fake = fake_mcp("srv", ask)
            mcp_container.wire(modules=[__name__])
            mcp_container.init_resources()
            assert injected().call("srv_ask").text == answer
            assert len(fake.calls) == 1
            used.append(injected())

        def test_afterwards():
            assert log == ["closed", "closed"]
            assert isinstance(injected(), Provide)
            for tools in used:
                with pytest.raises(ClientClosedError):
                    tools.call("srv_ask")
    """)


@pytest.mark.parametrize("package", [di_mcp, di_mcp.testing])
def test_every_lazy_name_resolves(package):
    assert all(getattr(package, name) is not None for name in package.__all__)
    with pytest.raises(AttributeError, match="Misspelt"):
        _ = package.Misspelt


def test_pytest_starts_without_a_warning_in_a_process_that_has_imported_the_package():
    Path("test_theirs.py").write_text("def test_nothing(): pass")
    # Only an installed package has the list of files that makes pytest ask for the rewriting.
    run_python("""
        import di_mcp, pytest

        class Installed:
            def pytest_configure(self):
                pytest.register_assert_rewrite("di_mcp")

        raise SystemExit(pytest.main(["-Werror", "-pno:langsmith_plugin"], plugins=[Installed()]))
    """)
