"""Forward hooks that record an eager module's routing: each expert's load, and the near-tied selections."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from genrec_deploy.ranking.modeling.block import Router

NEAR_TIE_MARGIN = 1e-5  # between routing scores; two fp32 backends differ on one score by up to about 1e-6


class RoutingDecision(NamedTuple):
    """Identifies one token's expert selection in one router call."""

    call_index: int  # counts the calls of all routers, from 0
    token_index: int  # in the flattened batch


@dataclass
class RoutingRecord:
    """The statistics that `record_routing` collects.

    Attributes:
        loads: For each layer, each expert's token count, excluding padding.
        margins: For each router call, each token's lowest selected score minus its highest unselected score.
            Padding has an infinite margin.
    """

    loads: list[np.ndarray]
    margins: list[np.ndarray] = field(default_factory=list)

    @property
    def near_ties(self) -> dict[RoutingDecision, float]:
        """The margin of each decision whose margin is below `NEAR_TIE_MARGIN`."""
        return {
            RoutingDecision(call_index, token_index): float(margins[token_index])
            for call_index, margins in enumerate(self.margins)
            for token_index in np.flatnonzero(margins < NEAR_TIE_MARGIN).tolist()
        }


@contextmanager
def record_routing(module: nn.Module, flipped: Collection[RoutingDecision] = ()) -> Iterator[RoutingRecord]:
    """Record every router call of `module` inside the context.

    For each decision in `flipped`, the highest-scoring unselected expert replaces the lowest-scoring selected one.
    """
    routers = [submodule for submodule in module.modules() if isinstance(submodule, Router)]
    record = RoutingRecord(loads=[np.zeros(len(router.bias)) for router in routers])

    def record_call(layer: int, router: Router, inputs: tuple[Tensor, Tensor], outputs: tuple[Tensor, Tensor]) -> None:
        _, valid_mask = inputs
        scores, expert_indices = outputs
        top_scores, top_experts = (scores + router.bias).topk(router.top_k + 1)
        for call_index, token_index in flipped:
            if call_index == len(record.margins):
                expert_indices[token_index, :-1] = top_experts[token_index, :-2]
                expert_indices[token_index, -1] = top_experts[token_index, -1]
        record.loads[layer] += router.count_expert_tokens(expert_indices, valid_mask).cpu().numpy()
        margins = top_scores[:, -2] - top_scores[:, -1]
        record.margins.append(margins.where(valid_mask, np.inf).cpu().numpy())

    with ExitStack() as hooks:
        for layer, router in enumerate(routers):
            hooks.enter_context(router.register_forward_hook(partial(record_call, layer)))
        yield record
