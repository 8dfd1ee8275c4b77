"""Tests of the JSON, JUnit XML, Markdown and HTML reports that `verify --report` writes."""

import hashlib
import html
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from genrec_deploy.verify.reports import list_report_paths
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    copy_and_modify_artifact,
    make_weight_scaler,
    patch_baseline_slowdown,
    run_cli,
    run_cli_expecting_error,
)

pytestmark = pytest.mark.usefixtures("private_temp_directory")

NAME_WITH_MARKUP = """<script>a"b' | *x* [y](z) `&amp; <img src=x>"""
NAME_WITH_CONTROL_CHARACTERS = "bad\x01\n"


class ParsedPage(HTMLParser):
    """The start tags, image sources and text nodes of an HTML document."""

    def __init__(self, document):
        super().__init__()
        self.tags = set()
        self.image_sources = []
        self.texts = []
        self.feed(document)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.image_sources.append(dict(attributes)["src"])

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())


def read_reports(directory):
    """Return the text of each file in `directory`, by suffix."""
    return {path.suffix: path.read_text() for path in directory.iterdir()}


def test_each_format_has_the_result_escapes_names_and_omits_user_ids(
    student, bundle, small_log_path, tmp_path, monkeypatch
):
    def corrupt_trie(directory, _manifest):
        shutil.copyfile(directory / "catalogue/order.npy", directory / "trie/leaf_items.npy")

    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.chdir(tmp_path)
    header, *rows = small_log_path.read_text().splitlines()
    (tmp_path / "log.csv").write_text("\n".join([header, *(f"secret{row}" for row in rows)]))  # prefixes each user ID
    shutil.copytree(bundle, NAME_WITH_MARKUP)
    copy_and_modify_artifact(bundle, tmp_path / NAME_WITH_CONTROL_CHARACTERS, corrupt_trie)
    options = ("--checkpoint", student, "--baseline", bundle, "--data", "log.csv", *QUICK_VERIFY_OPTIONS)
    report_options = ("--report", "reports", "--report", "other/summary.MD")

    result = run_cli("verify", NAME_WITH_CONTROL_CHARACTERS, NAME_WITH_MARKUP, *options, *report_options, code=4)

    assert f"The fastest bundle that passes is {NAME_WITH_MARKUP}." in result.stdout
    texts = read_reports(tmp_path / "reports")
    assert texts[".md"] == (tmp_path / "other/summary.MD").read_text()
    assert "secret" not in "".join(texts.values())

    report = json.loads(texts[".json"])
    assert report["format"] == 1
    assert report["passed"] is False
    assert report["rankings"][0]["fastest"] == NAME_WITH_MARKUP

    suites = ElementTree.fromstring(texts[".xml"])
    assert [suite.get("name") for suite in suites] == ["bad\\x01\\n", NAME_WITH_MARKUP]
    assert [(suite.get("failures"), suite.get("skipped")) for suite in suites] == [("1", "3"), ("0", "1")]

    html_page = ParsedPage(texts[".html"])
    markdown_page = ParsedPage(MarkdownIt("commonmark").enable("table").render(texts[".md"]))
    for page in (html_page, markdown_page):
        assert page.texts[0].startswith("FAIL")
        assert NAME_WITH_MARKUP in page.texts
        assert report["bundles"][1]["sha256"] in " ".join(page.texts)
        assert page.tags.isdisjoint({"script", "a", "em", "code", "link"})
    assert len(html_page.image_sources) == 4
    assert all(source.startswith("data:image/") for source in html_page.image_sources)
    assert markdown_page.image_sources == []


def test_previous_reports_are_deleted_when_a_run_ends_in_an_error(student, bundle, tmp_path):
    """Otherwise they could be mistaken for the result of that run."""
    nan_scaler = make_weight_scaler("read_out.up.weight", float("nan"))
    mutant = copy_and_modify_artifact(student, tmp_path / "mutant", nan_scaler)
    report_directory = tmp_path / "reports"
    run_cli("verify", bundle, "--checkpoint", mutant, "--report", report_directory, code=4)
    assert all(path.exists() for path in list_report_paths(report_directory))

    run_cli_expecting_error("verify", tmp_path / "missing", "--report", report_directory)

    assert list(report_directory.iterdir()) == []


def test_existing_file_that_is_not_a_report_is_not_overwritten(bundle, tmp_path):
    notes_path = tmp_path / "notes.md"
    notes_path.write_text("user notes")

    assert "is not a report" in run_cli_expecting_error("verify", bundle, "--report", notes_path)
    assert notes_path.read_text() == "user notes"


def test_unknown_report_suffix_is_rejected(bundle, tmp_path):
    assert "ends in none of" in run_cli_expecting_error("verify", bundle, "--report", tmp_path / "report.pdf")


def test_report_inside_an_artifact_is_rejected(student, bundle, tmp_path):
    checkpoint = shutil.copytree(student, tmp_path / "checkpoint")

    assert "is inside the checkpoint" in run_cli_expecting_error("verify", bundle, "--report", checkpoint)


def test_each_format_has_the_thresholds_data_hash_empty_histories_and_glossary(bundle, log_path, tmp_path):
    log_text = log_path.read_text()
    item_and_time = log_text.splitlines()[1].partition(",")[2]
    single_event_rows = [f"new{user},{item_and_time}\n" for user in range(7)]
    data_path = tmp_path / "log.csv"
    data_path.write_text(log_text + "".join(single_event_rows))
    data_sha256 = hashlib.sha256(data_path.read_bytes()).hexdigest()
    options = ("--data", data_path, "--min-speedup", 0.001, *QUICK_VERIFY_OPTIONS)

    stdout = run_cli("verify", bundle, *options, "--report", tmp_path / "reports").stdout

    assert "baseline: not run, since no --baseline was given" in stdout
    texts = read_reports(tmp_path / "reports")
    quality = json.loads(texts[".json"])["bundles"][0]["quality"]
    assert quality["data"] == [{"path": str(data_path), "sha256": data_sha256}]
    assert quality["figures"]["empty_histories"] == 7
    assert [check["threshold"] for check in quality["checks"]][:3] == [200, 20, 0.01]

    documents = [html.unescape(texts[suffix]) for suffix in (".xml", ".md", ".html")]
    for text in (stdout, *documents):
        for expected in (data_sha256, "7 of the 1,207 evaluated users", ">= 200", "<= 0.01", ">= 0.001"):
            assert expected in text
    for text in documents:
        assert "The probability that a random positive row" in text
