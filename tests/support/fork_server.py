"""Runs `salesgraph` commands in forks of a process that has already imported the package.

A new interpreter spends one to three seconds on imports and on building the schema. A fork skips
both, and is still a separate process with its own exit code, signal handlers, environment and
standard streams. `ForkedProcess` is the client, and `python -m tests.support.fork_server FD` is
the server, of which a test process starts one for each environment that `enable_forking` has seen.
"""

import atexit
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType

from tests.support import REPOSITORY_ROOT

# Lazy, because the server must first remove the working directory from `sys.path`.
lazy from salesgraph import cli, graph

STREAM_COUNT = 3
GC_THRESHOLDS = 200_000, 50, 100
# A command reads these when it runs. Any other variable may affect interpreter startup or imports.
RUNTIME_VARIABLE_PREFIXES = ("SALESGRAPH_", "PYTEST_")
# A deprecation warning fails the test, in a subprocess too.
WARNING_VARIABLES = {"PYTHONWARNINGS": "error::DeprecationWarning"}


_forkable_environments = set()
_control_lock = threading.Lock()


def _get_startup_variables(environment):
    return frozenset(item for item in environment.items() if not item[0].startswith(RUNTIME_VARIABLE_PREFIXES))


def enable_forking():
    """Let commands be forked when their startup variables are the current ones. The server starts on first use."""
    _forkable_environments.add(_get_startup_variables(os.environ | WARNING_VARIABLES))


def can_fork(environment):
    """Return False if `environment` changes a variable such as PYTHONPATH or TZ, which requires a new interpreter."""
    return _get_startup_variables(environment) in _forkable_environments


class ForkedProcess:
    """A command in a new session, with the part of the `subprocess.Popen` interface that the tests use.

    `stdin`, `stdout` and `stderr` are open files. `setup_code` is Python source that runs before the command.
    """

    def __init__(self, args, *, env, stdin, stdout, stderr, cwd=None, setup_code=""):
        self.args, self.returncode = args, None
        self._connection, remote_end = socket.socketpair()
        with _control_lock, remote_end:
            descriptors = [file.fileno() for file in (remote_end, stdin, stdout, stderr)]
            socket.send_fds(_start_fork_server(_get_startup_variables(env)), [b"\0"], descriptors)
        request = {"args": args, "env": env, "cwd": str(cwd or os.getcwd()), "setup_code": setup_code}
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._receive_integer()

    def _receive_integer(self):
        data = self._connection.recv(4, socket.MSG_WAITALL)
        assert data, f"The fork server exited while it was running {self.args}."
        return int.from_bytes(data, signed=True)

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = self._receive_integer()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _start_fork_server(startup_variables):
    """Return the control socket. The server exits when it is closed."""
    control, remote_end = socket.socketpair()
    with remote_end:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(remote_end.fileno())],
            cwd=REPOSITORY_ROOT,
            env=dict(startup_variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[remote_end.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(control.close)
    return control


def _preload_package():
    """Import every module, and make graphs without custom types or fields reuse one model and one schema."""
    gc.disable()
    # Arrow and numpy would start threads on import, and forking a multi-threaded process is unsafe.
    os.environ.update(JE_ARROW_MALLOC_CONF="background_thread:false", OPENBLAS_NUM_THREADS="1")
    package = import_module("salesgraph")
    # prometheus_client selects its multiprocess mode on import, so `--workers` requires a new interpreter.
    for module in pkgutil.walk_packages(package.__path__, "salesgraph."):
        import_module(module.name)
    for name in "pyarrow.compute", "rich.progress", "uvloop", "uvicorn.protocols.websockets.auto":
        import_module(name)
    # As for in-process servers, periodic calls would disturb the tests that count Redis calls.
    import_module("salesgraph.storage.maintenance.column_snapshots").STARTUP_DELAY_SECONDS = 86_400

    graph._build_model = cache(graph._build_model)
    graph.build_schema = cache(graph.build_schema)
    # Creating the service also validates the schema, and graphql-core caches the result.
    _ = graph.SalesGraph().service
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()


def _serve_forks(control):
    """Return a request only in the process that must run it, and None when `control` is closed.

    Each command has a supervisor process as its parent, which reports its pid and its exit code.
    """
    # The kernel reaps the supervisors.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1 + STREAM_COUNT)[1]:
        if os.fork() == 0:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_command(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    return None


def _fork_command(connection, streams):
    with connection.makefile("rb") as reader:
        request = json.loads(reader.readline())
    if pid := os.fork():
        with suppress(OSError):
            connection.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        os._exit(0)
    os.setsid()
    with connection:
        connection.sendall(os.getpid().to_bytes(4, signed=True))
    for target, descriptor in enumerate(streams):
        os.dup2(descriptor, target)
        os.close(descriptor)
    # The inherited stream objects have cached whether the server's own streams are seekable.
    sys.stdin = _reopen_stream(sys.stdin, "r")
    sys.stdout = _reopen_stream(sys.stdout, "w")
    sys.stderr = _reopen_stream(sys.stderr, "w", buffering=1)
    return request


def _reopen_stream(stream, mode, buffering=-1):
    return open(stream.fileno(), mode, buffering, stream.encoding, stream.errors, closefd=False)


def _run_command(request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["args"]
    # A worker that multiprocessing spawns would otherwise try to import this module as its main module.
    sys.modules["__main__"] = ModuleType("__main__")
    exec(request["setup_code"], {})
    try:
        cli.main()
    except SystemExit as exit_request:
        _exit_without_finalization(exit_request.code)


def _exit_without_finalization(exit_code):
    """Exit as a `multiprocessing` child does. Finalizing the preloaded modules takes longer than most commands."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code or 0)


if __name__ == "__main__":
    # `python -m` added the working directory, which the installed command does not have on its path.
    del sys.path[0]
    _preload_package()
    if request := _serve_forks(socket.socket(fileno=int(sys.argv[1]))):
        _run_command(request)
