"""Starts a process on the fork server. As a script, it stands in for `python`."""

import json
import os
import socket
import sys


class Process:
    """`streams` are three file descriptors. With `group=0` it leads a new process group."""

    def __init__(self, arguments, folder, environment, streams, group=0):
        command = {
            "arguments": arguments,
            "folder": str(folder),
            "environment": environment,
            "group": group,
        }
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(environment["WARM_PYTHON"] + ".socket")
            socket.send_fds(connection, [b"."], streams)
            connection.sendall(json.dumps(command).encode() + b"\n")
            self._replies = connection.makefile()
        self.id = int(self._replies.readline())

    def wait(self):
        """The exit code, or None if a signal ended the process."""
        with self._replies:
            if line := self._replies.readline():
                return int(line)
        return None


if __name__ == "__main__":
    process = Process(sys.argv[1:], os.getcwd(), dict(os.environ), [0, 1, 2], os.getpgrp())
    sys.exit(process.wait() != 0)
