"""Compares an imported ranker's scores with those of the code that trained it."""

from typing import Any

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.inference.predictor import Ranker


def compare_with_expected(eager: Ranker, request: Json, items: object, scores: Any) -> ParityResult:
    """Run `request`, and return the absolute error of each probability in `scores`.

    `scores` is an unvalidated `{label: [probability, ...]}`. `items` is not compared, because a ranker returns the
    request's candidates in their order.

    Raises:
        InputError: If `request` or `scores` is malformed.
    """
    actual_scores = eager.predict([request])[0]["scores"]
    try:
        errors = [
            abs(actual - expected)
            for label, expected_scores in scores.items()
            for actual, expected in zip(actual_scores[label], expected_scores, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        errors = []
    if not errors:
        labels = ", ".join(actual_scores)
        raise InputError(f'"scores" must map at least one label ({labels}) to a probability for each candidate.')
    return ParityResult(errors=[(0, error) for error in errors])
