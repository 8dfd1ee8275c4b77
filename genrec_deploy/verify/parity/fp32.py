"""Compares an fp32 model's final scores with eager's, and locates the stage at which a failing request diverges."""

from operator import itemgetter

import numpy as np

from genrec_deploy.core.errors import get_first_line
from genrec_deploy.core.family import Family, Predictor
from genrec_deploy.core.logging import track_progress
from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.verify.parity.outcome import ParityOutcome
from genrec_deploy.verify.schema import StageComparison

# A stage diverges if its error exceeds this fraction of a score's tolerance, because later stages amplify a fault.
STAGE_TOLERANCE_FRACTION = 0.25

CaseResults = list[tuple[ParityCase, ParityResult]]


def compare_in_fp32(family: Family, model: Predictor, eager: Predictor, cases: list[ParityCase]) -> ParityOutcome:
    """Run `cases` on `model` and on `eager`, and compare their responses within the family's fp32 tolerance."""
    verification = family.verification
    tolerance = family.serving.tolerances["fp32"]
    case_results: CaseResults = []
    for case in track_progress(cases, "parity"):
        try:
            case_results.append((case, verification.compare_case(model, eager, case, tolerance)))
        except Exception as error:  # if the models have different sizes or features, almost any operation can fail
            if verification.get_config(model) == verification.get_config(eager):
                raise
            failure = (
                f"{case.name}: the checkpoint has another configuration, and cannot run this case "
                f"({get_first_line(error)})"
            )
            return ParityOutcome(tolerance, [failure], failed_case=case)

    score_comparison = ParityResult.merge_results(result for _, result in case_results)
    failures = _list_row_failures(case_results, tolerance) + score_comparison.get_aggregate_failures(tolerance)
    if not failures:
        return ParityOutcome(tolerance, [], score_comparison)

    failed_case, failed_row = _select_failed_request(case_results, tolerance)
    intermediate_outputs = verification.get_intermediate_outputs(model, eager, failed_case, failed_row)
    stages = [
        _compare_stage(name, actual, expected, tolerance) for name, (actual, expected) in intermediate_outputs.items()
    ]
    first_failed_stage = next((stage.name for stage in stages if stage.parts), None)
    return ParityOutcome(tolerance, failures, score_comparison, failed_case, first_failed_stage, stages)


def _list_row_failures(case_results: CaseResults, tolerance: Tolerance) -> list[str]:
    """Return a message for the first failing row of each case."""
    failures = []
    for case, result in case_results:
        row_failures = result.get_row_failures(tolerance)
        if row_failures:
            row = min(row_failures)
            failures.append(f"{case.name}, row {case.first_row + row}: {row_failures[row]}")
    return failures


def _select_failed_request(case_results: CaseResults, tolerance: Tolerance) -> tuple[ParityCase, int]:
    """Return the case and the row whose intermediate values are most likely to locate the fault."""
    for case, result in case_results:
        row_failures = result.get_row_failures(tolerance)
        if row_failures:
            return case, min(row_failures)

    # Only an aggregate statistic failed. Select the case that misses the most items, or else has the largest error.
    case, result = max(case_results, key=lambda pair: (len(pair[1].missed_rows), pair[1].compute_error()))
    if result.missed_rows:
        return case, min(result.missed_rows)
    row, _ = max(result.errors, key=itemgetter(1), default=(0, 0.0))
    return case, row


def _compare_stage(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> StageComparison:
    """Compare one intermediate value. Integers must be equal, and the error of floats above 1 is relative."""
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return StageComparison(name=name, error=None, parts=True)
    if expected.dtype.kind != "f":
        mismatch_mask = actual != expected
        return StageComparison(name=name, error=float(mismatch_mask.mean()), parts=bool(mismatch_mask.any()))
    errors = np.abs(actual - expected) / np.abs(expected).clip(min=1)
    max_error = float(errors.max(initial=0))
    return StageComparison(name=name, error=max_error, parts=max_error > STAGE_TOLERANCE_FRACTION * tolerance.worst)
