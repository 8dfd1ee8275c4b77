"""An exact rescaling of T5's weights that prevents fp16 overflow for any input.

A trained T5's activations can exceed the largest fp16 value. A ReLU, the linear branch of a gate and attention's value
path all commute with a positive factor. So one matrix can be divided by a power of two, and the factor restored in fp32
after the sublayer's last matrix.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from genrec_deploy.ops.precision import MixedPrecisionLinear
from genrec_deploy.retrieval.modeling.base import SemanticIdModel
from genrec_deploy.retrieval.modeling.t5 import Attention, FeedForward

MAX_ACTIVATION = 2**15  # half of the fp16 range, which leaves a margin for rounding


def rescale_for_fp16(model: SemanticIdModel) -> None:
    """Rescale every T5 sublayer of `model` in place, and replace its output projection with an fp16 layer."""
    for name, module in list(model.named_modules()):
        if isinstance(module, FeedForward):
            _rescale_feed_forward(module)
        elif isinstance(module, Attention):
            # The values of cross-attention come from the encoder's output.
            norm_weight = model.get_parameter("encoder.norm.weight") if name.endswith("cross") else module.norm.weight
            value_bounds = _compute_output_bounds(norm_weight, module.v)
            module.o = _rescale_linear_chain(value_bounds, module.v, [module.o])  # type: ignore[assignment]


def _rescale_feed_forward(module: FeedForward) -> None:
    # No activation function increases the magnitude of its input, so these bounds also hold after it.
    hidden_bounds = _compute_output_bounds(module.norm.weight, module.up)
    if module.gate is not None:
        hidden_bounds = hidden_bounds * _compute_output_bounds(module.norm.weight, module.gate)
    can_scale_up_layer = module.gate is not None or module.kind == "relu"
    scalable_layer = module.up if can_scale_up_layer else None
    later_layers = [*cast(Sequence[nn.Linear], module.middle), module.down]
    module.down = _rescale_linear_chain(hidden_bounds, scalable_layer, later_layers)  # type: ignore[assignment]


def _compute_output_bounds(norm_weight: Tensor, layer: nn.Linear) -> Tensor:
    """Return an upper bound on the magnitude of each output of `layer`, whose input comes from an RMSNorm.

    Before `norm_weight` is applied, the input's L2 norm is at most sqrt(width). Cauchy-Schwarz then gives the bound.
    """
    bounds = (layer.weight.double() * norm_weight).norm(dim=1) * len(norm_weight) ** 0.5
    return _add_bias_magnitude(bounds, layer)


def _compute_divisor(bounds: Tensor) -> float:
    """Return the smallest power of two, at least 1, that divides all `bounds` down to MAX_ACTIVATION or less."""
    excess = max(bounds.max().item() / MAX_ACTIVATION, 1)
    return 2.0 ** math.ceil(math.log2(excess))


def _propagate_bounds(input_bounds: Tensor, layer: nn.Linear) -> Tensor:
    """Return an upper bound on the magnitude of each output of `layer`, given one for each of its inputs."""
    return _add_bias_magnitude(layer.weight.double().abs() @ input_bounds, layer)


def _add_bias_magnitude(bounds: Tensor, layer: nn.Linear) -> Tensor:
    return bounds if layer.bias is None else bounds + layer.bias.abs()


def _divide_output(layer: nn.Linear, input_divisor: float, output_divisor: float) -> None:
    """Scale `layer` in place so that it divides its output by `output_divisor`, and undoes `input_divisor`."""
    layer.weight.mul_(input_divisor / output_divisor)
    if layer.bias is not None:
        layer.bias.div_(output_divisor)


def _rescale_linear_chain(
    hidden_bounds: Tensor, first: nn.Linear | None, later_layers: Sequence[nn.Linear]
) -> MixedPrecisionLinear:
    """Scale down a chain of layers in place. Return the last layer's fp16 replacement, which restores the scale.

    Args:
        hidden_bounds: An upper bound on the magnitude of each input of `later_layers[0]`.
        first: The layer that produces those inputs, or None if its activation does not commute with a factor.
        later_layers: They end with the sublayer's output projection. The activations between them are ReLUs.
    """
    divisor = 1.0
    if first is not None:
        divisor = _compute_divisor(hidden_bounds)
        _divide_output(first, 1.0, divisor)
    bounds = hidden_bounds
    for layer in later_layers:
        bounds = _propagate_bounds(bounds, layer)
        output_divisor = max(divisor, _compute_divisor(bounds))  # a smaller one would enlarge the weights
        _divide_output(layer, divisor, output_divisor)
        divisor = output_divisor
    return MixedPrecisionLinear(later_layers[-1].weight, later_layers[-1].bias, torch.float16, gain=divisor)
