"""Dropout that draws fewer random numbers than `F.dropout`, whose mask is expensive to generate on a CPU.

The `training_ops` table of docs/benchmarks.md has the measurement.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

INT16_VALUE_COUNT = 1 << 16
SAMPLES_PER_DRAW = 4  # 16-bit samples in one 64-bit random number
INT64_MIN = -(2**63)


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Zero each element of `x` with probability `rate` and rescale the others, if `training`.

    On a CPU, `rate` is rounded to a multiple of 1/65536 that is less than 1. Other devices use `F.dropout`.
    """
    if not training or not rate:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    draw_count = (x.numel() + SAMPLES_PER_DRAW - 1) // SAMPLES_PER_DRAW
    draws = torch.empty(draw_count, dtype=torch.int64).random_(INT64_MIN, None)
    samples = draws.view(torch.int16)[: x.numel()].view(x.shape)
    dropped_value_count = min(round(rate * INT16_VALUE_COUNT), INT16_VALUE_COUNT - 1)
    keep_mask = samples >= dropped_value_count - INT16_VALUE_COUNT // 2
    scale = INT16_VALUE_COUNT / (INT16_VALUE_COUNT - dropped_value_count)
    # The scale is not folded into the mask: bf16 would round it, and bias every activation.
    return x * keep_mask.to(x.dtype) * scale
