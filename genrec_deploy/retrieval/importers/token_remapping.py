"""Maps an external model's tokens to the token order of `Vocabulary`."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.ops.precision import MASK_VALUE
from genrec_deploy.retrieval.catalog.padding import NO_CODE
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.data.vocabulary import MAX_CODEBOOK_SIZE

DEFAULT_CODE_PATTERN = "<{letter}_{code}>"
ABSENT_TOKEN = -1  # stands for a token that the external model does not have


def format_code_token(pattern: str, level: int, code: object) -> str:
    """Return the name of a code's token. In `pattern`, `{letter}` is the level from "a", and `{digit}` from 0."""
    if "{code}" not in pattern or not ("{letter}" in pattern or "{digit}" in pattern):
        raise InputError(f"the code names {format_value(pattern)} need {{code}}, and {{letter}} or {{digit}}.")
    name = pattern.replace("{letter}", ascii_lowercase[level])
    name = name.replace("{digit}", str(level))
    return name.replace("{code}", str(code))


def find_code_tokens(
    tokens_by_name: Mapping[str, int], pattern: str, catalog: Catalog, catalog_path: Path
) -> list[np.ndarray]:
    """Return an array for each level that maps a code to its external token, or to `ABSENT_TOKEN`.

    Raises:
        InputError: If the tokenizer lacks a code that `catalog` uses, or has tokens for a further level.
    """

    def build_mismatch_error(reason: str) -> InputError:
        return InputError(
            f"{catalog_path} does not match the tokenizer: {reason}. Pass the catalog that the model was trained on."
        )

    level_count = catalog.codes.shape[1]
    code_tokens = []
    for level in range(level_count):
        tokens_by_code = _find_level_tokens(tokens_by_name, pattern, level)
        missing_codes = set(np.unique(catalog.codes[:, level]).tolist()) - {*tokens_by_code, NO_CODE}
        if missing_codes:
            name = format_code_token(pattern, level, min(missing_codes))
            raise build_mismatch_error(f"there is no token {format_value(name)}")
        codebook_size = max(tokens_by_code) + 1
        code_tokens.append(np.array([tokens_by_code.get(code, ABSENT_TOKEN) for code in range(codebook_size)]))

    next_level_tokens = _find_level_tokens(tokens_by_name, pattern, level_count)
    if next_level_tokens:
        name = format_code_token(pattern, level_count, min(next_level_tokens))
        raise build_mismatch_error(f"it has {level_count} codes per item, but there is a token {format_value(name)}")
    return code_tokens


def _find_level_tokens(tokens_by_name: Mapping[str, int], pattern: str, level: int) -> dict[int, int]:
    """Return the external token of each code of `level` whose name is in `tokens_by_name`."""
    placeholder = "\0"  # `re.escape` leaves it unchanged
    escaped_name = re.escape(format_code_token(pattern, level, placeholder))
    name_regex = re.compile(escaped_name.replace(placeholder, "([0-9]{1,9})"))
    tokens_by_code = {}
    for name, token in tokens_by_name.items():
        match = name_regex.fullmatch(name)
        if match and int(match[1]) < MAX_CODEBOOK_SIZE:
            tokens_by_code[int(match[1])] = token
    return tokens_by_code


def remap_embeddings(external_tokens: np.ndarray, embedding: Tensor, external_output: Tensor) -> dict[str, Tensor]:
    """Return the state dict entries for a teacher's embedding and output matrix.

    The output matrix has a row for each token of the vocabulary, then one for each remaining external token, so that
    the softmax covers the same tokens as in the external model.

    Args:
        external_tokens: `(vocabulary,)`. Each token's index in the external model, or `ABSENT_TOKEN`.
        embedding: `(vocabulary, width)`. The external embedding, already gathered by `external_tokens`.
        external_output: `(external vocabulary, width)`. The external output matrix.
    """
    is_present = external_tokens != ABSENT_TOKEN
    # An external token with two roles, such as start and end, must count only once in the softmax.
    is_first_occurrence = np.zeros(len(external_tokens), bool)
    is_first_occurrence[np.unique(external_tokens, return_index=True)[1]] = True
    remaining_tokens = np.setdiff1d(np.arange(len(external_output)), external_tokens)
    output_rows = np.append(external_tokens, remaining_tokens)
    output_mask = torch.from_numpy(np.append(is_first_occurrence & is_present, np.ones(len(remaining_tokens), bool)))
    return {
        "embedding.weight": embedding * torch.from_numpy(is_present)[:, None],
        "output.weight": external_output[output_rows] * output_mask[:, None],
        "output.absent": ~output_mask * MASK_VALUE,
    }
