"""The benchmark programs run, and `python -m benchmarks --write` updates only the tables that it measured."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks import __main__ as benchmark_suite
from benchmarks import compare, ranking, retrieval
from benchmarks.__main__ import PAGE_PATH, SECTIONS
from benchmarks.sections import host
from tests.support import ROOT, requires_no_gpu

SAMPLE_PAGE = "<!-- student -->\n\n| old |\n|---|\n| 1 |\n\n# Next\n\n<!-- students -->\n\n| old |\n|---|\n| 2 |\n"


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def run_main(monkeypatch, capsys):
    """Return a function that calls a program's `main` in this process, and returns its captured output."""

    def run_program(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program.__name__, *map(str, arguments)])
        capsys.readouterr()
        program.main()
        return capsys.readouterr()

    return run_program


@pytest.fixture
def list_timed_models(run_main):
    """Return a function that runs a latency benchmark briefly, checks its percentiles, and returns each row's model."""

    def run_benchmark(program, *arguments):
        rows = json.loads(run_main(program, *arguments, "--seconds", 0.01, "--json").out)
        assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in rows)
        return [row["model"] for row in rows]

    return run_benchmark


@pytest.fixture
def sample_page_path(tmp_path, monkeypatch):
    """Replace docs/benchmarks.md with SAMPLE_PAGE, and two sections with stubs."""
    page_path = tmp_path / "benchmarks.md"
    page_path.write_text(SAMPLE_PAGE)
    monkeypatch.setattr(benchmark_suite, "PAGE_PATH", page_path)
    for name in ("student", "export"):
        monkeypatch.setitem(SECTIONS, name, lambda _workspace: [{"a": 1}, {"b": 2}])
    return page_path


def test_retrieval_benchmark_times_the_checkpoints_and_the_bundle(list_timed_models, monkeypatch):
    monkeypatch.setattr(retrieval, "TEACHER_PRESET", str(ROOT / "benchmarks/presets/teacher.toml"))
    monkeypatch.setattr(retrieval, "STUDENT_PRESET", str(ROOT / "benchmarks/presets/student.toml"))
    model_names = list_timed_models(retrieval, "--items", 500, "--batch", 2, "--target", "onnx")
    assert model_names == ["teacher, eager", "student, eager", "item-student, eager", "student, onnx"] * 2


def test_ranking_benchmark_times_predict_and_score(list_timed_models):
    model_names = list_timed_models(ranking, "--preset", "sort-small", "--events", 9, "--target")
    assert model_names == ["eager", "eager, prefilled"]


def test_compare_times_each_artifact(list_timed_models, teacher, bundle, log_path):
    model_names = list_timed_models(compare, teacher, bundle, "--data", log_path, "--batch", 2)
    assert model_names == [str(teacher), str(bundle)]


def test_host_benchmark_times_each_input_form(bundle):
    times = host.time_host(bundle, threads=1, seconds=0.01)
    assert list(times) == list(host.INPUT_FORMS)
    assert all(float(time.removesuffix(" ms")) > 0 for time in times.values())


@requires_no_gpu
def test_gpu_check_exits_3_without_a_gpu():
    process = run_module("benchmarks.gpu")
    assert process.returncode == 3
    assert "needs a GPU" in process.stderr
    assert run_module("pytest", "tests/gpu", "--gpu").returncode == 3


def test_each_table_in_the_docs_belongs_to_one_section():
    page = PAGE_PATH.read_text()
    marker_names = re.findall(r"<!-- (\w+) -->\n\n\|", page)
    assert marker_names
    assert marker_names == [name for name in SECTIONS if name in marker_names]
    assert page.count("\n|---") == len(marker_names) + 1  # the other table lists the data sources


def test_write_replaces_only_the_measured_table(run_main, sample_page_path):
    run_main(benchmark_suite, "student", "--write")
    page = sample_page_path.read_text()
    assert page.startswith("<!-- student -->\n\n| a | b |\n|---|---|\n| 1 |  |\n|  | 2 |\n\n#")
    assert page.partition("<!-- students -->")[2] == SAMPLE_PAGE.partition("<!-- students -->")[2]


def test_write_reports_a_section_without_a_marker(run_main, sample_page_path):
    output = run_main(benchmark_suite, "export", "--write")
    assert "| a | b |" in output.out
    assert "export was not written" in output.err
    assert sample_page_path.read_text() == SAMPLE_PAGE


def test_section_without_its_data_is_reported_and_exits_1():
    process = run_module("benchmarks", "beauty")
    assert process.returncode == 1
    assert "beauty was not measured: it needs beauty/inter.json" in process.stderr
