"""The `run` command: recipe validation, step caching, warm starts and gates."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.artifacts.config_files import list_builtin_files, read_toml
from genrec_deploy.artifacts.manifest import read_manifest
from genrec_deploy.pipeline.recipe import cache
from genrec_deploy.pipeline.recipe.schema import Recipe
from genrec_deploy.retrieval.data.synthetic_data import START_TIMESTAMP, write_synthetic_log
from genrec_deploy.retrieval.training import distillation
from genrec_deploy.runtime.batch import predict_json_batch
from tests.support import ROOT, run_cli, run_cli_expecting_error

TRAINING_RECIPE = """
data = { log = "log.csv", catalog = "catalog.json" }
teacher = { preset = "teacher.toml" }
student = { preset = "student.toml" }
export = [{ target = "onnx", beam = 20 }]
verify = { batches = [4], seconds = 0.05, min_speedup = 1 }
"""
CHECKPOINT_RECIPE_TEMPLATE = """
data = {{ log = "log.csv" }}
student = {{ checkpoint = "student" }}
export = [{{ target = "onnx", beam = 20 }}]
verify = {{ batches = [4], seconds = 0.05, {verify_keys} }}
{extra_table}
"""
RANDOM_RANKER_TABLE = 'ranker = { name = "random", preset = "ranker.toml", init = true }'
MULTI_MODEL_RECIPE = """
go_on = true
data = { log = "log.csv" }
tokenize = { file = "vectors.npy", digits = 2, codebook_size = 8 }
teacher = { preset = "teacher.toml", epochs = 1 }
student = [{ preset = "student.toml", epochs = 1, floor = 0 }, { name = "copied", checkpoint = "copied" }]
"""


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_scaled_down_demo_trains_models_that_beat_trivial_baselines(data_directory, tmp_path, monkeypatch):
    recipe_path = shutil.copy(ROOT / "genrec_deploy/pipeline/recipe/builtin/demo.toml", data_directory)
    replacements = {
        "users = 4000, items = 2000": "users = 1200, items = 700",
        "users = 2000, items = 500": "users = 700, items = 60",
        '"tiger-small"': '"teacher.toml"',
        '"sort-small"': '"ranker.toml"',
        '"sid-mlp-item"\nfloor = 0.9': '"sid-mlp-item.toml"',
        "epochs = 6\nfloor = 0.9": 'preset = "student.toml"',
        '[[export]]\ntarget = "aoti"\nmodels = ["student"]': "",
        "seconds = 1": "seconds = 0.05",
    }
    for old, new in replacements.items():
        replace_in_file(recipe_path, old, new)
    monkeypatch.chdir(tmp_path)
    Path("runs/demo").mkdir(parents=True)  # not this recipe's output, so the run must use runs/demo-2

    stdout = run_cli("run", recipe_path).stdout
    assert "The data is generated" in stdout
    assert stdout.count("PASS") == 3
    quality = json.loads(Path("runs/demo-2/report.json").read_text())["quality"]
    for name in ("student", "item-student"):
        assert quality[name]["ndcg@10"] > 1.5 * quality[name]["popularity"]["ndcg@10"]
    assert f"co-visitation {quality['student']['covisitation']['recall@10']:.4f}" in " ".join(stdout.split())
    assert stdout.count("history of 6 to 10") == 2
    assert "history of 6 to 10" in Path("runs/demo-2/report.html").read_text()
    assert quality["ranker"]["auc"]["click"] > quality["ranker"]["item_rate"]["click"] + 0.08

    example_command = [sys.executable, ROOT / "examples/recommend.py", "runs/demo-2/student-onnx", "17", "4"]
    assert len(subprocess.check_output(example_command, text=True).splitlines()) == 10


def test_only_steps_affected_by_a_change_run_again(data_directory, student, tmp_path, monkeypatch):
    def list_executed_steps(*options, code=0):
        steps = run_cli("run", "recipe.toml", "--json", *options, code=code).json()["steps"]
        return [step["name"] for step in steps if not step["skipped"]]

    def get_warm_start_hash(model_name):
        return read_manifest(Path("runs/recipe", model_name)).origin["from"]

    def raise_os_error(*_arguments):
        raise FileNotFoundError(2, "simulated failure", "student")

    def patch_library_version(library_name):
        libraries = environment["libraries"] | {library_name: "99"}
        monkeypatch.setattr(cache, "describe_environment", lambda: environment | {"libraries": libraries})

    environment = cache.describe_environment()
    monkeypatch.chdir(tmp_path)
    write_synthetic_log(tmp_path, user_count=100, item_count=700, seed=0)
    np.save("vectors.npy", np.random.default_rng(0).normal(size=(700, 8)))
    shutil.copytree(student, "copied")
    for preset_name in ("teacher", "student", "ranker"):
        shutil.copy(data_directory / f"{preset_name}.toml", tmp_path)
    Path("recipe.toml").write_text(MULTI_MODEL_RECIPE + RANDOM_RANKER_TABLE)
    teacher_steps = ["teacher", "evaluate teacher"]
    student_steps = ["student", "evaluate student"]

    # A failed run resumes at the step that failed, and a modification time is not a change.
    with monkeypatch.context() as patch:
        patch.setattr(distillation, "distill_student", raise_os_error)
        run_cli_expecting_error("run", "recipe.toml")
    assert list_executed_steps() == [*student_steps, "evaluate copied"]
    Path("log.csv").touch()
    assert list_executed_steps() == []

    # A changed preset trains from random weights, and changed data warm-starts.
    replace_in_file("student.toml", "0.05", "0.06")
    assert list_executed_steps() == student_steps
    assert not get_warm_start_hash("student")
    previous_teacher_hash = read_manifest(Path("runs/recipe/teacher")).sha256
    replace_in_file("log.csv", "\nu1,", "\nu2,")
    assert list_executed_steps() == [*teacher_steps, *student_steps, "evaluate copied"]
    assert get_warm_start_hash("teacher") == previous_teacher_hash

    Path("runs/recipe/random/weights.safetensors").write_text("corrupt")
    assert list_executed_steps() == ["random"]

    # A changed gate warm-starts, and its failure is cached.
    replace_in_file("recipe.toml", "floor = 0", "floor = 2")
    assert list_executed_steps(code=4) == student_steps
    assert list_executed_steps(code=4) == []
    assert get_warm_start_hash("student")

    Path("recipe.toml").write_text(RANDOM_RANKER_TABLE)
    assert list_executed_steps() == []
    assert list_executed_steps("--force") == ["random"]

    # A checkpoint depends on PyTorch and on the CPU, but not on the compilers.
    patch_library_version("onnxruntime")
    assert list_executed_steps() == []
    patch_library_version("torch")
    assert list_executed_steps() == ["random"]
    monkeypatch.setattr(cache.devices, "get_cpu_features", list)
    assert list_executed_steps() == ["random"]


def test_teacher_warm_starts_only_when_cutoff_time_advances(data_directory, tmp_path):
    def run_with_cutoff(cutoff_time, code=0):
        (data_directory / "cutoff.toml").write_text(
            f"""
            go_on = true
            student = []
            teacher = {{ preset = "teacher.toml", epochs = 1 }}
            data = {{ generate = {{ users = 100, items = 700 }}, split_at = "{cutoff_time}" }}
            """
        )
        return run_cli("run", data_directory / "cutoff.toml", "-o", tmp_path / "run", code=code)

    run_with_cutoff(START_TIMESTAMP + 20_000)
    first_hash = read_manifest(tmp_path / "run/teacher").sha256
    run_with_cutoff(START_TIMESTAMP + 30_000)
    assert read_manifest(tmp_path / "run/teacher").origin["from"] == first_hash
    stderr = run_with_cutoff(START_TIMESTAMP + 25_000, code=2).stderr
    assert (
        f"every event up to {START_TIMESTAMP + 30_000}, which is after --split-at {START_TIMESTAMP + 25_000}" in stderr
    )


def test_import_paths_are_relative_to_recipe_directory(ranker, data_directory, tmp_path):
    shutil.copytree(ranker, tmp_path / "external")
    shutil.copy(data_directory / "ranker.toml", tmp_path)
    (tmp_path / "recipe.toml").write_text(
        """
        [ranker]
        file = "external/weights.safetensors"
        preset = "ranker.toml"
        features = "external"
        generate = { users = 50, items = 20 }
        """
    )
    run_cli("run", tmp_path / "recipe.toml", "-o", tmp_path / "run")
    assert read_manifest(tmp_path / "run/ranker").files == read_manifest(ranker).files


def test_failed_gate_exits_4_and_later_runs_release_the_cached_bundle(data_directory, student, tmp_path):
    recipe_path = data_directory / "recipe.toml"
    output_directory = tmp_path / "out"

    def run_with_settings(verify_keys, extra_table="", *options, code=0):
        recipe_path.write_text(CHECKPOINT_RECIPE_TEMPLATE.format(verify_keys=verify_keys, extra_table=extra_table))
        return run_cli("run", recipe_path, "-o", output_directory, *options, code=code)

    report = run_with_settings("min_speedup = 1e6", "", "--json", code=4).json()
    assert not report["passed"]
    assert not report["generated_data"]
    assert "failed latency" in report["failures"][0]
    assert run_cli("inspect", output_directory / "student-onnx", "--json").json()["limits"]["beam"] == 20
    assert not (output_directory / "releases").exists()

    result = run_with_settings("min_speedup = 1e-6", "release = { package = true }")
    assert "student-onnx: unchanged" in result.stderr
    run_cli("inspect", output_directory / "releases/current/triton/student-onnx/1/bundle")

    # The second update starts from the first, so it withdraws the item that the first added.
    catalog = json.loads((data_directory / "catalog.json").read_text())
    catalog_table = f"catalog = {{ bundle = 'student-onnx', file = '{tmp_path}/items.json' }}"
    for items, expected_change in ((catalog | {"new": catalog["699"]}, "1 added"), (catalog, "1 withdrawn")):
        (tmp_path / "items.json").write_text(json.dumps(items))
        result = run_with_settings("min_speedup = 1e-6, baseline = false", catalog_table)
        assert expected_change in result.stdout
        assert "Released as" in result.stdout
    assert "student-onnx-exported: unchanged" in result.stderr
    assert "not an earlier run" in run_cli_expecting_error("run", recipe_path, "-o", tmp_path, "--force")


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("min_speedup", "min_speed", "verify.min_speed: unknown key"),
        ('"onnx"', '"onxx"', "unknown target"),
        ("beam = 20", "beam = 0", "beam"),
        ("log.csv", "missing.csv", "missing.csv: No such file"),
        ('"student.toml"', '"sid-mpl"', 'Did you mean "sid-mlp"'),
        (', catalog = "catalog.json"', "", "set either log and catalog, or generate"),
        ("beam = 20", "max_candidates = 9", "max_candidates, which applies to none of its models"),
        ("beam = 20", 'models = ["ranker"]', "which the recipe does not define"),
        ('"catalog.json" }', '"catalog.json", columns = { user = "buyer" } }', "has no column 'buyer'"),
        ('"teacher.toml"', '"teacher.toml", layout = "plain"', "layout does not apply to a trained model"),
        ('"student.toml"', '"student.toml", name = "../x"', "student.0.name"),
        ('"student.toml"', '"student.toml", name = "teacher"', 'two outputs are named "teacher"'),
        ("beam = 20", "no_plugins = true", "uses no plugins"),
        ("= [4]", "= [4", "not valid TOML"),
    ],
)
def test_invalid_recipe_is_rejected_before_any_step_runs(data_directory, tmp_path, old, new, expected_message):
    (data_directory / "invalid.toml").write_text(TRAINING_RECIPE.replace(old, new))
    assert expected_message in run_cli_expecting_error("run", data_directory / "invalid.toml", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_invalid_ranker_data_is_rejected_before_teacher_is_trained(data_directory, rewrite_impressions, tmp_path):
    spec_path = rewrite_impressions(test=lambda rows: [[*rows[0][:2], "maybe", *rows[0][3:]]])
    (data_directory / "invalid.toml").write_text(TRAINING_RECIPE + f"ranker = {{ impressions = '{spec_path}' }}")
    assert "'maybe'" in run_cli_expecting_error("run", data_directory / "invalid.toml", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_builtin_recipes_are_valid_and_resolve_paths_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes = {name: read_toml(Recipe, path) for name, path in list_builtin_files("pipeline/recipe/builtin").items()}
    assert [recipes["nightly-catalog"].catalog[0].name] == recipes["teacher-to-tensorrt"].exported_bundle_names
    assert run_cli_expecting_error("run", "logs-to-ranker").startswith("error: impressions.toml")


def test_checkpoint_without_data_exports_at_two_beam_widths_and_requires_waiver(student, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = f"""
    student = {{ checkpoint = '{student}' }}
    export = [{{ target = "onnx", beam = 5, max_batch = 4 }}, {{ target = "onnx", beam = 20, max_batch = 4 }}]
    verify = {{ batches = [2], seconds = 0.01 }}
    """
    Path("recipe.toml").write_text(recipe)
    assert "no quality verdict exists" in run_cli("run", "recipe.toml", code=4).stderr
    Path("recipe.toml").write_text(recipe + "release = { waive_quality = true }")
    stdout = run_cli("run", "recipe.toml").stdout
    assert "student-onnx-beam5, quality: not run, since the recipe has no data and sets waive_quality" in stdout
    assert "student-onnx-beam20, latency: measured, with no gate set" in stdout

    # Without k, as in `predict` and in Triton's warm-up, a beam narrower than the default k returns its width.
    predictor = genrec_deploy.load("runs/recipe/releases/current/student-onnx-beam5")
    (response,) = predict_json_batch(predictor, [b'{"history": ["1"]}'])
    assert len(json.loads(response)["items"]) == 5


def test_source_change_reruns_step_only_if_its_version_changes(data_directory, tmp_path):
    package_directory = shutil.copytree(ROOT / "genrec_deploy", tmp_path / "source/genrec_deploy")
    (tmp_path / "recipe.toml").write_text(f"ranker = {{ preset = '{data_directory / 'ranker.toml'}', init = true }}")

    def is_import_skipped():
        command = [sys.executable, "-m", "genrec_deploy", "run", tmp_path / "recipe.toml", "--json"]
        (step,) = json.loads(subprocess.check_output(command, cwd=package_directory.parent))["steps"]
        return step["skipped"]

    def increment_step_version(module_name, class_name):
        path = package_directory / "pipeline/recipe/steps" / f"{module_name}.py"
        path.write_text(f"{path.read_text()}\n{class_name}.version += 1\n")

    assert not is_import_skipped()
    increment_step_version("bundles", "ExportStep")
    increment_step_version("checkpoints", "EvaluateStep")
    assert is_import_skipped()
    increment_step_version("checkpoints", "ImportStep")
    assert not is_import_skipped()
