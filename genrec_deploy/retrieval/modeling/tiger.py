"""TIGER, the T5 teacher from "Recommender Systems with Generative Retrieval" (arXiv 2305.05065)."""

import torch
from torch import Tensor

from genrec_deploy.ops.precision import make_additive_mask
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.modeling.base import Teacher
from genrec_deploy.retrieval.modeling.search import BeamAncestry, Candidates, DecodeStep
from genrec_deploy.retrieval.modeling.t5 import Decoder, DecoderState, Encoder


class Tiger(Teacher):
    """A T5 that encodes the codes of a history and decodes the codes of the next item."""

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        assert config.t5
        self.encoder = Encoder(config.t5, config.vocabulary.max_sequence_length)
        self.decoder = Decoder(config.t5, config.vocabulary.level_count)

    def decode(self, states: Tensor, valid_mask: Tensor, codes: Tensor) -> list[Tensor]:
        level_count = codes.shape[1]
        # The decoder's input is the start token, then every code but the last.
        tokens = self.codes_to_tokens(codes).roll(1, 1)
        tokens[:, 0] = self.config.vocabulary.start
        causal_bias = make_additive_mask(valid_mask.new_ones(level_count, level_count).tril())

        decoder_state = DecoderState(self.decoder, states, valid_mask)
        x = self.embedding(tokens)
        x = decoder_state.run_layers(x, self.decoder.positions(level_count) + causal_bias)
        return [self.compute_log_probabilities(x[:, level], level) for level in range(level_count)]

    def embed_last_codes(self, prefix_codes: list[Tensor], parents: Tensor) -> Tensor:
        """Return the decoder's input (batch, beams, width), for the arguments of a `DecodeStep`."""
        vocabulary = self.config.vocabulary
        if not prefix_codes:  # `parents` is all zeros, and only supplies the shape
            return self.embedding(parents + vocabulary.start)
        return self.embedding(prefix_codes[-1] + vocabulary.offsets[len(prefix_codes) - 1])

    def make_decode_step(self, states: Tensor, valid_mask: Tensor) -> DecodeStep:
        vocabulary = self.config.vocabulary
        decoder_state = DecoderState(self.decoder, states, valid_mask)
        ancestry = BeamAncestry()
        position_bias = self.decoder.positions(vocabulary.level_count)

        def score_candidates(prefix_codes: list[Tensor], parents: Tensor, candidates: Candidates) -> Tensor:
            level = len(prefix_codes)
            # For each level so far, (batch, heads, beams, that level's beams).
            biases = [
                make_additive_mask(ancestor_mask)[:, None] + position_bias[:, level, key_level, None, None]
                for key_level, ancestor_mask in enumerate(ancestry.extend_masks(parents))
            ]
            x = decoder_state.run_layers(self.embed_last_codes(prefix_codes, parents), torch.cat(biases, -1))
            return candidates.select_values(self.compute_log_probabilities(x, level))

        return score_candidates
