"""Renders a report as JUnit XML, with a test suite for each bundle and a test case for each check.

A check that did not run, or that had no threshold, is reported as skipped and never as passed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from genrec_deploy.core.text_blocks import escape_unprintable, format_blocks
from genrec_deploy.verify.reports.sections import Section, build_sections, list_terms
from genrec_deploy.verify.reports.terms import REPORT_MARKER

if TYPE_CHECKING:
    from genrec_deploy.verify.schema import Report

# The attributes of the root and of each suite, and the tag of the elements that each attribute counts.
COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    """Return the XML document for `report`. Failures that concern no single bundle form a suite named "recipe"."""
    root = Element("testsuites", name=REPORT_MARKER)
    if report.other_failures:
        _add_suite(root, "recipe", {}, [Section("gates", "FAIL", failures=report.other_failures)])
    for result in report.bundles:
        properties = {
            "sha256": result.sha256,
            "model": result.model,
            "target": result.target,
            "device": result.device,
            "precision": result.precision,
        }
        _add_suite(root, escape_unprintable(result.bundle), properties, build_sections(result))
    for suite in root:
        SubElement(suite, "system-out").text = "\n".join(["Terms", *list_terms(report)])
    for element in [root, *root]:
        for attribute, tag in COUNTED_TAGS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, "unicode", xml_declaration=True) + "\n"


def _add_suite(root: Element, suite_name: str, properties: dict[str, str], sections: Iterable[Section]) -> None:
    suite = SubElement(root, "testsuite", name=suite_name)
    properties_element = SubElement(suite, "properties")
    for name, value in properties.items():
        SubElement(properties_element, "property", name=name, value=value)
    for section in sections:
        test_case = SubElement(suite, "testcase", classname=suite_name, name=section.name)
        failures = [escape_unprintable(failure) for failure in section.failures]
        if failures:
            SubElement(test_case, "failure", message=failures[0]).text = "\n".join(failures)
        elif section.state != "pass":
            SubElement(test_case, "skipped", message=section.heading)
        output_lines = [escape_unprintable(line) for line in format_blocks(section.blocks)]
        SubElement(test_case, "system-out").text = "\n".join(output_lines)
