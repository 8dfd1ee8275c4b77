"""Tokenization of histories, and their packing into rows."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from genrec_deploy.retrieval.data.tokens import Tokens
from genrec_deploy.retrieval.data.vocabulary import Vocabulary

MAX_WIDTH = 82  # 20 items of 4 codes, a user token and an end token


def test_default_vocabulary_uses_the_genrec_layout():
    vocabulary = Vocabulary.from_codebooks((256,) * 4, history=20)
    tokens = Tokens.from_codes(
        vocabulary, codes=np.array([[0, 0, 0, 255]]), item_counts=np.array([0, 1]), user_tokens=np.array([0, 0])
    )
    token_ids, valid_mask = tokens.to_padded()
    assert token_ids.tolist() == [[1025, 1026, 0, 0, 0, 0], [1025, 1, 257, 513, 1024, 1026]]
    assert valid_mask.sum(1).tolist() == [2, 6]


@given(lengths=st.lists(st.integers(2, MAX_WIDTH), min_size=1, max_size=70), alignment=st.sampled_from([1, 4]))
@example(lengths=[82, 80, 4], alignment=4)
def test_packing_keeps_each_history_contiguous_in_one_row(lengths, alignment):
    flat_tokens = np.arange(1, sum(lengths) + 1)
    tokens = Tokens(flat_tokens, np.array(lengths))
    packed_tokens, history_indices, row_indices = tokens.to_packed_rows(MAX_WIDTH, alignment)

    row_count, width = packed_tokens.shape
    assert row_count <= len(lengths)
    assert 2 <= width <= MAX_WIDTH
    assert (packed_tokens[history_indices < 0] == 0).all()
    for index, history in enumerate(np.split(flat_tokens, np.cumsum(lengths)[:-1])):
        rows, columns = np.nonzero(history_indices == index)
        assert set(rows) == {row_indices[index]}
        assert (np.diff(columns) == 1).all()
        assert columns[0] % alignment == 0
        assert packed_tokens[rows, columns].tolist() == history.tolist()


def test_packing_adds_under_10_percent_of_padding():
    rng = np.random.default_rng(0)
    token_count = 0
    packed_size = 0
    for _ in range(50):
        item_counts = np.minimum(rng.geometric(1 / 7, 32), 20)
        lengths = 4 * item_counts + 2
        packed_tokens, _, _ = Tokens(np.ones(lengths.sum(), int), lengths).to_packed_rows(MAX_WIDTH)
        token_count += lengths.sum()
        packed_size += packed_tokens.size
    assert packed_size < 1.1 * token_count
