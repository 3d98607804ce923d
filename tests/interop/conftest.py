import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def npm_bin():
    """The folder of the pinned npm servers' programs. It lies in `node_modules`, beside package.json."""
    modules = HERE / "node_modules"
    modules.mkdir(exist_ok=True)
    with FileLock(modules / ".installing", timeout=300):
        installed, wanted = modules / ".installed", (HERE / "package.json").read_text()
        if not installed.exists() or installed.read_text() != wanted:
            quiet = [
                "--no-package-lock",
                "--no-audit",
                "--no-fund",
                "--no-update-notifier",
                "--ignore-scripts",
            ]
            subprocess.run(["npm", "install", *quiet], cwd=HERE, check=True, timeout=300)
            installed.write_text(wanted)
    return modules / ".bin"
