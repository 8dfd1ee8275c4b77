"""Imports a decoder-only transformers model that has one token per code, as a teacher."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from genrec_deploy.artifacts.external_weights import ExternalStateDict, describe_source_file, read_weights
from genrec_deploy.artifacts.transformers_directory import read_transformers_config
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.arguments import omit_unset
from genrec_deploy.core.errors import InputError, format_value, get_first_line
from genrec_deploy.data.io.documents import read_text
from genrec_deploy.retrieval.catalog.padding import NO_CODE, apply_end_code
from genrec_deploy.retrieval.catalog.reader import read_catalog
from genrec_deploy.retrieval.checkpoint import build_uninitialized_model, write_model
from genrec_deploy.retrieval.config import LanguageConfig, RetrievalConfig, RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.vocabulary import PromptTemplate, Vocabulary
from genrec_deploy.retrieval.evaluation.parity_cases import generate_requests
from genrec_deploy.retrieval.importers.catalog_check import check_catalog_matches
from genrec_deploy.retrieval.importers.export_check import check_backbone_exports
from genrec_deploy.retrieval.importers.pretrained import (
    LOCAL_LOAD_OPTIONS,
    SCORE_TOLERANCE,
    guard_transformers_reads,
    load_pretrained_model,
)
from genrec_deploy.retrieval.importers.token_remapping import (
    ABSENT_TOKEN,
    find_code_tokens,
    format_code_token,
    remap_embeddings,
)
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.modeling.base import SemanticIdModel
from genrec_deploy.retrieval.modeling.language_model import (
    Backbone,
    build_transformers_config,
    import_transformers,
    sanitize_config,
)

HISTORY_PLACEHOLDER = "{history}"
MAX_PROMPT_CHARACTERS = 20_000
UNLIMITED_CONTEXT_LENGTH = 1 << 31
SCORE_CHECK_BEAM = 2


@dataclass(frozen=True)
class PromptEncoder:
    """Formats and tokenizes a prompt as the code that trained the model does. All tokens are the external model's."""

    tokenizer: Any
    prompt: str
    separator: str
    code_pattern: str
    end_code: int | None  # see `Vocabulary.end_code`

    def trim_codes(self, item_codes: np.ndarray) -> np.ndarray:
        """Return an item's codes without a final `end_code`."""
        return item_codes[:-1] if item_codes[-1] == self.end_code else item_codes

    def encode_history(self, codes: np.ndarray) -> list[int]:
        """Return the tokens of the prompt for a history with the codes `(items, levels)`."""
        item_texts = [
            "".join(format_code_token(self.code_pattern, level, code) for level, code in enumerate(item_codes))
            for item_codes in map(self.trim_codes, codes)
        ]
        text = self.prompt.replace(HISTORY_PLACEHOLDER, self.separator.join(item_texts))
        return self.tokenizer(text)["input_ids"]

    def extract_template(self, item_codes: np.ndarray, item_tokens: list[int]) -> dict[str, list[int]]:
        """Return the tokens for each field of `PromptTemplate`, by locating one item in a history that has it twice."""
        tokens = self.encode_history(np.stack([item_codes, item_codes]))
        item_length = len(item_tokens)
        item_starts = [i for i in range(len(tokens)) if tokens[i : i + item_length] == item_tokens]
        if len(item_starts) != 2:
            raise InputError(
                "the tokenizer does not encode an item as one token per code, or the prompt itself contains codes. "
                "Add the codes with `add_tokens`, and remove them from the prompt."
            )
        first_start, second_start = item_starts
        empty_history = np.empty((0, len(item_codes)), item_codes.dtype)
        return {
            "before": tokens[:first_start],
            "between": tokens[first_start + item_length : second_start],
            "after": tokens[second_start + item_length :],
            "empty": self.encode_history(empty_history) or [self._get_start_token()],  # an input cannot be empty
        }

    def _get_start_token(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token
        return 0


def import_language_model(
    model_directory: Path,
    catalog_path: Path,
    output: ArtifactWriter,
    *,
    prompt: str | Path,
    separator: str,
    code_pattern: str,
    max_history: int,
    item_end: str | None = None,
    check_catalog: bool = True,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> None:
    """Convert a language model that `save_pretrained` wrote, and write it as a checkpoint.

    Args:
        prompt: The prompt that the model was trained with, or a file that holds it. It has `{history}` once.
        separator: The text between two items of a history.
        code_pattern: The pattern of the code tokens' names, as `format_code_token` takes it.
        item_end: The text that the model writes after an item's codes. It is required if and only if the catalog
            has a last code only for the items that collide.
        check_catalog: Whether to reject a catalog on which the teacher was evidently not trained.
        columns: The catalog's column names, as `read_catalog` takes them.
        encoding: The catalog's text encoding.

    Raises:
        InputError: If the inputs are malformed or inconsistent, or the model's architecture is not supported.
    """
    prompt = read_text(prompt) if isinstance(prompt, Path) else prompt
    if prompt.count(HISTORY_PLACEHOLDER) != 1 or len(prompt) + len(separator) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt {format_value(prompt)} needs {HISTORY_PLACEHOLDER} once, where the items go, "
            f"and at most {MAX_PROMPT_CHARACTERS:,} characters."
        )
    output.check_destination("checkpoint", model_directory)
    catalog = read_catalog(catalog_path, None, columns, encoding, short_ids="reject" if item_end is None else "mark")
    if item_end is not None and NO_CODE not in catalog.codes[:, -1]:
        raise InputError(f"all semantic IDs in {catalog_path} have the same length. Remove --item-end.")
    model, tokenizer = _load_pretrained(model_directory)

    code_tokens = find_code_tokens(tokenizer.get_added_vocab(), code_pattern, catalog, catalog_path)
    end_code = None
    if item_end is not None:
        end_code = len(code_tokens[-1])
        code_tokens[-1] = np.append(code_tokens[-1], _find_end_token(tokenizer, item_end, code_tokens))
        catalog = apply_end_code(catalog, len(code_tokens), end_code, catalog_path)
    prompt_encoder = PromptEncoder(tokenizer, prompt, separator, code_pattern, end_code)
    item_codes = catalog.codes[0]
    item_tokens = [int(code_tokens[level][code]) for level, code in enumerate(prompt_encoder.trim_codes(item_codes))]
    external_template = prompt_encoder.extract_template(item_codes, item_tokens)
    vocabulary, external_tokens = _build_vocabulary(code_tokens, external_template, max_history)
    vocabulary = vocabulary.replace_fields(end_code=end_code)
    _check_model_limits(model, vocabulary, external_tokens, model_directory)

    teacher = _build_teacher(model, vocabulary, external_tokens)
    assets = RetrievalAssets(teacher.config, catalog)
    eager = EagerRetriever(teacher, assets, RetrievalLimits(beam=SCORE_CHECK_BEAM))
    _check_scores(eager, model, prompt_encoder, external_tokens, model_directory)
    assert isinstance(teacher.encoder, Backbone)
    check_backbone_exports(teacher.encoder, teacher.config.width, model_directory)
    if check_catalog:
        check_catalog_matches(teacher, assets, catalog_path, model_directory)
    origin = (
        describe_source_file(model_directory)
        | {"prompt": prompt, "separator": separator}
        | omit_unset(item_end=item_end)
    )
    write_model(teacher, assets, origin, output)


def _load_pretrained(directory: Path) -> tuple[Any, Any]:
    """Return the fp32 transformers model in `directory` and its tokenizer, without running any code from there."""
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory. For a language model, pass the directory that `save_pretrained` wrote."
        )
    config_json = read_transformers_config(directory)
    transformers = import_transformers()
    if config_json.get("quantization_config"):
        raise InputError(f"{directory} is quantized. Pass the model's floating-point weights.")
    config = build_transformers_config(config_json)
    if config.is_encoder_decoder:
        raise InputError(f"{directory} has an encoder. --prompt is for a decoder-only model; for a T5, pass --layout.")

    weights = ExternalStateDict(directory, read_weights(directory), "a language model")
    with guard_transformers_reads(directory):
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, config=config, **LOCAL_LOAD_OPTIONS)
    return load_pretrained_model(transformers.AutoModelForCausalLM, config, weights), tokenizer


def _find_end_token(tokenizer: Any, item_end: str, code_tokens: list[np.ndarray]) -> int:
    """Return the first external token of `item_end`, which the model writes instead of a short ID's last code."""
    if re.match(r"\\[nrt]", item_end):
        raise InputError(
            f"--item-end starts with a backslash and a letter, not with the character {item_end[:2]}. "
            f"In Bash, write $'{item_end}'."
        )
    tokens = tokenizer(item_end, add_special_tokens=False)["input_ids"]
    if not tokens or tokens[0] in np.concatenate(code_tokens):
        raise InputError(f"--item-end is {format_value(item_end)}. It must start with a token other than a code.")
    return tokens[0]


def _build_vocabulary(
    code_tokens: list[np.ndarray], external_template: dict[str, list[int]], max_history: int
) -> tuple[Vocabulary, np.ndarray]:
    """Return a vocabulary of padding, the codes and the prompt's tokens, and each token's external index."""
    prompt_tokens = sorted({token for tokens in external_template.values() for token in tokens})
    codebooks = tuple(map(len, code_tokens))
    vocabulary = Vocabulary.from_codebooks(
        codebooks, max_history, user_tokens=0, has_end_token=False, extra_token_count=len(prompt_tokens)
    )
    # There are no user tokens, so the prompt's tokens start at `first_user`.
    token_map = {external: token for token, external in enumerate(prompt_tokens, vocabulary.first_user)}
    template_fields = {name: tuple(token_map[token] for token in tokens) for name, tokens in external_template.items()}
    external_tokens = np.concatenate([[ABSENT_TOKEN], *code_tokens, prompt_tokens])
    return vocabulary.replace_fields(prompt=PromptTemplate(**template_fields)), external_tokens


def _check_model_limits(model: Any, vocabulary: Vocabulary, external_tokens: np.ndarray, directory: Path) -> None:
    """Check that the model has every token, and that the longest prompt and an item fit in its context."""
    if external_tokens.max() >= len(model.get_output_embeddings().weight):
        raise InputError(f"{directory}: the tokenizer has more tokens than the model. Call resize_token_embeddings.")
    required_length = vocabulary.max_sequence_length + vocabulary.level_count
    context_length = _get_context_length(model.config)
    if required_length > context_length:
        raise InputError(
            f"a prompt of {vocabulary.history} items and the next item take {required_length:,} tokens, "
            f"but {directory} attends to at most {context_length:,}. Pass a smaller --max-history."
        )


def _get_context_length(transformers_config: Any) -> int:
    """Return the maximum input length. The teacher's attention has no sliding window, so an input must fit in one."""
    limits = [getattr(transformers_config, name, None) for name in ("max_position_embeddings", "sliding_window")]
    return min((limit for limit in limits if limit), default=UNLIMITED_CONTEXT_LENGTH)


def _build_teacher(model: Any, vocabulary: Vocabulary, external_tokens: np.ndarray) -> SemanticIdModel:
    """Return a teacher that shares the layer weights of `model`, with its token weights remapped to `vocabulary`."""
    output_matrix = model.get_output_embeddings().weight
    with torch.no_grad():
        embedding = model.get_input_embeddings()(torch.from_numpy(external_tokens.clip(0)))
        token_weights = remap_embeddings(external_tokens, embedding, output_matrix)
    language_config = LanguageConfig(
        width=output_matrix.shape[1],
        layers=model.config.num_hidden_layers,
        transformers=sanitize_config(model.config.to_dict()),
    )
    output_row_count = len(token_weights["output.weight"])
    config = RetrievalConfig(vocabulary=vocabulary, language=language_config, outputs=output_row_count)
    teacher = build_uninitialized_model(config)
    layer_weights = {f"encoder.model.{key}": tensor for key, tensor in model.base_model.state_dict().items()}
    weights = layer_weights | token_weights
    teacher.load_state_dict({key: weights[key] for key in teacher.state_dict()}, assign=True)
    return teacher


@torch.no_grad()
def _check_scores(
    eager: EagerRetriever, model: Any, prompt_encoder: PromptEncoder, external_tokens: np.ndarray, directory: Path
) -> None:
    """Check that the teacher reproduces the scores of transformers on a few requests.

    The teacher runs the model's layers with a custom attention function, which not every architecture supports.
    """
    catalog = eager.assets.catalog
    vocabulary = eager.assets.config.vocabulary
    requests = generate_requests(eager, [1, 3, vocabulary.history])
    try:
        responses = eager.predict(requests, SCORE_CHECK_BEAM)
    except (RuntimeError, TypeError, ValueError, KeyError, IndexError) as error:
        raise InputError(
            f"{directory} cannot be a teacher: its layers do not support a custom attention function "
            f"({get_first_line(error)})."
        ) from None

    for request, response in zip(requests, responses, strict=True):
        history_codes = catalog.codes[catalog.ids.find_rows(request["history"])][-vocabulary.history :]
        last_item_codes = catalog.codes[catalog.ids.find_rows(response["items"])[-1]]
        item_tokens = external_tokens[last_item_codes + vocabulary.offsets].tolist()
        expected_score = _score_continuation(model, prompt_encoder.encode_history(history_codes), item_tokens)
        score_error = abs(expected_score - response["scores"][-1])
        if not score_error <= SCORE_TOLERANCE:  # also true for NaN
            raise InputError(
                f"{directory} cannot be a teacher: a score differs by {score_error:.2g} from that of transformers. "
                "Its attention or its output layer is nonstandard."
            )


def _score_continuation(model: Any, prompt_tokens: list[int], item_tokens: list[int]) -> float:
    """Return the log-probability that the transformers `model` gives `item_tokens` after `prompt_tokens`."""
    input_tokens = torch.tensor([prompt_tokens + item_tokens[:-1]])
    logits = model(input_tokens, use_cache=False).logits[0, -len(item_tokens) :]
    return logits.log_softmax(1)[range(len(item_tokens)), item_tokens].sum().item()
