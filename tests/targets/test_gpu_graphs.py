"""The parts of a GPU bundle that run on a CPU: static graphs, shape buckets, I/O binding and the traced kernels."""

import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import genrec_deploy
from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.core.errors import describe_gpu_failure
from genrec_deploy.core.graph import Axis, Graph, InputSpec, Signature
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.core.warm_up import get_active_warm_up, run_warm_up
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference import signature as ranking_signature
from genrec_deploy.retrieval.evaluation.coverage import CODE_RANGE_OPTION
from genrec_deploy.runtime.loader import build_model
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import TARGETS, aoti
from genrec_deploy.targets.bucketing import BucketedRunner, round_up_to_bucket
from genrec_deploy.targets.onnx.runners import IoBindingRunner
from genrec_deploy.targets.onnx.session import create_session
from tests.support import RANKER_LIMITS, ROOT, copy_and_modify_artifact, get_score_matrix

GPU_BUNDLES = [
    ("student", "tensorrt", ("--defer-build",)),
    ("sid_mlp_pp_checkpoint", "onnx", ("--device", "cuda")),
    ("ranker", "tensorrt", ("--defer-build", "--no-plugins", *RANKER_LIMITS)),
]

# Prints a graph of a checkpoint with AOTInductor's CUDA lowerings.
TRACE_SCRIPT = """
import sys

import genrec_deploy
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets.aoti import get_lowerings

checkpoint, family_name, graph_name = sys.argv[1:]
graphs = get_family(family_name).export.build_graphs(genrec_deploy.load(checkpoint), "bf16", data_dependent=False)
program = graphs[graph_name].trace("cpu", get_lowerings("cuda", "bf16"))
print(program.graph, graphs[graph_name].signature.probe_names)
"""


class ShapeRecordingRunner(IoBindingRunner):
    """Runs on the CPU, and adds the shapes of each call's host inputs to the set `recorded_shapes`."""

    def __init__(self, signature, session, recorded_shapes):
        super().__init__(signature, session, "cpu")
        self.recorded_shapes = recorded_shapes

    def run(self, inputs, output_count=None):
        self.recorded_shapes.add(tuple(value.shape for value in inputs if isinstance(value, np.ndarray)))
        return super().run(inputs, output_count)


@pytest.mark.parametrize(("checkpoint_fixture", "target", "options"), GPU_BUNDLES)
def test_bucket_padding_preserves_parity_with_few_distinct_shapes(
    request, export_bundle, checkpoint_fixture, target, options
):
    """Both targets write the same static ONNX graph for a GPU."""
    checkpoint = request.getfixturevalue(checkpoint_fixture)
    bundle = open_bundle(export_bundle(checkpoint, target, *options))
    recorded_shapes = set()
    runners = {}
    for graph_name, signature in bundle.manifest.graphs.items():
        session = create_session(str(bundle.path / f"{graph_name}.onnx"), "cpu", threads=2)
        runners[graph_name] = BucketedRunner(signature, ShapeRecordingRunner(signature, session, recorded_shapes))
    family = get_family(bundle.manifest.family)
    model = family.serving.load_compiled_model(bundle, runners)
    eager = genrec_deploy.load(checkpoint, **bundle.manifest.limits)

    tolerance = family.serving.tolerances["fp32"]
    plan = family.verification.plan_parity(model, eager)
    # A code range case has a trie of its own, whose shapes are not bucketed.
    cases = [case for case in plan.cases if CODE_RANGE_OPTION not in case.options]
    parity = ParityResult.merge_results(
        family.verification.compare_case(model, eager, case, tolerance) for case in cases
    )
    assert parity.list_failures(tolerance) == []
    assert 1 < len(recorded_shapes) <= 10


class RecordingRunner:
    """Adds the shapes of each call's inputs to `recorded_shapes`, as a CUDA runner keys its graphs."""

    def __init__(self, runner, recorded_shapes):
        self.runner = runner
        self.to_device = runner.to_device
        self.recorded_shapes = recorded_shapes

    def run(self, inputs, output_count=None):
        self.recorded_shapes.add(tuple(value.shape for value in inputs))
        return self.runner.run(inputs, output_count)


@pytest.mark.parametrize(("checkpoint_fixture", "target", "options"), GPU_BUNDLES)
def test_warm_up_covers_the_shapes_of_later_requests(request, export_bundle, checkpoint_fixture, target, options):
    bundle = open_bundle(export_bundle(request.getfixturevalue(checkpoint_fixture), target, *options))
    recorded_shapes = set()
    runners = {
        name: RecordingRunner(
            TARGETS["onnx"].load_runner(signature, bundle.path / name, "cpu", "fp32", 1), recorded_shapes
        )
        for name, signature in bundle.manifest.graphs.items()
    }
    model = build_model(bundle, runners)
    assert not model.warm_up_shapes(max_seconds=0).complete
    assert recorded_shapes == set()
    with pytest.raises(genrec_deploy.InputError, match="batch_sizes is"):
        model.warm_up_shapes(batch_sizes=[0])

    assert model.warm_up_shapes().complete
    warm_shapes = set(recorded_shapes)
    requests = get_family(bundle.manifest.family).verification.generate_requests(model, 36)
    for batch_size in range(1, 9):
        for start in range(len(requests)):
            model.predict(requests[start : start + batch_size])
    assert recorded_shapes == warm_shapes


def test_warm_up_stops_at_its_memory_budget():
    def capture_graph():
        result = get_active_warm_up()
        result.graph_count += 1
        result.memory_fraction += 0.04

    result = run_warm_up([capture_graph] * 9, max_memory_fraction=0.1)
    assert (result.complete, result.graph_count) == (False, 3)
    assert get_active_warm_up() is None


def test_graph_without_kernels_lowers_its_batch_axis_and_the_ranker_splits_its_calls(
    ranker, export_bundle, tmp_path, monkeypatch
):
    eager = genrec_deploy.load(ranker, max_batch=8, max_candidates=16)
    request_elements = (eager.config.max_prefix_length + 16) * eager.config.sort.width
    monkeypatch.setattr(ranking_signature, "MAX_STATE_ELEMENTS_WITHOUT_KERNELS", 5 * request_elements)
    graph = get_family("ranking").export.build_graphs(eager, "fp32", data_dependent=False)["prefill"]
    graph.trace = Mock(side_effect=InterruptedError)  # an ONNX file stores no limits, so the test reuses one
    with pytest.raises(InterruptedError):
        TARGETS["onnx"].write_graph(graph, tmp_path / "prefill", "cuda", use_plugins=False)
    assert graph.signature.axes["batch"].most == 4

    def replace_signature(_directory, manifest):
        return manifest.model_copy(update={"graphs": manifest.graphs | {"prefill": graph.signature}})

    original = export_bundle(ranker, "tensorrt", "--defer-build", "--no-plugins", *RANKER_LIMITS)
    bundle = open_bundle(copy_and_modify_artifact(original, tmp_path / "bundle", replace_signature))
    recorded_shapes = set()
    session = create_session(str(bundle.path / "prefill.onnx"), "cpu", threads=1)
    runners = {"prefill": ShapeRecordingRunner(graph.signature, session, recorded_shapes)}
    requests = generate_requests(eager, [(40, 16)] * 7)
    responses = get_family("ranking").serving.load_compiled_model(bundle, runners).predict(requests)

    assert {shapes[0][0] for shapes in recorded_shapes} == {4, 3}
    for actual, expected in zip(responses, eager.predict(requests), strict=True):
        np.testing.assert_allclose(get_score_matrix(actual), get_score_matrix(expected), atol=1e-5)


class OuterProduct(torch.nn.Module):
    def forward(self, *inputs):
        return ((inputs[0][:, None] * inputs[0]).sum(1),)


def test_graph_without_kernels_is_rejected_if_a_tensor_can_reach_2_to_the_31_elements(tmp_path):
    def write_outer_product(max_size):
        signature = Signature(
            inputs={"x": InputSpec(dtype="float32", shape=("size",))},
            outputs=("y",),
            axes={"size": Axis(least=1, typical=4, most=max_size)},
        )
        graph = Graph(OuterProduct(), signature, "fp32")
        TARGETS["onnx"].write_graph(graph, tmp_path / "product", "cuda", use_plugins=False)

    with pytest.raises(genrec_deploy.InputError, match=r"shape \(46341, 46341\)"):
        write_outer_product(46_341)
    write_outer_product(46_340)
    assert (tmp_path / "product.onnx").is_file()


@pytest.mark.parametrize(
    ("cause", "is_out_of_memory"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("Error Code 2: OutOfMemory (Requested size was 9 bytes.)", True),
        ("Failed to allocate memory for requested buffer of size 9", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_gpu_failure_quotes_its_cause_and_mentions_memory_only_if_that_ran_out(cause, is_out_of_memory):
    message = describe_gpu_failure("run this batch", cause, "Send a smaller one.")
    assert cause in message
    assert message.endswith("Send a smaller one.") == is_out_of_memory


def test_aoti_requirement_keeps_the_tag_of_the_installed_distribution(monkeypatch):
    monkeypatch.setattr(aoti.metadata, "version", lambda _name: "2.11.0+cpu")
    target = TARGETS["aoti"]
    assert target.list_requirements("cpu", target.get_platform("cpu")) == ["torch==2.11.0+cpu"]


def test_aoti_on_cuda_needs_the_toolkit_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(aoti.devices, "require_device", lambda _device: None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(genrec_deploy.MachineError, match="CUDA toolkit"):
        TARGETS["aoti"].check_build("cuda")
    (tmp_path / "include").mkdir()
    (tmp_path / "include/cuda_runtime.h").touch()
    TARGETS["aoti"].check_build("cuda")


def test_buckets_are_powers_of_two_within_the_axis_limits():
    axis = Axis(least=2, typical=9, most=1025, first_bucket=64)
    assert [round_up_to_bucket(size, axis) for size in (2, 64, 65, 1024, 1025)] == [64, 64, 128, 1024, 1025]


def trace_for_cuda(checkpoint, family_name, graph_name):
    """Return the text of a traced graph, after asserting that it has no data-dependent shapes."""
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", TRACE_SCRIPT, checkpoint, family_name, graph_name]
    graph_text = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    for data_dependent_operator in ("aten.item", "_local_scalar_dense", "nonzero"):
        assert data_dependent_operator not in graph_text
    return graph_text


def test_aoti_cuda_graph_of_a_ranker_calls_the_triton_kernels(ranker):
    graph_text = trace_for_cuda(ranker, "ranking", "prefill")
    layer_count = 2
    assert graph_text.count("genrec_deploy.tiled_attention") == layer_count
    assert graph_text.count("genrec_deploy.grouped_experts") == layer_count
    assert "sparse_attention" not in graph_text


def test_aoti_cuda_graph_of_a_student_fuses_its_search_levels_and_keeps_their_probes(student):
    graph_text = trace_for_cuda(student, "retrieval", "search")
    model = genrec_deploy.load(student)
    codebooks = model.assets.config.vocabulary.codebooks
    fused_level_count = len(codebooks) - (codebooks[0] < model.limits.beam)
    assert graph_text.count("genrec_deploy.fused_beams") == fused_level_count
    assert "advance_beams" not in graph_text
    assert f"'beam_{len(codebooks)}'" in graph_text
