"""Mixed precision: a model's matmuls run in half precision or int8 while its residual stream stays in fp32."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops import int8

MASK_VALUE = -1e4  # added to an attention score; it is finite in fp16, and gives a softmax weight of exactly 0


def make_additive_mask(attention_mask: Tensor) -> Tensor:
    """Return an fp32 attention bias: 0 where `attention_mask` is True, and `MASK_VALUE` elsewhere."""
    return (~attention_mask).float() * MASK_VALUE


def disable_autocast(x: Tensor) -> AbstractContextManager:
    """Return a context that disables autocast on the device of `x`.

    If autocast is already off, the context does nothing, so that it adds no node to an exported graph.
    """
    device_type = x.device.type
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a matmul of `x` runs: autocast's if it is on, and otherwise that of `x`."""
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def get_output_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    """Return the output dtype of a `MixedPrecisionLinear` that has `weight_dtype` and does not scale its output."""
    return weight_dtype if weight_dtype.is_floating_point else torch.float32


class MixedPrecisionLinear(nn.Module):
    """An inference-only linear layer that multiplies in `dtype`, whatever the dtype of its input.

    Args:
        weight: `(out_features, in_features)`, as in `nn.Linear`. It is copied, and for int8 also transposed.
        bias: `(out_features,)`, or None.
        dtype: A floating-point dtype, or `torch.int8` to quantize the weight with one scale per output feature.
        gain: A factor that is applied to the output in fp32. Unless it is 1, the output is therefore fp32.
    """

    weight: Tensor
    scale: Tensor  # int8 only
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float32, gain: float = 1
    ) -> None:
        super().__init__()
        self.gain = gain
        if dtype == torch.int8:
            weight, scale = int8.quantize_symmetric(weight.T, 0)
            self.register_buffer("scale", scale[0])
        self.register_buffer("weight", weight.to(dtype, copy=True).contiguous())
        self.register_buffer("bias", None if bias is None else bias.to(get_output_dtype(dtype), copy=True))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.int8:
            output = int8.OPERATOR(x, self.weight, self.scale)
            if self.bias is not None:
                output = output + self.bias
        else:
            output = F.linear(x.to(self.weight.dtype), self.weight, self.bias)
        return output if self.gain == 1 else output.float() * self.gain


def convert_linear_layers(dtype: torch.dtype, module: nn.Module) -> None:
    """Replace each linear layer inside `module` with a `MixedPrecisionLinear` of `dtype`, in place."""
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                setattr(parent, name, MixedPrecisionLinear(layer.weight, layer.bias, dtype))
            elif type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, which stores its weight transposed
                weight = layer.get_parameter("weight").T
                setattr(parent, name, MixedPrecisionLinear(weight, layer.get_parameter("bias"), dtype))
