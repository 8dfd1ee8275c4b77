"""Exact replacements of PyTorch operators, in forms that every target compiles correctly."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` with one additive mask, which is the form that targets translate.

    As in PyTorch, the result is zero for a query that may attend to no key. A runtime's softmax would return NaN.
    """
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    bias = query.new_zeros(query.shape[-2], key.shape[-2])
    if is_causal:
        query_positions = torch.arange(query.shape[-2], device=query.device)
        key_positions = torch.arange(key.shape[-2], device=query.device)
        bias = bias.masked_fill(key_positions > query_positions[:, None], -torch.inf)
    is_fully_masked = None
    if attn_mask is not None:
        bias = torch.where(attn_mask, bias, -torch.inf) if attn_mask.dtype == torch.bool else bias + attn_mask
        is_fully_masked = bias.amax(-1, keepdim=True) == -torch.inf
        bias = bias.masked_fill(is_fully_masked, 0)

    if _has_standard_heads(query, key, value):
        bias = bias.reshape((1,) * (query.ndim - bias.ndim) + tuple(bias.shape))
        output = F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    else:
        scores = torch.matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
        output = torch.matmul((scores + bias).softmax(-1), value)
    return output if is_fully_masked is None else output.masked_fill(is_fully_masked, 0)


def _has_standard_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether all operands are fp32 `(batch, heads, tokens, head_dim)`, with no broadcast or dynamic heads."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if query.dtype != torch.float32 or not query.ndim == key.ndim == value.ndim == 4:
        return False
    if not isinstance(query.shape[1], int) or not isinstance(query.shape[3], int):
        return False
    return all(
        statically_known_true(operand.shape[dim] == query.shape[dim]) for operand in (key, value) for dim in (0, 1, 3)
    )


def divide_rounded(dividend: Tensor, divisor: Any, *, rounding_mode: str | None = "floor") -> Tensor:
    """Compute `torch.div` with truncation as its only integer division. ONNX would floor in floating point."""
    if rounding_mode is None:
        return dividend / divisor
    is_float_divisor = divisor.is_floating_point() if isinstance(divisor, Tensor) else isinstance(divisor, float)
    if dividend.is_floating_point() or is_float_divisor:
        if rounding_mode == "trunc":
            return (dividend / divisor).trunc()
        return ((dividend - dividend % divisor) / divisor).round()
    if isinstance(divisor, Tensor):
        dtype = torch.result_type(dividend, divisor)
        dividend = dividend.to(dtype)
        divisor = divisor.to(dtype)
    if rounding_mode == "floor":
        dividend = dividend - dividend % divisor
    return torch.div(dividend, divisor, rounding_mode="trunc")


class DenseEmbeddingBags(TorchFunctionMode):
    """Computes `F.embedding_bag` of a (bags, length) input as a lookup and a reduction.

    PyTorch converts such an input to offsets. ONNX then loops over the bags, and AOTInductor rejects a single bag.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding_bag:
            arguments = inspect.signature(func).bind(*args, **kwargs).arguments
            if arguments["input"].ndim == 2 and arguments.get("max_norm") is None:
                return _reduce_bags(**arguments)
        return func(*args, **kwargs)


def _reduce_bags(
    input: Tensor,
    weight: Tensor,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    **_options: Any,
) -> Tensor:
    embeddings = F.embedding(input, weight)
    if per_sample_weights is not None:
        embeddings = embeddings * per_sample_weights[..., None]
    padding_id = -1 if padding_idx is None else padding_idx % len(weight)
    is_padding = (input == padding_id)[..., None]
    counts = (~is_padding).to(weight.dtype).sum(1)
    if mode == "max":
        return embeddings.masked_fill(is_padding, -torch.inf).amax(1).masked_fill(counts == 0, 0)
    sums = embeddings.masked_fill(is_padding, 0).sum(1)
    return sums if mode == "sum" else sums / counts.clamp(min=1)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: compute_attention,
    aten.div.Tensor_mode: divide_rounded,
    aten.div.Scalar_mode: divide_rounded,
    aten.floor_divide.default: divide_rounded,
    aten.take.default: lambda table, index: table.flatten()[index],
    # The reference for tf32 recognizes only these two functions as matmuls.
    aten.linear.default: F.linear,
    aten.matmul.default: torch.matmul,
    aten.mm.default: torch.matmul,
    aten.bmm.default: torch.matmul,
}
