"""Argument validation for the Python API, which has no command-line parser in front of it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from genrec_deploy.core.errors import InputError, format_value

Parameters = ParamSpec("Parameters")
ReturnT = TypeVar("ReturnT")


def validate_arguments(function: Callable[Parameters, ReturnT]) -> Callable[Parameters, ReturnT]:
    """Make `function` raise InputError for an argument that does not match its annotation.

    Unlike `pydantic.validate_call`, this never evaluates the return annotation, whose module may be slow to import.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> ReturnT:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            try:
                bound.arguments[name] = TypeAdapter(signature.parameters[name].annotation).validate_python(value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise InputError(f"{function.__name__}: {name} is {format_value(value)}. {reason}.") from None
        return function(*bound.args, **bound.kwargs)

    return call_function


def omit_unset(**options: Any) -> dict[str, Any]:
    """Return the options that are not None, so that each default is written once, where it is used."""
    return {name: value for name, value in options.items() if value is not None}
