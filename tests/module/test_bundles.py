"""The commands, on bundles of examples/sasrec.py and of a two-tower model."""

import dataclasses
import json
import runpy
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import genrec_deploy
from genrec_deploy import api
from genrec_deploy.runtime.batch import predict_json_batch
from genrec_deploy.verify import memory
from genrec_deploy.verify.memory import PROCESS_STATUS_PATH  # imported before any fixture patches it
from tests.module.factories import PATCHED_FACTORY, build_function_spec, build_two_tower_spec, load_eager, use_spec
from tests.support import ROOT, copy_and_modify_artifact, patch_baseline_slowdown, run_cli, run_cli_expecting_error

pytestmark = [pytest.mark.xdist_group("module"), pytest.mark.usefixtures("private_temp_directory")]

SASREC_PATH = ROOT / "examples/sasrec.py"
SASREC = f"{SASREC_PATH}:build_spec"
TWO_TOWER = "tests.module.factories:build_two_tower_spec"
QUICK = ("--seconds", 0.01)


@pytest.fixture(scope="module")
def sasrec_bundle(tmp_path_factory):
    return api.export_bundle(SASREC, target="onnx", output=tmp_path_factory.mktemp("module") / "sasrec").path


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory):
    output = tmp_path_factory.mktemp("module") / "two-tower"
    return api.export_bundle(TWO_TOWER, target="onnx", precision="int8", output=output).path


@pytest.fixture
def shallow_sasrec():
    """The name of a factory for the example with one layer, which compiles in less time."""
    example = runpy.run_path(str(SASREC_PATH))
    with use_spec(dataclasses.replace(example["build_spec"](), module=example["SasRec"](layer_count=1))):
        yield PATCHED_FACTORY


def test_sasrec_passes_verify_with_a_baseline_and_reports(sasrec_bundle, tmp_path, monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.setattr(memory, "PROCESS_STATUS_PATH", PROCESS_STATUS_PATH)  # a subprocess must import the factory too
    options = ("--checkpoint", SASREC, "--baseline", sasrec_bundle, "--report", tmp_path / "report.md", "--json")
    (result,) = run_cli("verify", sasrec_bundle, *options, *QUICK).json()["bundles"]
    assert result["notes"] == []
    assert result["parity"]["real_requests"] == 3
    assert result["baseline"]["passed"]
    assert result["not_run"] == {"quality": "the module family has no quality metrics"}
    (timing,) = result["latency"]["batches"]
    assert 0 < timing["bundle"]["peak_memory_mb"] < timing["eager"]["peak_memory_mb"]
    assert "1,001 of 1,001 values of items" in (tmp_path / "report.md").read_text()


def test_sasrec_fails_verify_against_other_weights_and_replays(sasrec_bundle):
    other_factory = f"{SASREC_PATH}:build_other_spec"
    (result,) = run_cli("verify", sasrec_bundle, "--checkpoint", other_factory, "--json", code=4).json()["bundles"]
    assert "weight tensors are not the module's" in result["parity"]["failures"][0]
    assert result["parity"]["worst_error"] > 0.1
    replay = ("verify", sasrec_bundle, "--replay", result["parity"]["kept_batch"], "--checkpoint")
    run_cli(*replay, other_factory, code=4)
    run_cli(*replay, SASREC)


def test_sasrec_passes_verify_on_aoti(shallow_sasrec, tmp_path):
    run_cli("export", shallow_sasrec, "--target", "aoti", "-o", tmp_path / "bundle")
    assert run_cli("verify", tmp_path / "bundle", "--checkpoint", shallow_sasrec, *QUICK).stdout.startswith("PASS")


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")
def test_sasrec_builds_for_tensorrt_rtx(shallow_sasrec, tmp_path):
    run_cli("export", shallow_sasrec, "--target", "tensorrt-rtx", "--defer-build", "-o", tmp_path / "bundle")
    assert "forward.engine" in api.build_engines(tmp_path / "bundle").manifest.files


def test_responses_match_the_module_whatever_the_other_requests(sasrec_bundle):
    module = runpy.run_path(str(SASREC_PATH))["build_spec"]().module.eval()
    requests = [{"items": np.array([[0, 7, 1000]])}, {"items": np.arange(100, dtype=np.int32).reshape(50, 2).T}]
    model = genrec_deploy.load(sasrec_bundle)
    for request, response in zip(requests, model.predict(requests), strict=True):
        expected = module(torch.from_numpy(request["items"]))["scores"].detach().numpy()
        np.testing.assert_allclose(response["scores"], expected, atol=1e-4)
        np.testing.assert_array_equal(response["scores"], model.predict([request])[0]["scores"])


def test_predict_command_serves_without_torch(sasrec_bundle):
    program = "import sys; sys.modules['torch'] = None; from genrec_deploy.cli import main; main()"
    command = [sys.executable, "-c", program, "predict", sasrec_bundle, "--requests", "-"]
    process = subprocess.run(command, input='{"items": [[3]]}\n{"items": [[1001]]}', capture_output=True, text=True)
    (expected,) = genrec_deploy.load(sasrec_bundle).predict([{"items": [[3]]}])
    np.testing.assert_allclose(json.loads(process.stdout)["scores"], expected["scores"], atol=1e-4)
    assert process.returncode == 2
    assert "line 2: items has the value 1001, and its bounds are 0 to 1000" in process.stderr


def test_bundle_holds_no_example_and_no_path(sasrec_bundle):
    contents = {path.name: path.read_bytes() for path in sasrec_bundle.iterdir()}
    assert contents.keys() == {"manifest.json", "answers.json", "forward.onnx", "forward.onnx.data"}
    all_bytes = b"".join(contents.values())
    assert str(ROOT).encode() not in all_bytes
    for example in runpy.run_path(str(SASREC_PATH))["build_spec"]().examples:
        history = example["items"][-1, -5:]
        assert history.tobytes() not in all_bytes
        assert json.dumps(history.tolist())[1:-1].encode() not in all_bytes


def test_factory_in_a_manifest_is_never_imported(sasrec_bundle, tmp_path, monkeypatch):
    def name_local_factory(_directory, manifest):
        return manifest.model_copy(update={"checkpoint": manifest.checkpoint.model_copy(update={"path": "local:run"})})

    monkeypatch.chdir(tmp_path)
    (tmp_path / "local.py").write_text("open('imported', 'w').close()")
    bundle = copy_and_modify_artifact(sasrec_bundle, tmp_path / "bundle", name_local_factory)
    assert "Pass a factory that you trust as --checkpoint" in run_cli_expecting_error("verify", bundle)
    assert "items  int64  (batch, length)  0 to 1000" in run_cli("inspect", bundle).stdout
    genrec_deploy.load(bundle)
    assert not (tmp_path / "imported").exists()
    run_cli_expecting_error("verify", bundle, "--checkpoint", "local:run")
    assert (tmp_path / "imported").exists()
    del sys.modules["local"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("evaluate", "--data", "log.csv"), "a module has no quality metrics"),
        (("verify", "--data", "log.csv", "--checkpoint", SASREC), "a module has no quality metrics"),
        (("verify", "--checkpoint", TWO_TOWER), "Pass the factory that the bundle was exported from"),
        (("catalog", "--catalog", "items.json", "-o", "unused"), "a module bundle, which has no catalog"),
        (("predict", "--requests", SASREC_PATH, "-k", 3), "takes no options. Remove k"),
    ],
)
def test_inapplicable_command_is_rejected(sasrec_bundle, arguments, message):
    assert message in run_cli_expecting_error(arguments[0], sasrec_bundle, *arguments[1:])


def test_packaged_bundle_serves_its_warmup_request(int8_bundle, tmp_path):
    """The module has an input named k, which is also an option of a retriever's request."""
    run_cli("package", int8_bundle, "-o", tmp_path / "repository")
    model_directory = tmp_path / "repository/two-tower"
    request = (model_directory / "warmup/request").read_bytes()[4:]  # after the length prefix
    (response,) = predict_json_batch(genrec_deploy.load(model_directory / "1/bundle"), [request])
    shapes = {name: np.shape(values) for name, values in json.loads(response).items()}
    assert shapes == {"output_0": (2, 3), "output_1": (2, 3), "output_2": ()}


def test_length_past_its_sequence_is_rejected_by_the_graph(int8_bundle):
    request = {"history": [[5, 6]], "lengths": [2], "k": [[0, 0]]}
    model = genrec_deploy.load(int8_bundle)
    (expected,) = load_eager(build_two_tower_spec()).predict([request])
    np.testing.assert_allclose(model.predict([request])[0]["output_0"], expected["output_0"], atol=0.2)
    with pytest.raises(genrec_deploy.InputError, match=r"request 1: .*index a tensor out of range"):
        model.predict([request, request | {"lengths": [3]}])


def test_reduced_precision_passes_and_a_corrupt_matrix_fails_at_its_probe(int8_bundle, tmp_path):
    import onnx

    def negate_scoring_matrix(directory, _manifest):
        model = onnx.load(directory / "forward.onnx")
        (matrix,) = [tensor for tensor in model.graph.initializer if list(tensor.dims) == [8, 40]]
        values = onnx.numpy_helper.to_array(matrix).copy()
        values[:, 17] *= -1
        matrix.CopyFrom(onnx.numpy_helper.from_array(values, matrix.name))
        onnx.save(model, directory / "forward.onnx")

    report = api.verify_bundles([int8_bundle], checkpoint=TWO_TOWER, seconds=0.01)
    assert [probe.name for probe in report.bundles[0].parity.probes] == ["linear 1", "linear 2", "top k 1", "scores"]
    corrupt_bundle = copy_and_modify_artifact(int8_bundle, tmp_path / "corrupt", negate_scoring_matrix)
    assert "first diverge at linear 2" in run_cli("verify", corrupt_bundle, "--checkpoint", TWO_TOWER, code=4).stdout


def test_operator_that_the_target_lacks_is_an_input_error(tmp_path):
    with use_spec(build_function_spec(torch.special.bessel_j0)):
        message = run_cli_expecting_error("export", PATCHED_FACTORY, "--target", "onnx", "-o", tmp_path / "bundle")
    assert "onnx cannot compile the module" in message
    assert "bessel_j0" in message
