"""The encoders that are exported. Each takes the arrays from `make_input_builder`, and returns `EncoderStates`.

All but `RoleGroupedEncoder` and `ExportItemEncoder` take the three arrays of `Tokens.to_packed_rows`:

    tokens           (rows, tokens)  one or more histories in each row
    history_indices  (rows, tokens)  the history that each token belongs to, or -1 for padding
    row_indices      (batch,)        the row that holds each history
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.precision import MixedPrecisionLinear, get_output_dtype, make_additive_mask
from genrec_deploy.retrieval.data.tokens import MIN_SEQUENCE_LENGTH
from genrec_deploy.retrieval.export.item_encoder import ExportItemEncoder
from genrec_deploy.retrieval.inference.signature import count_shared_prefix_tokens
from genrec_deploy.retrieval.modeling.base import EncoderStates, SemanticIdModel, compute_masked_mean
from genrec_deploy.retrieval.modeling.item_encoder import ItemEncoder
from genrec_deploy.retrieval.modeling.language_model import Backbone, KVCacheState
from genrec_deploy.retrieval.modeling.mlp_encoder import Mlp, MlpEncoder
from genrec_deploy.retrieval.modeling.t5 import Encoder, EncoderLayer, compute_attention, split_heads


def _compute_history_mask(history_indices: Tensor, row_indices: Tensor) -> Tensor:
    """Return a mask (batch, tokens) that selects each history's tokens in the row that holds it."""
    row_history_indices = history_indices.index_select(0, row_indices)
    return row_history_indices == torch.arange(row_indices.shape[0], device=row_indices.device)[:, None]


def _compute_block_mask(history_indices: Tensor) -> Tensor:
    """Return a mask (rows, queries, keys) that is True for two tokens of the same history."""
    return history_indices[:, :, None] == history_indices[:, None]


class PackedLayer(nn.Module):
    """A T5 encoder layer over flattened states, (rows * tokens, width).

    The first layer's input depends only on the token. For that layer, pass the token `embedding` matrix: the Q, K and
    V projections then become table lookups.
    """

    def __init__(self, layer: EncoderLayer, dtype: torch.dtype, embedding: Tensor | None) -> None:
        super().__init__()
        attention = layer.attention
        self.head_count = attention.head_count
        self.uses_lookup_tables = embedding is not None
        self.feed_forward = layer.feed_forward
        self.norm = attention.norm
        self.o = attention.o
        self.qkv = nn.ModuleList()
        for projection in (attention.q, attention.k, attention.v):
            if embedding is None:
                self.qkv.append(projection)
            else:
                table = projection(attention.norm(embedding)).to(dtype)
                self.qkv.append(nn.Embedding.from_pretrained(table))

    def forward(self, x: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
        row_count = tokens.shape[0]
        qkv_input = tokens if self.uses_lookup_tables else self.norm(x)
        q, k, v = [split_heads(project(qkv_input).view(*tokens.shape, -1), self.head_count) for project in self.qkv]
        context = compute_attention(q, k, v, bias).flatten(0, 1)
        x = x + self.o(context)
        x = probe_state("attention", x, batch_size=row_count)

        x = x + self.feed_forward(x)
        return probe_state("feed_forward", x, batch_size=row_count)


class PackedEncoder(nn.Module):
    """The T5 encoder over rows that hold several histories each, so that almost no compute is spent on padding."""

    position_bias: Tensor

    def __init__(self, model: SemanticIdModel, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.embedding = model.embedding
        self.norm = encoder.norm

        position_bias = encoder.positions(model.config.vocabulary.max_sequence_length)
        # The tracer must be able to prove that a slice of the bias is never the entire tensor. So the bias is one
        # token wider than the maximum of the "width" axis, which is at least MIN_SEQUENCE_LENGTH + 1.
        padding = max(0, MIN_SEQUENCE_LENGTH + 1 - position_bias.shape[1]) + 1
        self.register_buffer("position_bias", F.pad(position_bias, (0, padding, 0, padding)).contiguous())

        self.layers = nn.ModuleList(
            PackedLayer(layer, dtype, model.embedding.weight if i == 0 else None)
            for i, layer in enumerate(cast(Sequence[EncoderLayer], encoder.layers))
        )

    def forward(self, tokens: Tensor, history_indices: Tensor, row_indices: Tensor) -> EncoderStates:
        row_count, length = tokens.shape
        bias = self.position_bias[:, :length, :length]
        bias = bias + make_additive_mask(_compute_block_mask(history_indices))[:, None]
        bias = bias.to(self.dtype)

        x = self.embedding(tokens.flatten())
        x = probe_state("embedding", x, batch_size=row_count)
        for layer in self.layers:
            x = layer(x, tokens, bias)
        x = self.norm(x).view(row_count, length, -1)
        return x.index_select(0, row_indices), _compute_history_mask(history_indices, row_indices)


class PackedPromptEncoder(nn.Module):
    """The encoder of a language model's student, over packed rows.

    The keys and values of the prefix that all prompts have in common are computed once, at export. The input omits
    that prefix.
    """

    prefix_cache: Tensor | None  # (layers, 2, 1, heads, prefix length, head width)

    def __init__(self, model: SemanticIdModel, backbone: Backbone) -> None:
        """Run `backbone` on the common prefix, if there is one, and store its keys and values."""
        super().__init__()
        assert model.config.student
        self.embedding = model.embedding
        self.backbone = backbone
        self.key_layer_index = backbone.get_key_layer_index(model.config.student)
        self.prefix_length = count_shared_prefix_tokens(model.config)

        prefix_cache = None
        if self.prefix_length:
            prefix = model.config.vocabulary.template.before[: self.prefix_length]
            prefix_tokens = torch.tensor([prefix], device=self.embedding.weight.device)
            cache_state = KVCacheState(backbone)
            cache_state.run_prompts(self.embedding(prefix_tokens))
            prefix_cache = torch.stack([torch.stack(keys_values) for keys_values in cache_state.past])
        self.register_buffer("prefix_cache", prefix_cache)

    def forward(self, tokens: Tensor, history_indices: Tensor, row_indices: Tensor) -> EncoderStates:
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        attention_mask = _compute_block_mask(history_indices) & (columns <= columns[:, None])
        past = None if self.prefix_cache is None else [(k, v) for k, v in self.prefix_cache.unbind()]
        # A token's position is the number of tokens that precede it in its prompt.
        positions = attention_mask.long().sum(2) + (self.prefix_length - 1)
        attention_mask = F.pad(attention_mask, (self.prefix_length, 0), value=True)
        layer_states = KVCacheState(self.backbone, past).run_layers(self.embedding(tokens), positions, attention_mask)

        key_states = layer_states[self.key_layer_index].index_select(0, row_indices)
        final_states = layer_states[-1].index_select(0, row_indices)
        tokens = tokens.index_select(0, row_indices)
        valid_mask = _compute_history_mask(history_indices, row_indices)
        return self.backbone.build_student_features(key_states, final_states, tokens, valid_mask)


class PromptEncoder(nn.Module):
    """Embeds the prompts of a language-model teacher, whose layers run in the search. Each history has its own row."""

    def __init__(self, model: SemanticIdModel) -> None:
        super().__init__()
        self.embedding = model.embedding

    def forward(self, tokens: Tensor, history_indices: Tensor, row_indices: Tensor) -> EncoderStates:
        embeddings = self.embedding(tokens.index_select(0, row_indices))
        return embeddings, _compute_history_mask(history_indices, row_indices)


class SplitMlp(nn.Module):
    """An `Mlp` whose first matmul is split in two, so that the mean's half runs once for each history.

    The constructor removes the `up` layer from `mlp`.
    """

    def __init__(self, mlp: Mlp, dtype: torch.dtype) -> None:
        super().__init__()
        token_weight, mean_weight = mlp.up.weight.chunk(2, 1)
        self.token_projection = MixedPrecisionLinear(token_weight, None, dtype)
        self.mean_projection = MixedPrecisionLinear(mean_weight, mlp.up.bias, dtype)
        del mlp.up
        self.mlp = mlp

    def forward(self, x: Tensor, mean: Tensor, history_indices: Tensor) -> Tensor:
        """Return the update of `x` (tokens, width). `history_indices` (tokens,) indexes `mean` (batch, width)."""
        hidden = self.token_projection(x).float()
        hidden = hidden + F.embedding(history_indices, self.mean_projection(mean))
        return self.mlp.apply_output_layers(hidden)


class RoleGroupedEncoder(nn.Module):
    """The Sid-Mlp++ encoder over one list of tokens for each role, so that no MLP runs on a history's padding."""

    def __init__(self, model: SemanticIdModel, encoder: MlpEncoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.embedding = model.embedding
        self.positions = encoder.positions
        self.norm = encoder.norm
        # In int8 the mean is quantized next, so its last bit must not depend on the amount of padding.
        self.mean_dtype = torch.float64 if dtype == torch.int8 else torch.float32
        self.layers = nn.ModuleList(
            nn.ModuleList(SplitMlp(mlp, dtype) for mlp in mlps)
            for mlps in cast(Sequence[Sequence[Mlp]], encoder.layers)
        )

    def forward(self, roles: Tensor, ranks: Tensor, *token_lists: Tensor) -> EncoderStates:
        """Encode the arrays of `Tokens.group_by_role`.

        Args:
            roles: The list that holds each token, or -1 for padding, (batch, tokens).
            ranks: Each token's row in that list, (batch, tokens).
            token_lists: For each role, rows of (token, position, history index).
        """
        columns_by_role = [token_list.unbind(1) for token_list in token_lists]
        valid_mask = roles >= 0
        rows = ranks  # becomes each token's row in the concatenation of the lists
        for role, token_list in enumerate(token_lists[:-1]):
            rows = rows + (roles > role).long() * token_list.shape[0]

        states = [self.embedding(tokens) + self.positions(positions) for tokens, positions, _ in columns_by_role]
        states = [probe_state("embedding", x, batch_size=1) for x in states]
        for mlps in cast(Sequence[Sequence[SplitMlp]], self.layers):
            padded_states = F.embedding(rows, torch.cat(states)).to(self.mean_dtype)
            mean = compute_masked_mean(padded_states, valid_mask).float()
            states = [
                x + mlp(x, mean, history_indices)
                for x, mlp, (_, _, history_indices) in zip(states, mlps, columns_by_role, strict=True)
            ]
            states = [probe_state("mlp", x, batch_size=1) for x in states]
        return F.embedding(rows, self.norm(torch.cat(states))), valid_mask


def build_export_encoder(model: SemanticIdModel, dtype: torch.dtype, data_dependent: bool) -> nn.Module:
    """Return the export form of the model's encoder for the weight `dtype`. It reuses and may modify `model`."""
    encoder = model.encoder
    if isinstance(encoder, Backbone):
        return PackedPromptEncoder(model, encoder) if model.config.student else PromptEncoder(model)
    if isinstance(encoder, ItemEncoder):
        return ExportItemEncoder(model, encoder, dtype, data_dependent)
    if isinstance(encoder, MlpEncoder):
        return RoleGroupedEncoder(model, encoder, dtype)
    assert isinstance(encoder, Encoder)
    return PackedEncoder(model, encoder, get_output_dtype(dtype))
