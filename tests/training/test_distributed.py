"""Data-parallel training in two processes under torchrun."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, run_cli
from tests.training import train_with_small_segments

WORLD_SIZE = 2
GRADIENT_CASE_COUNT = 6  # in compare_gradients.py


def run_torchrun(module_name, *arguments):
    """Run a module in `WORLD_SIZE` processes, and return their combined stdout."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", WORLD_SIZE)
    command = (*launcher, "--master-port", free_port, "-m", module_name, *arguments)
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True, timeout=300)


def test_distributed_gradients_match_a_single_process(teacher, log_path, ranker_command, short_impressions, tmp_path):
    ranker_path = tmp_path / "ranker"
    run_cli(*ranker_command, "-o", ranker_path)
    output = run_torchrun("tests.training.compare_gradients", teacher, log_path, ranker_path, short_impressions)
    errors = [error for line in output.splitlines() for error in json.loads(line)["errors"].values()]
    assert len(errors) == WORLD_SIZE * GRADIENT_CASE_COUNT
    assert max(errors) < 1e-5


@pytest.mark.parametrize("command", ["sid_mlp_pp_checkpoint"], indirect=True)
def test_two_processes_resume_a_run_and_write_one_checkpoint(command, run_with_interruption, tmp_path):
    arguments = (*command, "--minutes", 60, "--json")
    expected = run_cli(*arguments, "-o", tmp_path / "single").json()["origin"]["training"]

    assert run_with_interruption(*arguments, "-o", tmp_path / "distributed", max_steps=1)
    output = run_torchrun("genrec_deploy", *arguments, "-o", tmp_path / "distributed")
    actual = json.loads(output)["origin"]["training"]

    assert actual["processes"] == WORLD_SIZE
    assert actual["validation_loss"] == pytest.approx(expected["validation_loss"], rel=0.05)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["distributed", "single"]


def assert_same_weights(actual_checkpoint, expected_checkpoint):
    actual, expected = (load_file(path / "weights.safetensors") for path in (actual_checkpoint, expected_checkpoint))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_sharded_pretraining_resumes_in_two_processes_and_gives_the_weights_of_one(
    ranker_command, run_with_interruption, monkeypatch, tmp_path
):
    train_with_small_segments.patch_training(monkeypatch.setattr)
    run_cli(*ranker_command, "-o", tmp_path / "single")

    assert run_with_interruption(*ranker_command, "-o", tmp_path / "sharded", max_steps=1)
    output = run_torchrun(train_with_small_segments.__name__, *ranker_command, "-o", tmp_path / "sharded", "--json")

    assert json.loads(output)["origin"]["pretraining"]["processes"] == WORLD_SIZE
    assert_same_weights(tmp_path / "sharded", tmp_path / "single")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sharded", "single"]


def test_killed_processes_resume_as_one_while_the_ranker_trains_the_table(ranker_command, monkeypatch, tmp_path):
    _, preset_path, *options = ranker_command
    preset = preset_path.read_text()
    (tmp_path / "preset.toml").write_text(preset[: preset.index("[pretraining]")] + preset[preset.index("[model]") :])
    arguments = ("train", tmp_path / "preset.toml", *options, "--save-seconds", 0)
    train_with_small_segments.patch_training(monkeypatch.setattr)
    run_cli(*arguments, "-o", tmp_path / "single")

    with pytest.raises(subprocess.CalledProcessError):
        run_torchrun(train_with_small_segments.__name__, "--kill-after", 9, *arguments, "-o", tmp_path / "resumed")
    assert len(list((tmp_path / ".resumed.training").glob("*.table-*/*.distcp"))) >= WORLD_SIZE

    assert "resuming an interrupted stage at epoch 2" in run_cli(*arguments, "-o", tmp_path / "resumed").stderr
    assert_same_weights(tmp_path / "resumed", tmp_path / "single")
