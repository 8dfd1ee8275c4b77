"""SORT, which reads `[BOS; history; SEP; profile; SEP; candidates]` and returns a logit per candidate and label.

The *prefix* is every token before the candidates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.precision import disable_autocast
from genrec_deploy.ranking.config import (
    CANDIDATE_COUNT_COLUMN,
    CANDIDATE_FEATURE_KINDS,
    EVENT_COUNT_COLUMN,
    EVENT_FEATURE_KINDS,
    FIRST_PROFILE_COLUMN,
    RankingConfig,
)
from genrec_deploy.ranking.modeling.block import (
    NORM_EPSILON,
    Block,
    KeysValues,
    TokenLayout,
    build_linear,
    precompute_rope_table,
)

EMBEDDING_STD = 0.05

# The rows of `SortNetwork.special`.
BOS_ROW = 0
SEP_ROW = 1


class SortInputs(NamedTuple):
    """The network's inputs. The field names are those of the exported graphs' inputs.

    Attributes:
        items: The item embedding table, in fp32, fp16 or int8.
        features: The feature embedding table.
        requests: As in `data.features.Batch`, without pooled embeddings.
        candidates: Likewise.
        events: Likewise. `score` does not read it.
        items_scales: (item rows, 1), the scale of each row of an int8 item table.
        pooled_candidates: (batch, candidates, width), the concatenated embeddings of any pooled features.
        pooled_events: (batch, slots, width), likewise.
        pooled_profile: (batch, width), likewise.
    """

    items: Tensor
    features: Tensor
    requests: Tensor
    candidates: Tensor
    events: Tensor | None = None
    items_scales: Tensor | None = None
    pooled_candidates: Tensor | None = None
    pooled_events: Tensor | None = None
    pooled_profile: Tensor | None = None


class Projection(nn.Sequential):
    """A linear layer, then an RMSNorm in fp32. It turns concatenated embeddings into one token."""

    def __init__(self, in_features: int, width: int) -> None:
        super().__init__(build_linear(in_features, width), nn.RMSNorm(width, NORM_EPSILON))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        linear, norm = self
        return norm(linear(x).float())


class SortNetwork(nn.Module):
    """SORT without its embedding tables, which a bundle stores outside its graphs and passes as inputs."""

    rope_table: Tensor

    def __init__(self, config: RankingConfig) -> None:
        super().__init__()
        sort = config.sort
        schema = config.inputs
        event_width = sort.item_width + len(schema.get_features(*EVENT_FEATURE_KINDS)) * sort.feature_width
        candidate_width = sort.item_width + len(schema.get_features(*CANDIDATE_FEATURE_KINDS)) * sort.feature_width
        pooled_width = config.get_pooled_width(*CANDIDATE_FEATURE_KINDS)
        has_profile = any(feature.kind == "profile" for feature in schema.all_features)
        self.fixed_token_count = config.fixed_token_count

        # This is outside the item table, so that it trains while that table is frozen.
        self.unknown_item = nn.Parameter(torch.randn(sort.item_width) * EMBEDDING_STD)
        self.event = Projection(event_width + pooled_width, sort.width)
        self.candidate = Projection(candidate_width + pooled_width, sort.width)
        self.profile = Projection(sort.feature_width, sort.width) if has_profile else None
        self.special = nn.Parameter(torch.randn(2, sort.width)) if sort.special_tokens else None

        # Without special tokens, the slot for BOS is padding, so a padded prefix can exceed the maximum length by 1.
        self.register_buffer("rope_table", precompute_rope_table(sort, config.max_prefix_length + 1), persistent=False)
        self.blocks = nn.ModuleList(
            Block(sort, config.max_prefix_length, query_count) for query_count in config.prefix_query_counts
        )
        self.norm = nn.RMSNorm(sort.width, NORM_EPSILON)
        self.head = nn.Sequential(
            nn.Linear(sort.width, sort.head_hidden),
            nn.ReLU(),
            nn.Linear(sort.head_hidden, len(schema.labels)),
        )

    def prefill(self, inputs: SortInputs) -> tuple[Tensor, list[KeysValues]]:
        """Return the logits (batch, candidates, labels), and each layer's prefix keys and values."""
        prefix_segments = self._build_prefix_segments(inputs)
        candidate_tokens = self.candidate(self._embed_rows(inputs, inputs.candidates, inputs.pooled_candidates))
        x = torch.cat([*prefix_segments, candidate_tokens], 1)
        return self._compute_logits(x, inputs.requests, inputs.candidates, [None] * len(self.blocks))

    def score(self, inputs: SortInputs, caches: Sequence[KeysValues]) -> Tensor:
        """Return the logits (batch, candidates, labels), given the keys and values that `prefill` returned."""
        x = self.candidate(self._embed_rows(inputs, inputs.candidates, inputs.pooled_candidates))
        logits, _ = self._compute_logits(x, inputs.requests, inputs.candidates, caches)
        return logits

    def _embed_rows(self, inputs: SortInputs, rows: Tensor, pooled_embeddings: Tensor | None) -> Tensor:
        """Concatenate the item and feature embeddings of `rows` (batch, tokens, 1 + features), and the pooled ones."""
        item_embeddings = F.embedding(rows[..., 0], inputs.items).float()
        if inputs.items_scales is not None:
            item_embeddings = item_embeddings * F.embedding(rows[..., 0], inputs.items_scales)
        has_embedding = rows[..., :1] > 0
        embeddings = [item_embeddings.where(has_embedding, self.unknown_item)]
        if rows.shape[2] > 1:
            embeddings.append(F.embedding(rows[..., 1:], inputs.features).flatten(2))
        if pooled_embeddings is not None:
            embeddings.append(pooled_embeddings)
        return torch.cat(embeddings, 2)

    def _embed_profile(self, inputs: SortInputs) -> list[Tensor]:
        """Return the embeddings of the profile's other features and of its pooled ones, each (batch, tokens, width)."""
        embeddings = []
        if inputs.requests.shape[1] > FIRST_PROFILE_COLUMN:
            embeddings.append(F.embedding(inputs.requests[:, FIRST_PROFILE_COLUMN:], inputs.features))
        if inputs.pooled_profile is not None:
            embeddings.append(inputs.pooled_profile.unflatten(1, (-1, inputs.features.shape[1])))
        return embeddings

    def _build_prefix_segments(self, inputs: SortInputs) -> list[Tensor]:
        """Return the consecutive segments of the prefix, each (batch, tokens, width)."""
        requests = inputs.requests
        events = inputs.events
        assert events is not None
        history = self.event(self._embed_rows(inputs, events, inputs.pooled_events))
        profile_segments = list(map(self.profile, self._embed_profile(inputs))) if self.profile else []
        if self.special is None:
            return [history, *profile_segments]

        # BOS replaces the padding slot just before each request's first event.
        slot_count = events.shape[1]
        slot_indices = torch.arange(slot_count, device=events.device)
        last_slot = slot_count - 1
        event_counts = requests[:, EVENT_COUNT_COLUMN : EVENT_COUNT_COLUMN + 1]
        is_bos = slot_indices == last_slot - event_counts
        sep = self.special[SEP_ROW].expand(events.shape[0], 1, -1)
        history = self.special[BOS_ROW].where(is_bos[..., None], history)
        return [history, sep, *profile_segments, sep]

    def _compute_logits(
        self, x: Tensor, requests: Tensor, candidates: Tensor, caches: Sequence[KeysValues | None]
    ) -> tuple[Tensor, list[KeysValues]]:
        """Run the blocks and the head on the tokens `x`. Also return each layer's prefix keys and values."""
        layout = TokenLayout(
            prefix_lengths=requests[:, EVENT_COUNT_COLUMN] + self.fixed_token_count,
            candidate_counts=requests[:, CANDIDATE_COUNT_COLUMN],
            max_candidates=candidates.shape[1],
            rope_table=self.rope_table,
        )
        x = probe_state("embedding", x, layout.compute_valid_mask(x))
        output_caches = []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, output_cache = block(x, layout, cache)
            output_caches.append(output_cache)
        with disable_autocast(x):
            logits = self.head(self.norm(x))  # the last block returns only the candidates
        return logits, output_caches


class Sort(nn.Module):
    """The weights of a checkpoint: the two embedding tables and the network."""

    def __init__(self, config: RankingConfig, with_item_table: bool = True) -> None:
        """Draw random weights. Without `with_item_table`, `items` is empty, since training keeps it in shards."""
        super().__init__()
        self.config = config
        item_table = torch.empty(config.inputs.item_row_count if with_item_table else 0, config.sort.item_width)
        feature_table = torch.empty(config.inputs.feature_row_count, config.sort.feature_width)
        self.items = nn.Parameter(item_table.normal_(std=EMBEDDING_STD), requires_grad=False)
        self.features = nn.Parameter(feature_table.normal_(std=EMBEDDING_STD))
        self.network = SortNetwork(config)
