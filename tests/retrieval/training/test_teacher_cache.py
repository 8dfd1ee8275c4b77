"""The cache of a teacher's outputs that `distill` trains on."""

import shutil
from types import SimpleNamespace

import pytest

from genrec_deploy.artifacts.manifest import hash_file
from genrec_deploy.data.sequences import read_sequences
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from genrec_deploy.retrieval.modeling.tiger import Tiger
from tests.support import run_cli, run_cli_expecting_error


@pytest.fixture
def short_log_path(tmp_path):
    """A log with few users. Its item count and seed give it the catalog of `data_directory`."""
    log_path, _ = write_synthetic_log(tmp_path / "data", user_count=150, item_count=700, seed=0)
    return log_path


@pytest.fixture
def decoded_batch_sizes(monkeypatch):
    """A list that receives the batch size of each call of `Tiger.decode`."""
    batch_sizes = []
    original_decode = Tiger.decode

    def record_decode(self, states, *arguments):
        batch_sizes.append(len(states))
        return original_decode(self, states, *arguments)

    monkeypatch.setattr(Tiger, "decode", record_decode)
    return batch_sizes


def test_teacher_runs_once_per_sample_over_several_epochs(
    data_directory, teacher, short_log_path, decoded_batch_sizes, tmp_path
):
    options = ("--data", short_log_path, "--preset", data_directory / "student.toml", "--epochs", 3, "--floor", 0)
    run_cli("distill", teacher, *options, "-o", tmp_path / "student")
    # Each event is a training or validation sample, except each user's first and last.
    sample_count = (read_sequences(DataSource(short_log_path)).lengths - 2).sum()
    assert sum(decoded_batch_sizes) == sample_count


def test_cache_is_reused_only_for_the_same_teacher_and_data(
    data_directory, teacher, log_path, short_log_path, decoded_batch_sizes, tmp_path, monkeypatch
):
    cache_directory = tmp_path / "cache"
    options = ("--preset", data_directory / "sid-mlp-pp.toml", "--epochs", 2, "--floor", 0, "--cache", cache_directory)

    run_cli("distill", teacher, "--data", short_log_path, *options, "-o", tmp_path / "first")
    assert decoded_batch_sizes
    decoded_batch_sizes.clear()
    run_cli("distill", teacher, "--data", short_log_path, *options, "-o", tmp_path / "second")
    assert not decoded_batch_sizes
    assert hash_file(tmp_path / "first/weights.safetensors") == hash_file(tmp_path / "second/weights.safetensors")

    other_teacher = tmp_path / "other-teacher"
    train_options = ("--data", short_log_path, "--catalog", data_directory / "catalog.json", "--epochs", 1)
    run_cli("train", data_directory / "teacher.toml", *train_options, "-o", other_teacher)
    run_cli("distill", other_teacher, "--data", short_log_path, *options, "-o", tmp_path / "third")
    assert len(list(cache_directory.glob("*.fp16"))) == 4  # two splits for each teacher

    # Another log needs new cache files, for which a full disk has no space.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    message = run_cli_expecting_error("distill", teacher, "--data", log_path, *options, "-o", tmp_path / "fourth")
    assert "Use a larger disk: the teacher's outputs go to --cache" in message
