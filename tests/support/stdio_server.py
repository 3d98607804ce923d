"""Runs the scriptable server on stdio. Its argument is the options of `serve_stdio`, as JSON.

Python compiles a script at every start, but a module only once, so the server itself is imported.
"""

import json
import os
import sys

sys.path.insert(0, os.path.dirname(__file__))  # noqa: PTH120 - pathlib is slow to import

from server import serve_stdio

serve_stdio(**json.loads(sys.argv[1]))
os._exit(0)
