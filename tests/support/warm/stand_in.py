"""Has a warm parent run a program. Its arguments are the parent's socket, and then those of `python`.

`signal`, `socket` and `pathlib` would take longer to import than all the rest takes to run.
"""

import _signal as signal
import _socket as socket
import marshal
import os
import sys

request = marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ)))  # noqa: PTH109
streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
parent = socket.socket(socket.AF_UNIX)
parent.connect(sys.argv[1])
parent.sendmsg([len(request).to_bytes(8)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, streams)])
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
