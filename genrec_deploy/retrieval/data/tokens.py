"""Tokenized histories, and their array layouts: padded for eager models, packed or grouped by role for export."""

from dataclasses import dataclass

import numpy as np

from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.retrieval.data.packing import pack_sequences
from genrec_deploy.retrieval.data.vocabulary import PAD_TOKEN, USER_PLACEHOLDER, Vocabulary

MIN_SEQUENCE_LENGTH = 2  # the tracer assumes that a dynamic axis of tokens is at least this long
ROLE_LIST_COLUMN_COUNT = 3  # token, position, history index


@dataclass(frozen=True)
class Tokens:
    """A batch of tokenized histories."""

    flat: np.ndarray  # the tokens of all histories, concatenated
    lengths: np.ndarray  # each history's token count

    @classmethod
    def from_codes(
        cls, vocabulary: Vocabulary, codes: np.ndarray, item_counts: np.ndarray, user_tokens: np.ndarray
    ) -> "Tokens":
        """Tokenize histories, and insert the tokens of the vocabulary's template.

        Args:
            vocabulary: The model's vocabulary.
            codes: The codes of the items of all histories, concatenated, (items, levels).
            item_counts: Each history's number of items.
            user_tokens: Each history's user token, counted from 0.
        """
        template = vocabulary.template
        level_count = vocabulary.level_count
        lengths = vocabulary.count_tokens(item_counts)
        ends = lengths.cumsum()
        starts = ends - lengths
        flat = np.empty(ends[-1], np.int64)

        item_stride = level_count + len(template.between)
        indices_in_history = concat_ranges(np.zeros_like(item_counts), item_counts)
        item_starts = indices_in_history * item_stride + (starts + len(template.before)).repeat(item_counts)
        flat[item_starts[:, None] + np.arange(level_count)] = codes + vocabulary.offsets

        has_items = item_counts > 0
        template_parts = [
            (starts[has_items], template.before),
            (ends[has_items] - len(template.after), template.after),
            (starts[~has_items], template.empty),
        ]
        if template.between:
            last_items = item_counts.cumsum()[has_items] - 1
            template_parts.append((np.delete(item_starts, last_items) + level_count, template.between))
        for part_starts, part_tokens in template_parts:
            if part_tokens and part_starts.size:
                flat[part_starts[:, None] + np.arange(len(part_tokens))] = part_tokens

        if vocabulary.user_tokens:
            flat[flat == USER_PLACEHOLDER] = user_tokens + vocabulary.first_user
        if vocabulary.end_code_token is not None:
            is_omitted = flat == vocabulary.end_code_token
            return cls(flat[~is_omitted], lengths - np.add.reduceat(is_omitted, starts, dtype=lengths.dtype))
        return cls(flat, lengths)

    def split_histories(self) -> list[np.ndarray]:
        """Return each history's tokens."""
        return np.split(self.flat, self.lengths.cumsum()[:-1])

    def drop_prefix(self, token_count: int) -> "Tokens":
        """Return the histories without their first `token_count` tokens."""
        lengths = self.lengths - token_count
        starts = self.lengths.cumsum() - lengths
        return Tokens(self.flat[concat_ranges(starts, lengths)], lengths)

    def to_padded(self, min_width: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the right-padded tokens (batch, tokens), and a mask of the same shape that is False for padding."""
        width = max(self.lengths.max(), min_width)
        valid_mask = np.arange(width) < self.lengths[:, None]
        tokens = np.zeros(valid_mask.shape, np.int64)
        tokens[valid_mask] = self.flat
        return tokens, valid_mask

    def to_separate_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the arrays of `to_packed_rows`, with one row for each history.

        A GPU computes the padding in less time than the host needs to pack the rows.
        """
        tokens, valid_mask = self.to_padded(MIN_SEQUENCE_LENGTH)
        row_indices = np.arange(len(self.lengths))
        history_indices = np.where(valid_mask, row_indices[:, None], -1)
        return tokens, history_indices, row_indices

    def to_packed_rows(self, max_width: int, alignment: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pack several histories into each row of at most `max_width` tokens.

        T5's positions are relative, so a history may start at any column that is a multiple of `alignment`.

        Returns:
            The tokens, (rows, width); each token's history index or -1 for padding, (rows, width); and each history's
            row index, (batch,).
        """
        lengths = self.lengths
        if len(lengths) == 1 or lengths.max() < MIN_SEQUENCE_LENGTH:
            return self.to_separate_rows()

        # Packing counts in slots of `alignment` tokens. A history that needs more than `max_slots` gets a row to
        # itself, so it still fits in `max_width`.
        max_slots = max(max_width // alignment, 1)
        slot_counts = np.minimum(-(-lengths // alignment), max_slots)
        packing = pack_sequences(slot_counts.tolist(), max_slots)
        row_indices, columns = np.divmod(packing.starts * alignment, packing.width * alignment)

        width = int((columns + lengths).max())
        flat_indices = concat_ranges(row_indices * width + columns, lengths)
        tokens = np.zeros(packing.row_count * width, np.int64)
        tokens[flat_indices] = self.flat
        history_indices = np.full(packing.row_count * width, -1)
        history_indices[flat_indices] = np.arange(len(lengths)).repeat(lengths)
        shape = (packing.row_count, width)
        return tokens.reshape(shape), history_indices.reshape(shape), row_indices

    def to_item_grid(self, level_count: int) -> tuple[np.ndarray]:
        """Return the input of `ExportItemEncoder`, (batch, 1 + items, levels), for histories of only code tokens.

        Column 0 is for the query token, and column `n` has the nth newest item. Other cells hold the padding token.
        """
        item_counts = self.lengths // level_count
        code_tokens = self.flat
        if np.count_nonzero(code_tokens) < len(code_tokens):  # an empty history has one padding token
            is_code = code_tokens != PAD_TOKEN
            item_counts = item_counts * is_code[self.lengths.cumsum() - 1]
            code_tokens = code_tokens[is_code]
        grid = np.zeros((len(item_counts), max(1 + item_counts.max(), MIN_SEQUENCE_LENGTH), level_count), np.int64)
        is_item = np.arange(grid.shape[1] - 1, 0, -1) <= item_counts[:, None]
        grid[:, :0:-1][is_item] = code_tokens.reshape(-1, level_count)
        return (grid,)

    def group_by_role(self, token_roles: np.ndarray, role_count: int) -> list[np.ndarray]:
        """Return the inputs of `RoleGroupedEncoder`. `token_roles` is the result of `Vocabulary.get_token_roles`.

        Returns:
            Each token's role or -1 for padding, (batch, tokens); each token's row in its role's list, (batch, tokens);
            and then one list for each role, with rows of (token, position, history index). A list is padded with
            zeros to MIN_SEQUENCE_LENGTH rows.
        """
        tokens, valid_mask = self.to_padded(MIN_SEQUENCE_LENGTH)
        roles = np.where(valid_mask, token_roles[tokens], -1)
        ranks = np.zeros_like(tokens)
        token_lists = []
        for role in range(role_count):
            history_indices, positions = (roles == role).nonzero()
            token_count = len(history_indices)
            ranks[history_indices, positions] = np.arange(token_count)
            token_list = np.zeros((max(token_count, MIN_SEQUENCE_LENGTH), ROLE_LIST_COLUMN_COUNT), np.int64)
            token_list[:token_count, 0] = tokens[history_indices, positions]
            token_list[:token_count, 1] = positions
            token_list[:token_count, 2] = history_indices
            token_lists.append(token_list)
        return [roles, ranks, *token_lists]
