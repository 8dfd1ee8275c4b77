"""The ONNX graphs that call the plugins. Their kernels run under Triton's interpreter, and no engine is built."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from genrec_deploy.artifacts.manifest import Bundle, open_bundle
from genrec_deploy.artifacts.snapshot import Snapshot
from genrec_deploy.runtime.loader import run_smoke_test
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets.tensorrt.graph_passes import rewrite_onnx_file
from tests.support import RANKER_LIMITS, ROOT, requires_no_gpu, run_cli_expecting_error

pytest.importorskip("triton")

from genrec_deploy.targets.tensorrt.plugins import PLUGINS


def list_plugin_nodes(onnx_path):
    """Return the operator type and the "aot" attribute of each plugin node."""
    graph = onnx.load(onnx_path, load_external_data=False).graph
    return [
        (node.op_type, next((attribute.i for attribute in node.attribute if attribute.name == "aot"), None))
        for node in graph.node
        if node.domain == "genrec_deploy"
    ]


class PluginNode(OpRun):
    """A plugin node for ONNX's reference evaluator, which finds each subclass by its name."""

    op_domain = "genrec_deploy"

    def _run(self, *arrays, plugin_namespace, plugin_version, aot, **attributes):
        plugin = PLUGINS[type(self).__name__]
        assert (plugin_namespace, plugin_version, aot) == ("genrec_deploy", "1", 1)
        assert len(arrays) == len(plugin.input_names)
        assert sorted(attributes) == sorted(plugin.attribute_names)
        assert np.int64 not in [array.dtype for array in arrays]
        inputs = [torch.tensor(array) for array in arrays]
        integer_attributes = {name: int(value) for name, value in attributes.items()}
        return (plugin.plan_launch(inputs, is_plugin=True, **integer_attributes).run(inputs).numpy(),)


class ReferenceRunner:
    """A runner for an ONNX file with plugin nodes, in ONNX's reference evaluator."""

    def __init__(self, signature, onnx_path):
        self.input_names = list(signature.inputs)
        plugin_classes = [type(name, (PluginNode,), {}) for name in PLUGINS]
        self.evaluator = ReferenceEvaluator(onnx.load(onnx_path), new_ops=plugin_classes)

    def to_device(self, array):
        return np.asarray(array)

    def run(self, inputs, output_count=None):
        outputs = self.evaluator.run(None, dict(zip(self.input_names, inputs, strict=True)))
        return outputs[:output_count]


def run_reference_smoke_test(bundle):
    runners = {
        graph_name: ReferenceRunner(signature, bundle.path / f"{graph_name}.onnx")
        for graph_name, signature in bundle.manifest.graphs.items()
    }
    run_smoke_test(bundle, get_family(bundle.manifest.family).serving.load_compiled_model(bundle, runners))


@requires_no_gpu
def test_deferred_bundle_has_ahead_of_time_plugin_nodes_and_matches_eager(ranker, export_bundle):
    bundle = open_bundle(export_bundle(ranker, "tensorrt", "--defer-build", *RANKER_LIMITS))
    layer_nodes = [("SparseAttention", 1), ("GroupedMatmul", 1), ("GroupedMatmul", 1)]
    assert list_plugin_nodes(bundle.path / "prefill.onnx") == 2 * layer_nodes
    assert list_plugin_nodes(bundle.path / "score.onnx") == 2 * layer_nodes
    run_reference_smoke_test(bundle)


@requires_no_gpu
def test_format_2_graphs_are_migrated_to_ahead_of_time_plugins_and_match_eager(tmp_path):
    stored_bundle = open_bundle(ROOT / "tests/formats/2/ranker-tensorrt")
    directory = shutil.copytree(stored_bundle.path, tmp_path / "bundle")
    for onnx_path in (directory / "prefill.onnx", directory / "score.onnx"):
        assert set(list_plugin_nodes(onnx_path)) == {("SparseAttention", None)}
        assert rewrite_onnx_file(onnx_path)
        assert set(list_plugin_nodes(onnx_path)) == {("SparseAttention", 1)}

        migrated_content = onnx_path.read_bytes()
        rewrite_onnx_file(onnx_path)
        assert onnx_path.read_bytes() == migrated_content
    run_reference_smoke_test(Bundle(directory, stored_bundle.manifest, Snapshot.from_path(directory)))


@pytest.mark.parametrize("target", ["onnx", "tensorrt-rtx"])
def test_no_plugins_option_is_rejected_by_a_target_without_plugins(ranker, tmp_path, target):
    message = run_cli_expecting_error("export", ranker, "--target", target, "--no-plugins", "-o", tmp_path / "bundle")
    assert "uses no plugins" in message
