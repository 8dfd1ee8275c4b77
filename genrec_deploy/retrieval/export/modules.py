"""The search graph that is exported, and the rewrites of the student's read-out and heads.

Each rewrite rearranges the trained weights and is mathematically exact. docs/retrieval.md lists them.
"""

import copy
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops.precision import MixedPrecisionLinear, convert_linear_layers, make_additive_mask
from genrec_deploy.retrieval.catalog.trie import list_table_names
from genrec_deploy.retrieval.export.decoder import ExportTeacher, fold_attention_weights, is_folding_cheaper
from genrec_deploy.retrieval.export.encoders import build_export_encoder
from genrec_deploy.retrieval.export.fp16_rescaling import rescale_for_fp16
from genrec_deploy.retrieval.modeling.base import SemanticIdModel, compute_masked_mean
from genrec_deploy.retrieval.modeling.search import (
    Candidates,
    DecodeStep,
    SparseCandidates,
    divide_indices,
    gather_vector,
    run_beam_search,
)
from genrec_deploy.retrieval.modeling.sid_mlp import Head, ReadOut, SidMlp
from genrec_deploy.retrieval.modeling.tiger import Tiger


class FoldedReadOut(nn.Module):
    """A `ReadOut` that projects no token: K is folded into the query projection, and V into the output projection."""

    def __init__(self, read_out: ReadOut) -> None:
        super().__init__()
        self.read_out = read_out
        query_key, value_output = fold_attention_weights(read_out, read_out.head_count)
        scale = (read_out.q.out_features // read_out.head_count) ** -0.5
        self.query_key = MixedPrecisionLinear(query_key * scale)  # width -> heads * state width
        self.value_output = MixedPrecisionLinear(value_output)  # heads * state width -> width

    def forward(self, states: Tensor, valid_mask: Tensor) -> Tensor:
        """Return `z` (batch, width) for `states` (batch, tokens, state width)."""
        query, attention_mask = self.read_out.compute_query(states, valid_mask)
        q = self.query_key(query).unflatten(-1, (self.read_out.head_count, -1))
        scores = q @ states.mT + make_additive_mask(attention_mask)[:, None]
        context = (scores.softmax(-1) @ states).flatten(1)
        return self.read_out.apply_feed_forward(query + self.value_output(context))


class TableHead(nn.Module):
    """A `Head` whose first layer is one matmul for each request, plus one table row for each code of the prefix."""

    def __init__(self, model: SidMlp, level: int) -> None:
        super().__init__()
        self.head = cast(Head, model.heads[level])
        first_layer = cast(nn.Linear, self.head.linears[0])
        z_weight, *code_weights = first_layer.weight.chunk(level + 1, 1)
        self.z_projection = MixedPrecisionLinear(z_weight, first_layer.bias)

        embeddings = model.narrow(model.embedding.weight)
        self.code_tables = nn.ModuleList()
        for prefix_level, weight in enumerate(code_weights):
            code_embeddings = embeddings[model.config.vocabulary.get_codebook_slice(prefix_level)]
            self.code_tables.append(nn.Embedding.from_pretrained(F.linear(code_embeddings, weight)))

    def forward(self, projected_z: Tensor, prefix_codes: list[Tensor]) -> Tensor:
        """Return the logits (..., codebook size). `projected_z` (..., hidden width) comes from `z_projection`."""
        x = projected_z
        for table, codes in zip(self.code_tables, prefix_codes, strict=True):
            x = x + table(codes)
        logits = self.head.apply_output_layers(x.flatten(0, -2))
        return logits.view(*x.shape[:-1], -1)


class ExportStudent(nn.Module):
    """The student's read-out and heads.

    They stay in fp32 at every precision, because they are a small part of the compute and they decide the ranking.
    With `data_dependent`, a head at a sparse level runs only for the beams that have several children.
    """

    def __init__(self, model: SidMlp, data_dependent: bool) -> None:
        super().__init__()
        self.data_dependent = data_dependent
        self.read_out = FoldedReadOut(model.read_out)
        self.heads = nn.ModuleList(TableHead(model, level) for level in range(len(model.heads)))

    def make_decode_step(self, z: Tensor) -> DecodeStep:
        """Return the function that scores each level's candidates, for the read-out's result `z` (batch, width)."""

        def score_candidates(prefix_codes: list[Tensor], parents: Tensor, candidates: Candidates) -> Tensor:
            head = cast(TableHead, self.heads[len(prefix_codes)])
            if self.data_dependent and isinstance(candidates, SparseCandidates):
                logits = _compute_branching_logits(head, z, prefix_codes, candidates)
            else:
                logits = head(head.z_projection(z)[:, None], prefix_codes)
                logits = candidates.select_values(logits)
            return candidates.normalize_logits(logits)

        return score_candidates


def _compute_branching_logits(
    head: TableHead, z: Tensor, prefix_codes: list[Tensor], candidates: SparseCandidates
) -> Tensor:
    """Return the logits (batch, beams, candidates), running `head` only for the beams that have several children.

    A single child has probability 1 whatever its logit is, so its beam reuses the nearest preceding computed row.
    """
    batch_size, beam_count = candidates.has_multiple_children.shape
    is_computed = candidates.has_multiple_children.flatten()
    # The first beam is always computed, so that every beam has a row to use.
    is_computed = is_computed | (torch.arange(is_computed.shape[0], device=z.device) == 0)
    computed_beams = is_computed.nonzero()[:, 0]
    torch._check(computed_beams.shape[0] >= 1)

    request_indices = divide_indices(computed_beams, beam_count)
    projected_z = F.embedding(request_indices, head.z_projection(z))
    computed_prefix_codes = [gather_vector(codes.flatten(), computed_beams) for codes in prefix_codes]
    logits = head(projected_z, computed_prefix_codes)  # (computed beams, codebook size)

    logit_rows = (is_computed.long().cumsum(0) - 1).view(batch_size, beam_count)
    return gather_vector(logits.flatten(), logit_rows[..., None] * logits.shape[1] + candidates.codes)


class SearchModule(nn.Module):
    """The encoder and the beam search as one graph, with the inputs and outputs of `build_search_signature`.

    Args:
        model: The trained model, which is copied and not modified.
        beam_width: The number of beams.
        dtype: The weight dtype of the linear layers of the encoder and of a teacher's decoder.
        data_dependent: Whether tensor shapes may depend on input values.
    """

    @torch.no_grad()
    def __init__(self, model: SemanticIdModel, beam_width: int, dtype: torch.dtype, data_dependent: bool) -> None:
        super().__init__()
        model = copy.deepcopy(model).requires_grad_(False)
        self.beam_width = beam_width
        self.codebooks = model.config.vocabulary.codebooks
        if dtype == torch.float16:
            rescale_for_fp16(model)
        self.encoder = build_export_encoder(model, dtype, data_dependent)
        convert_linear_layers(dtype, self.encoder)
        if isinstance(model, SidMlp):
            self.decoder: ExportStudent | ExportTeacher | SemanticIdModel = ExportStudent(model, data_dependent)
        else:
            # The fp16 rescaling relies on separate value and output projections.
            can_fold = data_dependent and dtype in (torch.float32, torch.int8)
            if can_fold and isinstance(model, Tiger) and model.config.t5 and is_folding_cheaper(model.config.t5):
                self.decoder = ExportTeacher(model, dtype)
            else:
                self.decoder = model
            convert_linear_layers(dtype, model)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the leaves, their scores and the outputs of `list_intermediate_outputs`.

        `inputs` are the encoder's inputs, followed by the trie's tables and by the filter tables.
        """
        filter_start = len(inputs) - len(self.codebooks)
        trie_start = filter_start - len(list_table_names(self.codebooks))
        encoder_inputs = inputs[:trie_start]
        trie_tables = inputs[trie_start:filter_start]

        states, valid_mask = self.encoder(*encoder_inputs)
        intermediate_outputs = [compute_masked_mean(states, valid_mask)]
        if isinstance(self.decoder, ExportStudent):
            z = self.decoder.read_out(states, valid_mask)
            intermediate_outputs.append(z)
            decode_step = self.decoder.make_decode_step(z)
        else:
            decode_step = self.decoder.make_decode_step(states, valid_mask)

        batch_size = valid_mask.shape[0]
        leaves, scores, *level_scores = run_beam_search(
            decode_step, self.codebooks, trie_tables, batch_size, self.beam_width, inputs[filter_start:]
        )
        return leaves, scores, *intermediate_outputs, *level_scores
