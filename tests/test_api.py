"""`genrec_deploy.api`, as docs/api.md describes it. Paths are passed as strings, since the commands pass `Path`s."""

import functools
import inspect
import json
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import genrec_deploy
from genrec_deploy import GateError, InputError, api, cli
from genrec_deploy.artifacts.manifest import read_manifest
from genrec_deploy.cli.options import validate_positive
from genrec_deploy.pipeline import tradeoff
from genrec_deploy.pipeline.catalog import CatalogUpdateResult
from genrec_deploy.pipeline.evaluate import EvaluationResult
from genrec_deploy.pipeline.import_checks import ImportResult
from genrec_deploy.pipeline.inspection import CatalogDescription
from genrec_deploy.pipeline.recipe.releases import ReleaseEntry
from genrec_deploy.pipeline.recipe.result import RecipeResult
from genrec_deploy.pipeline.triton.repository import PackagedModel
from genrec_deploy.retrieval.tokenizers.result import TokenizeResult
from genrec_deploy.runtime.describe import ArtifactDescription, ArtifactSummary
from genrec_deploy.runtime.machine import MachineDiagnosis
from genrec_deploy.verify import reports
from genrec_deploy.verify.schema import Report
from tests.support import ROOT, assert_same_responses, patch_baseline_slowdown

FUNCTION_NAMES_BY_COMMAND = {
    "run": "run_recipe",
    "release": "switch_release",  # without --back and --to, it calls list_releases
    "import": "import_checkpoint",
    "tokenize": "tokenize_items",
    "train": "train_model",
    "init": "init_ranker",
    "distill": "distill_student",
    "evaluate": "evaluate_model",
    "tradeoff": "measure_tradeoff",
    "export": "export_bundle",
    "build": "build_engines",
    "verify": "verify_bundles",
    "predict": "predict_file",
    "serve": "serve_bundles",
    "catalog": "update_catalog",
    "package": "package_bundles",
    "inspect": "inspect_artifact",
    "doctor": "diagnose_machine",
}
RENAMED_FLAGS = {"--from": "start_from", "--column": "columns"}
COMMAND_ONLY_FLAGS = {"--json", "--back"}
QUICK_VERIFY_ARGUMENTS = {"batch": [2], "seconds": 0.05}
UNREACHABLE_SPEEDUP = 1e9
RECIPE_TEMPLATE = """
catalog = {{ bundle = "{bundle}", name = "served", file = "items.json" }}
verify = {{ batches = [2], seconds = 0.01, min_speedup = {min_speedup} }}
release = {{ folder = "releases", waive_quality = true }}
"""

for_each_command = pytest.mark.parametrize("command", FUNCTION_NAMES_BY_COMMAND)


def get_function(command):
    return getattr(api, FUNCTION_NAMES_BY_COMMAND[command])


@functools.cache
def get_options(command):
    """Return the parser's argument and options for `command`, by the parameter name that the documentation implies."""
    options = {}
    for option in get_command(cli.app).commands[command].params:
        flag = option.opts[0]
        if flag not in COMMAND_ONLY_FLAGS:
            options[RENAMED_FLAGS.get(flag, flag.removeprefix("--").replace("-", "_"))] = option
    return options


def call_with_missing_paths(command, **overrides):
    """Call the function of `command`, with a path that does not exist for each other required parameter."""
    arguments = {
        name: ["missing"] if option.nargs == -1 else "missing"
        for name, option in get_options(command).items()
        if option.required
    }
    return get_function(command)(**arguments | overrides)


def list_out_of_range_values(option):
    """Return values just outside the range that the parser accepts for `option`."""
    values = []
    if option.min is not None:
        values.append(option.min - 1)
    if option.max is not None:
        values.append(option.max + 1)
    if option.callback and inspect.unwrap(option.callback) is validate_positive:
        values += [0, math.inf, math.nan]
    return values


def write_reduced_catalog(data_directory, path, withdrawn_count):
    catalog = json.loads((data_directory / "catalog.json").read_text())
    path.write_text(json.dumps(dict(list(catalog.items())[withdrawn_count:])))


def assert_summarizes(summary, path, kind):
    assert isinstance(summary, ArtifactSummary)
    assert summary.path == Path(path)
    assert summary.megabytes > 0
    assert summary.manifest == read_manifest(Path(path))
    assert summary.manifest.kind == kind


@pytest.fixture(autouse=True)
def enter_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The functions against the commands


def test_every_command_has_a_public_documented_function():
    assert list(FUNCTION_NAMES_BY_COMMAND) == list(cli.COMMANDS)
    assert set(api.__all__) == {*FUNCTION_NAMES_BY_COMMAND.values(), "list_releases"}
    documented_names = re.findall(r"^\| .+? \| `(\w+)\(", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(documented_names) == sorted(api.__all__)


@for_each_command
def test_parameters_have_the_names_and_defaults_of_the_options(command):
    parameters = inspect.signature(get_function(command)).parameters
    options = get_options(command)
    assert parameters.keys() == options.keys()
    for name, option in options.items():
        parameter = parameters[name]
        is_flag = option.opts[0].startswith("-")
        assert (parameter.kind is parameter.KEYWORD_ONLY) == is_flag, name
        if option.required:
            assert parameter.default is parameter.empty, name
        elif option.multiple and name != "columns":
            assert (parameter.default, option.default) == ((), None), name
        else:
            assert parameter.default == option.default, name


@for_each_command
def test_command_passes_every_option_to_its_function(command, monkeypatch):
    signature = inspect.signature(get_function(command))
    actual_arguments = {}

    def record_arguments(*args, **kwargs):
        actual_arguments.update(signature.bind(*args, **kwargs).arguments)
        raise InputError("recorded")

    monkeypatch.setattr(api, FUNCTION_NAMES_BY_COMMAND[command], record_arguments)
    expected_arguments = {name: f"value of {name}" for name in get_options(command)}
    option_values = {option.name: expected_arguments[name] for name, option in get_options(command).items()}
    if "columns" in expected_arguments:
        option_values["columns"] = ["user=customer"]
        expected_arguments["columns"] = {"user": "customer"}
    with pytest.raises(InputError, match="recorded"):
        cli.COMMANDS[command].run_command(**option_values)
    assert actual_arguments == expected_arguments


def test_import_does_not_import_torch():
    program = "import sys, genrec_deploy.api; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "genrec_deploy.api" in imported_modules
    assert "torch" not in imported_modules


# Invalid arguments. Any work would fail on a missing path, with a different error.


@for_each_command
def test_values_outside_the_range_of_an_option_are_rejected(command):
    for name, option in get_options(command).items():
        for value in list_out_of_range_values(option):
            with pytest.raises(InputError, match=f": {name} is "):
                call_with_missing_paths(command, **{name: [value] if option.multiple else value})


@for_each_command
def test_bare_string_for_a_repeatable_option_is_rejected(command):
    for name, option in get_options(command).items():
        if option.multiple or option.nargs == -1:
            with pytest.raises(InputError, match=f": {name} is '12'"):
                call_with_missing_paths(command, **{name: "12"})


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("inspect", "path", 7),
        ("export", "output", None),
        ("export", "precision", "fp8"),
        ("export", "beam", 2.5),
        ("train", "epochs", "many"),
        ("train", "device", "tpu"),
        ("evaluate", "split", "train"),
        ("evaluate", "columns", ["user=customer"]),
        ("distill", "floor", math.nan),
        ("distill", "save_seconds", math.nan),
        ("package", "bundles", []),
        ("predict", "k", [3]),  # raises at the call, although the function is a generator
    ],
)
def test_invalid_argument_is_named_in_the_error(command, name, value):
    with pytest.raises(InputError, match=f"^{FUNCTION_NAMES_BY_COMMAND[command]}: {name} is "):
        call_with_missing_paths(command, **{name: value})


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [({"min_speedup": -1}, "min_speedup is -1"), ({"max_slowdown": 0.2}, "Pass --baseline too")],
)
def test_invalid_argument_is_rejected_before_anything_is_written(bundle, tmp_path, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        api.verify_bundles([str(bundle)], report=["report"], **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "name"), [("verify", "data"), ("verify", "baseline"), ("import", "data")])
def test_empty_path_is_rejected_and_does_not_disable_a_gate(command, name):
    """An unset variable in a scheduler's template becomes an empty string."""
    with pytest.raises(InputError, match=f": {name} is ''"):
        call_with_missing_paths(command, **{name: ""})


def test_infinite_save_interval_is_accepted():
    with pytest.raises(InputError, match="neither a built-in preset"):
        call_with_missing_paths("train", save_seconds=math.inf)


def test_missing_file_raises_os_error(bundle):
    with pytest.raises(FileNotFoundError):
        api.evaluate_model(str(bundle), data="missing.csv")


# Results


def test_init_and_import_return_their_checkpoints(data_directory):
    preset = str(data_directory / "ranker.toml")
    assert_summarizes(api.init_ranker(preset, output="random"), "random", "checkpoint")
    result = api.import_checkpoint("random/weights.safetensors", preset=preset, output="imported")
    assert isinstance(result, ImportResult)
    assert_summarizes(result.artifact, "imported", "checkpoint")
    assert result.expected is None
    assert result.quality is None


def test_tokenize_returns_the_catalog_path_and_item_counts():
    np.save("embeddings.npy", np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32))
    result = api.tokenize_items("embeddings.npy", output="catalog.json", digits=2, codebook_size=4)
    assert isinstance(result, TokenizeResult)
    assert len(json.loads(Path(result.path).read_text())) == result.new_items == 64
    assert result.colliding_items > 0  # two levels of 4 codes have only 16 combinations


def test_train_returns_a_summary_with_the_training_results(data_directory):
    sequences = {user: [str(user + step) for step in range(5)] for user in range(30)}
    Path("log.json").write_text(json.dumps(sequences))
    preset = str(data_directory / "teacher.toml")
    catalog = str(data_directory / "catalog.json")
    summary = api.train_model(preset, data="log.json", catalog=catalog, epochs=1, output="teacher")
    assert_summarizes(summary, "teacher", "checkpoint")
    assert len(summary.manifest.origin["training"]["training_loss"]) == 1
    assert "ndcg@10" in summary.manifest.origin["validation"]


def test_distill_below_the_floor_raises_with_the_summary(teacher, data_directory, log_path):
    preset = str(data_directory / "student.toml")
    with pytest.raises(GateError, match=r"the floor is 200\.0%") as error_info:
        api.distill_student(str(teacher), data=str(log_path), preset=preset, epochs=1, floor=2, output="student")
    summary = error_info.value.report
    assert_summarizes(summary, "student", "checkpoint")
    assert summary.manifest.origin["kept"] < 2


def test_evaluate_returns_the_metrics_of_the_model_and_the_baseline(bundle, log_path):
    result = api.evaluate_model(str(bundle), data=str(log_path), sample=100)
    assert isinstance(result, EvaluationResult)
    assert result.family == "retrieval"
    assert result.headline_metrics.keys() == {"model", "popularity", "co-visitation"}
    assert result.headline_metrics["model"]["NDCG@10"] == result.metrics["ndcg@10"]


def test_tradeoff_returns_a_row_for_each_setting(student, bundle, log_path, monkeypatch):
    def copy_cached_bundle(_checkpoint, _target, output, *_options, **_limits):
        shutil.copytree(bundle, output.path)

    monkeypatch.setattr(tradeoff, "export_bundle", copy_cached_bundle)
    result = api.measure_tradeoff(str(student), data=str(log_path), beam=[50], history=[1, 2], sample=20, seconds=0.01)
    assert isinstance(result, tradeoff.TradeoffResult)
    assert [(row.beam, row.history) for row in result.rows] == [(50, 1), (50, 2)]


def test_failed_verify_writes_the_report_files_and_raises_with_the_report(bundle):
    report_paths = ["report.json", "reports/junit.xml"]
    with pytest.raises(GateError) as error_info:
        api.verify_bundles(
            [str(bundle)], min_speedup=UNREACHABLE_SPEEDUP, report=report_paths, **QUICK_VERIFY_ARGUMENTS
        )
    report = error_info.value.report
    assert isinstance(report, Report)
    assert not report.passed
    assert str(error_info.value) == report.failures[0]
    assert report.bundles[0].parity.worst_error < 1e-3
    assert not report.bundles[0].latency.passed
    assert json.loads(Path("report.json").read_text()) == report.model_dump(mode="json")
    assert "<failure" in Path("reports/junit.xml").read_text()


def test_predict_file_yields_batches_of_responses(bundle):
    requests = [{"history": [str(item)]} for item in range(3)]
    Path("requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    batches = api.predict_file(str(bundle), requests="requests.jsonl", k=2)
    responses = [response for batch in batches for response in batch]
    assert_same_responses(responses, genrec_deploy.load(bundle).predict(requests, k=2))


def test_update_catalog_returns_the_bundle_and_the_changes(bundle, data_directory):
    write_reduced_catalog(data_directory, Path("items.json"), withdrawn_count=3)
    result = api.update_catalog(str(bundle), catalog="items.json", output="updated")
    assert isinstance(result, CatalogUpdateResult)
    assert_summarizes(result.artifact, "updated", "bundle")
    assert result.changes.withdrawn == 3


def test_package_returns_each_model_version(bundle):
    (model,) = api.package_bundles([str(bundle)], name=["items"], output="repository")
    assert isinstance(model, PackagedModel)
    assert (model.name, model.version, model.new) == ("items", 1, True)


def test_recipe_returns_its_release_or_raises_with_its_result(bundle, data_directory, monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.setattr(reports, "REPORT_SUFFIXES", (".json", ".md"))  # the HTML report's plots are slow
    write_reduced_catalog(data_directory, Path("items.json"), withdrawn_count=3)
    recipe_path = Path("recipe.toml")

    recipe_path.write_text(RECIPE_TEMPLATE.format(bundle=bundle, min_speedup=UNREACHABLE_SPEEDUP))
    with pytest.raises(GateError) as error_info:
        api.run_recipe("recipe.toml", output="run")
    failed_result = error_info.value.report
    assert isinstance(failed_result, RecipeResult)
    assert failed_result.release is None
    assert not failed_result.verify.passed

    recipe_path.write_text(RECIPE_TEMPLATE.format(bundle=bundle, min_speedup=1e-9))
    result = api.run_recipe("recipe.toml", output="run")
    assert isinstance(result, RecipeResult)
    assert isinstance(result.verify, Report)
    assert result.steps

    (release,) = api.list_releases("releases")
    assert isinstance(release, ReleaseEntry)
    assert Path(release.path).samefile(result.release.path)
    assert release.current
    assert not release.rolled_back
    assert list(release.bundles) == ["served"]
    assert api.switch_release("releases", to=1) == [release]


def test_inspect_returns_an_artifact_or_a_catalog_description(bundle, data_directory):
    description = api.inspect_artifact(str(bundle))
    assert isinstance(description, ArtifactDescription)
    assert_summarizes(description.artifact, bundle, "bundle")
    catalog_description = api.inspect_artifact(str(data_directory / "catalog.json"))
    assert isinstance(catalog_description, CatalogDescription)
    assert catalog_description.statistics == description.details["catalogue"]


def test_diagnose_machine_returns_the_environment_and_the_targets():
    diagnosis = api.diagnose_machine()
    assert isinstance(diagnosis, MachineDiagnosis)
    assert "torch" in diagnosis.environment["libraries"]
    assert ("onnx", "cpu") in [(support.target, support.device) for support in diagnosis.targets if support.run]
    assert isinstance(diagnosis.problems, list)


# examples/scheduled_release.py


@pytest.fixture
def small_log_path(log_path, tmp_path):
    """The events of 200 of the users in `log_path`, on which `verify` measures quality sooner."""
    header, *rows = log_path.read_text().splitlines()
    user_index = header.split(",").index("user")
    users = [row.split(",")[user_index] for row in rows]
    sampled_users = set(sorted(set(users))[:200])
    sampled_rows = [row for row, user in zip(rows, users, strict=True) if user in sampled_users]
    path = tmp_path / "log.csv"
    path.write_text("\n".join([header, *sampled_rows]))
    return path


def run_release_example(monkeypatch, *arguments):
    """Run the example in this process with a short timing, and return its exit code."""
    monkeypatch.setattr(api, "verify_bundles", functools.partial(api.verify_bundles, **QUICK_VERIFY_ARGUMENTS))
    monkeypatch.setattr(sys, "argv", ["scheduled_release.py", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(ROOT / "examples/scheduled_release.py"), run_name="__main__")
    return exit_info.value.code


def record_results(monkeypatch, function_name):
    """Return a list that receives each result of the API function `function_name`."""
    function = getattr(api, function_name)
    results = []

    def call_function(*args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(api, function_name, call_function)
    return results


def test_release_example_exports_and_verifies_a_bundle(student, small_log_path, monkeypatch, capsys):
    export_results = record_results(monkeypatch, "export_bundle")
    verify_results = record_results(monkeypatch, "verify_bundles")
    assert run_release_example(monkeypatch, student, small_log_path, "candidate") == 0
    assert capsys.readouterr().out == "ready to release: candidate\n"

    (summary,) = export_results
    assert_summarizes(summary, "candidate", "bundle")
    (report,) = verify_results
    assert isinstance(report, Report)
    assert report.passed
    assert report.failures == []
    assert report.bundles[0].quality.passed


def test_release_example_rejects_a_bundle_that_is_slower_than_its_baseline(
    student, bundle, small_log_path, monkeypatch, capsys
):
    monkeypatch.setattr(api, "export_bundle", lambda _checkpoint, target, output: shutil.copytree(bundle, output))
    patch_baseline_slowdown(monkeypatch, 2)
    assert run_release_example(monkeypatch, student, small_log_path, "candidate", "--baseline", bundle) == 4
    captured = capsys.readouterr()
    assert "do not release: candidate failed baseline" in captured.err
    assert not captured.out
