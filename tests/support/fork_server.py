"""A Python that has imported the slow libraries, and forks a child for each command.

Run it as `fork_server.py LAUNCHER MODULE...`. It ends when its standard input is closed. The server
never uses agentic-test, so each child starts with the state that importing it leaves.
"""

import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import time
import types
from contextlib import suppress


def import_early(name):
    """With `.*` at its end, the name stands for all the modules of a package."""
    with suppress(ImportError):  # This is only for speed, and some modules are optional.
        module = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
                if inner.name != "__main__":
                    import_early(f"{module.__name__}.{inner.name}.*")


def prepare_pytest(launcher):
    from _pytest._code.code import TracebackEntry
    from _pytest.assertion.rewrite import AssertionRewritingHook
    from execnet import gateway_io

    # pytest would warn that it cannot rewrite the asserts of the plugins imported here.
    early, warn = set(sys.modules), AssertionRewritingHook._warn_already_imported
    AssertionRewritingHook._warn_already_imported = lambda hook, name: (
        name in early or warn(hook, name)
    )
    # It would parse each file of a traceback again for each failure, and an SDK's are long.
    trees, source = {}, TracebackEntry.getsource
    TracebackEntry.getsource = lambda entry, astcache=None: source(entry, trees)
    # xdist's workers are forked too.
    gateway_io.popen_args = lambda _: [launcher, "-c", gateway_io.popen_bootstrapline]


def serve(address):
    """Serve until the end. Only the children return, each with its streams and its command."""
    clients = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        ready = select.select([sys.stdin, woken, listener, *clients], [], [])[0][0]
        if ready is sys.stdin:
            for child in clients.values():
                os.kill(child, signal.SIGKILL)
            os._exit(0)
        elif ready is woken:
            woken.recv(4096)
            report_endings(clients)
        elif ready is listener:
            client, _ = listener.accept()
            streams, command = receive(client)
            if not (child := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (woken, wake, listener, client, *clients):
                    inherited.close()
                return streams, command
            clients[client] = child
            for descriptor in streams:
                os.close(descriptor)
        else:  # The client was killed.
            os.kill(child := clients.pop(ready), signal.SIGKILL)
            os.waitpid(child, 0)
            ready.close()


def receive(client):
    streams = socket.recv_fds(client, 1, 3)[1]
    size = int.from_bytes(client.recv(4, socket.MSG_WAITALL), "big")
    return streams, marshal.loads(client.recv(size, socket.MSG_WAITALL))


def report_endings(clients):
    for client, child in list(clients.items()):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            del clients[client]
            with client, suppress(ConnectionError):
                client.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def take_over(streams, folder, environment, group):
    """Become the process that the client asks for."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setpgid(0, group)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if path := environment.get("PYTHONPATH"):
        sys.path[:0] = map(os.path.abspath, path.split(os.pathsep))
    if code := sys.modules.get("agentic_test.project.code"):
        code._STARTED = time.time()


def run(first, *rest):
    """Do what Python does with `-m`, `-c` or a script."""
    sys.orig_argv = [sys.executable, first, *rest]
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(program))
    else:
        sys.argv, program.__file__ = [first, *rest], os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        with open(first, "rb") as file:
            source = file.read()
        exec(compile(source, program.__file__, "exec"), vars(program))


def main(launcher, *modules):
    os.fsync = lambda _: None  # No test cuts the power.
    gc.disable()
    for module in modules:
        import_early(module)
    prepare_pytest(launcher)
    gc.freeze()
    gc.enable()
    streams, (arguments, *setting) = serve(f"{launcher}.socket")
    take_over(streams, *setting)
    run(*arguments)  # The child then ends as any process does, so its exit status is true.


if __name__ == "__main__":
    main(*sys.argv[1:])
