"""Prints results. Users' names and paths are printed as they are, never interpreted as markup."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from genrec_deploy.core.errors import GateError
from genrec_deploy.core.text_blocks import Block, format_blocks

if TYPE_CHECKING:
    from genrec_deploy.runtime.describe import ArtifactSummary


def print_result(document: object, blocks: Iterable[Block], as_json: bool) -> None:
    """Print `document` as JSON if `as_json` is set, and otherwise print the lines and tables in `blocks`."""
    text = json.dumps(document, indent=1, allow_nan=False) if as_json else "\n".join(format_blocks(blocks))
    print(text, flush=True)


@contextmanager
def print_report_on_failure(print_report: Callable[[Any], None]) -> Iterator[None]:
    """If the block raises a GateError that carries a report, print the report before the error propagates."""
    try:
        yield
    except GateError as error:
        if error.report is not None:
            print_report(error.report)
        raise


def format_artifact(summary: ArtifactSummary) -> list[str]:
    """Return the first lines of `inspect`, which each command that writes an artifact also prints."""
    manifest = summary.manifest
    size = f"{summary.megabytes:.1f} MB"
    if manifest.kind == "checkpoint":
        return [f"{summary.path}: a {manifest.model} checkpoint, {size}"]
    if not manifest.built_for:
        status = "Not built yet: run `genrec-deploy build` on it, on the GPU host."
    elif manifest.replayed:
        status = "Smoke test passed on the build machine: outputs match eager PyTorch on the stored requests."
    else:
        status = "Built, but not run: the build machine had no suitable GPU. Loading it runs the smoke test."
    target = f"{manifest.target} ({manifest.precision}, {manifest.device})"
    return [f"{summary.path}: a {manifest.model} bundle for {target}, {size}", status]
