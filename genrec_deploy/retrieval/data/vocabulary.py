"""The token vocabulary of a retrieval model.

Every model, including an imported one, uses the same token order: padding, the codes of each level, the user tokens,
and then any other tokens that its input or its decoder needs.
"""

from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.schema import StrictModel

MAX_LEVELS = 16
MAX_CODEBOOK_SIZE = 1 << 16
MAX_HISTORY = 512
PAD_TOKEN = 0
USER_PLACEHOLDER = -1  # in a PromptTemplate, it is replaced by the request's user token


class PromptTemplate(StrictModel):
    """The fixed tokens that surround a history's codes."""

    before: tuple[int, ...]  # before the first item
    between: tuple[int, ...]  # between two items
    after: tuple[int, ...]  # after the last item
    empty: tuple[int, ...] = Field(min_length=1)  # the entire input for a history without items


class Vocabulary(StrictModel):
    """The meaning of each token, and the layout of a model's input.

    Attributes:
        size: The number of tokens.
        codebooks: The number of codes at each level.
        offsets: The token of code 0 at each level.
        first_user: The first token after the codes.
        user_tokens: The number of user tokens.
        end: The end-of-sequence token, if the input has one.
        start: The decoder's first input token.
        history: The maximum history length in items. A longer history keeps its newest items.
        user_last: Whether the user token follows the codes instead of preceding them.
        hashed_users: Whether a user's token is a hash of the ID instead of an entry in a table.
        integer_users: Whether a user's token is the integer ID modulo `user_tokens` instead of an entry in a table.
        separator: The token that follows every item of a history, if there is one.
        end_code: The last level's code of an item whose external semantic ID lacks that level, if there are such IDs.
            The teacher scores it as the token that ends an item, and a `prompt` omits it.
        prompt: A language model's template.
    """

    size: PositiveInt
    codebooks: tuple[PositiveInt, ...]
    offsets: tuple[int, ...]
    first_user: int
    user_tokens: NonNegativeInt
    end: int | None
    start: int
    history: int = Field(ge=1, le=MAX_HISTORY)
    user_last: bool = False
    hashed_users: bool = False
    integer_users: bool = False
    separator: int | None = None
    end_code: int | None = None
    prompt: PromptTemplate | None = None

    @classmethod
    def from_codebooks(
        cls,
        codebooks: tuple[int, ...],
        history: int,
        user_tokens: int = 1,
        has_end_token: bool = True,
        extra_token_count: int = 0,
    ) -> Self:
        """Build a vocabulary. The defaults give that of the Sid-Mlp paper.

        Args:
            codebooks: The number of codes at each level.
            history: The maximum history length in items.
            user_tokens: The number of user tokens.
            has_end_token: Whether the input has an end-of-sequence token.
            extra_token_count: The number of additional tokens, which come last.

        Raises:
            InputError: `history` exceeds MAX_HISTORY.
        """
        if history > MAX_HISTORY:
            raise InputError(f"--max-history is {history}, and a teacher reads at most {MAX_HISTORY} items.")
        *offsets, first_user = accumulate(codebooks, initial=PAD_TOKEN + 1)
        first_special_token = first_user + user_tokens
        return cls(
            size=first_special_token + int(has_end_token) + extra_token_count,
            codebooks=codebooks,
            offsets=tuple(offsets),
            first_user=first_user,
            user_tokens=user_tokens,
            end=first_special_token if has_end_token else None,
            start=PAD_TOKEN,
            history=history,
        )

    def replace_fields(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`. Unlike `model_copy`, it does not keep the cached `template`."""
        return self.model_validate(self.model_dump() | changes)

    @cached_property
    def template(self) -> PromptTemplate:
        """The tokens that surround the codes: `prompt`, or else the user, separator and end tokens."""
        if self.prompt:
            return self.prompt
        user = (USER_PLACEHOLDER,) if self.user_tokens > 0 else ()
        end = () if self.end is None else (self.end,)
        before = () if self.user_last else user
        after = user + end if self.user_last else end
        separator = () if self.separator is None else (self.separator,)
        # An input that is all padding has the same state at every position, so one padding token is equivalent.
        empty = (before + after) or (PAD_TOKEN,)
        return PromptTemplate(before=before, between=separator, after=separator + after, empty=empty)

    @property
    def level_count(self) -> int:
        """The number of codes in a semantic ID."""
        return len(self.codebooks)

    @property
    def end_code_token(self) -> int | None:
        """The token that a history omits: that of `end_code`, in a language model's prompt."""
        return None if self.end_code is None or self.prompt is None else self.offsets[-1] + self.end_code

    @property
    def max_sequence_length(self) -> int:
        """The token count of the longest input."""
        return int(self.count_tokens(np.array([0, self.history])).max())

    def count_tokens(self, item_counts: np.ndarray) -> np.ndarray:
        """Return the token count of the input for each history length in `item_counts`, with any `end_code`."""
        template = self.template
        tokens_per_item = self.level_count + len(template.between)
        fixed_count = len(template.before) + len(template.after) - len(template.between)
        return np.where(item_counts, item_counts * tokens_per_item + fixed_count, len(template.empty))

    def get_codebook_slice(self, level: int) -> slice:
        """Return the range of tokens that holds the codes of `level`."""
        return slice(self.offsets[level], self.offsets[level] + self.codebooks[level])

    def get_token_roles(self) -> np.ndarray:
        """Return each token's MLP index in Sid-Mlp++: a code's level, and the last level for any other token."""
        return self.get_token_levels() % self.level_count

    def get_token_levels(self) -> np.ndarray:
        """Return each token's level, or -1 for a token that is not a code."""
        levels = [-1, *range(self.level_count), -1]
        token_counts = [1, *self.codebooks, self.size - self.first_user]
        return np.array(levels).repeat(token_counts)
