"""Writing an artifact: what `--force` may replace, atomicity, concurrent writers and failed writes."""

import resource
import shutil
import subprocess
import sys
import time

import pytest

import genrec_deploy
from genrec_deploy.artifacts import atomic
from genrec_deploy.artifacts.manifest import open_artifact
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError
from tests.support import run_cli, run_cli_expecting_error

MAX_FILE_BYTES = 50_000  # less than the size of the tiny ranker's weights


def test_force_replaces_only_an_artifact_of_the_same_kind(student, bundle, tmp_path):
    def get_export_error(output_path, *options):
        return run_cli_expecting_error("export", student, "--target", "onnx", "-o", output_path, *options)

    bundle_copy = shutil.copytree(bundle, tmp_path / "bundle")
    assert "already exists. Pass --force" in get_export_error(bundle_copy)

    unrelated_manifest = tmp_path / "unrelated/manifest.json"
    unrelated_manifest.parent.mkdir()
    unrelated_manifest.write_text("{}")
    assert "--force replaces only a bundle" in get_export_error(unrelated_manifest.parent, "--force")
    assert "--force replaces only a bundle" in get_export_error(unrelated_manifest, "--force")
    assert unrelated_manifest.read_text() == "{}"

    checkpoint_copy = shutil.copytree(student, tmp_path / "checkpoint")
    assert "is a checkpoint" in get_export_error(checkpoint_copy, "--force")
    assert "would change the input" in get_export_error(student / "bundle")

    untracked_file = bundle_copy / "notes.txt"
    untracked_file.write_text("user data")
    assert "notes.txt is not part of the bundle" in get_export_error(bundle_copy, "--force")
    assert untracked_file.exists()


@pytest.mark.parametrize("supports_exchange", [True, False])
def test_replacement_is_atomic(student, teacher, tmp_path, monkeypatch, supports_exchange):
    if not supports_exchange:
        monkeypatch.setattr(atomic, "_exchange_directories", lambda first, second: False)
    writer = ArtifactWriter(shutil.copytree(student, tmp_path / "model"), force=True)

    with pytest.raises(OSError, match="full"), writer.stage_directory("checkpoint") as staged_directory:
        (staged_directory / "partial").touch()
        raise OSError("the disk is full")
    assert open_artifact(writer.path).manifest.model == "sid-mlp"

    with writer.stage_directory("checkpoint") as staged_directory:
        shutil.copytree(teacher, staged_directory, dirs_exist_ok=True)
    assert open_artifact(writer.path).manifest.model == "tiger"
    assert list(tmp_path.iterdir()) == [writer.path]


def test_concurrent_writer_that_finishes_last_is_rejected(student, teacher, tmp_path):
    writer = ArtifactWriter(tmp_path / "model")
    with pytest.raises(InputError, match="already exists"), writer.stage_directory("checkpoint") as outer_directory:
        with writer.stage_directory("checkpoint") as inner_directory:
            shutil.copytree(teacher, inner_directory, dirs_exist_ok=True)
        assert outer_directory.exists()  # a running writer's staging directory is not removed as stale
        shutil.copytree(student, outer_directory, dirs_exist_ok=True)
    assert open_artifact(writer.path).manifest.model == "tiger"


def test_killed_export_leaves_the_previous_bundle_intact(student, bundle, tmp_path):
    output_directory = shutil.copytree(bundle, tmp_path / "bundle")
    arguments = ["export", student, "--target", "onnx", "--beam", "20", "-o", output_directory, "--force"]
    with subprocess.Popen([sys.executable, "-m", "genrec_deploy", *arguments]) as process:
        while not list(tmp_path.glob(".bundle.*/new/trie")):  # wait until the staging directory is partly written
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert open_artifact(output_directory).manifest == open_artifact(bundle).manifest

    run_cli(*arguments)
    assert genrec_deploy.load(output_directory).limits.beam == 20
    assert list(tmp_path.iterdir()) == [output_directory]  # the stale staging directory was removed


@pytest.mark.parametrize("command", ["init", "import"])
def test_failed_weights_write_reports_an_error_and_leaves_no_files(data_directory, init_ranker, tmp_path, command):
    """A file size limit makes the write fail as a full disk does."""
    preset = data_directory / "ranker.toml"
    if command == "init":
        arguments = ["init", preset]
    else:
        arguments = ["import", init_ranker(layers=2) / "weights.safetensors", "--preset", preset]
    result = subprocess.run(
        [sys.executable, "-B", "-m", "genrec_deploy", *arguments, "-o", tmp_path / "ranker"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert result.stderr.startswith("error: cannot write")
    assert not list(tmp_path.iterdir())
