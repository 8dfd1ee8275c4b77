"""Reads the sizes and the weights of an external encoder and decoder that consist of the T5 blocks of transformers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.external_weights import ExternalStateDict
from genrec_deploy.core.logging import log_info
from genrec_deploy.retrieval.config import T5Config
from genrec_deploy.retrieval.importers.layout import Layout, LevelHeadLayout
from genrec_deploy.retrieval.modeling.base import SemanticIdModel

# Regular expression substitutions that turn a key of `Tiger` into a key of transformers, applied in order.
KEY_SUBSTITUTIONS = (
    (r"positions\.table", "block.0.layer.0.SelfAttention.relative_attention_bias"),
    (r"coder\.norm", "coder.final_layer_norm"),
    (r"layers\.(\d+)\.attention", r"block.\1.layer.0.SelfAttention"),
    (r"layers\.(\d+)\.cross", r"block.\1.layer.1.EncDecAttention"),
    (r"encoder\.layers\.(\d+)\.feed_forward", r"encoder.block.\1.layer.1.DenseReluDense"),
    (r"decoder\.layers\.(\d+)\.feed_forward", r"decoder.block.\1.layer.2.DenseReluDense"),
    (r"\w+\.norm\.", "layer_norm."),
    (r"\.gate\.", ".wi_0."),
)
MLP_PREFIX = "mlp.model"  # the `nn.Sequential` that replaces DenseReluDense in GRID


class StackPrefixes(NamedTuple):
    """The key prefix of each `T5Stack` in a state dict, without the final dot."""

    encoder: str = "encoder"
    decoder: str = "decoder"


def infer_t5_config(weights: ExternalStateDict, prefixes: StackPrefixes, layout: Layout | LevelHeadLayout) -> T5Config:
    """Read the sizes from the weights, and the other settings from the layout."""
    attention_prefix = f"{prefixes.encoder}.block.0.layer.0.SelfAttention"
    feed_forward_prefix = f"{prefixes.encoder}.block.0.layer.1"
    bucket_count, head_count = weights.get_matrix_shape(f"{attention_prefix}.relative_attention_bias.weight")
    inner_width, width = weights.get_matrix_shape(f"{attention_prefix}.q.weight")

    feed_forward = layout.feed_forward
    if not feed_forward:
        feed_forward = "relu"
        if f"{feed_forward_prefix}.DenseReluDense.wi_0.weight" in weights.state_dict:
            feed_forward = "gated-gelu"
            log_info("assuming the activation of T5 1.1, gated-gelu. For another one, set feed_forward in a layout.")

    mlp_matrix_count = weights.count_keys(re.escape(f"{feed_forward_prefix}.{MLP_PREFIX}") + r"\.\d+\.weight")
    if mlp_matrix_count:
        hidden_width = weights.get_matrix_shape(f"{feed_forward_prefix}.{MLP_PREFIX}.0.weight")[0]
    else:
        hidden_width = weights.get_matrix_shape(f"{feed_forward_prefix}.DenseReluDense.wo.weight")[1]

    fields = {
        "width": width,
        "heads": head_count,
        "head_width": inner_width // max(head_count, 1),
        "hidden": hidden_width,
        "buckets": bucket_count,
        "feed_forward": feed_forward,
        "max_distance": layout.max_distance,
        "epsilon": layout.epsilon,
        "mlp_layers": mlp_matrix_count - 1 if mlp_matrix_count else None,
    }
    for stack, prefix in prefixes._asdict().items():
        norm_pattern = re.escape(prefix) + r"\.block\.\d+\.layer\.0\.layer_norm\.weight"
        fields[f"{stack}_layers"] = weights.count_keys(norm_pattern)
    return validate_config(T5Config, fields, weights.path)


def load_stack_weights(
    teacher: SemanticIdModel, weights: ExternalStateDict, prefixes: StackPrefixes, token_weights: Mapping[str, Tensor]
) -> None:
    """Load both stacks from `weights`, and the rest of `teacher` from `token_weights`. See `load_into` for errors."""
    assert teacher.config.t5
    stack_keys = [key for key in teacher.state_dict() if key not in token_weights]
    key_map = {key: _to_external_key(key, prefixes, teacher.config.t5) for key in stack_keys}
    weights.load_into(teacher, key_map, precomputed=token_weights)


def _to_external_key(key: str, prefixes: StackPrefixes, config: T5Config) -> str:
    """Return the external key for a state dict key of `Tiger`."""
    for pattern, replacement in KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    for name, external_name in _map_feed_forward_layers(config).items():
        key = key.replace(f"DenseReluDense.{name}.", f"{external_name}.")
    stack, _, suffix = key.partition(".")
    return f"{getattr(prefixes, stack)}.{suffix}"


def _map_feed_forward_layers(config: T5Config) -> dict[str, str]:
    """Return the external name of each linear layer of `FeedForward`, other than its gate."""
    if not config.mlp_layers:
        up_name = "wi_1" if "gated" in config.feed_forward else "wi"
        return {"up": f"DenseReluDense.{up_name}", "down": "DenseReluDense.wo"}
    # The first layer has index 0. Each later one lies between an activation and a dropout, so its index is 2, 5, ...
    later_names = [*(f"middle.{index}" for index in range(config.mlp_layers - 1)), "down"]
    indices = {"up": 0} | {name: 2 + 3 * index for index, name in enumerate(later_names)}
    return {name: f"{MLP_PREFIX}.{index}" for name, index in indices.items()}
