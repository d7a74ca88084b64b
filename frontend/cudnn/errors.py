"""The exceptions of cuDNN's Python interface, and the way from tridnn's own to them."""

import contextlib
import threading
from collections.abc import Iterator

from ...layouts.errors import Error, NotSupportedError

_thread = threading.local()


class cudnnGraphNotSupportedError(Exception):
    """A well-formed graph cannot be run. Callers catch it to fall back, so it is no RuntimeError."""


@contextlib.contextmanager
def as_cudnn_errors() -> Iterator[None]:
    """Raise tridnn's errors as cuDNN would: a refusal as its own exception, and any other as RuntimeError."""
    try:
        yield
    except Exception as error:
        _thread.last_error = str(error)
        if not isinstance(error, Error):
            raise
        kind = cudnnGraphNotSupportedError if isinstance(error, NotSupportedError) else RuntimeError
        raise kind(str(error)) from error


def get_last_error_string() -> str:
    """The message of this thread's latest failure to build a graph or to run one."""
    return getattr(_thread, "last_error", "")
