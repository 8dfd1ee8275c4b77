"""The T5 encoder and decoder, without the token embedding and the output projection."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.dropout import dropout
from genrec_deploy.ops.precision import make_additive_mask
from genrec_deploy.retrieval.config import T5Config

_TANH_GELU = partial(F.gelu, approximate="tanh")
# By `T5Config.feed_forward`. A gated kind without an entry uses the entry of the same name without "gated-".
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gated-gelu": _TANH_GELU,
}

KeysValues = tuple[Tensor, Tensor]  # (batch, heads, tokens, head width) each


def split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape (batch, tokens, heads * head width) to (batch, heads, tokens, head width)."""
    return x.unflatten(-1, (head_count, -1)).transpose(1, 2)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Return softmax(q k^T + bias) v as (batch, queries, heads * head width). T5 does not scale the scores."""
    if q.requires_grad and q.device.type == "cpu":  # the fused kernel's backward pass is slow on short sequences
        weights = (q @ k.mT + bias).softmax(-1)
        context = weights @ v
    else:
        context = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=1.0)
    return context.transpose(1, 2).flatten(2)


def build_linear(in_features: int, out_features: int, std: float, bias: bool = False) -> nn.Linear:
    """Return a linear layer with normally distributed weights."""
    layer = nn.Linear(in_features, out_features, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Attention(nn.Module):
    """Multi-head attention. The caller applies `norm`, and projects the keys and values so that it can cache them."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        width = config.width
        inner_width = config.heads * config.head_width
        self.head_count = config.heads
        self.dropout_rate = config.dropout
        self.norm = nn.RMSNorm(width, config.epsilon)
        self.q = build_linear(width, inner_width, std=(width * config.head_width) ** -0.5)
        self.k = build_linear(width, inner_width, std=width**-0.5)
        self.v = build_linear(width, inner_width, std=width**-0.5)
        self.o = build_linear(inner_width, width, std=inner_width**-0.5)

    def project_keys_values(self, x: Tensor) -> KeysValues:
        """Return the keys and values of `x` (batch, tokens, width)."""
        k = split_heads(self.k(x), self.head_count)
        v = split_heads(self.v(x), self.head_count)
        return k, v

    def forward(self, normalized: Tensor, keys_values: KeysValues, bias: Tensor) -> Tensor:
        """Return the residual update for `normalized` (batch, queries, width). `bias` is added to the scores."""
        q = split_heads(self.q(normalized), self.head_count)
        k, v = keys_values
        context = compute_attention(q, k, v, bias)
        return dropout(self.o(context), self.dropout_rate, self.training)


class FeedForward(nn.Module):
    """A pre-norm feed-forward sublayer, optionally gated. It returns the residual update.

    Attributes:
        middle: The layers between `up` and `down`, of which there are `T5Config.mlp_layers - 1`, or none.
    """

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.kind = config.feed_forward
        self.activation = ACTIVATIONS.get(self.kind) or ACTIVATIONS[self.kind.removeprefix("gated-")]
        self.norm = nn.RMSNorm(config.width, config.epsilon)
        self.gate = build_linear(config.width, config.hidden, std=config.width**-0.5) if "gated" in self.kind else None
        has_bias = config.mlp_layers is not None
        self.up = build_linear(config.width, config.hidden, std=config.width**-0.5, bias=has_bias)
        self.middle = nn.ModuleList(
            build_linear(config.hidden, config.hidden, std=config.hidden**-0.5, bias=True)
            for _ in range((config.mlp_layers or 1) - 1)
        )
        self.down = build_linear(config.hidden, config.width, std=config.hidden**-0.5, bias=has_bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.gate is None:
            hidden = self.activation(self.up(x))
        else:
            hidden = self.activation(self.gate(x))
            hidden = hidden * self.up(x)
        for layer in self.middle:
            hidden = self.activation(layer(hidden))
        return dropout(self.down(hidden), self.dropout_rate, self.training)


def _compute_position_buckets(config: T5Config, length: int, is_causal: bool) -> Tensor:
    """Return the bucket of each query and key position, (length, length).

    Half of the buckets hold one short distance each. The others cover longer distances on a logarithmic scale.
    Bidirectional attention splits the buckets equally between the two directions.
    """
    relative_positions = torch.arange(length) - torch.arange(length)[:, None]  # key minus query
    distances = relative_positions.abs()
    bucket_count = config.buckets if is_causal else config.buckets // 2
    exact_count = bucket_count // 2

    log_fractions = (distances.clamp(min=exact_count) / exact_count).log() / math.log(config.max_distance / exact_count)
    is_exact = distances < exact_count
    log_buckets = exact_count + (log_fractions * (bucket_count - exact_count)).long()
    buckets = torch.where(is_exact, distances, log_buckets).clamp(max=bucket_count - 1)
    if is_causal:
        return buckets
    return buckets + bucket_count * (relative_positions > 0)


class RelativePositionBias(nn.Module):
    """A learned attention bias for each head and each bucket of relative positions."""

    buckets: Tensor

    def __init__(self, config: T5Config, max_length: int, is_causal: bool) -> None:
        super().__init__()
        self.table = nn.Embedding(config.buckets, config.heads)
        nn.init.normal_(self.table.weight, std=config.width**-0.5)
        self.register_buffer("buckets", _compute_position_buckets(config, max_length, is_causal), persistent=False)

    def forward(self, length: int) -> Tensor:
        """Return the bias (heads, queries, keys) for a sequence of `length` tokens."""
        return self.table(self.buckets[:length, :length]).permute(2, 0, 1)


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward sublayer, each with a pre-norm and a residual connection."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        normalized = self.attention.norm(x)
        x = x + self.attention(normalized, self.attention.project_keys_values(normalized), bias)
        return x + self.feed_forward(x)


class Encoder(nn.Module):
    """The bidirectional T5 encoder. All layers use the same relative position bias."""

    def __init__(self, config: T5Config, max_length: int) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.positions = RelativePositionBias(config, max_length, is_causal=False)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.norm = nn.RMSNorm(config.width, config.epsilon)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        """Encode the embeddings `x` (batch, tokens, width). `valid_mask` (batch, tokens) is False for padding."""
        bias = self.positions(x.shape[1]) + make_additive_mask(valid_mask)[:, None, None]
        x = dropout(x, self.dropout_rate, self.training)
        for layer in self.layers:
            x = layer(x, bias)
        return dropout(self.norm(x), self.dropout_rate, self.training)


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and a feed-forward sublayer, each with a pre-norm and a residual connection."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.cross = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(
        self, x: Tensor, bias: Tensor, past: KeysValues | None, cross_keys_values: KeysValues, cross_bias: Tensor
    ) -> tuple[Tensor, KeysValues]:
        """Return the new states, and the self-attention keys and values of `past` followed by those of `x`."""
        normalized = self.attention.norm(x)
        k, v = self.attention.project_keys_values(normalized)
        if past is not None:
            past_k, past_v = past
            k = torch.cat([past_k, k], 2)
            v = torch.cat([past_v, v], 2)
        x = x + self.attention(normalized, (k, v), bias)
        x = probe_state("decoder_attention", x)
        return self.apply_later_sublayers(x, cross_keys_values, cross_bias), (k, v)

    def apply_later_sublayers(self, x: Tensor, cross_keys_values: KeysValues, cross_bias: Tensor) -> Tensor:
        """Apply the cross-attention and the feed-forward sublayer."""
        x = x + self.cross(self.cross.norm(x), cross_keys_values, cross_bias)
        x = probe_state("decoder_cross_attention", x)
        return probe_state("decoder_feed_forward", x + self.feed_forward(x))


class Decoder(nn.Module):
    """The weights of the T5 decoder. `DecoderState` runs them."""

    def __init__(self, config: T5Config, max_length: int) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.positions = RelativePositionBias(config, max_length, is_causal=True)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.norm = nn.RMSNorm(config.width, config.epsilon)


class DecoderState:
    """Runs a decoder incrementally on one batch of encoder states, and caches the keys and values of every token."""

    def __init__(self, decoder: Decoder, encoder_states: Tensor, valid_mask: Tensor) -> None:
        layers = cast(Sequence[DecoderLayer], decoder.layers)
        self.decoder = decoder
        self.cross_bias = make_additive_mask(valid_mask)[:, None, None]
        self.cross_keys_values = [layer.cross.project_keys_values(encoder_states) for layer in layers]
        self.past: list[KeysValues | None] = [None] * len(layers)

    def run_layers(self, x: Tensor, bias: Tensor) -> Tensor:
        """Return the final states of the embeddings `x` (batch, tokens, width), and add the tokens to the cache.

        The last axis of the self-attention `bias` covers the cached tokens, then the tokens of `x`.
        """
        decoder = self.decoder
        x = dropout(x, decoder.dropout_rate, decoder.training)
        for i, layer in enumerate(decoder.layers):
            x, self.past[i] = layer(x, bias, self.past[i], self.cross_keys_values[i], self.cross_bias)
        return dropout(decoder.norm(x), decoder.dropout_rate, decoder.training)
