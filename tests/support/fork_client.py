"""Stands in for `python`: run it as `fork_client.py SOCKET ARGUMENT...`.

The fork server's child gets this process's streams, folder, environment and process group, and this
process ends as the child did. Signal the group: of signals to this process, only SIGKILL reaches
the child. Only built-in modules are imported, to start quickly.
"""

import _signal
import _socket
import marshal
import os
import sys


def main(address, *arguments):
    for number in (_signal.SIGINT, _signal.SIGTERM):
        _signal.signal(number, _signal.SIG_IGN)
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(address)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    connection.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    command = marshal.dumps((arguments, os.getcwd(), dict(os.environ), os.getpgrp()))
    connection.sendall(len(command).to_bytes(4, "big") + command)
    code = int(connection.recv(16))
    if code < 0:
        if code != -_signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
