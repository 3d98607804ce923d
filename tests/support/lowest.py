"""Writes constraints that hold each of our dependencies at its lower bound, for `tox -e lowest`."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
declared = [
    *project["dependencies"],
    *(each for extra in project["optional-dependencies"].values() for each in extra),
]
Path(sys.argv[1]).write_text("".join(re.sub(">=", "==", each) + "\n" for each in declared if ">=" in each))
