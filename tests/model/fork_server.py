"""A Python that has imported the slow libraries, and forks a child for each command.

Run it as `fork_server.py SOCKET MODULE...`. It ends when its standard input is closed. The server
never uses agentic-test, so each child starts with the state that importing it leaves.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress


def import_early(name):
    """With `.*` at its end, the name stands for all the modules of a package."""
    with suppress(ImportError):  # This is only for speed, and some modules are optional.
        module = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
                if inner.name != "__main__":
                    import_early(f"{module.__name__}.{inner.name}.*")


def wait_for_command(address):
    """Serve until the end. Only the children return, each with its client's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                return connection
            connection.close()
    os._exit(0)


def take_over(connection):
    """Become the process that the client asks for, and return its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with connection.makefile() as lines:
        command = json.loads(lines.readline())
    os.setpgid(0, command["group"])
    os.chdir(command["folder"])
    os.environ.clear()
    os.environ.update(command["environment"])
    sys.executable = os.environ["WARM_PYTHON"]  # xdist starts its workers with this.
    connection.sendall(b"%d\n" % os.getpid())
    return command["arguments"]


def run(arguments):
    """Do what Python does with `-m` or `-c`, and return the exit code."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            exec(arguments[arguments.index("-c") + 1], {"__name__": "__main__"})
    except SystemExit as stop:
        return int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main(address, *modules):
    ending = []

    @atexit.register  # It is the first handler, so it runs after all the others.
    def leave_quickly():
        for connection, code in ending:
            connection.sendall(b"%d\n" % code)
            os._exit(code)

    for module in modules:
        import_early(module)
    gc.freeze()
    connection = wait_for_command(address)
    ending.append((connection, run(take_over(connection))))


if __name__ == "__main__":
    main(*sys.argv[1:])
