"""The `doctor` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result
from genrec_deploy.core.text_blocks import Block, TextTable

if TYPE_CHECKING:
    from genrec_deploy.runtime.machine import MachineDiagnosis


def run_command(as_json: options.AsJson = False) -> None:
    """Show which targets work on this machine, and what the others need."""
    from genrec_deploy import api

    diagnosis = api.diagnose_machine()
    print_result(diagnosis.to_json(), _format_diagnosis(diagnosis), as_json)


def _format_diagnosis(diagnosis: "MachineDiagnosis") -> Iterator[Block]:
    environment = diagnosis.environment
    libraries = ", ".join(f"{name} {version}" for name, version in environment["libraries"].items())
    yield f"Python {environment['python']} on {environment['system']}; {libraries}\n"
    rows = []
    for support in diagnosis.targets:
        can_export = "with --defer-build" if support.defer_build else "no"
        if support.build:
            can_export = "yes"
        rows.append([support.target, support.device, can_export, "yes" if support.run else "no", support.reason or ""])
    yield TextTable(["target", "device", "export", "run", "reason"], rows, text_column_count=5)
    for problem in diagnosis.problems:
        yield f"\nproblem: {problem}"
