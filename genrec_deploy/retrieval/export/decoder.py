"""The exported form of a T5 teacher's decoder on a CPU, in which each beam attends to only its own ancestors.

The plain decoder scores every pair of beams and masks most of them. Here the key projection is folded into the query's,
and the value projection into the output's. A beam's keys and values are then its ancestors' normalized states, which
all heads share, so gathering them is cheap.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.precision import MixedPrecisionLinear, make_additive_mask
from genrec_deploy.retrieval.config import T5Config
from genrec_deploy.retrieval.modeling.search import Candidates, DecodeStep
from genrec_deploy.retrieval.modeling.t5 import Attention, DecoderLayer, compute_attention
from genrec_deploy.retrieval.modeling.tiger import Tiger


def fold_attention_weights(attention: nn.Module, head_count: int) -> tuple[Tensor, Tensor]:
    """Return two fp64 weights that replace the projections `q`, `k`, `v` and `o` of `attention`.

    The first maps a query's input to one vector per head in the space of the keys' input. The second maps each head's
    weighted sum of those inputs to the output.
    """
    weights = [attention.get_parameter(f"{name}.weight").double() for name in "qkvo"]
    weights[-1] = weights[-1].T
    q, k, v, o = (weight.unflatten(0, (head_count, -1)) for weight in weights)  # (heads, head width, features)
    return (k.mT @ q).flatten(0, 1), (v.mT @ o).flatten(0, 1).T


def is_folding_cheaper(config: T5Config) -> bool:
    """Return whether the folded matrices are no larger than the four that they replace."""
    return config.width <= 2 * config.head_width


class AncestorAttention(nn.Module):
    """A decoder layer's self-attention with folded weights."""

    def __init__(self, attention: Attention, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm = attention.norm
        self.head_count = attention.head_count
        query_key, value_output = fold_attention_weights(attention, self.head_count)
        self.query_key = MixedPrecisionLinear(query_key.float(), None, dtype)
        self.value_output = MixedPrecisionLinear(value_output.float(), None, dtype)

    def forward(self, normalized: Tensor, paths: Tensor, bias: Tensor) -> Tensor:
        """Return the update (batch, beams, width) for each beam's `paths` (batch * beams, levels so far, width)."""
        q = self.query_key(normalized).view(paths.shape[0], 1, self.head_count, -1)  # the heads are the queries
        context = compute_attention(q, paths[:, None], paths[:, None], bias)
        return self.value_output(context.reshape(*normalized.shape[:2], -1))


class ExportTeacher(nn.Module):
    """Decodes as `Tiger.make_decode_step` does. The constructor removes the self-attention of `model`'s decoder."""

    def __init__(self, model: Tiger, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.self_attentions = nn.ModuleList()
        for layer in cast(Sequence[DecoderLayer], model.decoder.layers):
            self.self_attentions.append(AncestorAttention(layer.attention, dtype))
            del layer.attention

    def make_decode_step(self, states: Tensor, valid_mask: Tensor) -> DecodeStep:
        """Return the function that scores each level's candidates in one beam search over these encoder states."""
        model = self.model
        layers = cast(Sequence[DecoderLayer], model.decoder.layers)
        attentions = cast(Sequence[AncestorAttention], self.self_attentions)
        position_bias = model.decoder.positions(model.config.vocabulary.level_count)
        cross_bias = make_additive_mask(valid_mask)[:, None, None]
        cross_keys_values = [layer.cross.project_keys_values(states) for layer in layers]
        paths_by_layer: dict[int, Tensor] = {}
        request_indices = torch.arange(states.shape[0], device=states.device)[:, None]
        beam_counts = [1]

        def score_candidates(prefix_codes: list[Tensor], parents: Tensor, candidates: Candidates) -> Tensor:
            level = len(prefix_codes)
            parent_rows = (parents + request_indices * beam_counts[-1]).flatten()
            beam_counts.append(parents.shape[1])
            bias = position_bias[None, None, :, level, : level + 1]
            x = model.embed_last_codes(prefix_codes, parents)
            for index, (layer, attention) in enumerate(zip(layers, attentions, strict=True)):
                normalized = attention.norm(x)
                paths = normalized.flatten(0, 1)
                if level:
                    paths = torch.cat([F.embedding(parent_rows, paths_by_layer[index]), paths], 1)
                paths_by_layer[index] = paths
                x = x + attention(normalized, paths.unflatten(1, (level + 1, -1)), bias)
                x = layer.apply_later_sublayers(
                    probe_state("decoder_attention", x), cross_keys_values[index], cross_bias
                )
            return candidates.select_values(model.compute_log_probabilities(model.decoder.norm(x), level))

        return score_candidates
