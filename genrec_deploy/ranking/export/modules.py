"""The modules that are exported. Their inputs and outputs are in the order of `inference.signature`."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from genrec_deploy.core.graph import Signature
from genrec_deploy.ops import int8
from genrec_deploy.ops.experts import INT8_OPERATOR
from genrec_deploy.ops.precision import convert_linear_layers
from genrec_deploy.ranking.modeling.block import Experts
from genrec_deploy.ranking.modeling.sort import SortInputs, SortNetwork


class Int8Experts(Experts):
    """`Experts` whose routed experts have int8 weights, with one scale per expert and output channel."""

    scales_up: Tensor
    scales_down: Tensor

    def __init__(self, float_experts: Experts) -> None:
        nn.Module.__init__(self)  # `Experts.__init__` would allocate new weights
        self.router = float_experts.router
        self.shared = float_experts.shared
        for name in ("up", "down"):
            quantized_weight, scales = int8.quantize_symmetric(float_experts.get_parameter(name), 1)
            self.register_buffer(name, quantized_weight)
            self.register_buffer(f"scales_{name}", scales[:, 0])

    def run_routed_experts(self, x: Tensor, expert_indices: Tensor, weights: Tensor) -> Tensor:
        return INT8_OPERATOR(x, expert_indices, weights, self.up, self.down, self.scales_up, self.scales_down)


@torch.no_grad()
def build_export_network(network: SortNetwork, dtype: torch.dtype) -> SortNetwork:
    """Return a copy of `network` whose blocks run their matmuls in `dtype`.

    The token projections, the residual stream, the norms, the routers and the head stay in fp32.
    """
    # The copy shares weight storage with the original, because a second set of sort-large's may not fit in memory.
    shared_weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in network.parameters()}
    network = copy.deepcopy(network, shared_weights)
    if dtype == torch.float32:
        return network

    convert_linear_layers(dtype, network.blocks)
    for block in network.blocks:
        experts = block.experts
        if not isinstance(experts, Experts):
            continue
        if dtype == torch.int8:
            block.experts = Int8Experts(experts)
        else:
            experts.up.data = experts.up.to(dtype)
            experts.down.data = experts.down.to(dtype)
    return network


class GraphModule(nn.Module):
    """A graph whose leading inputs are fields of `SortInputs`."""

    def __init__(self, network: SortNetwork, signature: Signature) -> None:
        super().__init__()
        self.network = network
        self.field_names = [name for name in signature.inputs if name in SortInputs._fields]

    def split_inputs(self, inputs: tuple[Tensor, ...]) -> tuple[SortInputs, tuple[Tensor, ...]]:
        """Return the network's inputs, and the tensors after them."""
        return SortInputs(**dict(zip(self.field_names, inputs, strict=False))), inputs[len(self.field_names) :]


class PrefillModule(GraphModule):
    """The "prefill" graph. It returns the logits, then each layer's prefix keys and values."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        sort_inputs, _ = self.split_inputs(inputs)
        logits, caches = self.network.prefill(sort_inputs)
        flat_caches = [tensor.contiguous() for tensor in chain.from_iterable(caches)]
        return logits, *flat_caches


class ScoreModule(GraphModule):
    """The "score" graph. It returns the logits of further candidates, given the keys and values from "prefill"."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        sort_inputs, flat_caches = self.split_inputs(inputs)
        caches = list(zip(flat_caches[::2], flat_caches[1::2], strict=True))
        return (self.network.score(sort_inputs, caches),)
