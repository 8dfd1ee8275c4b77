"""The encoder of Sid-Mlp-Item, which reads one token for each item of a history:

token  = Linear(GELU(Linear([embedding(code_1); ...; embedding(code_L)]))) + position[distance from the newest item]
states = LayerNorm(pre-norm transformer layers over [learned query; tokens])
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops.dropout import dropout
from genrec_deploy.ops.precision import make_additive_mask
from genrec_deploy.retrieval.config import SidMlpConfig
from genrec_deploy.retrieval.data.vocabulary import PAD_TOKEN, Vocabulary
from genrec_deploy.retrieval.modeling.base import EncoderStates
from genrec_deploy.retrieval.modeling.t5 import compute_attention, split_heads

POSITION_INIT_STD = 0.1


class ItemLayer(nn.Module):
    """A pre-norm transformer layer with bidirectional attention and a ReLU feed-forward sublayer."""

    def __init__(self, config: SidMlpConfig, dropout_rate: float) -> None:
        super().__init__()
        width = config.inner
        self.head_count = config.heads
        self.query_scale = (width // config.heads) ** -0.5
        self.dropout_rate = dropout_rate
        self.attention_norm = nn.LayerNorm(width)
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, width, bias=False)
        self.v = nn.Linear(width, width, bias=False)
        self.o = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, config.hidden)
        self.down = nn.Linear(config.hidden, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """Update `x` (batch, tokens, width). `bias` is added to the attention scores."""
        normalized = self.attention_norm(x)
        q = split_heads(self.q(normalized) * self.query_scale, self.head_count)
        k = split_heads(self.k(normalized), self.head_count)
        v = split_heads(self.v(normalized), self.head_count)
        x = x + dropout(self.o(compute_attention(q, k, v, bias)), self.dropout_rate, self.training)
        return self.apply_feed_forward(x)

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Return `x` (..., width) plus the feed-forward sublayer's update."""
        hidden = self.up(self.feed_forward_norm(x)).relu()
        return x + dropout(self.down(hidden), self.dropout_rate, self.training)


class ItemEncoder(nn.Module):
    """Encodes the items of a history, after a learned query token.

    Attributes:
        positions: Row 0 is the query token, and row `n` is added to the token of the nth newest item.
    """

    def __init__(self, vocabulary: Vocabulary, config: SidMlpConfig) -> None:
        super().__init__()
        assert config.item_encoder
        width = config.inner
        self.level_count = vocabulary.level_count
        self.up = nn.Linear(self.level_count * width, config.item_encoder.token_hidden)
        self.down = nn.Linear(config.item_encoder.token_hidden, width)
        self.positions = nn.Embedding(1 + vocabulary.history, width)
        nn.init.normal_(self.positions.weight, std=POSITION_INIT_STD)
        self.layers = nn.ModuleList(
            ItemLayer(config, config.item_encoder.dropout) for _ in range(config.item_encoder.layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, embedding: nn.Module, tokens: Tensor) -> EncoderStates:
        """Encode right-padded code `tokens` (batch, tokens). The first state is the query's, and then one per item."""
        tokens = F.pad(tokens, (0, -tokens.shape[1] % self.level_count), value=PAD_TOKEN)  # if all histories are empty
        tokens = tokens.unflatten(1, (-1, self.level_count))
        is_item = tokens[..., 0] != PAD_TOKEN
        item_tokens = self.down(F.gelu(self.up(embedding(tokens).flatten(2))))
        recency_ranks = (is_item.sum(1, keepdim=True) - torch.arange(tokens.shape[1], device=tokens.device)).clamp(
            min=0
        )
        query = self.positions.weight[0].expand(len(tokens), 1, -1)
        x = torch.cat([query, item_tokens + self.positions(recency_ranks)], 1)

        valid_mask = F.pad(is_item, (1, 0), value=True)
        bias = make_additive_mask(valid_mask)[:, None, None]
        for layer in self.layers:
            x = layer(x, bias)
        return self.norm(x), valid_mask
