"""The exceptions for expected failures, as opposed to bugs, and helpers for their messages.

Each category has its own exit code, and each message says how to fix the failure.
"""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

MAX_FORMATTED_VALUE_LENGTH = 60

# Unlike `repr`, this stops early in a value of any size or depth.
_BOUNDED_REPR = reprlib.Repr()
_BOUNDED_REPR.maxstring = _BOUNDED_REPR.maxother = _BOUNDED_REPR.maxlong = 200
_BOUNDED_REPR.maxlist = _BOUNDED_REPR.maxtuple = 20


class Error(Exception):
    """The base class of this package's exceptions. The command line prints the message and exits with `exit_code`."""

    exit_code: int


class InputError(Error, ValueError):
    """An argument, a file or a request is invalid."""

    exit_code = 2


class RequestError(InputError):
    """One request of a batch is malformed.

    Attributes:
        index: The request's position in the batch, counted from 0.
        reason: The message without the position.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"request {self.index}: {self.reason}"


class UnknownItemsError(InputError):
    """Most of the data refers to items that the model does not know.

    Attributes:
        summary: The first part of the message. It quotes no values from the data, so a report may include it.
        hint: The rest of the message, with example IDs and the fix.
    """

    def __init__(self, summary: str, hint: str) -> None:
        super().__init__(summary, hint)
        self.summary = summary
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.summary}, {self.hint}"


class MachineError(Error):
    """This machine lacks the hardware, a library or a resource that the operation needs."""

    exit_code = 3


class GateError(Error):
    """A check of parity, quality or latency failed.

    Attributes:
        report: The result that the API function would have returned, or None if it failed before it had one.
    """

    exit_code = 4

    def __init__(self, message: str = "", report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NonFiniteScoresError(GateError):
    """A model returned a NaN or infinite score."""

    def __str__(self) -> str:
        return "the model's scores are NaN or infinite. Its weights are corrupt, or overflow its precision."


@contextmanager
def require_extra(feature: str, extra: str) -> Iterator[None]:
    """Convert an ImportError in the block into a MachineError that says `feature` needs the pip extra `extra`."""
    try:
        yield
    except ImportError as error:
        raise MachineError(f"{feature} needs {error.name}. In the checkout, run: pip install '.[{extra}]'.") from None


def suggest_choices(value: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to an unknown `value`, or else lists all of `choices`."""
    names = list(choices)
    matches = difflib.get_close_matches(str(value).lower(), names, n=1)
    if matches:
        return f'Did you mean "{matches[0]}"?'
    return f"Choose from: {', '.join(names)}."


def format_value(value: object) -> str:
    """Return the `repr` of a user's value for a message, truncated to `MAX_FORMATTED_VALUE_LENGTH` characters."""
    text = _BOUNDED_REPR.repr(value)
    if len(text) <= MAX_FORMATTED_VALUE_LENGTH:
        return text
    return text[: MAX_FORMATTED_VALUE_LENGTH - len("...")] + "..."


def describe_gpu_failure(action: str, cause: str, memory_hint: str) -> str:
    """Return the message for a failed `action` on a GPU. `memory_hint` is added if `cause` is out of memory."""
    # The spellings of PyTorch and CUDA, of TensorRT, of ONNX Runtime's arena, and of cuBLAS and cuDNN.
    is_out_of_memory = re.search("out ?of ?memory|failed to allocate memory|alloc_failed", cause, re.IGNORECASE)
    return f"the GPU could not {action} ({cause}).{f' {memory_hint}' if is_out_of_memory else ''}"


def get_root_cause(error: BaseException) -> BaseException:
    """Return the last exception in the chain of explicit causes of `error`, which is `error` if it has no cause."""
    while error.__cause__:
        error = error.__cause__
    return error


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
