"""Resumption of an interrupted training run."""

import subprocess
import sys
import time

import pytest
from filelock import FileLock

from genrec_deploy.artifacts.manifest import hash_file
from tests.support import ROOT, run_cli, run_cli_expecting_error


def hash_weights(checkpoint):
    """Tests compare hashes, because pytest's diff of two weight files would take hours."""
    return hash_file(checkpoint / "weights.safetensors")


@pytest.mark.parametrize("command", ["teacher", "sid_mlp_pp_checkpoint", "ranker"], indirect=True)
def test_repeatedly_interrupted_run_produces_identical_weights(command, run_with_interruption, tmp_path):
    run_cli(*command, "-o", tmp_path / "uninterrupted")
    interruption_count = 0
    while run_with_interruption(*command, "-o", tmp_path / "resumed", max_steps=5):
        interruption_count += 1
        assert interruption_count < 30
    assert interruption_count > 1
    assert hash_weights(tmp_path / "resumed") == hash_weights(tmp_path / "uninterrupted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "uninterrupted"]


def test_killed_run_resumes_and_produces_identical_weights(teacher_command, tmp_path):
    arguments = (*teacher_command, "--epochs", 12)
    workspace_directory = tmp_path / ".resumed.training"
    process = subprocess.Popen(
        [sys.executable, "-m", "genrec_deploy", *map(str, arguments), "-o", tmp_path / "resumed"], cwd=ROOT
    )
    while process.poll() is None and not any(workspace_directory.glob("*.state")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() < 0
    assert workspace_directory.stat().st_mode & 0o077 == 0

    assert "resuming an interrupted stage at epoch" in run_cli(*arguments, "-o", tmp_path / "resumed").stderr
    run_cli(*arguments, "-o", tmp_path / "uninterrupted")
    assert hash_weights(tmp_path / "resumed") == hash_weights(tmp_path / "uninterrupted")


def test_resuming_requires_the_lock_a_valid_state_and_the_same_settings(
    teacher_command, run_with_interruption, tmp_path
):
    arguments = (*teacher_command, "-o", tmp_path / "teacher")
    workspace_directory = tmp_path / ".teacher.training"
    assert run_with_interruption(*arguments, max_steps=3)

    with FileLock(workspace_directory / "lock"):
        assert "another run is training" in run_cli_expecting_error(*arguments)

    next(workspace_directory.glob("*.state")).write_bytes(b"x")
    assert "is damaged. Delete it" in run_cli_expecting_error(*arguments)

    assert "not resuming: the unfinished run" in run_cli(*arguments, "--seed", 1).stderr
