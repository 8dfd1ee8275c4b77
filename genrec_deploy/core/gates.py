"""Comparisons of measured values with their thresholds. Reports show both numbers, whether or not a check passes."""

import operator
from collections.abc import Iterable
from typing import Literal

from genrec_deploy.core.schema import StrictModel

Comparator = Literal["<=", ">=", ">"]
OPERATORS = {"<=": operator.le, ">=": operator.ge, ">": operator.gt}


class GateCheck(StrictModel):
    """The outcome of the comparison `value comparator threshold`."""

    name: str
    value: float
    comparator: Comparator
    threshold: float
    passed: bool
    failure: str | None  # the message, if it did not pass


def check_threshold(name: str, value: float, comparator: Comparator, threshold: float, failure: str) -> GateCheck:
    """Compare `value` with `threshold`. `failure` is kept only if the comparison is false."""
    passed = bool(OPERATORS[comparator](value, threshold))
    return GateCheck(
        name=name,
        value=value,
        comparator=comparator,
        threshold=threshold,
        passed=passed,
        failure=None if passed else failure,
    )


def list_failures(checks: Iterable[GateCheck]) -> list[str]:
    """Return the distinct messages of the checks that failed, in order."""
    return list(dict.fromkeys(check.failure for check in checks if check.failure))
