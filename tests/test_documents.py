"""The commands and code in the README, the docs and examples/ run as they are written, with tiny presets."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pytest

import genrec_deploy
from benchmarks.http_load import run_serve_command
from benchmarks.server import NO_PROXY_OPENER
from genrec_deploy.artifacts import config_files
from genrec_deploy.verify import latency
from tests.support import ROOT, assert_same_responses, run_cli

README = (ROOT / "README.md").read_text()
TINY_PRESETS = {"tiger-base": "teacher", "tiger-small": "teacher", "sid-mlp": "student", "sort-small": "ranker"}
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("genrec_deploy/*/presets/*.md")])


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(text):
    """Run each `genrec-deploy` line of a shell script or a workflow, and return the results."""
    commands = re.findall(r"^(?: *- run: )?genrec-deploy (.*)", text, re.MULTILINE)
    return [run_cli(*shlex.split(command, comments=True)) for command in commands]


def run_process(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def tiny_presets(data_directory, tmp_path, monkeypatch):
    """Work in an empty directory, with tiny presets in place of the built-in ones, and with fixed call times."""
    call_seconds = {"bundle": [np.full(9, 0.001)] * 5, "eager": [np.full(9, 0.003)] * 5}
    monkeypatch.setattr(latency, "time_interleaved", lambda *_: call_seconds)
    replacements = {}
    for builtin_name, tiny_name in TINY_PRESETS.items():
        (builtin_path,) = ROOT.glob(f"genrec_deploy/*/presets/{builtin_name}.toml")
        replacements[builtin_path.read_text()] = (data_directory / f"{tiny_name}.toml").read_text()

    def parse_toml(text):
        return tomllib.loads(replacements.get(text, text))

    monkeypatch.setattr(config_files, "tomllib", SimpleNamespace(**vars(tomllib) | {"loads": parse_toml}))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        linked_path = page.parent / path if path else page
        assert linked_path.exists(), link
        assert not anchor or anchor in list_anchors(linked_path), link


@pytest.mark.usefixtures("tiny_presets")
def test_readme_retrieval_commands_api_example_and_workflow_run(data_directory, log_path):
    model_commands, _, catalog_commands = find_code_blocks(README, "sh")[2].partition("\n\n")
    codes = np.array(list(json.loads((data_directory / "catalog.json").read_text()).values()))
    embeddings = sum(
        np.random.default_rng(level).normal(size=(99, 16))[codes[:, level]] / 2**level for level in range(4)
    )
    duckdb.execute(
        "COPY (SELECT unnest($1) AS item, unnest($2) AS embedding) TO 'items.parquet'",
        [list(range(700)), embeddings.tolist()],
    )
    shutil.copy(log_path, "clicks.csv")
    assert len(run_commands(model_commands)) == 5

    remaining_items = list(json.loads(Path("items.json").read_text()).items())[9:]
    Path("items-today.json").write_text(json.dumps(dict(remaining_items)))
    assert "9 withdrawn" in run_commands(catalog_commands)[0].stdout
    assert Path("repository/today/config.pbtxt").exists()

    exec(find_code_blocks(README, "python")[0])
    for example in find_code_blocks((ROOT / "docs/api.md").read_text(), "python"):
        exec(example)
    assert Path("candidate/manifest.json").exists()
    shutil.rmtree("candidate")  # the workflow starts in a checkout that has no bundle

    assert "PASS" in run_commands((ROOT / "examples/github-actions.yml").read_text())[1].stdout
    assert Path("report/report.md").read_text().startswith("## PASS")


@pytest.mark.usefixtures("tiny_presets")
def test_getting_started_commands_run(data_directory, log_path, capsys):
    page = (ROOT / "docs/getting-started.md").read_text()
    sequences = duckdb.execute(
        "SELECT user, list(item ORDER BY time) FROM read_csv(?) GROUP BY user ORDER BY user", [str(log_path)]
    )
    Path("Instruments.inter.json").write_text(json.dumps(dict(sequences.fetchall())))
    shutil.copy(data_directory / "catalog.json", "Instruments.index.json")
    run_process("sh", "-c", re.search(r"^echo .*", page, re.MULTILINE)[0])

    *_, verification, prediction = run_commands(page)
    assert verification.stdout.startswith("PASS")
    response = json.loads(prediction.stdout)
    assert len(response["items"]) == 3
    exec(find_code_blocks(page, "python")[0])
    assert str(response["items"]) in capsys.readouterr().out


@pytest.mark.usefixtures("tiny_presets")
def test_readme_recipe_releases_a_ranker(impressions):
    shutil.copytree(impressions.parent, ".", dirs_exist_ok=True)
    run_result, release_listing = run_commands(find_code_blocks(README, "sh")[3])
    assert "Released as ranker-releases/0001" in run_result.stdout
    assert "current" in release_listing.stdout


def test_serving_project_has_the_same_files_and_a_subset_of_the_dependencies():
    full, serving = (tomllib.loads((ROOT / name).read_text()) for name in ("pyproject.toml", "serving/pyproject.toml"))
    assert serving["tool"]["setuptools"]["package-data"] == full["tool"]["setuptools"]["package-data"]
    extra_dependencies = set(serving["project"]["dependencies"]) - set(full["project"]["dependencies"])
    assert [dependency.partition(">")[0] for dependency in extra_dependencies] == ["onnxruntime"]


def test_serving_install_serves_a_moved_bundle_without_torch(bundle, log_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "genrec_deploy", "genrec_deploy")
    shutil.copytree(ROOT / "serving", "serving")
    run_process(sys.executable, "-m", "venv", "--without-pip", "host")
    serving_page = (ROOT / "docs/serving.md").read_text()
    (install_script,) = [block for block in find_code_blocks(serving_page, "sh") if "./serving" in block]
    host_pip = f"{shlex.quote(sys.executable)} -m pip --python host/bin/python "
    run_process("sh", "-ec", install_script.replace("pip ", host_pip))

    (installed_package,) = tmp_path.glob("host/lib/*/site-packages/genrec_deploy")
    assert not list(installed_package.parent.glob("torch*"))
    for path in (ROOT / "genrec_deploy").rglob("*.*"):
        assert path.suffix == ".pyc" or (installed_package / path.relative_to(ROOT / "genrec_deploy")).exists(), path

    moved_bundle = shutil.copytree(bundle, tmp_path / "elsewhere/moved")
    request = {"history": ["17", "4"]}
    command = tmp_path / "host/bin/genrec-deploy"
    output = run_process(
        command, "predict", "moved", "--requests", "-", input=json.dumps(request), cwd=moved_bundle.parent
    )
    assert_same_responses([json.loads(output)], genrec_deploy.load(bundle).predict([request]))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run_process(command, "--version") == f"genrec-deploy {project['version']}+serving\n"

    run_process(command, "predict", moved_bundle, "--data", log_path, "-o", "scores.parquet")
    assert duckdb.sql("SELECT max(rank) FROM 'scores.parquet'").fetchall() == [(10,)]
    with run_serve_command(moved_bundle, python=tmp_path / "host/bin/python", cwd=moved_bundle.parent) as (_, address):
        body = json.dumps({"requests": [request]}).encode()
        response = NO_PROXY_OPENER.open(f"http://{address}/v1/models/moved/predict", body)
        assert json.load(response) == {"responses": [json.loads(output)]}
    completion_request = {
        "_GENREC_DEPLOY_COMPLETE": "complete_bash",
        "COMP_WORDS": "genrec-deploy verify --base",
        "COMP_CWORD": "2",
    }
    assert run_process(command, env=completion_request) == "--baseline\n"
