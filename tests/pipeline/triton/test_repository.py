"""The `package` command, which writes a model repository for Triton Inference Server."""

import json
import shutil
from importlib import resources
from pathlib import Path

import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.runtime.batch import predict_json_batch
from tests.support import copy_and_modify_artifact, run_cli, run_cli_expecting_error

UNSAFE_NAME = 'a"b <script>'
SANITIZED_NAME = "a_b_script"
EXCLUDED_NAMES = ("api.py", "cli", "pipeline", "server", "verify")


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


def package_bundles(repository, *arguments):
    """Run `package`, and return each model's name, its version and whether that version is new."""
    models = run_cli("package", *arguments, "-o", repository, "--json").json()["models"]
    return [(model["name"], model["version"], model["new"]) for model in models]


def list_relative_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


def test_each_new_bundle_gets_a_version_and_the_config_changes_only_with_force(
    student, bundle, export_bundle, repository, tmp_path
):
    int8_bundle = export_bundle(student, "onnx", "--precision", "int8")
    renamed_bundle = shutil.copytree(bundle, tmp_path / UNSAFE_NAME)
    assert package_bundles(repository, renamed_bundle, "--threads", 2) == [(SANITIZED_NAME, 1, True)]
    assert package_bundles(repository, renamed_bundle) == [(SANITIZED_NAME, 1, False)]
    models = package_bundles(repository, int8_bundle, bundle, "--name", UNSAFE_NAME, "--name", "other")
    assert models == [(SANITIZED_NAME, 2, True), ("other", 1, True)]

    config_path = repository / SANITIZED_NAME / "config.pbtxt"
    config = config_path.read_text()
    assert "script" not in config  # it has no user-provided text
    assert "max_batch_size: 8" in config
    assert 'string_value: "2"' in config

    assert "Pass --force" in run_cli_expecting_error("package", renamed_bundle, "-o", repository, "--instances", 3)
    assert package_bundles(repository, renamed_bundle, "--instances", 3, "--force") == [(SANITIZED_NAME, 3, True)]
    assert "count: 3" in config_path.read_text()

    entry_names = sorted(path.name for path in repository.iterdir())
    assert entry_names == [SANITIZED_NAME, "client.py", "other", "requirements.txt"]
    assert "torch" not in (repository / "requirements.txt").read_text()


def test_warmup_file_is_a_length_prefixed_valid_request(bundle, repository):
    package_bundles(repository, bundle, "--name", "model")
    content = (repository / "model/warmup/request").read_bytes()
    length_prefix = content[:4]
    request = content[4:]
    assert int.from_bytes(length_prefix, "little") == len(request)
    (response,) = predict_json_batch(genrec_deploy.load(repository / "model/1/bundle"), [request])
    assert json.loads(response)["items"]


def test_conflicting_destinations_are_rejected(student, bundle, export_bundle, repository, tmp_path):
    (repository / "external/1").mkdir(parents=True)
    assert "did not write it" in run_cli_expecting_error("package", bundle, "--name", "external", "-o", repository)

    int8_bundle = export_bundle(student, "onnx", "--precision", "int8")  # its directory is also named "bundle"
    assert "would be the model bundle" in run_cli_expecting_error("package", bundle, int8_bundle, "-o", repository)

    other_bundle = shutil.copytree(bundle, tmp_path / "other")
    assert "inside the bundle" in run_cli_expecting_error("package", bundle, "-o", other_bundle / "repository")


def test_requirements_never_pin_two_versions_of_a_package(bundle, repository, tmp_path):
    def copy_as_aoti_bundle(torch_version):
        overrides = {"target": "aoti", "built_for": Platform(libraries={"torch": torch_version})}
        return copy_and_modify_artifact(
            bundle, tmp_path / torch_version, lambda _directory, manifest: manifest.model_copy(update=overrides)
        )

    # An unrelated manifest.json in a parent directory does not make that directory an artifact.
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    old_bundle = copy_as_aoti_bundle("2.11.0")
    new_bundle = copy_as_aoti_bundle("2.14.1")
    run_cli("package", old_bundle, "--name", "model", "-o", repository)

    message = run_cli_expecting_error("package", new_bundle, "-o", repository)
    assert "torch==2.14.1, and model needs torch==2.11.0" in message

    result = run_cli("package", new_bundle, "--name", "model", "-o", repository)
    assert "last version needs torch==2.11.0" in result.stderr
    requirements = (repository / "requirements.txt").read_text().split()
    assert [requirement for requirement in requirements if "==" in requirement] == ["torch==2.14.1"]


def test_package_copy_excludes_only_the_top_level_toolchain_modules(bundle, repository, tmp_path, monkeypatch):
    """A nested module must be copied even if it has the name of an excluded one, so the test adds such modules."""
    source_directory = shutil.copytree(Path(genrec_deploy.__file__).parent, tmp_path / "source")
    for name in ("api.py", "cli/__init__.py", "pipeline/__init__.py", "verify/__init__.py", "__pycache__/stale.pyc"):
        nested_path = source_directory / "retrieval" / name
        nested_path.parent.mkdir(exist_ok=True)
        nested_path.touch()
    find_files = resources.files
    monkeypatch.setattr(
        resources, "files", lambda package: source_directory if package == "genrec_deploy" else find_files(package)
    )

    package_bundles(repository, bundle, "--name", "model")
    assert all((source_directory / name).exists() for name in EXCLUDED_NAMES)
    expected_files = {
        path
        for path in list_relative_files(source_directory)
        if path.parts[0] not in EXCLUDED_NAMES and "__pycache__" not in path.parts
    }
    assert list_relative_files(repository / "model/1/genrec_deploy") == expected_files
