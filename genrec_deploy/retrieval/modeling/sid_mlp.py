"""Sid-Mlp, the student from "MLPs are Efficient Distilled Generative Recommenders" (arXiv 2605.12617).

A frozen encoder produces the states, and a read-out and one MLP head for each level replace the teacher's decoder:

    query    = Linear(mean(states))
    x        = LayerNorm(query + Attention(query, states))
    z        = LayerNorm(x + Linear(ReLU(Linear(x))))
    logits_t = Head_t([z; embedding(code_1); ...; embedding(code_t-1)])
"""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.ops.dropout import dropout
from genrec_deploy.ops.precision import make_additive_mask
from genrec_deploy.retrieval.config import RetrievalConfig, SidMlpConfig
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.modeling.base import EncoderStates, SemanticIdModel, compute_masked_mean
from genrec_deploy.retrieval.modeling.item_encoder import ItemEncoder
from genrec_deploy.retrieval.modeling.language_model import Backbone, KVCacheState
from genrec_deploy.retrieval.modeling.mlp_encoder import MlpEncoder
from genrec_deploy.retrieval.modeling.search import Candidates, DecodeStep
from genrec_deploy.retrieval.modeling.t5 import Encoder, split_heads

NARROW_NORM_EPSILON = 1e-8
INHERITED_PREFIXES: dict[str, tuple[str, ...]] = {
    "sid-mlp": ("embedding.", "encoder."),
    "sid-mlp-pp": ("embedding.",),
    "sid-mlp-item": (),
}


class ReadOut(nn.Module):
    """Pools the encoder's states into one vector, `z`, by attention with a single query."""

    def __init__(self, state_width: int, width: int, config: SidMlpConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.dropout_rate = config.dropout
        self.query = nn.Linear(state_width, width)
        self.q = nn.Linear(width, config.inner, bias=False)
        self.k = nn.Linear(state_width, config.inner, bias=False)
        self.v = nn.Linear(state_width, config.inner, bias=False)
        self.o = nn.Linear(config.inner, width, bias=False)
        self.up = nn.Linear(width, config.hidden)
        self.down = nn.Linear(config.hidden, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, states: Tensor, valid_mask: Tensor) -> Tensor:
        """Return `z` (batch, width) for `states` (batch, tokens, state width)."""
        query, attention_mask = self.compute_query(states, valid_mask)
        q = split_heads(self.q(query[:, None]), self.head_count)
        k = split_heads(self.k(states), self.head_count)
        v = split_heads(self.v(states), self.head_count)

        scores = q @ k.mT * q.shape[-1] ** -0.5
        scores = scores + make_additive_mask(attention_mask)[:, None, None]
        weights = dropout(scores.softmax(-1), self.dropout_rate, self.training)
        context = (weights @ v).flatten(1)
        return self.apply_feed_forward(query + self.o(context))

    def compute_query(self, states: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the query (batch, width), and the mask (batch, tokens) of the states that it attends to."""
        return self.query(compute_masked_mean(states, valid_mask)), valid_mask

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Return `z`, from the sum of the query and the attention's output."""
        x = self.norm1(x)
        hidden = self.up(x).relu()
        hidden = dropout(hidden, self.dropout_rate, self.training)
        return self.norm2(x + self.down(hidden))


class FirstStateReadOut(ReadOut):
    """The read-out for the states of `Backbone.build_student_features` or of an `ItemEncoder`.

    The first state supplies the query. The query attends to that state only if the history is empty.
    """

    def compute_query(self, states: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
        is_history_empty = valid_mask.long().sum(1, keepdim=True) == 1
        query = self.query(states[:, 0])
        # A slice without the first state could have length 1, which the tracer would assume that it never has.
        is_history_state = torch.arange(states.shape[1], device=states.device) > 0
        return query, valid_mask & (is_history_state | is_history_empty)


class Head(nn.Module):
    """The MLP that computes one level's logits from `z` and the embeddings of the preceding codes."""

    def __init__(self, input_width: int, codebook_size: int, config: SidMlpConfig) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        hidden_widths = [config.head_hidden] * config.head_layers
        widths = [input_width, *hidden_widths, codebook_size]
        self.linears = nn.ModuleList(nn.Linear(in_width, out_width) for in_width, out_width in pairwise(widths))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in hidden_widths)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_output_layers(self.linears[0](x))

    def apply_output_layers(self, x: Tensor) -> Tensor:
        """Apply the layers that follow the first linear layer."""
        for i, norm in enumerate(self.norms):
            x = F.gelu(norm(x))
            x = dropout(x, self.dropout_rate, self.training)
            x = self.linears[i + 1](x)
        return x


class SidMlp(SemanticIdModel):
    """A Sid-Mlp, Sid-Mlp++ or Sid-Mlp-Item student. Except in the last, the embedding and the encoder are frozen.

    Attributes:
        inherited_prefixes: The prefixes of the state-dict keys whose tensors come from the teacher.
        narrow: Projects a language model's code embeddings to the student's width. It is the identity for a T5.
    """

    renormalizes = True

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        student = config.student
        assert student
        self.inherited_prefixes = INHERITED_PREFIXES[student.model]

        width = config.width
        if student.item_encoder:
            self.encoder = ItemEncoder(config.vocabulary, student)
        elif config.t5 is None:
            self.encoder = Backbone(config)
            width = min(width, student.narrowed)
        elif student.encoder:
            self.encoder = MlpEncoder(config.vocabulary, width, student.encoder)
        else:
            self.encoder = Encoder(config.t5, config.vocabulary.max_sequence_length)
        self.requires_grad_(bool(student.item_encoder))  # affects only the modules above

        self.read_out: ReadOut
        self.narrow: nn.Module
        if config.language:
            self.read_out = FirstStateReadOut(config.width, width, student)
            self.narrow = nn.Sequential(nn.RMSNorm(config.width, NARROW_NORM_EPSILON), nn.Linear(config.width, width))
        else:
            read_out_class = FirstStateReadOut if student.item_encoder else ReadOut
            self.read_out = read_out_class(config.width, width, student)
            self.narrow = nn.Identity()
        self.heads = nn.ModuleList(
            Head(width * (level + 1), codebook_size, student)
            for level, codebook_size in enumerate(config.vocabulary.codebooks)
        )

    def encode(self, tokens: Tensor, valid_mask: Tensor) -> EncoderStates:
        if isinstance(self.encoder, ItemEncoder):
            return self.encoder(self.embedding, tokens)
        x = self.embedding(tokens)
        if isinstance(self.encoder, Backbone):
            assert self.config.student
            layer_states = KVCacheState(self.encoder).run_prompts(x)
            key_states = layer_states[self.encoder.get_key_layer_index(self.config.student)]
            return self.encoder.build_student_features(key_states, layer_states[-1], tokens, valid_mask)
        if isinstance(self.encoder, MlpEncoder):
            return self.encoder(x, tokens, valid_mask), valid_mask
        return self.encoder(x, valid_mask), valid_mask

    def count_states(self, history_lengths: np.ndarray) -> np.ndarray:
        """Return the number of valid states that `encode` produces for histories of `history_lengths` items.

        A history has one state less for each item whose last code is `Vocabulary.end_code`.
        """
        vocabulary = self.config.vocabulary
        if self.config.language:
            return 1 + history_lengths * vocabulary.level_count  # the query's state, and one for each code
        return vocabulary.count_tokens(history_lengths)

    def compute_logits(self, z: Tensor, prefix_codes: list[Tensor]) -> Tensor:
        """Return the logits (..., codebook size) of the level after `prefix_codes`, for `z` (..., width)."""
        offsets = self.config.vocabulary.offsets
        embeddings = [self.narrow(self.embedding(codes + offsets[level])) for level, codes in enumerate(prefix_codes)]
        head = self.heads[len(prefix_codes)]
        return head(torch.cat([z, *embeddings], -1))

    def decode(self, states: Tensor, valid_mask: Tensor, codes: Tensor) -> list[Tensor]:
        z = self.read_out(states, valid_mask)
        codes_by_level = list(codes.unbind(1))
        log_probabilities = []
        for level in range(len(codes_by_level)):
            logits = self.compute_logits(z, codes_by_level[:level])
            log_probabilities.append(logits.float().log_softmax(-1))
        return log_probabilities

    def make_decode_step(self, states: Tensor, valid_mask: Tensor) -> DecodeStep:
        z = self.read_out(states, valid_mask)[:, None]

        def score_candidates(prefix_codes: list[Tensor], parents: Tensor, candidates: Candidates) -> Tensor:
            beam_count = parents.shape[1]
            logits = self.compute_logits(z.expand(-1, beam_count, -1), prefix_codes)
            logits = candidates.select_values(logits)
            return candidates.normalize_logits(logits)

        return score_candidates


def build_student(teacher: SemanticIdModel, config: SidMlpConfig) -> SidMlp:
    """Return an untrained student with the teacher's embedding and, except for Sid-Mlp++, the teacher's encoder.

    The inherited tensors are shared and not copied, because two copies of a language model may not fit in memory.
    Sid-Mlp-Item inherits nothing, and only starts from the teacher's code embeddings.
    """
    if config.item_encoder:
        return _build_item_student(teacher, config)
    student = SidMlp(teacher.config.model_copy(update={"student": config, "outputs": None}))
    inherited_weights = {
        name: weight for name, weight in teacher.state_dict().items() if name.startswith(student.inherited_prefixes)
    }
    student.load_state_dict(student.state_dict() | inherited_weights, assign=True)
    return student.eval()


@torch.no_grad()
def _build_item_student(teacher: SemanticIdModel, config: SidMlpConfig) -> SidMlp:
    """Return a student whose vocabulary has only the codes, with the teacher's embeddings at unit variance."""
    teacher_vocabulary = teacher.config.vocabulary
    vocabulary = Vocabulary.from_codebooks(
        teacher_vocabulary.codebooks, teacher_vocabulary.history, user_tokens=0, has_end_token=False
    ).replace_fields(end_code=teacher_vocabulary.end_code)
    student = SidMlp(RetrievalConfig(vocabulary=vocabulary, student=config, split_at=teacher.config.split_at))

    code_tokens = slice(vocabulary.offsets[0], vocabulary.first_user)  # the same in every vocabulary
    embeddings = teacher.embedding.weight[code_tokens].float()
    if embeddings.shape[1] != config.inner:  # a random projection approximately preserves their distances
        embeddings = (embeddings - embeddings.mean(0)) @ torch.randn(embeddings.shape[1], config.inner)
    student.embedding.weight[code_tokens] = F.layer_norm(embeddings, embeddings.shape)
    return student.eval()
