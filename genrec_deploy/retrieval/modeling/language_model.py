"""A decoder-only language model as a teacher.

transformers supplies the layers. This module replaces their attention function, so that several histories can be
packed into one row, and all beams of a request can use one copy of the prompt's keys and values.
"""

import re
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.errors import InputError, get_first_line, require_extra
from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.core.probes import probe_state
from genrec_deploy.ops.precision import make_additive_mask
from genrec_deploy.retrieval.config import RetrievalConfig, SidMlpConfig
from genrec_deploy.retrieval.modeling.base import EncoderStates, Teacher
from genrec_deploy.retrieval.modeling.search import BeamAncestry, Candidates, DecodeStep
from genrec_deploy.retrieval.modeling.t5 import KeysValues

ATTENTION_IMPLEMENTATION = "genrec_deploy"  # the name of `_dispatch_attention` in the registry of transformers
UNSAFE_CONFIG_KEY_PATTERN = "^_|implementation|auto_map"
FEATURE_NORM_EPSILON = 1e-6


def import_transformers() -> ModuleType:
    """Return the transformers package, or raise a MachineError that names the extra to install."""
    with require_extra("a language-model teacher", "language"):
        import transformers
    return transformers


def sanitize_config(document: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a config.json without the keys that could select other code to run."""
    return {key: value for key, value in document.items() if not re.search(UNSAFE_CONFIG_KEY_PATTERN, key)}


def build_transformers_config(document: dict[str, Any]) -> Any:
    """Return the transformers configuration object for the contents of a config.json.

    Raises:
        InputError: `document` does not describe an architecture that is built into transformers.
    """
    try:
        with suppress_library_warnings():
            return import_transformers().AutoConfig.for_model(**sanitize_config(document))
    except (ValueError, TypeError) as error:
        cause = get_first_line(error).partition(". Should")[0]  # the rest lists every model type
        raise InputError(f"transformers has no such built-in model ({cause}). Remote code is never run.") from None


class Backbone(nn.Module):
    """The layers of a language model, without its token embedding and output projection. `KVCacheState` runs them."""

    is_code_token: Tensor

    def __init__(self, config: RetrievalConfig) -> None:
        """Build the layers with uninitialized weights, and register an attention implementation with transformers.

        Raises:
            MachineError: transformers is not installed.
        """
        super().__init__()
        assert config.language
        transformers = import_transformers()
        transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)
        # The model's embedding is removed below, so it gets the smallest vocabulary.
        model_config = build_transformers_config(config.language.transformers | {"vocab_size": 1, "pad_token_id": None})
        from transformers.initialization import no_init_weights

        with suppress_library_warnings(), no_init_weights():  # the weights always come from a checkpoint
            self.model = transformers.AutoModel.from_config(
                model_config, attn_implementation=ATTENTION_IMPLEMENTATION, dtype=torch.float32
            )
        self.model.set_input_embeddings(None)
        self.layer_count = config.language.layers
        _install_probes(self.model, self.layer_count)
        is_code_token = torch.from_numpy(config.vocabulary.get_token_levels() >= 0)
        self.register_buffer("is_code_token", is_code_token, persistent=False)

    def get_key_layer_index(self, student: SidMlpConfig) -> int:
        """Return the number of layers after which the states supply the student's keys and values."""
        return max(1, round(self.layer_count * student.key_depth))

    def build_student_features(
        self, key_states: Tensor, final_states: Tensor, tokens: Tensor, valid_mask: Tensor
    ) -> EncoderStates:
        """Return the RMS-normalized states (batch, 1 + tokens, width) that a student reads, and their mask.

        The first state is the last valid token's entry in `final_states`. `key_states` follow, and the mask selects
        those of the code tokens.
        """
        query_state = take_last_valid_state(final_states, valid_mask)
        features = torch.cat([query_state, key_states], 1).float()
        features = F.rms_norm(features, features.shape[-1:], eps=FEATURE_NORM_EPSILON)
        code_mask = valid_mask & self.is_code_token[tokens]
        return features, F.pad(code_mask, (1, 0), value=True)


def _install_probes(model: nn.Module, layer_count: int) -> None:
    """Probe each decoder layer's output, and the input of its second norm, which follows the attention."""
    for layers in model.modules():
        if isinstance(layers, nn.ModuleList) and len(layers) == layer_count:
            for layer in layers:
                layer.register_forward_hook(_probe_layer_output)
                norms = [child for child in layer.children() if "Norm" in type(child).__name__]
                if len(norms) > 1:
                    norms[1].register_forward_pre_hook(_probe_norm_input)
            return


def _probe_norm_input(_norm: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return probe_state("attention", inputs[0]), *inputs[1:]


def _probe_layer_output(_layer: nn.Module, _inputs: Any, output: Tensor | tuple[Any, ...]) -> Any:
    if isinstance(output, Tensor):
        return probe_state("layer", output)
    return probe_state("layer", output[0]), *output[1:]


def take_last_valid_state(states: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the state (batch, 1, width) of each row's last token for which `valid_mask` is True."""
    positions = torch.arange(valid_mask.shape[1], device=valid_mask.device)
    last_positions = (valid_mask * positions).amax(1)
    return states.gather(1, last_positions[:, None, None].expand(-1, 1, states.shape[2]))


def _dispatch_attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Forward an attention call from transformers to the `KVCacheState` that is running the model."""
    return kwargs["kv_cache_state"].attend(q, k, v, kwargs.get("scaling")), None


def _append_to_cache(cached: Tensor, new: Tensor) -> Tensor:
    """Concatenate keys or values on the token axis. `cached` may have one row, which the entire batch then uses."""
    cached = cached.to(new.dtype).expand(new.shape[0], -1, -1, -1)
    return torch.cat([cached, new], 2)


def _repeat_kv_heads(x: Tensor, query_head_count: int) -> Tensor:
    """Repeat each key or value head for every query head in its group, as grouped-query attention requires."""
    return x[:, :, None].expand(-1, -1, query_head_count // x.shape[1], -1, -1).flatten(1, 2)


class KVCacheState:
    """Runs a backbone incrementally on one batch, and caches the keys and values of every token.

    Attributes:
        past: Each layer's cached keys and values. The constructor may supply those of a common prefix.
    """

    def __init__(self, backbone: Backbone, past: list[KeysValues] | None = None) -> None:
        self.backbone = backbone
        self.past = past or []

    def run_layers(self, x: Tensor, positions: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        """Run new tokens through the backbone, and add them to the cache.

        Args:
            x: The embeddings, (batch, tokens, width).
            positions: The position IDs, (batch or 1, tokens).
            attention_mask: True where a token may attend, (batch or 1, tokens, cached tokens + tokens).

        Returns:
            The states (batch, tokens, width) after 0, 1, 2, ... layers. The last include the final norm.
        """
        self._bias = make_additive_mask(attention_mask)[:, None]
        self._previous_past = self.past
        self.past = []  # `attend` refills it, one layer at a time
        outputs = self.backbone.model(
            inputs_embeds=probe_state("embedding", x),
            position_ids=positions,
            attention_mask=self._bias,
            use_cache=False,
            output_hidden_states=True,
            return_dict=True,
            kv_cache_state=self,  # transformers passes it on to `_dispatch_attention`
        )
        return *outputs.hidden_states[:-1], outputs.last_hidden_state

    def run_prompts(self, x: Tensor) -> tuple[Tensor, ...]:
        """Call `run_layers` with a causal mask, for the embeddings of right-padded prompts."""
        positions = torch.arange(x.shape[1], device=x.device)[None]
        causal_mask = positions[:, None] <= positions[..., None]
        return self.run_layers(x, positions, causal_mask)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Compute the next layer's attention over the cached and the new tokens.

        `q`, `k` and `v` are (batch, heads, tokens, head width). The result is (batch, tokens, heads, head width).
        """
        q = q.to(v.dtype)
        k = k.to(v.dtype)
        if self._previous_past:
            layer_index = len(self.past)
            past_k, past_v = self._previous_past[layer_index]
            k = _append_to_cache(past_k, k)
            v = _append_to_cache(past_v, v)
        self.past.append((k, v))

        k = _repeat_kv_heads(k, q.shape[1])
        v = _repeat_kv_heads(v, q.shape[1])
        bias = self._bias.to(v.dtype).expand(q.shape[0], -1, -1, -1)
        context = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
        return context.transpose(1, 2).contiguous()


class LanguageModel(Teacher):
    """A decoder-only teacher. `encode` returns the prompt's embeddings, and all layers run during decoding."""

    encoder: Backbone

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        self.encoder = Backbone(config)

    def encode(self, tokens: Tensor, valid_mask: Tensor) -> EncoderStates:
        return self.embedding(tokens), valid_mask

    def decode(self, states: Tensor, valid_mask: Tensor, codes: Tensor) -> list[Tensor]:
        _, log_probabilities = self._run_teacher_forcing(states, valid_mask, codes)
        return log_probabilities

    def compute_distillation_targets(
        self, tokens: Tensor, valid_mask: Tensor, codes: Tensor, student: SidMlpConfig
    ) -> tuple[EncoderStates, list[Tensor]]:
        layer_states, log_probabilities = self._run_teacher_forcing(self.embedding(tokens), valid_mask, codes)
        prompt_length = valid_mask.shape[1]
        key_states = layer_states[self.encoder.get_key_layer_index(student)][:, :prompt_length]
        final_states = layer_states[-1][:, :prompt_length]
        features = self.encoder.build_student_features(key_states, final_states, tokens, valid_mask)
        return features, log_probabilities

    def _run_teacher_forcing(
        self, prompt_embeddings: Tensor, valid_mask: Tensor, codes: Tensor
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Run one forward pass over the padded prompts, followed by all of `codes` but the last level.

        Returns:
            The states after each layer, and the log-probabilities of each level.
        """
        prompt_length = valid_mask.shape[1]
        code_embeddings = self.embedding(self.codes_to_tokens(codes)[:, :-1])
        sequence_mask = F.pad(valid_mask, (0, code_embeddings.shape[1]), value=True)
        attention_mask = sequence_mask[:, None].expand(-1, sequence_mask.shape[1], -1).tril()
        x = torch.cat([prompt_embeddings, code_embeddings], 1)
        positions = sequence_mask.cumsum(1) - 1  # the padding between the prompt and the codes takes no positions
        layer_states = KVCacheState(self.encoder).run_layers(x, positions, attention_mask)

        # The prompt's last token predicts the first level, and each code predicts the next level.
        final_states = layer_states[-1]
        x = torch.cat([take_last_valid_state(final_states, valid_mask), final_states[:, prompt_length:]], 1)
        log_probabilities = [self.compute_log_probabilities(x[:, level], level) for level in range(codes.shape[1])]
        return layer_states, log_probabilities

    def make_decode_step(self, states: Tensor, valid_mask: Tensor) -> DecodeStep:
        offsets = self.config.vocabulary.offsets
        cache_state = KVCacheState(self.encoder)
        ancestry = BeamAncestry()

        def score_candidates(prefix_codes: list[Tensor], parents: Tensor, candidates: Candidates) -> Tensor:
            level = len(prefix_codes)
            if level == 0:
                x = cache_state.run_prompts(states)[-1]
                x = take_last_valid_state(x, valid_mask)
            else:
                prompt_mask = valid_mask[:, None].expand(-1, parents.shape[1], -1)
                attention_mask = torch.cat([prompt_mask, *ancestry.extend_masks(parents)], 2)
                prompt_lengths = valid_mask.sum(1, keepdim=True)
                positions = (prompt_lengths + (level - 1)).expand_as(parents)
                x = self.embedding(prefix_codes[-1] + offsets[level - 1])
                x = cache_state.run_layers(x, positions, attention_mask)[-1]
            return candidates.select_values(self.compute_log_probabilities(x, level))

        return score_candidates
