"""The errors of the whole package. They sit in its lowest layer so that every layer can raise them."""

import enum


class Status(enum.Enum):
    """cuDNN 9's status families, with its numbers."""

    SUCCESS = 0
    BAD_PARAM = 2000
    NOT_SUPPORTED = 3000
    INTERNAL_ERROR = 4000
    EXECUTION_FAILED = 5000


class Error(Exception):
    """The base of every error that tridnn raises."""

    status = Status.INTERNAL_ERROR


class BadParamError(Error, ValueError):
    """The request makes no sense: a field is missing, out of range or at odds with another."""

    status = Status.BAD_PARAM


class NotSupportedError(Error):
    """The request makes sense, but tridnn, the engine or the device cannot serve it."""

    status = Status.NOT_SUPPORTED


class ExecutionError(Error):
    """The CUDA driver refused to load or launch a kernel."""

    status = Status.EXECUTION_FAILED
