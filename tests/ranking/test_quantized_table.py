"""The rounding of item tables to fp16 and int8."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from genrec_deploy.core.errors import InputError
from genrec_deploy.ranking.catalog.quantized_table import QuantizedTable

ALL_ROWS = np.arange(3)


@pytest.mark.parametrize(("precision", "relative_error"), [("fp16", 2**-11), ("int8", 0.501 / 127)])
@given(matrix=arrays(np.float32, (3, 5), elements=st.floats(-6e4, 6e4, width=32)))
def test_error_is_bounded_by_row_and_rounding_again_changes_nothing(precision, relative_error, matrix):
    restored = QuantizedTable.from_matrix(matrix, precision).take_rows(ALL_ROWS)
    assert (np.abs(restored - matrix) <= relative_error * np.abs(matrix).max(1, keepdims=True) + 1e-7).all()
    np.testing.assert_array_equal(QuantizedTable.from_matrix(restored, precision).take_rows(ALL_ROWS), restored)


@pytest.mark.parametrize(("precision", "value"), [("fp16", 1e5), ("int8", np.inf), ("int8", np.nan)])
def test_unrepresentable_value_is_rejected(precision, value):
    with pytest.raises(InputError, match="cannot represent"):
        QuantizedTable.from_matrix(np.array([[0, value]], np.float32), precision)
