"""Matmuls in int8. Weights are quantized at export and activations in each call, so there is no calibration."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core import devices

ACTIVATION_QMAX = 127
# Weights have 7 bits: a CPU without VNNI adds pairs of uint8 * int8 terms in 16 bits, and 2 * 255 * 63 just fits.
WEIGHT_QMAX = 63
MIN_MAGNITUDE = 1e-20  # keeps the scale of an all-zero slice positive
# Without VNNI, PyTorch's integer matmul is a scalar loop that is 20 times slower than the same sums in fp32.
HAS_NATIVE_INT8_MATMUL = "avx512_vnni" in devices.get_cpu_features()


def quantize_symmetric(x: Tensor, dim: int, qmax: int = WEIGHT_QMAX) -> tuple[Tensor, Tensor]:
    """Return `x` as int8 values in `[-qmax, qmax]`, and their scale, which has size 1 along `dim`."""
    scale = x.abs().amax(dim, keepdim=True).clamp(min=MIN_MAGNITUDE) * (1 / qmax)
    quantized = (x * scale.reciprocal()).round().to(torch.int8)
    return quantized, scale


def compute_int8_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Quantize each row of `x` with a scale of its own, and multiply by `weight`. This is the reference implementation.

    Args:
        x: `(..., in_features)`, in fp32.
        weight: `(in_features, out_features)`, in int8.
        scale: `(out_features,)`, the quantization scale of each column of `weight`.
    """
    quantized_rows, row_scales = quantize_symmetric(x.flatten(0, -2), 1, ACTIVATION_QMAX)
    if HAS_NATIVE_INT8_MATMUL:
        accumulator = torch._int_mm(quantized_rows, weight)
    else:
        accumulator = F.linear(quantized_rows.float(), weight.float().T)
    return (accumulator * row_scales * scale).view(*x.shape[:-1], weight.shape[1])


_custom_op = torch.library.custom_op("genrec_deploy::int8_product", compute_int8_matmul, mutates_args=())
_custom_op.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[1]))
OPERATOR = torch.ops.genrec_deploy.int8_product.default


def attend_in_fp64(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *, scale: float | None = None) -> Tensor:
    """Compute attention in fp64, so that its fp32 output does not depend on the summation order.

    That order depends on a request's offset in its batch, and a last-bit difference can change a quantized value in
    the next layer.
    """
    operands = (query.double(), key.double(), value.double())
    # A lowering must not call the operator that it replaces, so this calls the CPU kernel directly.
    flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash_attention(*operands, attn_mask=bias.double(), scale=scale)[0].float()


# The lowerings that AOTInductor applies to an int8 graph.
LOWERINGS: dict[Any, Any] = {
    OPERATOR: compute_int8_matmul,
    torch.ops.aten.scaled_dot_product_attention.default: attend_in_fp64,
}
