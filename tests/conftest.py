"""Session fixtures: synthetic data, tiny trained models and their bundles."""

import contextlib
import functools
import gc
import json
import os
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import genrec_deploy
from genrec_deploy.ranking.data.synthetic_data import write_synthetic_impressions
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from genrec_deploy.targets.onnx import target as onnx_target
from genrec_deploy.verify import memory, timing
from tests.support import DEVICE, ROOT, run_cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
onnx_target.MIN_MERGED_WEIGHT_BYTES = 0  # so that tiny rankers have the merged ONNX model of a large one
DEFAULT_THREAD_COUNT = torch.get_num_threads()  # also that of any subprocess that a test starts
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
if "HF_HUB_ETAG_TIMEOUT" in os.environ:  # the hub's HTTP client raises OverflowError for a timeout of years
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 600))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail where there is no GPU, and do not skip its tests")
    parser.addoption("--server", type=Path, help="an environment that has Triton Inference Server")


def pytest_sessionstart(session):
    if session.config.getoption("gpu") and DEVICE != "cuda":
        pytest.exit("this needs a GPU, and PyTorch finds none", 3)


def pytest_collection_finish(session):
    """Collect garbage less often, and never scan the imported libraries. Tracing allocates millions of objects."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that share a trained model and its bundles to one xdist worker, which builds them once."""
    fixtures_by_group = {
        "ranker": {"ranker"},
        "pooled_ranker": {"pooled_ranker"},
        "language_model": {"lm_student_checkpoint"},
        "student": {"teacher", "student", "sid_mlp_pp_checkpoint", "item_student"},
        "reference": {"reference_models"},
    }
    for item in items:
        # A test may name a fixture in its parameters, and fetch it with `request.getfixturevalue`.
        parameter_words = re.findall(r"\w+", item.name.partition("[")[2])
        used_names = {*item.fixturenames, *parameter_words}
        for group, fixtures in fixtures_by_group.items():
            if used_names & fixtures:
                item.add_marker(pytest.mark.xdist_group(group))
                break


TEACHER_PRESET = (ROOT / "benchmarks/presets/teacher.toml").read_text()
STUDENT_PRESET = (ROOT / "benchmarks/presets/student.toml").read_text()
RANKER_PRESET = (ROOT / "benchmarks/presets/ranker.toml").read_text()
SID_MLP_PP_PRESET = (
    STUDENT_PRESET.replace("0.05 }", "0.05, encoder = { layers = 2, hidden = 48, dropout = 0 } }")
    + "encoder_training = { epochs = 2, batch_size = 128, learning_rate = 0.01, weight_decay = 0 }"
)
ITEM_STUDENT_PRESET = STUDENT_PRESET.replace("0.05 }", "0.05, item_encoder = { layers = 1, token_hidden = 48 } }")


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """A directory with a synthetic log.csv and catalog.json, and a tiny preset for each model."""
    directory = tmp_path_factory.mktemp("data")
    write_synthetic_log(directory, 1200, 700, seed=0)
    (directory / "teacher.toml").write_text(TEACHER_PRESET)
    (directory / "student.toml").write_text(STUDENT_PRESET)
    (directory / "sid-mlp-pp.toml").write_text(SID_MLP_PP_PRESET)
    (directory / "sid-mlp-item.toml").write_text(ITEM_STUDENT_PRESET)
    (directory / "ranker.toml").write_text(RANKER_PRESET)
    return directory


@pytest.fixture(scope="session")
def log_path(data_directory):
    return data_directory / "log.csv"


@pytest.fixture(scope="session")
def teacher(data_directory, log_path):
    """The checkpoint of a trained TIGER teacher."""
    checkpoint = data_directory / "teacher"
    catalog = data_directory / "catalog.json"
    run_cli("train", data_directory / "teacher.toml", "--data", log_path, "--catalog", catalog, "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def student(data_directory, log_path, teacher):
    """The checkpoint of `teacher`'s Sid-Mlp student."""
    checkpoint = data_directory / "student"
    run_cli("distill", teacher, "--data", log_path, "--preset", data_directory / "student.toml", "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def sid_mlp_pp_checkpoint(data_directory, log_path, teacher):
    """The checkpoint of `teacher`'s Sid-Mlp++ student."""
    checkpoint = data_directory / "sid-mlp-pp"
    run_cli("distill", teacher, "--data", log_path, "--preset", data_directory / "sid-mlp-pp.toml", "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def item_student(data_directory, log_path, teacher):
    """The checkpoint of `teacher`'s Sid-Mlp-Item student."""
    checkpoint = data_directory / "sid-mlp-item"
    run_cli("distill", teacher, "--data", log_path, "--preset", data_directory / "sid-mlp-item.toml", "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def lm_student_checkpoint(tmp_path_factory):
    """The checkpoint of a language model's student. Its teacher and log.json are in the same directory."""
    from tests.retrieval.language_model_support import build_import_command, save_language_model

    directory = tmp_path_factory.mktemp("language-model")
    save_language_model(directory)
    sequences = {user: [f"item{(user + 7 * step) % 40}" for step in range(4 + user % 5)] for user in range(200)}
    (directory / "log.json").write_text(json.dumps(sequences))
    run_cli(*build_import_command(directory), "--max-history", 4)
    options = ("--data", directory / "log.json", "--epochs", 1, "--floor", 0)
    run_cli("distill", directory / "teacher", *options, "-o", directory / "student")
    return directory / "student"


@pytest.fixture(scope="session")
def impressions(data_directory):
    """The TOML file of a synthetic impression log."""
    return write_synthetic_impressions(data_directory / "impressions", 700, 60, seed=0)


@pytest.fixture
def rewrite_impressions(impressions, tmp_path):
    """A function that copies `impressions`, and applies `train` and `test` to those files' rows of cells."""

    def rewrite_files(train=list, test=list):
        directory = shutil.copytree(impressions.parent, tmp_path / "rewritten")
        for name, transform_rows in (("train.csv", train), ("test.csv", test)):
            header, *rows = (line.split(",") for line in (directory / name).read_text().splitlines())
            (directory / name).write_text("\n".join(map(",".join, [header, *transform_rows(rows)])))
        return directory / impressions.name

    return rewrite_files


@pytest.fixture(scope="session")
def ranker(data_directory, impressions):
    """The checkpoint of a trained SORT ranker."""
    checkpoint = data_directory / "ranker"
    run_cli("train", data_directory / "ranker.toml", "--data", impressions, "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def pooled_impressions(data_directory):
    """The TOML file of a log with lists, vectors and a derived label."""
    from tests.ranking.pooled_data import write_pooled_impressions

    return write_pooled_impressions(data_directory / "pooled-impressions")


@pytest.fixture(scope="session")
def pooled_ranker(data_directory, pooled_impressions):
    """The checkpoint of a ranker that was trained on `pooled_impressions`."""
    checkpoint = data_directory / "pooled-ranker"
    run_cli("train", data_directory / "ranker.toml", "--data", pooled_impressions, "-o", checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def init_ranker(tmp_path_factory):
    """A function that returns the checkpoint of a random three-layer ranker, with overrides of its [model] table."""

    @functools.cache
    def init_checkpoint(**overrides):
        directory = tmp_path_factory.mktemp("init")
        model_table = tomllib.loads(RANKER_PRESET)["model"] | {"layers": 3} | overrides
        lines = [f"{name} = {json.dumps(value)}" for name, value in model_table.items()]
        (directory / "preset.toml").write_text("\n".join([RANKER_PRESET.partition("[model]")[0], "[model]", *lines]))
        run_cli("init", directory / "preset.toml", "-o", directory / "checkpoint")
        return directory / "checkpoint"

    return init_checkpoint


@pytest.fixture(scope="session")
def load_random_ranker(init_ranker):
    """A function that loads a checkpoint of `init_ranker`."""
    return lambda **overrides: genrec_deploy.load(init_ranker(**overrides))


@pytest.fixture(scope="session")
def export_bundle(tmp_path_factory):
    """A function that exports once for each set of arguments. Tests must not modify the bundle that it returns."""

    @functools.cache
    def export_checkpoint(checkpoint, target, *options):
        bundle = tmp_path_factory.mktemp(target) / "bundle"
        run_cli("export", checkpoint, "--target", target, "-o", bundle, "--max-batch", 8, *options)
        return bundle

    return export_checkpoint


@pytest.fixture(scope="session")
def bundle(student, export_bundle):
    """The fp32 ONNX bundle of `student`."""
    return export_bundle(student, "onnx")


@pytest.fixture(autouse=True)
def disable_memory_measurement(monkeypatch, tmp_path):
    """Act as a system that does not report peak memory. Measuring it starts two processes for each `verify`."""
    monkeypatch.setattr(memory, "PROCESS_STATUS_PATH", tmp_path / "absent")


@pytest.fixture(autouse=True)
def disable_timing_cooldown(monkeypatch):
    """No test depends on a timing, so none waits between timing rounds."""
    monkeypatch.setattr(timing, "COOLDOWN_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_PASS_SECONDS", 0.02)


@pytest.fixture
def private_temp_directory(tmp_path, monkeypatch):
    """Make `verify` save a failing batch under `tmp_path`."""
    # Inductor places its precompiled headers in the temporary directory at import. They must stay shared between tests.
    import torch._inductor.codecache  # noqa: F401

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(scope="session")
def download_model():
    """A function that returns the directory of the first named model that the Hugging Face hub or its cache has."""
    from huggingface_hub import snapshot_download

    def download_first(*names):
        for name in names:
            with contextlib.suppress(OSError):
                return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        pytest.skip(f"{' and '.join(names)} cannot be downloaded")

    return download_first


@pytest.fixture(autouse=True)
def reset_thread_count():
    """`load(threads=...)` sets the thread count of the whole process, and a matmul's rounding depends on it."""
    torch.set_num_threads(DEFAULT_THREAD_COUNT)
