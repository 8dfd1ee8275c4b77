"""The base classes of the retrieval teachers and students."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops.precision import disable_autocast
from genrec_deploy.retrieval.config import RetrievalConfig, SidMlpConfig
from genrec_deploy.retrieval.modeling.search import DecodeStep

# The states (batch, tokens, width), and a mask (batch, tokens) that is False for states that must be ignored.
EncoderStates = tuple[Tensor, Tensor]


def compute_masked_mean(states: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the mean (batch, width) of `states` (batch, tokens, width) over the tokens where `valid_mask` is True."""
    weights = valid_mask.to(states.dtype)
    token_counts = weights.sum(1, keepdim=True).clamp(min=1)  # a row that pads the batch has no valid token
    weights = weights / token_counts
    return (weights[:, None] @ states).squeeze(1)


class SemanticIdModel(nn.Module):
    """A model that encodes a history and predicts the next item's semantic ID, one level at a time.

    Attributes:
        renormalizes: Whether the beam search normalizes each level over only the codes that continue a catalog ID.
    """

    renormalizes: bool
    encoder: nn.Module

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary.size, config.width)

    def encode(self, tokens: Tensor, valid_mask: Tensor) -> EncoderStates:
        """Encode right-padded `tokens` (batch, tokens). `valid_mask` has the same shape, and is False for padding."""
        states = self.encoder(self.embedding(tokens), valid_mask)
        return states, valid_mask

    def decode(self, states: Tensor, valid_mask: Tensor, codes: Tensor) -> list[Tensor]:
        """Decode with teacher forcing: each level is conditioned on the preceding levels of `codes` (batch, levels).

        Returns:
            For each level, the log-probabilities of its codes, (batch, codebook size).
        """
        raise NotImplementedError

    def make_decode_step(self, states: Tensor, valid_mask: Tensor) -> DecodeStep:
        """Return the function that scores each level's candidates in one beam search over these encoder states."""
        raise NotImplementedError


class OutputMatrix(nn.Module):
    """The untied output projection of an imported teacher.

    The first rows are the tokens of the `Vocabulary`. The imported model's other tokens follow, because its softmax
    includes them.

    Attributes:
        absent: The logit bias: MASK_VALUE for a token that the imported model lacks, and 0 otherwise.
    """

    absent: Tensor

    def __init__(self, row_count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(row_count, width))
        self.register_buffer("absent", torch.zeros(row_count))


class Teacher(SemanticIdModel):
    """An autoregressive model. Its softmax covers its entire vocabulary, or one codebook with `level_softmax`."""

    renormalizes = False

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        self.output = OutputMatrix(config.outputs, config.width) if config.outputs else None

    def compute_log_probabilities(self, x: Tensor, level: int) -> Tensor:
        """Map decoder states (..., width) to the fp32 log-probabilities of one level's codes (..., codebook size)."""
        codebook_slice = self.config.vocabulary.get_codebook_slice(level)
        with disable_autocast(x):
            if self.output is None:  # tied to the embedding, with T5's scaling
                logits = F.linear(x.float() * self.config.width**-0.5, self.embedding.weight)
            elif self.config.level_softmax:
                return F.linear(x.float(), self.output.weight[codebook_slice]).log_softmax(-1)
            else:
                logits = F.linear(x.float(), self.output.weight, self.output.absent)
        log_probabilities = logits.log_softmax(-1)
        return log_probabilities[..., codebook_slice]

    def codes_to_tokens(self, codes: Tensor) -> Tensor:
        """Return the token of each of `codes` (..., levels)."""
        return codes + codes.new_tensor(self.config.vocabulary.offsets)

    def compute_distillation_targets(
        self, tokens: Tensor, valid_mask: Tensor, codes: Tensor, student: SidMlpConfig
    ) -> tuple[EncoderStates, list[Tensor]]:
        """Return the states that a student with the configuration `student` reads, and the result of `decode`."""
        encoder_states = self.encode(tokens, valid_mask)
        return encoder_states, self.decode(*encoder_states, codes)
