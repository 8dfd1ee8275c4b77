"""Lowers the sparse attention and the routed experts to the ONNX nodes that TensorRT maps to the plugins.

It imports neither TensorRT nor Triton, so that any host can export a deferred bundle.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from genrec_deploy.ops import attention, experts

NAMESPACE = "genrec_deploy"
ATTENTION_PLUGIN = "SparseAttention"
GROUPED_MATMUL_PLUGIN = "GroupedMatmul"
# TensorRT's parser reads these attributes itself. "aot" requests the ahead-of-time implementation.
PARSER_ATTRIBUTES = {"plugin_namespace": NAMESPACE, "plugin_version": "1", "aot": 1}


def _emit_node(name: str, inputs: Sequence[Tensor], output_shape: Sequence[Any], **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{NAMESPACE}::{name}",
        list(inputs),
        {**attributes, **PARSER_ATTRIBUTES},  # type: ignore[dict-item]
        dtype=inputs[0].dtype,
        shape=output_shape,
        version=1,
    )


def _emit_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    inputs = (q, k, v, candidate_k, candidate_v, prefix_lengths.int())
    head_count, head_dim = map(int, q.shape[2:])
    return _emit_node(
        ATTENTION_PLUGIN, inputs, q.shape, window=window, tail=tail, head_count=head_count, head_dim=head_dim
    )


def _emit_grouped_matmul(inputs: Sequence[Tensor], /, **attributes: int) -> Tensor:
    slot_count = inputs[1].shape[0]
    return _emit_node(GROUPED_MATMUL_PLUGIN, inputs, (slot_count, attributes["out_features"]), **attributes)


LOWERINGS: dict[Any, Any] = {
    attention.OPERATOR: _emit_attention,
    experts.OPERATOR: partial(experts.run_experts_grouped, grouped_matmul=_emit_grouped_matmul),
}
