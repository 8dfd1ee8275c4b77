"""The model configuration and the serving limits that the manifest of a retrieval checkpoint or bundle stores."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from genrec_deploy.core.schema import StrictModel
from genrec_deploy.retrieval.data.vocabulary import Vocabulary

# The names are those of transformers: "gelu" is exact, and "gelu_new" and "gated-gelu" use the tanh approximation.
FeedForwardKind = Literal[
    "relu", "gelu", "gelu_new", "silu", "gated-relu", "gated-gelu", "gated-gelu_new", "gated-silu"
]

DEFAULT_K = 10  # the default number of items in a response, and the cutoff for quality metrics and parity


class T5Config(StrictModel):
    """The architecture of a T5 teacher."""

    width: PositiveInt
    heads: PositiveInt
    head_width: PositiveInt
    hidden: PositiveInt  # the hidden width of the feed-forward sublayers
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    dropout: float = Field(0.1, ge=0, lt=1)
    buckets: int = Field(32, ge=4)  # the number of relative position buckets
    max_distance: PositiveInt = 128  # the distance at which the logarithmic buckets end
    feed_forward: FeedForwardKind = "relu"
    epsilon: PositiveFloat = 1e-6  # for RMSNorm
    mlp_layers: PositiveInt | None = None  # if set, a feed-forward sublayer has biases and this many hidden layers

    @model_validator(mode="after")
    def _validate_mlp_activation(self) -> Self:
        if self.mlp_layers and self.feed_forward != "relu":
            raise ValueError(f'mlp_layers requires feed_forward = "relu", not "{self.feed_forward}"')
        return self


class LanguageConfig(StrictModel):
    """The architecture of a decoder-only language-model teacher."""

    width: PositiveInt
    layers: PositiveInt
    transformers: dict[str, Any]  # the contents of the model's config.json


class MlpEncoderConfig(StrictModel):
    """The architecture of the Sid-Mlp++ encoder."""

    layers: PositiveInt
    hidden: PositiveInt  # the hidden width of each MLP
    dropout: float = Field(0.1, ge=0, lt=1)


class ItemEncoderConfig(StrictModel):
    """The architecture of the Sid-Mlp-Item encoder. Its layers have the read-out's `heads`, `inner` and `hidden`."""

    layers: PositiveInt
    token_hidden: PositiveInt  # the hidden width of the MLP that turns an item's code embeddings into one token
    dropout: float = Field(0.05, ge=0, lt=1)


class SidMlpConfig(StrictModel):
    """The architecture of a student.

    Attributes:
        heads: The number of attention heads in the read-out.
        inner: The total width of those attention heads.
        hidden: The hidden width of the read-out's feed-forward sublayer.
        head_hidden: The hidden width of each level's MLP head.
        head_layers: The number of hidden layers in each level's MLP head.
        dropout: The dropout rate of the read-out and the MLP heads.
        encoder: The encoder that replaces T5's in Sid-Mlp++.
        narrowed: With a language-model teacher, the maximum width of the read-out's result and the code embeddings.
        key_depth: With a language-model teacher, the fraction of its layers that precede the keys and values.
        item_encoder: The encoder of Sid-Mlp-Item. That student has no layer of its teacher, and its width is `inner`.
    """

    heads: PositiveInt
    inner: PositiveInt
    hidden: PositiveInt
    head_hidden: PositiveInt
    head_layers: PositiveInt = 1
    dropout: float = Field(0.2, ge=0, lt=1)
    encoder: MlpEncoderConfig | None = None
    narrowed: PositiveInt = 768
    key_depth: float = Field(0.25, gt=0, le=1)
    item_encoder: ItemEncoderConfig | None = None

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if self.inner % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the inner width {self.inner}")
        if self.encoder and self.item_encoder:
            raise ValueError("a student has one encoder: set [model.encoder] or [model.item_encoder], not both")
        return self

    @property
    def model(self) -> str:
        """The model type, as the manifest names it."""
        if self.item_encoder:
            return "sid-mlp-item"
        return "sid-mlp-pp" if self.encoder else "sid-mlp"


class RetrievalConfig(StrictModel):
    """The configuration of a teacher or a student.

    Either `t5` or `language` describes the teacher. Sid-Mlp-Item has neither, because it keeps nothing of its teacher.
    """

    vocabulary: Vocabulary
    t5: T5Config | None = None
    language: LanguageConfig | None = None
    outputs: PositiveInt | None = None  # the row count of a teacher's output matrix; None if tied to the embedding
    level_softmax: bool = False  # whether a teacher normalizes over one level's codes, not over all `outputs` rows
    student: SidMlpConfig | None = None
    split_at: str | None = None  # the cutoff time of the training data

    @property
    def width(self) -> int:
        """The width of the embeddings and the encoder's states."""
        if self.student and self.student.item_encoder:
            return self.student.inner
        teacher_config = self.t5 or self.language
        assert teacher_config
        return teacher_config.width

    @property
    def model(self) -> str:
        """The model type, as the manifest names it."""
        if self.student:
            return self.student.model
        return "language-model" if self.language else "tiger"


class RetrievalLimits(StrictModel):
    """The serving limits that an exported graph is compiled for."""

    beam: int = Field(50, ge=1, le=1024, strict=True)  # the beam width, which is also the largest `k`
    max_batch: int = Field(64, ge=2, le=4096, strict=True)  # a larger batch is split

    @property
    def default_k(self) -> int:
        """The number of items that `predict` returns without `k`."""
        return min(DEFAULT_K, self.beam)
