"""Tests that the parity check of an fp32 retrieval bundle detects a fault, locates it and saves the failing batch."""

import shlex
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.core.graph import PROBE_PREFIX
from tests.support import copy_and_modify_artifact, make_weight_scaler, run_cli, run_cli_expecting_error
from tests.verify.support import verify_bundle

pytestmark = pytest.mark.usefixtures("private_temp_directory")


@pytest.mark.parametrize(
    ("weight_name", "expected_stage"),
    [
        ("embedding.weight", "the encoder"),
        ("encoder.layers.0.attention.k.weight", "the encoder"),
        ("encoder.layers.1.feed_forward.down.weight", "the encoder"),
        ("read_out.v.weight", "the read-out"),
        ("heads.0.linears.1.weight", "level 1"),
        ("heads.1.linears.1.weight", "level 2"),
        ("heads.3.linears.1.weight", "level 4"),
    ],
)
def test_one_percent_error_in_a_matrix_fails_at_its_stage(student, bundle, tmp_path, weight_name, expected_stage):
    mutant = copy_and_modify_artifact(student, tmp_path / "mutant", make_weight_scaler(weight_name, 1.01))

    result = verify_bundle(bundle, "--checkpoint", mutant, code=4)

    assert "from eager's" in result["parity"]["failures"][0]
    assert result["parity"]["first_parts_at"] == expected_stage
    assert "is not the checkpoint that this bundle was exported from" in result["notes"][0]
    assert result["latency"] is None


@pytest.mark.parametrize(("factor", "expected_message"), [(1.01, "from eager's"), (np.nan, "bundle's scores are NaN")])
def test_wrong_matrix_in_the_bundle_fails(student, bundle, tmp_path, factor, expected_message):
    def scale_initializer(directory, _manifest):
        model = onnx.load(directory / "search.onnx")
        (matrix,) = [tensor for tensor in model.graph.initializer if tensor.name.endswith("1.feed_forward.down.weight")]
        scaled_values = onnx.numpy_helper.to_array(matrix) * factor
        matrix.CopyFrom(onnx.numpy_helper.from_array(scaled_values, matrix.name))
        onnx.save(model, directory / "search.onnx")

    corrupt_bundle = copy_and_modify_artifact(bundle, tmp_path / "bundle", scale_initializer)

    result = verify_bundle(corrupt_bundle, "--checkpoint", student, code=4)

    assert expected_message in result["parity"]["failures"][0]


def test_nan_in_the_checkpoint_fails_verify_and_export(student, bundle, tmp_path):
    mutant = copy_and_modify_artifact(student, tmp_path / "mutant", make_weight_scaler("read_out.up.weight", np.nan))

    result = verify_bundle(bundle, "--checkpoint", mutant, code=4)

    assert "checkpoint's scores are NaN" in result["parity"]["failures"][0]
    assert "NaN" in run_cli_expecting_error("export", mutant, "--target", "onnx", "-o", tmp_path / "bundle", code=4)


@pytest.mark.parametrize(
    ("array_name", "corrupt_array", "changes_responses"),
    [
        ("code_2", lambda codes: np.roll(codes, 1), True),
        ("leaf_items", lambda items: items[::-1], True),
        ("closed_3", lambda mask: np.append(mask[:-1], np.float32(-1e9)), False),  # masks one unpopular item
    ],
    ids=["code_2", "leaf_items", "closed_3"],
)
def test_wrong_trie_fails(student, bundle, tmp_path, array_name, corrupt_array, changes_responses):
    def corrupt_trie(directory, _manifest):
        path = directory / f"trie/{array_name}.npy"
        np.save(path, corrupt_array(np.load(path)))

    corrupt_bundle = copy_and_modify_artifact(bundle, tmp_path / "bundle", corrupt_trie)

    failures = verify_bundle(corrupt_bundle, "--checkpoint", student, code=4)["parity"]["failures"]

    assert failures[0] == "the bundle's trie is not the checkpoint's"
    if changes_responses:
        assert "from eager's" in failures[1]


def test_checkpoint_of_another_architecture_fails(teacher, bundle):
    assert not verify_bundle(bundle, "--checkpoint", teacher, code=4)["parity"]["passed"]


def test_failing_batch_is_saved_in_a_private_directory_and_replays(student, bundle, small_log_path, tmp_path):
    mutant_path = tmp_path / "student's mutant"  # the printed command must quote it
    copy_and_modify_artifact(student, mutant_path, make_weight_scaler("read_out.up.weight", 1.01))

    stdout = run_cli("verify", bundle, "--checkpoint", mutant_path, "--data", small_log_path, code=4).stdout

    assert "quality: not run, since parity failed" in stdout
    replay_arguments = shlex.split(stdout.partition("To run the failing batch again: genrec-deploy ")[2])
    replay_directory = Path(replay_arguments[-1])
    assert stat.S_IMODE(replay_directory.stat().st_mode) == 0o700
    assert "from eager's" in run_cli_expecting_error(*replay_arguments, code=4)
    run_cli("verify", bundle, "--replay", replay_directory)  # the batch passes against the source checkpoint


def test_fp32_bundle_has_no_probe_outputs(bundle):
    output_names = open_bundle(bundle).manifest.graphs["search"].outputs

    assert not any(name.startswith(PROBE_PREFIX) for name in output_names)
