"""Has a warm parent run a program. Its arguments are the parent's socket, and then those of `python`."""

import marshal
import os
import signal
import socket
import sys

request = marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ)))  # noqa: PTH109 - pathlib is slow to import
parent = socket.socket(socket.AF_UNIX)
parent.connect(sys.argv[1])
socket.send_fds(parent, [len(request).to_bytes(8)], [0, 1, 2])
parent.sendall(request)
os.closerange(0, 3)  # A pipe must end when the program closes it.
for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(each, lambda number, _: parent.send(bytes([number])))
code = int(parent.recv(8))
if code < 0:
    if code != -signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
os._exit(code)
