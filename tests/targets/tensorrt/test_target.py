"""The TensorRT targets, as far as a host without a GPU can test them: engines are built, but not run."""

import re
import shutil
from types import SimpleNamespace

import onnx
import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.core import devices
from genrec_deploy.runtime.loader import load_bundle_unchecked, run_smoke_test
from genrec_deploy.targets import TARGETS
from genrec_deploy.targets.onnx import writer
from genrec_deploy.targets.tensorrt import logger
from genrec_deploy.targets.tensorrt import target as tensorrt_target
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    RANKER_LIMITS,
    copy_and_modify_artifact,
    requires_no_gpu,
    run_cli,
    run_cli_expecting_error,
)

trt = pytest.importorskip("tensorrt_rtx")


def copy_with_manifest_fields(bundle, destination, **fields):
    return copy_and_modify_artifact(bundle, destination, lambda _, manifest: manifest.model_copy(update=fields))


def assert_has_engines(bundle):
    """Assert that each graph has a serialized TensorRT-RTX engine, and that the manifest lists it."""
    manifest = open_bundle(bundle).manifest
    for graph_name in manifest.graphs:
        filename = f"{graph_name}.engine"
        engine = (bundle / filename).read_bytes()
        assert engine[:4] == b"vtrt"
        assert len(engine) > 50_000
        assert filename in manifest.files


def assert_graphs_suit_tensorrt(bundle):
    """Assert that no graph has an fp16 matmul, a LogSoftmax, or a Pad of integers."""
    for graph_name in open_bundle(bundle).manifest.graphs:
        graph = onnx.load(bundle / f"{graph_name}.onnx", load_external_data=False).graph
        dtypes = {
            value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.input, *graph.output)
        }
        casts = {node.output[0]: node.attribute[0].i for node in graph.node if node.op_type == "Cast"}
        for node in graph.node:
            assert node.op_type != "LogSoftmax"
            if node.op_type in ("MatMul", "Gemm", "Pad"):
                assert (dtypes | casts)[node.input[0]] == onnx.TensorProto.FLOAT, node


def verify_onnx_graphs_on_cpu(bundle, checkpoint, tmp_path):
    """Verify the ONNX files that the bundle's engines were built from, with ONNX Runtime."""
    assert_graphs_suit_tensorrt(bundle)
    cpu_bundle = copy_with_manifest_fields(bundle, tmp_path / "cpu", target="onnx", device="cpu")
    run_cli("verify", cpu_bundle, "--checkpoint", checkpoint, *QUICK_VERIFY_OPTIONS)


@pytest.mark.parametrize("checkpoint_fixture", ["teacher", "sid_mlp_pp_checkpoint"])
def test_rtx_export_builds_engines_from_graphs_that_match_eager(request, export_bundle, tmp_path, checkpoint_fixture):
    checkpoint = request.getfixturevalue(checkpoint_fixture)
    bundle = export_bundle(checkpoint, "tensorrt-rtx", "--precision", "fp16")
    assert_has_engines(bundle)
    verify_onnx_graphs_on_cpu(bundle, checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("checkpoint_fixture", "options"),
    [
        pytest.param("student", (), id="student-fp32"),
        pytest.param("student", ("--precision", "fp16"), id="student-fp16"),
        pytest.param("ranker", ("--precision", "fp16", "--no-plugins", *RANKER_LIMITS), id="ranker-fp16"),
    ],
)
def test_deferred_bundle_builds_engines_from_graphs_that_match_eager(
    request, export_bundle, tmp_path, checkpoint_fixture, options
):
    """Both targets use one builder, and TensorRT-RTX needs no GPU. The copy's link to its checkpoint is broken."""
    checkpoint = request.getfixturevalue(checkpoint_fixture)
    deferred_bundle = export_bundle(checkpoint, "tensorrt", "--defer-build", *options)
    bundle = copy_with_manifest_fields(deferred_bundle, tmp_path / "moved" / "rtx", target="tensorrt-rtx")

    result = run_cli("build", bundle, "--json")
    assert re.search(r"Total Activation Memory: \d+ bytes", result.stderr)
    description = result.json()
    assert description["built_for"]["libraries"] == {"tensorrt-rtx": trt.__version__}
    assert_has_engines(bundle)
    verify_onnx_graphs_on_cpu(bundle, checkpoint, tmp_path)


def test_rtx_export_writes_a_ranker_without_plugin_nodes(ranker, tmp_path, monkeypatch):
    """TensorRT-RTX's parser aborts on a plugin node. The export is stopped before it traces the graph."""
    variants = []

    def record_variant(_graph, _stem, variant):
        variants.append(variant)
        raise genrec_deploy.MachineError("stopped before tracing")

    monkeypatch.setattr(writer, "write_onnx", record_variant)
    run_cli("export", ranker, "--target", "tensorrt-rtx", "-o", tmp_path / "bundle", code=3)
    assert variants == ["static"]


def test_deferred_bundle_matches_its_golden_outputs(student, export_bundle, tmp_path):
    deferred_bundle = export_bundle(student, "tensorrt", "--defer-build")
    built_for = TARGETS["onnx"].get_platform("cpu")
    cpu_bundle = open_bundle(
        copy_with_manifest_fields(deferred_bundle, tmp_path / "cpu", target="onnx", device="cpu", built_for=built_for)
    )
    run_smoke_test(cpu_bundle, load_bundle_unchecked(cpu_bundle, threads=1))


@requires_no_gpu
def test_engine_built_without_a_gpu_is_reported_as_not_run(teacher, export_bundle):
    bundle = export_bundle(teacher, "tensorrt-rtx", "--precision", "fp16")
    assert not open_bundle(bundle).manifest.replayed
    assert "Built, but not run" in run_cli("inspect", bundle).stdout
    assert "needs a GPU" in run_cli_expecting_error("verify", bundle, code=3)
    with pytest.raises(genrec_deploy.MachineError, match="needs a GPU"):
        genrec_deploy.load(bundle)


@requires_no_gpu
def test_tensorrt_export_without_a_gpu_suggests_defer_build(student, tmp_path):
    message = run_cli_expecting_error("export", student, "--target", "tensorrt", "-o", tmp_path / "bundle", code=3)
    assert "--defer-build" in message


@requires_no_gpu
def test_deferred_tensorrt_bundle_needs_a_gpu_to_verify_or_build(student, export_bundle):
    bundle = export_bundle(student, "tensorrt", "--defer-build")
    message = run_cli_expecting_error("verify", bundle, code=3)
    assert "needs a GPU" in message
    assert "genrec-deploy build" in message
    assert "needs a GPU" in run_cli_expecting_error("build", bundle, code=3)
    assert open_bundle(bundle).manifest.built_for is None


def test_failed_build_reports_the_cause_and_leaves_the_bundle_unchanged(student, export_bundle, tmp_path):
    def insert_unknown_operator(directory, manifest):
        onnx_path = directory / "search.onnx"
        onnx_path.write_bytes(onnx_path.read_bytes().replace(b"TopK", b"Nope"))
        return manifest.model_copy(update={"target": "tensorrt-rtx"})

    deferred_bundle = export_bundle(student, "tensorrt", "--defer-build")
    bundle = copy_and_modify_artifact(deferred_bundle, tmp_path / "bundle", insert_unknown_operator)
    original_manifest = open_bundle(bundle).manifest

    assert "Nope" in run_cli("build", bundle, code=3).stderr
    assert open_bundle(bundle).manifest == original_manifest


def test_installed_cuda_build_is_found():
    assert TARGETS["tensorrt-rtx"].find_cuda_build().version == trt.__version__


def test_runtime_logger_returns_each_error_once():
    runtime_logger = logger.get_logger(trt)
    runtime_logger.log(trt.ILogger.INFO, "loaded")
    runtime_logger.log(trt.ILogger.ERROR, "Error Code 1:\n invalid shape")
    assert logger.take_errors() == "Error Code 1: invalid shape"
    assert logger.take_errors() == ""


@pytest.mark.parametrize(
    ("version", "library_cuda_major", "driver_cuda_version", "expected_message"),
    [("10.14.1", 12, "13.0", "too old"), ("11.4.0", 13, "12.2", "tensorrt-cu12"), ("10.15.1", 12, "12.2", None)],
)
def test_library_check_names_an_old_tensorrt_or_an_old_driver(
    monkeypatch, version, library_cuda_major, driver_cuda_version, expected_message
):
    target = tensorrt_target.TensorRTTarget()
    monkeypatch.setattr(target, "import_library", lambda: SimpleNamespace(__version__=version))
    build = tensorrt_target.CudaBuild(f"tensorrt-cu{library_cuda_major}", f"{version}.post1", library_cuda_major)
    monkeypatch.setattr(target, "find_cuda_build", lambda: build)
    monkeypatch.setattr(devices, "get_driver_cuda_version", lambda: driver_cuda_version)
    monkeypatch.setattr(devices, "get_compute_capability", lambda: "9.0")
    if expected_message:
        with pytest.raises(genrec_deploy.MachineError, match=expected_message):
            target.check_library()
    else:
        target.check_library()
        assert "tensorrt-cu12==10.15.1.post1" in target.list_requirements("cuda", target.get_platform("cuda"))


def test_build_rejects_an_onnx_bundle(bundle, tmp_path):
    bundle_copy = shutil.copytree(bundle, tmp_path / "bundle")
    assert "finished onnx bundle" in run_cli_expecting_error("build", bundle_copy)
