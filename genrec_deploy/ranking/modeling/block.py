"""One block of SORT: gated sparse attention with query pruning, then a mixture of experts.

A sequence is a left-padded prefix followed by right-padded candidates. The attribute names of parameters, persistent
buffers and submodules are checkpoint keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state, select_top_k
from genrec_deploy.ops.attention import sparse_attention, take_last_tokens
from genrec_deploy.ops.compilation import compile_for_training
from genrec_deploy.ops.dropout import dropout
from genrec_deploy.ops.experts import routed_experts, swiglu
from genrec_deploy.ops.precision import disable_autocast, get_matmul_dtype
from genrec_deploy.ranking.config import SortConfig

NORM_EPSILON = 1e-6
MIN_ROUTING_SCORE_SUM = 1e-20  # prevents division by zero when a token's selected scores all underflow

KeysValues = tuple[Tensor, Tensor]  # one layer's prefix keys and values, each (batch, prefix, heads, head_width)


def build_linear(in_features: int, out_features: int, gain: float = 1) -> nn.Linear:
    """Return a linear layer without bias, whose weights have the standard deviation `gain / sqrt(in_features)`."""
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=gain * in_features**-0.5)
    return layer


def precompute_rope_table(config: SortConfig, max_distance: int) -> Tensor:
    """Return RoPE's cosines and signed sines, of shape (2, max_distance + 1, 1, head_width).

    Row i is for the token i positions before the candidates. The table is always on the CPU, so that it also has
    values in a module that is built on the meta device.
    """
    half_width = config.head_width // 2
    exponents = -torch.arange(half_width, dtype=torch.float64, device="cpu") / half_width
    frequencies = config.rope_base**exponents
    positions = -torch.arange(max_distance + 1, device="cpu")
    angles = positions[:, None, None] * frequencies
    cos = angles.cos().repeat(1, 1, 2)
    signed_sin = torch.cat([-angles.sin(), angles.sin()], -1)
    return torch.stack([cos, signed_sin]).float()


class TokenLayout(NamedTuple):
    """The positions and padding of a batch's tokens. Each method takes an `x` of shape (batch, tokens, ...)."""

    prefix_lengths: Tensor  # (batch), without padding and before pruning
    candidate_counts: Tensor  # (batch), without padding
    max_candidates: Any  # the padded number of candidates, which is symbolic during tracing
    rope_table: Tensor

    def get_positions(self, x: Tensor) -> Tensor:
        """Return -1 for the last prefix token and 0, 1, ... for the candidates, so that pruning changes no position."""
        return torch.arange(x.shape[1], device=x.device) + (self.max_candidates - x.shape[1])

    def compute_valid_mask(self, x: Tensor) -> Tensor:
        """Return a (batch, tokens) mask that is False for padding."""
        positions = self.get_positions(x)
        return (positions >= -self.prefix_lengths[:, None]) & (positions < self.candidate_counts[:, None])

    def apply_rope(self, x: Tensor) -> Tensor:
        """Rotate `x` (batch, tokens, heads, head_width). All candidates have the same rotary position, 0."""
        distances = (-self.get_positions(x)).clamp(min=0)
        cos, signed_sin = self.rope_table.index_select(1, distances).unbind()
        first_half, second_half = x.chunk(2, -1)
        return x * cos + torch.cat([second_half, first_half], -1) * signed_sin


class Attention(nn.Module):
    """Sparse multi-head attention with RoPE, optional QKNorm and an optional sigmoid output gate."""

    def __init__(self, config: SortConfig, max_prefix_length: int, output_gain: float) -> None:
        super().__init__()
        width = config.width
        self.head_count = config.heads
        self.window = config.window or max_prefix_length + 1
        self.tail = config.tail
        self.q = build_linear(width, width)
        self.k = build_linear(width, width)
        self.v = build_linear(width, width)
        self.q_norm = nn.RMSNorm(config.head_width, NORM_EPSILON) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(config.head_width, NORM_EPSILON) if config.qk_norm else nn.Identity()
        self.gate = build_linear(width, width) if config.gate else None
        self.out = build_linear(width, width, output_gain)

    def forward(
        self, query_states: Tensor, states: Tensor, layout: TokenLayout, cache: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        """Return the output (batch, queries, width), and the prefix's keys and values.

        Args:
            query_states: (batch, queries, width), the last tokens of `states`.
            states: (batch, tokens, width), the source of the keys and values.
            layout: The positions and padding of the tokens.
            cache: The prefix's keys and values from a previous call. If set, both inputs hold only candidates.
        """
        q, k, v = compile_for_training(Attention._project_inputs, states)(self, query_states, states, layout)
        if cache is None:
            split_sizes = [states.shape[1] - layout.max_candidates, layout.max_candidates]
            prefix_k, candidate_k = k.split(split_sizes, 1)
            prefix_v, candidate_v = v.split(split_sizes, 1)
        else:
            prefix_k, prefix_v = cache
            candidate_k, candidate_v = k, v

        output = sparse_attention(
            q, prefix_k, prefix_v, candidate_k, candidate_v, layout.prefix_lengths, self.window, self.tail
        )
        output = compile_for_training(Attention._project_output, output)(self, output, query_states)
        return output, (prefix_k, prefix_v)

    def _project_inputs(
        self, query_states: Tensor, states: Tensor, layout: TokenLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each (batch, tokens, heads, head_width)."""
        q = self.q(query_states)
        k = self.k(states)
        v = self.v(states)

        q = q.unflatten(-1, (self.head_count, -1))
        k = k.unflatten(-1, (self.head_count, -1))
        v = v.unflatten(-1, (self.head_count, -1))

        # QKNorm and RoPE run in fp32 at every precision.
        q = self.q_norm(q.float())
        q = layout.apply_rope(q).to(v.dtype)
        k = self.k_norm(k.float())
        k = layout.apply_rope(k).to(v.dtype)
        return q, k, v

    def _project_output(self, output: Tensor, query_states: Tensor) -> Tensor:
        output = output.flatten(2)
        if self.gate is not None:
            output = output * self.gate(query_states).sigmoid()
        return self.out(output)


class Router(nn.Module):
    """Selects experts by sigmoid score plus a bias. The bias balances the load and does not affect the weights."""

    bias: Tensor

    def __init__(self, config: SortConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.balance_rate = config.balance_rate
        self.weight = nn.Parameter(torch.randn(config.experts, config.width) * config.width**-0.5)
        self.register_buffer("bias", torch.zeros(config.experts))
        self.last_load: Tensor | None = None  # each expert's token count in the last forward pass in training mode

    def forward(self, x: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores (tokens, experts) and the selected experts (tokens, top_k) for `x` (tokens, width)."""
        with disable_autocast(x):
            scores = (x @ self.weight.T).sigmoid()
        _, expert_indices = select_top_k("routing", scores + self.bias, self.top_k, valid_mask)
        if self.training:
            self.last_load = self.count_expert_tokens(expert_indices, valid_mask)
        return scores, expert_indices

    def update_bias(self, load: Tensor) -> None:
        """Move the bias one step toward a uniform load. `load` is each expert's token count in a full batch."""
        self.bias += self.balance_rate * (load.mean() - load).sign()

    def count_expert_tokens(self, expert_indices: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the number of tokens that are routed to each expert, excluding padding."""
        increments = valid_mask.repeat_interleave(self.top_k).float()
        return torch.zeros_like(self.bias).index_add_(0, expert_indices.flatten(), increments)


class FeedForward(nn.Module):
    """A dense SwiGLU feed-forward layer. It accepts `valid_mask` so that it can replace `Experts`."""

    def __init__(self, width: int, hidden_width: int, output_gain: float) -> None:
        super().__init__()
        self.up = build_linear(width, 2 * hidden_width)
        self.down = build_linear(hidden_width, width, output_gain)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        return self.down(swiglu(self.up(x)))


class Experts(nn.Module):
    """A shared SwiGLU expert plus each token's `top_k` routed experts, weighted by their normalized scores."""

    def __init__(self, config: SortConfig, output_gain: float) -> None:
        super().__init__()
        width = config.width
        hidden_width = config.expert_width
        self.router = Router(config)
        self.shared = FeedForward(width, hidden_width, output_gain)
        up_std = width**-0.5
        down_std = output_gain * hidden_width**-0.5
        self.up = nn.Parameter(torch.empty(config.experts, width, 2 * hidden_width).normal_(std=up_std))
        self.down = nn.Parameter(torch.empty(config.experts, hidden_width, width).normal_(std=down_std))

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the output for `x` (tokens, width). `valid_mask` (tokens) is False for padding."""
        scores, expert_indices = self.router(x, valid_mask)
        weights = scores.gather(1, expert_indices)
        weights = weights / weights.sum(1, keepdim=True).clamp(min=MIN_ROUTING_SCORE_SUM)
        # Padding gets the weight 0, and the index after the last expert, which selects none.
        weights = weights * valid_mask[:, None]
        expert_indices = expert_indices.where(valid_mask[:, None], len(self.up))
        return self.shared(x, valid_mask) + self.run_routed_experts(x, expert_indices, weights)

    def run_routed_experts(self, x: Tensor, expert_indices: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's selected experts. The indices and weights are (tokens, top_k)."""
        return routed_experts(x.to(self.up.dtype), expert_indices, weights, self.up, self.down)


class Block(nn.Module):
    """Pre-norm attention, then pre-norm experts, each with a residual connection."""

    def __init__(self, config: SortConfig, max_prefix_length: int, max_prefix_queries: int) -> None:
        super().__init__()
        output_gain = (2 * config.layers) ** -0.5
        dense_width = (1 + config.top_k) * config.expert_width
        self.max_prefix_queries = max_prefix_queries
        self.dropout_rate = config.dropout
        self.attention_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.experts_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.attention = Attention(config, max_prefix_length, output_gain)
        self.experts = (
            Experts(config, output_gain) if config.experts else FeedForward(config.width, dense_width, output_gain)
        )

    def forward(self, x: Tensor, layout: TokenLayout, cache: KeysValues | None = None) -> tuple[Tensor, KeysValues]:
        """Return the states of the tokens that remain after pruning, and the prefix's keys and values.

        `x` is (batch, prefix + candidates, width), or only the candidates if `cache` is set. The last
        `max_prefix_queries` prefix tokens and all candidates remain.
        """
        states = self.attention_norm(x).to(get_matmul_dtype(x))  # one cast for the q, k, v and gate matmuls
        query_states = states
        if cache is None:
            query_count = layout.max_candidates + self._count_prefix_queries(x, layout)
            x = take_last_tokens(x, query_count)
            query_states = take_last_tokens(states, query_count)

        attention_output, cache = self.attention(query_states, states, layout, cache)
        valid_mask = layout.compute_valid_mask(x)
        x = x + dropout(attention_output, self.dropout_rate, self.training)
        x = probe_state("attention", x, valid_mask)

        x = compile_for_training(Block._add_experts_output, x)(self, x, valid_mask)
        x = probe_state("experts", x, valid_mask)
        return x, cache

    def _add_experts_output(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        states = self.experts_norm(x).flatten(0, 1)
        experts_output = self.experts(states, valid_mask.flatten()).view(x.shape)
        return x + dropout(experts_output, self.dropout_rate, self.training)

    def _count_prefix_queries(self, x: Tensor, layout: TokenLayout) -> Any:
        """Return the number of prefix tokens of `x` that remain after pruning. It is symbolic during tracing."""
        if self.max_prefix_queries == 0:
            return 0
        return torch.sym_min(x.shape[1] - layout.max_candidates, self.max_prefix_queries)
