"""The comparison of a retrieval response with eager's, which allows near-ties to resolve differently."""

import pytest

from genrec_deploy.retrieval.evaluation.comparison import TOLERANCES, compare_by_score

EAGER_SCORES = {"a": -1.0, "b": -2.0, "c": -2.00001, "d": -2.00002, "worst": -3.0}
EAGER_RESPONSE = {"items": ["a", "b", "c"], "scores": [-1.0, -2.0, -2.00001], "unknown": []}


def list_failures(**overrides):
    """Return the fp32 parity failures of a response that differs from eager's in `overrides`."""
    tolerance = TOLERANCES["fp32"]
    result = compare_by_score([EAGER_RESPONSE | overrides], [EAGER_RESPONSE], [EAGER_SCORES], tolerance)
    return result.list_failures(tolerance)


@pytest.mark.parametrize("items", ["abc", "acb", "abd"])
def test_near_tie_passes(items):
    assert list_failures(items=list(items)) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"items": ["a", "b", "worst"], "scores": [-1.0, -2.0, -3.0]}, "66.67% of eager's results"),
        ({"items": ["b", "a", "c"]}, "a score is 1 from eager's"),
        ({"items": ["a", "b", "b"]}, "returned twice"),
        ({"items": ["b", "a", "c"], "scores": [-2.0, -1.0, -2.00001]}, "not in descending order"),
        ({"items": ["a", "b"], "scores": [-1.0, -2.0]}, "2 items are returned"),
        ({"scores": [-0.9998, -2.0, -2.00001]}, "a score is 0.0002"),
        ({"scores": [float("nan"), -2.0, -2.00001]}, "not finite"),
        ({"unknown": ["x"]}, "unknown items"),
    ],
)
def test_mismatch_fails_with_its_cause(overrides, message):
    assert message in list_failures(**overrides)[0]
