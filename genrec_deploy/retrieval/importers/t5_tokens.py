"""Derives a `Vocabulary`, and each token's index in an external T5, from a layout and a catalog."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.io.documents import read_mapping
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.data.users import HashedUsers, TableUsers, Users
from genrec_deploy.retrieval.data.vocabulary import PAD_TOKEN, Vocabulary
from genrec_deploy.retrieval.importers.layout import Layout
from genrec_deploy.retrieval.importers.token_remapping import ABSENT_TOKEN, find_code_tokens, format_code_token

DEFAULT_CODEBOOK_SIZE = 256
CATALOG_HINT = "Pass the catalog that it was trained on, or its --codebook-size."
TOKENIZER_FILE_NAMES = ("added_tokens.json", "tokenizer_config.json", "tokenizer.json")


class VocabularyMapping(NamedTuple):
    """The vocabulary of an imported T5, and its relation to the external model's."""

    vocabulary: Vocabulary
    external_tokens: np.ndarray  # each token's index in the external model, or ABSENT_TOKEN
    users: Users | None  # None unless there are several user tokens


@dataclass(frozen=True)
class VocabularyMapper:
    """Locates the code, user and special tokens of an external T5, and checks that they fit its vocabulary."""

    layout: Layout
    model_path: Path
    external_size: int  # the number of tokens in the external model
    catalog: Catalog
    catalog_path: Path
    codebook_sizes: tuple[int, ...] | None  # from --codebook-size: one size for all levels, or one per level
    users_path: Path | None

    def build_vocabulary(self, max_history: int) -> VocabularyMapping:
        """Return the mapping, or raise InputError if the layout, the catalog and the model are inconsistent."""
        layout = self.layout
        if layout.code_names:
            code_tokens = self._find_named_code_tokens(layout.code_names)
        else:
            code_tokens = self._list_consecutive_code_tokens()
        codes_end = max(int(tokens.max()) for tokens in code_tokens) + 1
        first_user = codes_end if layout.first_user is None else layout.first_user
        user_token_count = self._count_user_tokens(code_tokens, codes_end)
        user_tokens = np.arange(user_token_count) + first_user

        # After the users come the end token, if any, and the start token, unless it is the padding token.
        pad_token = self._resolve_token(layout.pad)
        start_token = self._resolve_token(layout.start)
        has_end_token = layout.end is not None
        has_start_token = start_token != pad_token
        trailing_tokens = []
        if layout.end is not None:
            trailing_tokens.append(self._resolve_token(layout.end))
        if has_start_token:
            trailing_tokens.append(start_token)
        self._check_tokens_fit(np.concatenate([*code_tokens, user_tokens]), {pad_token, *trailing_tokens})
        external_tokens = np.concatenate([[pad_token], *code_tokens, user_tokens, trailing_tokens]).astype(np.int64)

        codebooks = tuple(map(len, code_tokens))
        vocabulary = Vocabulary.from_codebooks(
            codebooks, max_history, user_token_count, has_end_token, extra_token_count=int(has_start_token)
        )
        vocabulary = vocabulary.replace_fields(
            start=vocabulary.size - 1 if has_start_token else PAD_TOKEN,
            user_last=layout.input[0] == "codes" and "user" in layout.input,
            hashed_users=layout.users == "murmur3",
        )
        return VocabularyMapping(vocabulary, external_tokens, self._build_users(user_token_count))

    def _build_mismatch_error(self, reason: str) -> InputError:
        return InputError(f"{self.catalog_path} does not match {self.model_path}: {reason}")

    def _resolve_token(self, token: int) -> int:
        """Return the index of a layout's token, which counts from the end of the vocabulary if it is negative."""
        return token + self.external_size if token < 0 else token

    def _check_tokens_fit(self, code_and_user_tokens: np.ndarray, special_tokens: set[int]) -> None:
        """Check that the tokens are distinct and in range. Only special tokens may coincide, with one another."""
        tokens = np.append(code_and_user_tokens[code_and_user_tokens != ABSENT_TOKEN], list(special_tokens))
        if tokens.min() < 0 or tokens.max() >= self.external_size or len(np.unique(tokens)) < len(tokens):
            raise self._build_mismatch_error(
                f"in this layout, its tokens overlap or exceed the teacher's {self.external_size} tokens. "
                "Check the layout, the catalog and --codebook-size."
            )

    def _list_consecutive_code_tokens(self) -> list[np.ndarray]:
        """Return each level's external tokens, for codebooks that follow one another from `layout.first_code`."""
        level_count = self.catalog.codes.shape[1]
        sizes = self.codebook_sizes or (DEFAULT_CODEBOOK_SIZE,)
        if len(sizes) == 1:
            sizes *= level_count
        if len(sizes) != level_count:
            raise InputError(
                f"{self.catalog_path} has {level_count} codes per item, but --codebook-size is passed {len(sizes)} "
                "times. Pass it once, or once per level."
            )
        if reason := describe_out_of_range_code(self.catalog, sizes):
            raise self._build_mismatch_error(f"{reason}. {CATALOG_HINT}")
        boundaries = accumulate(sizes, initial=self.layout.first_code)
        return [np.arange(start, stop) for start, stop in pairwise(boundaries)]

    def _find_named_code_tokens(self, pattern: str) -> list[np.ndarray]:
        """Return each level's external tokens, from the tokenizer files beside the weights if there are any."""
        model_directory = self.model_path if self.model_path.is_dir() else self.model_path.parent
        tokens_by_name = read_added_tokens(model_directory) or self._infer_added_tokens(pattern)
        return find_code_tokens(tokens_by_name, pattern, self.catalog, self.catalog_path)

    def _infer_added_tokens(self, pattern: str) -> dict[str, int]:
        """Assume that the tokenizer had one token for each code that the catalog uses, sorted by name."""
        names = sorted(
            format_code_token(pattern, level, code)
            for level, level_codes in enumerate(self.catalog.codes.T)
            for code in np.unique(level_codes)
        )
        implied_size = self.layout.first_code + len(names) + (self.layout.last_tokens or 0)
        if implied_size != self.external_size:
            raise self._build_mismatch_error(
                f"its {len(names)} codes imply {implied_size} tokens, but the teacher has {self.external_size}. "
                "Pass the catalog that it was trained on, or put its tokenizer's files beside the weights."
            )
        return {name: token for token, name in enumerate(names, self.layout.first_code)}

    def _count_user_tokens(self, code_tokens: list[np.ndarray], codes_end: int) -> int:
        """Return the layout's number of user tokens, or infer it from the tokens that remain after `codes_end`."""
        layout = self.layout
        has_users = "user" in layout.input
        has_numbered_users = has_users and layout.users == "numbered"
        if self.users_path and not has_numbered_users:
            raise InputError("this layout has no numbered users. Remove --users.")
        lacks_users_file = has_numbered_users and not self.users_path

        user_token_count = layout.user_tokens or int(has_users)
        if layout.last_tokens is not None:
            remaining_count = self.external_size - codes_end - layout.last_tokens
            can_infer_count = has_users and layout.user_tokens is None and remaining_count > 1
            if can_infer_count and not lacks_users_file:
                user_token_count = remaining_count
            if user_token_count != remaining_count:
                sizes = "/".join(str(len(tokens)) for tokens in code_tokens)
                implied_size = codes_end + user_token_count + layout.last_tokens
                hint = CATALOG_HINT
                if can_infer_count:
                    hint += f" If it has {remaining_count} user tokens, pass its user2id file as --users."
                raise self._build_mismatch_error(
                    f"in this layout, {len(code_tokens)} levels of {sizes} codes imply {implied_size} tokens, "
                    f"but the teacher has {self.external_size}. {hint}"
                )
        if lacks_users_file and user_token_count > 1:
            raise InputError(
                f"this layout has {user_token_count} numbered user tokens. Pass the user2id file as --users."
            )
        return user_token_count

    def _build_users(self, user_token_count: int) -> Users | None:
        if user_token_count <= 1:
            return None
        if self.users_path:
            return read_user_table(self.users_path, user_token_count)
        return HashedUsers(user_token_count)


def describe_out_of_range_code(catalog: Catalog, codebooks: tuple[int, ...]) -> str | None:
    """Return a clause about the first code of `catalog` that is outside its level's codebook, or None."""
    out_of_range_cells = np.argwhere(catalog.codes >= codebooks)
    if not out_of_range_cells.size:
        return None
    row, level = out_of_range_cells[0]
    item = catalog.ids.get_ids(np.array([row]))[0]
    return (
        f"item {format_value(item)} has the code {catalog.codes[row, level]} at level {level + 1}, "
        f"where the largest code is {codebooks[level] - 1}"
    )


def read_user_table(path: Path, user_token_count: int) -> TableUsers:
    """Read `{user: number}`, as the entire document or as the "user2id" of the Sid-Mlp paper's id_mapping.json."""
    document = read_mapping(path, '{"user": number, ...}')
    numbers_by_user = document["user2id"] if isinstance(document.get("user2id"), dict) else document
    if not numbers_by_user or any(type(number) is not int for number in numbers_by_user.values()):
        raise InputError(f'{path} is not a user2id file. Expected {{"user": number, ...}}.')
    user_ids = IdIndex.from_strings(list(numbers_by_user), path)
    return TableUsers(user_ids, np.array([number % user_token_count for number in numbers_by_user.values()]))


def read_added_tokens(directory: Path) -> dict[str, int]:
    """Return the added tokens of the tokenizer in `directory`, by name, or an empty dictionary if there is none.

    Which of `TOKENIZER_FILE_NAMES` holds them depends on the version of transformers that saved the tokenizer.
    """
    tokens_by_name: dict[str, int] = {}
    for file_name in TOKENIZER_FILE_NAMES:
        path = directory / file_name
        if not path.is_file():
            continue
        document = read_mapping(path, "a tokenizer's file")
        try:
            if file_name == "added_tokens.json":
                tokens_by_name |= {name: int(token) for name, token in document.items()}
            for token, entry in document.get("added_tokens_decoder", {}).items():
                tokens_by_name[entry["content"]] = int(token)
            for entry in document.get("added_tokens", []):
                tokens_by_name[entry["content"]] = int(entry["id"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{path} is not a tokenizer's file. Save the tokenizer again.") from None
    return tokens_by_name
