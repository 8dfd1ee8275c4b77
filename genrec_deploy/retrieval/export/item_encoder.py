"""The exported form of Sid-Mlp-Item's encoder. It takes the array of `Tokens.to_item_grid`."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.precision import get_output_dtype, make_additive_mask
from genrec_deploy.retrieval.data.vocabulary import PAD_TOKEN
from genrec_deploy.retrieval.modeling.base import EncoderStates, SemanticIdModel
from genrec_deploy.retrieval.modeling.item_encoder import ItemEncoder, ItemLayer
from genrec_deploy.retrieval.modeling.search import gather_vector
from genrec_deploy.retrieval.modeling.t5 import compute_attention, split_heads


class TokenRows:
    """Converts between a padded grid (batch, columns, width) and the rows (tokens, width) that linear layers read.

    With `skip_padding`, there is a row for only the cells of `valid_mask`, so that shapes depend on the data. A padding
    cell then repeats the preceding row.
    """

    def __init__(self, valid_mask: Tensor, skip_padding: bool) -> None:
        self.grid_shape = valid_mask.shape
        self.cell_indices: Tensor | None = None
        if skip_padding:
            flat_mask = valid_mask.flatten()
            self.cell_indices = flat_mask.nonzero()[:, 0]
            torch._check(self.cell_indices.shape[0] >= 1)
            self.row_indices = (flat_mask.long().cumsum(0) - 1).view(self.grid_shape)

    def from_grid(self, grid: Tensor) -> Tensor:
        """Return the rows of `grid`, which is (batch, columns) or (batch, columns, width)."""
        cells = grid.flatten(0, 1)
        if self.cell_indices is None:
            return cells
        return gather_vector(cells, self.cell_indices) if cells.ndim == 1 else F.embedding(self.cell_indices, cells)

    def to_grid(self, rows: Tensor) -> Tensor:
        """Return the grid of `rows`."""
        return rows.view(*self.grid_shape, -1) if self.cell_indices is None else F.embedding(self.row_indices, rows)


class ExportItemEncoder(nn.Module):
    """An `ItemEncoder` whose first layer is one table row for each code. The constructor modifies `encoder`."""

    def __init__(self, model: SemanticIdModel, encoder: ItemEncoder, dtype: torch.dtype, data_dependent: bool) -> None:
        super().__init__()
        self.attention_dtype = get_output_dtype(dtype)
        self.data_dependent = data_dependent
        vocabulary = model.config.vocabulary
        table = encoder.up.weight.new_zeros(vocabulary.size, encoder.up.out_features)
        for level, weight in enumerate(encoder.up.weight.chunk(vocabulary.level_count, 1)):
            codebook = vocabulary.get_codebook_slice(level)
            table[codebook] = F.linear(model.embedding.weight[codebook], weight, None if level else encoder.up.bias)
        self.code_table = nn.Embedding.from_pretrained(table)

        # The query's cell has only padding tokens, whose table row is 0. Its token is therefore the bias of `down`,
        # unless that bias is moved into the items' position rows.
        encoder.positions.weight[1:] += encoder.down.bias
        encoder.down.register_parameter("bias", None)
        self.down = encoder.down
        self.positions = encoder.positions
        self.layers = encoder.layers
        self.norm = encoder.norm
        for layer in cast(Sequence[ItemLayer], self.layers):
            layer.q.weight *= layer.query_scale

    def forward(self, tokens: Tensor) -> EncoderStates:
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        valid_mask = (tokens[..., 0] > PAD_TOKEN) | (columns == 0)
        bias = make_additive_mask(valid_mask)[:, None, None].to(self.attention_dtype)
        rows = TokenRows(valid_mask, self.data_dependent)

        first_tokens, *later_tokens = rows.from_grid(tokens).unbind(1)
        hidden = self.code_table(first_tokens)
        for level_tokens in later_tokens:
            hidden = hidden + self.code_table(level_tokens)
        x = self.down(F.gelu(hidden)) + self.positions(rows.from_grid(columns.expand_as(valid_mask)))
        x = _probe_rows("embedding", x)
        for layer in cast(Sequence[ItemLayer], self.layers):
            normalized = layer.attention_norm(x)
            projections = (layer.q, layer.k, layer.v)
            q, k, v = (split_heads(rows.to_grid(project(normalized)), layer.head_count) for project in projections)
            x = _probe_rows("attention", x + layer.o(rows.from_grid(compute_attention(q, k, v, bias))))
            x = _probe_rows("feed_forward", layer.apply_feed_forward(x))
        return rows.to_grid(self.norm(x)), valid_mask


def _probe_rows(label: str, rows: Tensor) -> Tensor:
    return probe_state(label, rows[None]).squeeze(0)
