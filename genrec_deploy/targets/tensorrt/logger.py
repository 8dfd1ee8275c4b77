"""A TensorRT logger that keeps error messages. TensorRT's calls return only None, False or 0 on a failure."""

import threading
from functools import cache
from types import ModuleType
from typing import Any

from genrec_deploy.core.logging import log_info


class _ThreadErrors(threading.local):
    def __init__(self) -> None:
        self.messages: list[str] = []


_errors = _ThreadErrors()


@cache  # TensorRT uses the first logger that it receives for the life of the process
def get_logger(trt: ModuleType) -> Any:
    """Return the logger for the module `trt`. It logs warnings, and keeps errors for `take_errors`."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                _errors.messages.append(message)
            elif severity == trt.ILogger.WARNING:
                log_info(f"TensorRT warning: {message}")

    return Logger()


def take_errors() -> str:
    """Return the errors that TensorRT has logged on this thread since the last call, as one line."""
    messages, _errors.messages = _errors.messages, []
    return " ".join("; ".join(messages).split())
