"""Writes a graph as an ONNX file, for ONNX Runtime and for TensorRT."""

from pathlib import Path
from typing import Any, Literal

import onnxscript.optimizer
import torch
from onnx_ir import Model
from onnx_ir.passes import common

from genrec_deploy.core.graph import Graph, Lowerings
from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.ops import attention, experts, int8
from genrec_deploy.targets.onnx import translations
from genrec_deploy.targets.onnx.graph_passes import merge_views
from genrec_deploy.targets.onnx.int8_passes import fold_relu, fuse_int8_matmuls
from genrec_deploy.targets.onnx.tensor_sizes import check_tensor_sizes
from genrec_deploy.targets.tensorrt import plugin_nodes

# These are folded on constants of any size, so that each expert's matrices are stored as the graph uses them.
ALWAYS_FOLDED_OP_TYPES = ("Slice", "Squeeze", "Gather")

OnnxVariant = Literal["cpu", "static", "plugins"]


def write_onnx(graph: Graph, stem: Path, variant: OnnxVariant) -> None:
    """Trace `graph`, and write it to `stem` with the suffix .onnx. Its weights go to an external data file beside it.

    The variants are:

        cpu       optimized for ONNX Runtime's CPU provider
        static    standard operators, with no data-dependent shapes
        plugins   as "static", but with the sparse attention and the experts' matmuls as TensorRT plugin nodes
    """
    if variant == "static":
        graph.signature = graph.signature.limit_axes(graph.max_sizes_without_kernels)
    with suppress_library_warnings():
        exported_program = graph.trace("cpu", _get_lowerings(variant))
        if variant == "static":
            check_tensor_sizes(exported_program)
        onnx_program = torch.onnx.export(
            exported_program,
            input_names=list(graph.signature.inputs),
            output_names=list(graph.signature.outputs),
            opset_version=translations.OPSET,
            custom_translation_table=_get_translation_table(variant),
            optimize=False,
            verbose=False,
        )
        assert onnx_program is not None
        model = onnx_program.model
        _simplify_model(model)
        if variant == "cpu":
            merge_views(model)
            fuse_int8_matmuls(model)
            fold_relu(model)
        _simplify_model(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which hold the exporting host's paths
    model.graph.metadata_props.clear()
    # External data loads with less memory, and may exceed the 2 GB limit of an ONNX file.
    onnx_program.save(f"{stem}.onnx", external_data=True)


def _get_lowerings(variant: OnnxVariant) -> Lowerings:
    """Return the PyTorch functions that replace custom operators before the ONNX export."""
    if variant == "plugins":
        return plugin_nodes.LOWERINGS
    lowerings: dict[Any, Any] = {attention.OPERATOR: attention.compute_banded_attention}
    if variant == "static":
        lowerings[experts.OPERATOR] = experts.run_experts_blocked
    return lowerings


def _get_translation_table(variant: OnnxVariant) -> dict[Any, Any]:
    """Return the ONNX Script functions that replace the exporter's translations, or supply missing ones."""
    aten = torch.ops.aten
    emit_attention = translations.emit_fused_attention if variant == "cpu" else translations.emit_decomposed_attention
    return {
        aten.scaled_dot_product_attention.default: translations.make_attention_translation(emit_attention),
        aten.div.Tensor_mode: translations.emit_integer_division,
        aten.take.default: translations.emit_take,
        experts.OPERATOR: translations.emit_sorted_experts,
        experts.INT8_OPERATOR: translations.emit_sorted_experts,
        int8.OPERATOR: translations.emit_int8_matmul,
    }


def _simplify_model(model: Model) -> None:
    """Run the exporter's optimizer without its pattern rewriter, whose time is quadratic in the number of slices."""
    onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: True if node.op_type in ALWAYS_FOLDED_OP_TYPES else None,  # None: the default rules
    )
    for graph_pass in (
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    ):
        graph_pass(model)
