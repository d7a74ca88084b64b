"""A second process, in which kernels compile side by side. Triton's front end is Python, so threads would take turns.

It is a new interpreter, because forking a process that has threads and a CUDA context can deadlock. It imports Triton
once, and then forks for each job. A job is a pickled call, sent over a socket of its own, so no thread waits here for
answers. The server ends with its parent, or once it has been idle for a while.
"""

import atexit
import contextlib
import io
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import triton

from ...layouts.errors import BadParamError

_IDLE_SECONDS = 60
_MOST_WORKERS = 32


def worker_count() -> int:
    """TRIDNN_COMPILE_WORKERS, or else the cores that this process may use. With 1, there is no server."""
    chosen = os.environ.get("TRIDNN_COMPILE_WORKERS")
    if not chosen:
        return min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    if not chosen.isdecimal() or not int(chosen):
        raise BadParamError(f"TRIDNN_COMPILE_WORKERS is {chosen[:20]!r}, expected a positive integer")
    return int(chosen)


class _Pickler(pickle.Pickler):
    """Sends a jit function by its name, as pickle does a plain one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__name__}",)
        return NotImplemented


class CompileServer:
    """The parent's side. `warm_up` names a function that the server calls once, for what all jobs would repeat."""

    def __init__(self, warm_up: str) -> None:
        self._warm_up, self._lock = warm_up, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start it unless it runs, without waiting for its imports. One that has failed is not started again."""
        with self._lock, contextlib.suppress(OSError):
            if self.is_running or (self._process and self._process.returncode > 0) or worker_count() == 1:
                return
            self.stop()
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", self._warm_up],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""},
                    start_new_session=True,  # Ctrl-C is for the parent
                )

    def stop(self) -> None:
        if self._control:
            self._control.close()
        if self._process and self.is_running:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """A call's result in a worker. It is None if the call failed there, or the server does not run."""
        if self._control is None:
            return None
        job = io.BytesIO()
        _Pickler(job).dump((function, arguments))
        ours, theirs = socket.socketpair()
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), ours, ours.makefile("rb") as answer:
            with theirs:
                socket.send_fds(self._control, [b"job"], [theirs.fileno()])
            ours.sendall(job.getvalue())
            return pickle.load(answer)
        return None


def serve() -> None:
    """The server's main function. Its standard input is the socket on which the jobs' sockets arrive."""
    pkgutil.resolve_name(sys.argv[1])()
    control = socket.socket(fileno=sys.stdin.fileno())
    control.settimeout(_IDLE_SECONDS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that finished workers need no waiting for
    with contextlib.suppress(TimeoutError):
        while descriptors := socket.recv_fds(control, 3, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as job:
                if os.fork() == 0:
                    control.close()
                    _work(job)


def _work(job: socket.socket) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Triton waits for ptxas
        function, arguments = pickle.load(job.makefile("rb"))
        job.sendall(pickle.dumps(function(*arguments)))
    finally:
        os._exit(0)
