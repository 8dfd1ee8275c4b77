"""Rejects a graph that could hold a tensor which is too large for 32-bit indices."""

import math
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from genrec_deploy.core.errors import InputError

# ONNX Runtime's CUDA kernels, such as Gather's, cast an element count to int32 without a check.
MAX_ELEMENT_COUNT = 2**31 - 1
SDPA = torch.ops.aten.scaled_dot_product_attention.default


def check_tensor_sizes(program: ExportedProgram) -> None:
    """Raise InputError if `program` computes a tensor of over `MAX_ELEMENT_COUNT` elements at its largest inputs."""
    shape = find_largest_shape(program)
    if math.prod(shape) > MAX_ELEMENT_COUNT:
        raise InputError(
            f"at its limits, this graph computes a tensor of shape {shape}, and a GPU graph without plugins allows "
            f"{MAX_ELEMENT_COUNT:,} elements. Lower --max-batch, or use --target aoti."
        )


def find_largest_shape(program: ExportedProgram) -> tuple[int, ...]:
    """Return the shape of the largest tensor that `program` computes when each dynamic axis has its maximum size."""
    max_sizes = {symbol: size_range.upper for symbol, size_range in program.range_constraints.items()}

    def get_max_size(size: Any) -> int:
        if isinstance(size, int):
            return size
        max_size = size.node.expr.xreplace(max_sizes)
        return int(max_size) if isinstance(max_size, sympy.Integer) else 1  # a data-dependent size may have no bound

    shapes = set()
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            shapes.add(tuple(map(get_max_size, value.shape)))
            if node.target is SDPA:  # its translation computes every score
                key_count = node.args[1].meta["val"].shape[-2]
                shapes.add(tuple(map(get_max_size, (*value.shape[:-1], key_count))))
    return max(shapes, key=math.prod, default=())
