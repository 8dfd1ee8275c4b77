"""Makes an imported T5 agree with transformers: applies its config.json, and compares the two models' scores."""

from pathlib import Path

import numpy as np
import torch

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.external_weights import ExternalStateDict
from genrec_deploy.core.errors import InputError, MachineError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.config import T5Config
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.importers.layout import Layout
from genrec_deploy.retrieval.importers.pretrained import SCORE_TOLERANCE, load_pretrained_model
from genrec_deploy.retrieval.inference.eager import to_padded_tensors
from genrec_deploy.retrieval.modeling.base import SemanticIdModel
from genrec_deploy.retrieval.modeling.language_model import build_transformers_config, import_transformers

MIN_TRANSFORMERS_VERSION = 5
RELATIVE_SCORE_TOLERANCE = 1e-5  # for the rounding of large scores, which unscaled logits can give
# For each size in config.json, the field of `T5Config`.
SIZE_FIELDS = {
    "d_model": "width",
    "d_kv": "head_width",
    "d_ff": "hidden",
    "num_heads": "heads",
    "num_layers": "encoder_layers",
    "num_decoder_layers": "decoder_layers",
    "relative_attention_num_buckets": "buckets",
}


def apply_transformers_config(layout: Layout, config: Json, model_path: Path) -> Layout:
    """Return `layout` with the settings of a config.json. An absent setting has the default of transformers.

    Raises:
        InputError: If a setting is unsupported or ambiguous, or contradicts the layout's start token.
    """
    settings = {
        "tied": _is_output_scaled(config, model_path),
        "feed_forward": _get_feed_forward_kind(config, model_path),
        "max_distance": config.get("relative_attention_max_distance", 128),
        "epsilon": config.get("layer_norm_epsilon", 1e-6),
    }
    start_token = config.get("decoder_start_token_id")
    if start_token is not None:
        layout_start_token = layout.start + config.get("vocab_size", 0) if layout.start < 0 else layout.start
        if "start" in layout.model_fields_set and layout_start_token != start_token:
            raise InputError(
                f"{model_path}: config.json has decoder_start_token_id {format_value(start_token)}, but the layout "
                f"has start = {layout.start}. Set both to the token that the model was trained with."
            )
        settings["start"] = start_token
    return validate_config(Layout, layout.model_dump(exclude_unset=True) | settings, model_path)


def _is_output_scaled(config: Json, model_path: Path) -> bool:
    """Return whether transformers multiplies the decoder's output by `width ** -0.5`, as a tied T5 does."""
    if config.get("model_type") != "mt5":
        return bool(config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False))
    if config.get("tie_word_embeddings") and str(config.get("transformers_version")).startswith("4."):
        raise InputError(
            f"{model_path} is an mT5 with tied embeddings, whose output transformers 4 scales and transformers 5 does "
            'not. To keep the scores of transformers 4, which saved it, set "model_type" to "t5" in config.json.'
        )
    return False


def _get_feed_forward_kind(config: Json, model_path: Path) -> str:
    """Return the `feed_forward` of a layout. `dense_act_fn` and `is_gated_act` override `feed_forward_proj`."""
    kind = str(config.get("feed_forward_proj", "gated-gelu" if config.get("model_type") == "mt5" else "relu"))
    activation = config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    if not config.get("is_gated_act", kind.startswith("gated-")):
        return activation
    if activation == "gelu":
        raise InputError(
            f'{model_path}: config.json has a gated feed-forward layer with dense_act_fn "gelu", which is not '
            'supported. Set it to "gelu_new" to import the model with the tanh approximation.'
        )
    return "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"


def check_config_sizes(config: Json, t5_config: T5Config, model_path: Path) -> None:
    """Check that the sizes in a config.json are those of `t5_config`, which come from the weights."""
    sizes = config | {"num_decoder_layers": config.get("num_decoder_layers") or config.get("num_layers")}
    for key, field in SIZE_FIELDS.items():
        actual_size = getattr(t5_config, field)
        if sizes.get(key) not in (None, actual_size):
            raise InputError(
                f"{model_path}: config.json has {key} {format_value(sizes[key])}, but the weights have {actual_size}. "
                "Use the config.json that was saved with these weights."
            )


@torch.no_grad()
def check_t5_scores(
    teacher: SemanticIdModel,
    assets: RetrievalAssets,
    external_tokens: np.ndarray,
    weights: ExternalStateDict,
    config: Json,
) -> None:
    """Check that `teacher` reproduces the scores of transformers on a few histories, if transformers is installed.

    Args:
        external_tokens: Each token's index in the external model.
        config: The contents of config.json.
    """
    if not _has_transformers():
        log_info(f"transformers {MIN_TRANSFORMERS_VERSION} is not installed, so scores are not compared with it.")
        return
    model_config = build_transformers_config({"model_type": "t5"} | config)
    model = load_pretrained_model(import_transformers().AutoModelForSeq2SeqLM, model_config, weights)
    vocabulary = assets.config.vocabulary
    token_map = torch.from_numpy(external_tokens)
    rng = np.random.default_rng(0)

    for history_length in (1, min(3, vocabulary.history), vocabulary.history):
        rows = rng.integers(len(assets.catalog), size=history_length + 1)  # the history, then the target
        lengths = np.array([history_length])
        history_tokens = assets.tokenize_histories(rows[:-1], lengths, lengths, np.zeros(1, np.int64))
        tokens, valid_mask = to_padded_tensors(history_tokens, "cpu")
        codes = assets.catalog.codes[rows[-1]].tolist()
        level_log_probs = teacher.decode(*teacher.encode(tokens, valid_mask), torch.tensor([codes]))
        score = sum(log_probs[0, code].item() for log_probs, code in zip(level_log_probs, codes, strict=True))

        decoder_tokens = token_map[[vocabulary.start, *np.add(codes, vocabulary.offsets).tolist()]]
        input_tokens = token_map[tokens[valid_mask]]
        logits = model(input_tokens[None], decoder_input_ids=decoder_tokens[None, :-1], use_cache=False).logits[0]
        expected_score = logits.log_softmax(1).gather(1, decoder_tokens[1:, None]).sum().item()
        if not np.isclose(score, expected_score, rtol=RELATIVE_SCORE_TOLERANCE, atol=SCORE_TOLERANCE):
            raise InputError(
                f"{weights.path} cannot be a teacher: a score differs by {abs(score - expected_score):.2g} from that "
                "of transformers. Its config.json has a setting that the teacher does not reproduce."
            )


def _has_transformers() -> bool:
    try:
        version = import_transformers().__version__
    except MachineError:
        return False
    return int(version.partition(".")[0]) >= MIN_TRANSFORMERS_VERSION
