"""The `--help` output of the command line."""

import re
import subprocess
import sys

import pytest

from tests.support import run_cli

COMMANDS = [
    "run",
    "release",
    "import",
    "tokenize",
    "train",
    "init",
    "distill",
    "evaluate",
    "tradeoff",
    "export",
    "build",
    "verify",
    "predict",
    "serve",
    "catalog",
    "package",
    "inspect",
    "doctor",
]


def test_help_lists_the_commands_and_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "genrec_deploy", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert re.findall(r"^  (\w+)  ", process.stdout, re.MULTILINE) == COMMANDS
    imported_modules = set(re.findall(r"\| +([\w.]+)$", process.stderr, re.MULTILINE))
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "torch", "pydantic", "duckdb"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    assert f"Usage: genrec-deploy {command}" in run_cli(command, "--help").stdout
