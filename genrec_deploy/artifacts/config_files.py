"""Finds, reads and validates TOML configuration files, such as presets and recipes, built in or user-provided."""

import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from genrec_deploy.core.errors import InputError, format_value, suggest_choices

SchemaT = TypeVar("SchemaT", bound=BaseModel)

MAX_REPORTED_ERRORS = 5
MESSAGES_BY_ERROR_TYPE = {"extra_forbidden": "unknown key", "missing": "required key is missing"}  # replace pydantic's


def validate_config(schema: type[SchemaT], values: Any, location: object) -> SchemaT:
    """Return `values` as an instance of `schema`.

    Raises:
        InputError: If validation fails. The message starts with `location`, such as the file's path, and lists up
            to `MAX_REPORTED_ERRORS` errors with their keys.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = []
        for details in error.errors()[:MAX_REPORTED_ERRORS]:
            key = ".".join(map(str, details["loc"]))
            message = MESSAGES_BY_ERROR_TYPE.get(details["type"], details["msg"])
            message = message.removeprefix("Value error, ")
            if details["type"] == "literal_error":
                message += f", not {format_value(details['input'])}"
            messages.append(f"{key}: {message}" if key else message)
        raise InputError(f"{location}: {'; '.join(messages)}.") from None


def list_builtin_files(directory: str, pattern: str = "*.toml") -> dict[str, Path]:
    """Return the files that match `pattern` in `directory` of the installed package, by name without the suffix."""
    paths = Path(str(files("genrec_deploy") / directory)).glob(pattern)
    return {path.stem: path for path in sorted(paths)}


def resolve_config_path(name: str, builtin_files: Mapping[str, Path], kind: str) -> Path:
    """Return the built-in file that is called `name`, or else the file whose path is `name`.

    Raises:
        InputError: If there is neither. `kind`, such as "preset", names the type of file in the message.
    """
    if name in builtin_files:
        return builtin_files[name]
    if Path(name).is_file():
        return Path(name)
    raise InputError(f'"{name}" is neither a built-in {kind} nor a TOML file. {suggest_choices(name, builtin_files)}')


def read_toml(schema: type[SchemaT], path: Path) -> SchemaT:
    """Return the TOML file at `path` as an instance of `schema`. Raise InputError if it is malformed or invalid."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it in UTF-8.") from None
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_describe_error_line(text, error)}") from None
    return validate_config(schema, values, path)


def _describe_error_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return a sentence that quotes the line of `error`, which shows an invisible character as its escape."""
    match = re.search(r"\(at line (\d+),", str(error))  # the exception has no line attribute before Python 3.14
    if match is None:
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    hint = " Write a path with backslashes in single quotes." if "\\" in line else ""
    return f" The line is {format_value(line)}.{hint}"
