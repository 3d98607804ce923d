import pytest

from tests.auth.mocks import Proxy, Site


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path, monkeypatch):
    """No test sees the developer's tokens."""
    for name in ("XDG_STATE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "state"))


@pytest.fixture
def token_path(tmp_path):
    return tmp_path / "state" / "di-mcp" / "tokens.json"


@pytest.fixture
def site(web):
    return Site(web)


@pytest.fixture
def proxy(web):
    return Proxy(web)
