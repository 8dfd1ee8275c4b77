"""Writes a `verify.schema.Report` as JSON, JUnit XML, Markdown or HTML.

    sections.py   the text and tables that every format shows
    gates.py      the text and tables of each gate's section
    terminal.py, junit.py, markdown.py, page.py (with page.html and plots.py)   one renderer each
    terms.py      the glossary at the end of each report file

The command line imports this package for `--help`. The modules that it uses therefore import the schema, which needs
NumPy, only for type checking, and each file format's renderer is imported only when that format is written.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from genrec_deploy.core.errors import InputError
from genrec_deploy.verify.reports.terms import REPORT_MARKER

if TYPE_CHECKING:
    from genrec_deploy.verify.schema import Report

REPORT_SUFFIXES = (".json", ".xml", ".md", ".html")  # the file suffix of each report format
RECIPE_KEY_BYTES = b'\n "recipe": '  # the top-level "recipe" key, as `_render_json` writes it


def list_report_paths(directory: Path) -> list[Path]:
    """Return the path of each format's report in `directory`. The JSON report is first."""
    return [directory / f"report{suffix}" for suffix in REPORT_SUFFIXES]


def prepare_report_paths(path: Path) -> list[Path]:
    """Return the files that `--report path` names, after creating their directory and deleting previous reports.

    A previous report is deleted before the run, so that it cannot be mistaken for the result of a run that crashes.

    Raises:
        InputError: `path` has an unknown suffix, is inside an artifact or a release, or names a file that exists and
            is not a report.
    """
    from genrec_deploy.artifacts.manifest import check_outside_artifacts

    is_report_file = path.suffix.lower() in REPORT_SUFFIXES
    if not is_report_file and not path.is_dir() and (path.suffix or path.exists()):
        raise InputError(
            f"--report {path} is not a directory, and ends in none of {', '.join(REPORT_SUFFIXES)}. "
            "Pass a directory, or a file with one of these suffixes."
        )
    report_paths = [path] if is_report_file else list_report_paths(path)
    directory = report_paths[0].parent
    check_outside_artifacts(report_paths[0], "--report")
    if _has_recipe_report(directory):
        raise InputError(f"--report {path} is in a release, whose reports must not change. Choose another directory.")
    for report_path in report_paths:
        if not _is_replaceable(report_path):
            raise InputError(f"{report_path} already exists and is not a report. Choose another --report path.")

    directory.mkdir(parents=True, exist_ok=True)
    for report_path in report_paths:
        report_path.unlink(missing_ok=True)
    return report_paths


def write_reports(report: Report, paths: Iterable[Path], recipe_name: str | None = None) -> None:
    """Write `report` atomically to each of `paths`, in the format that the path's suffix selects.

    `recipe_name` becomes the top-level "recipe" key of the JSON format, which marks the report of a release.
    """
    from genrec_deploy.artifacts.atomic import replace_file

    for path in paths:
        text = _render_report(report, path.suffix.lower(), recipe_name)
        with replace_file(path) as file:
            file.write(text.encode())


def _render_report(report: Report, suffix: str, recipe_name: str | None) -> str:
    if suffix == ".json":
        return _render_json(report, recipe_name)
    if suffix == ".xml":
        from genrec_deploy.verify.reports.junit import render_junit

        return render_junit(report)
    if suffix == ".md":
        from genrec_deploy.verify.reports.markdown import render_markdown

        return render_markdown(report)
    if suffix == ".html":
        from genrec_deploy.verify.reports.page import render_page  # imports matplotlib and Jinja

        return render_page(report)
    raise ValueError(f"no report format has the suffix {suffix!r}; expected one of {', '.join(REPORT_SUFFIXES)}")


def _render_json(report: Report, recipe_name: str | None) -> str:
    document = report.model_dump()
    if recipe_name is not None:
        document["recipe"] = recipe_name
    return json.dumps(document, indent=1) + "\n"


def _has_recipe_report(directory: Path) -> bool:
    """Return whether `directory` has a report.json that a recipe wrote."""
    path = directory / "report.json"
    return path.is_file() and RECIPE_KEY_BYTES in path.read_bytes()


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent, empty or a report."""
    if not path.exists():
        return True
    content = path.read_bytes()
    return not content or REPORT_MARKER.encode() in content
