"""The configuration in a ranking checkpoint or bundle: architecture, input features and serving limits."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from genrec_deploy.core.schema import StrictModel

MAX_HISTORY = 16_384
MAX_CANDIDATES = 4096  # the upper bound of `RankingLimits.max_candidates`
TYPICAL_CANDIDATE_COUNT = 128
SPECIAL_TOKEN_COUNT = 3  # one BOS and two SEP

# All features share one embedding table. These rows are relative to a feature's `offset`.
MISSING_ROW = 0
UNKNOWN_ROW = 1
FIRST_VALUE_ROW = 2

# The columns of the model's `requests` input. The profile's embedding rows follow the two counts.
EVENT_COUNT_COLUMN = 0
CANDIDATE_COUNT_COLUMN = 1
FIRST_PROFILE_COLUMN = 2

# The kinds of feature, in the order of a token's columns:
#   item     a column of the item table
#   rate     a label's rate among an item's impressions
#   context  any other column of the impression log, such as the scene
#   action   a label of a history event
#   age      the time from a history event to the request
#   outcome  a column of a history event that a label is derived from, such as a rating
#   profile  a column of the user table
FeatureKind = Literal["item", "rate", "context", "action", "age", "outcome", "profile"]
CANDIDATE_FEATURE_KINDS: tuple[FeatureKind, ...] = ("item", "rate", "context")
EVENT_FEATURE_KINDS: tuple[FeatureKind, ...] = (*CANDIDATE_FEATURE_KINDS, "action", "age", "outcome")

TablePrecision = Literal["fp32", "fp16", "int8"]


class Feature(StrictModel):
    """A categorical feature, whose values are in the vocabulary file, or a numeric feature with bucket `edges`."""

    name: str
    kind: FeatureKind
    values: NonNegativeInt  # the number of categories or buckets
    edges: tuple[float, ...] | None = None  # None if categorical; a number on an edge is in the bucket above it
    offset: NonNegativeInt = 0  # the feature's first row in the feature embedding table

    @property
    def end(self) -> int:
        """The index after the feature's last row in the feature embedding table."""
        return self.offset + FIRST_VALUE_ROW + self.values

    @property
    def type_description(self) -> str:
        """The type of the feature's values, as `describe_column_type` names a column's."""
        return "a category" if self.edges is None else "a number"


class PooledFeature(Feature):
    """A multi-valued feature or a vector, whose embedding is a weighted sum of its rows and not one of them.

    A list has the mean of its values' rows. A vector has a row for each dimension, which `values` counts, and their
    weights are `(vector - mean) * scale`.
    """

    separator: str | None = None  # of a list, in a table's text
    mean: tuple[float, ...] | None = None  # None for a list
    scale: PositiveFloat = 1

    @property
    def type_description(self) -> str:
        return "a list" if self.mean is None else "a vector"


class FeatureSchema(StrictModel):
    """A model's inputs, which determine the sizes of its two embedding tables."""

    items: NonNegativeInt  # the number of items that have an embedding
    features: tuple[Feature, ...]  # sorted by kind, and so by offset
    pooled: tuple[PooledFeature, ...] = ()  # likewise; their rows and their inputs follow those of `features`

    @property
    def all_features(self) -> tuple[Feature, ...]:
        """Every feature, in the order of the feature embedding table."""
        return *self.features, *self.pooled

    def get_pooled_features(self, *kinds: FeatureKind) -> list[PooledFeature]:
        """Return the pooled features of any of `kinds`, in schema order."""
        return [feature for feature in self.pooled if feature.kind in kinds]

    def get_features(self, *kinds: FeatureKind) -> list[Feature]:
        """Return the features of any of `kinds` that are not pooled, in schema order."""
        return [feature for feature in self.features if feature.kind in kinds]

    @property
    def labels(self) -> list[str]:
        """The names of the labels, in the order of the model's outputs."""
        return [feature.name for feature in self.get_features("action")]

    @property
    def item_row_count(self) -> int:
        """The size of the item embedding table. Row 0 stands for padding and for items without an embedding."""
        return 1 + self.items

    @property
    def feature_row_count(self) -> int:
        """The size of the feature embedding table."""
        return self.all_features[-1].end


class SortConfig(StrictModel):
    """SORT's architecture: the `[model]` table of a preset."""

    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    history: int = Field(ge=2, le=MAX_HISTORY)  # the number of most recent events that the model reads
    item_width: PositiveInt
    feature_width: PositiveInt
    head_hidden: PositiveInt
    special_tokens: bool = True
    window: NonNegativeInt  # the local attention window, which includes the query; 0 selects full causal attention
    tail: NonNegativeInt  # the number of final prefix tokens that attend to the entire prefix before them
    keep: NonNegativeInt  # the prefix length that linear query pruning would reach at the last layer; 0 disables it
    qk_norm: bool = True
    gate: bool = True
    experts: NonNegativeInt  # 0 selects one dense feed-forward, as wide as the shared and `top_k` experts together
    top_k: PositiveInt
    expert_width: PositiveInt
    balance_rate: float = Field(0.001, ge=0)  # the change of each routing bias per training step
    rope_base: PositiveFloat = 10_000
    dropout: float = Field(0, ge=0, lt=1)

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"the width {self.width} does not divide into {self.heads} heads of an even width")
        if 0 < self.experts <= self.top_k:
            raise ValueError(f"top_k is {self.top_k}, but must be less than the number of experts ({self.experts})")
        return self

    @property
    def head_width(self) -> int:
        """The width of one attention head."""
        return self.width // self.heads


class RankingConfig(StrictModel):
    """The `config` of a ranker's manifest."""

    sort: SortConfig
    inputs: FeatureSchema

    @property
    def fixed_token_count(self) -> int:
        """The number of prefix tokens that are not events: the special tokens, and one per profile feature."""
        special_token_count = SPECIAL_TOKEN_COUNT if self.sort.special_tokens else 0
        return special_token_count + sum(feature.kind == "profile" for feature in self.inputs.all_features)

    def get_pooled_width(self, *kinds: FeatureKind) -> int:
        """Return the width of the concatenated embeddings of the pooled features of any of `kinds`."""
        return len(self.inputs.get_pooled_features(*kinds)) * self.sort.feature_width

    @property
    def max_prefix_length(self) -> int:
        """The number of prefix tokens of a request with a full history."""
        return self.sort.history + self.fixed_token_count

    @property
    def prefix_query_counts(self) -> list[int]:
        """Each layer's maximum number of prefix queries. The last layer has none, since nothing reads their outputs."""
        max_length = self.max_prefix_length
        min_length = min(self.sort.keep or max_length, max_length)
        layer_count = self.sort.layers
        counts = [max_length - (max_length - min_length) * layer // layer_count for layer in range(1, layer_count)]
        return [*counts, 0]

    @property
    def prefix_key_counts(self) -> list[int]:
        """Each layer's maximum number of prefix keys, which are the queries of the layer before it."""
        return [self.max_prefix_length, *self.prefix_query_counts[:-1]]


class RankingLimits(StrictModel):
    """The settings that an export fixes. `predict` splits a larger batch or candidate list into several calls."""

    max_batch: int = Field(32, ge=2, le=4096, strict=True)
    max_candidates: int = Field(256, ge=2, le=MAX_CANDIDATES, strict=True)
    table_precision: TablePrecision = "fp32"  # of the tables that have a row for each item
