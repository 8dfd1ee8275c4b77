"""The attention-free encoder of Sid-Mlp++.

Each layer has one MLP for each level. A token's role is the index of the MLP that processes it: see
`Vocabulary.get_token_roles`.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops.dropout import dropout
from genrec_deploy.retrieval.config import MlpEncoderConfig
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.modeling.base import compute_masked_mean

POSITION_INIT_STD = 0.1


class Mlp(nn.Module):
    """Computes a token's residual update from its state and the mean state of its history."""

    def __init__(self, width: int, config: MlpEncoderConfig) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.up = nn.Linear(2 * width, config.hidden)
        self.down = nn.Linear(config.hidden, width)
        self.norm = nn.LayerNorm(config.hidden)

    def forward(self, x: Tensor, mean: Tensor) -> Tensor:
        """Return the update of `x`. The arguments and the result are (tokens, width)."""
        hidden = self.up(torch.cat([x, mean], 1))
        return self.apply_output_layers(hidden)

    def apply_output_layers(self, hidden: Tensor) -> Tensor:
        """Apply the layers that follow `up`."""
        hidden = F.gelu(self.norm(hidden))
        hidden = dropout(hidden, self.dropout_rate, self.training)
        return self.down(hidden)


class MlpEncoder(nn.Module):
    """Learned absolute positions, residual layers with one `Mlp` for each role, and a final LayerNorm."""

    token_roles: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int, config: MlpEncoderConfig) -> None:
        super().__init__()
        self.role_count = vocabulary.level_count
        self.positions = nn.Embedding(vocabulary.max_sequence_length, width)
        nn.init.normal_(self.positions.weight, std=POSITION_INIT_STD)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            nn.ModuleList(Mlp(width, config) for _ in range(self.role_count)) for _ in range(config.layers)
        )
        self.register_buffer("token_roles", torch.from_numpy(vocabulary.get_token_roles()), persistent=False)

    def forward(self, x: Tensor, tokens: Tensor, valid_mask: Tensor) -> Tensor:
        """Encode `x` (batch, tokens, width), the embeddings of `tokens`. A token runs through only its role's MLP."""
        length = x.shape[1]
        x = x + self.positions.weight[:length]
        roles = self.token_roles[tokens].where(valid_mask, -1).flatten()
        rows_by_role = [(roles == role).nonzero()[:, 0] for role in range(self.role_count)]

        for mlps in cast(Sequence[Sequence[Mlp]], self.layers):
            flat_x = x.flatten(0, 1)
            mean = compute_masked_mean(x, valid_mask).float()
            updates = [
                mlp(flat_x.index_select(0, rows), mean.index_select(0, rows // length))
                for mlp, rows in zip(mlps, rows_by_role, strict=True)
            ]
            x = flat_x.index_add(0, torch.cat(rows_by_role), torch.cat(updates).float()).view_as(x)
        return self.norm(x)
