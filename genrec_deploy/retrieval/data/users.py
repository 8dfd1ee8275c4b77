"""The mapping from user IDs to user tokens, for a model that has more than one user token.

Tokens in this module count from 0. Add `Vocabulary.first_user` to get the token's row in the embedding.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.retrieval.data.vocabulary import Vocabulary

USERS_DIRECTORY = "users"
INTEGER_ID_PATTERN = re.compile(r"-?[0-9]{1,20}")  # long enough for any 64-bit integer


@dataclass(frozen=True)
class TableUsers:
    """Maps each user ID to a token by table lookup."""

    ids: IdIndex
    tokens: np.ndarray  # for each row of `ids`

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that `save` writes, by name."""
        return self.ids.to_arrays() | {"token": self.tokens}

    def save(self, artifact_directory: Path) -> None:
        """Write the table into a checkpoint or a bundle."""
        save_arrays(artifact_directory / USERS_DIRECTORY, self.to_arrays())

    def find_user_per_token(self) -> list[str]:
        """Return one user ID for each token that some user has, in token order."""
        _, first_rows = np.unique(self.tokens, return_index=True)
        return self.ids.get_ids(first_rows)

    def find_tokens(self, user_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's token, and whether the user is in the table. An unknown user gets token 0."""
        rows = self.ids.find_rows(user_ids)
        is_known = rows >= 0
        return self.tokens[rows] * is_known, is_known


@dataclass(frozen=True)
class ComputedUsers:
    """The base class of the mappings that compute one of `token_count` tokens from a user ID, with no table."""

    token_count: int

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return no arrays: the mapping has no table."""
        return {}

    def save(self, artifact_directory: Path) -> None:
        """Write nothing: the mapping has no table."""


class IntegerUsers(ComputedUsers):
    """Maps each user ID to its integer value modulo `token_count`."""

    def find_user_per_token(self) -> list[str]:
        """Return one user ID for each token, in token order."""
        return [str(token) for token in range(self.token_count)]

    def find_tokens(self, user_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's token, and whether the user is known. An ID that is not an integer gets token 0."""
        matches = [INTEGER_ID_PATTERN.fullmatch(user_id) for user_id in user_ids]
        tokens = [int(match[0]) % self.token_count if match else 0 for match in matches]
        return np.array(tokens), np.array([match is not None for match in matches])


class HashedUsers(ComputedUsers):
    """Maps each user ID to the signed 32-bit MurmurHash3 of its text, with seed 0, modulo `token_count`."""

    def find_user_per_token(self) -> list[str]:
        """Return one user ID for each token, in token order, by hashing integers until every token has one."""
        user_by_token: dict[int, str] = {}
        start = 0
        while len(user_by_token) < self.token_count:
            user_ids = [str(number) for number in range(start, start + self.token_count)]
            tokens, _ = self.find_tokens(user_ids)
            user_by_token.update(zip(tokens.tolist(), user_ids, strict=True))
            start += self.token_count
        return [user_by_token[token] for token in range(self.token_count)]

    def find_tokens(self, user_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's token, and whether the user is known. Only the empty ID is unknown, and gets token 0."""
        import mmh3

        is_known = np.array([user_id != "" for user_id in user_ids])
        tokens = [mmh3.hash(user_id.encode(errors="surrogatepass")) % self.token_count for user_id in user_ids]
        return np.array(tokens) * is_known, is_known


Users = TableUsers | HashedUsers | IntegerUsers


def load_users(artifact_directory: Path, vocabulary: Vocabulary) -> Users | None:
    """Return the user mapping of a checkpoint or a bundle, or None if the model has at most one user token."""
    if vocabulary.user_tokens <= 1:
        return None
    if vocabulary.hashed_users:
        return HashedUsers(vocabulary.user_tokens)
    if vocabulary.integer_users:
        return IntegerUsers(vocabulary.user_tokens)
    arrays = load_arrays(artifact_directory / USERS_DIRECTORY)
    return TableUsers(IdIndex.from_arrays(arrays), arrays["token"])
