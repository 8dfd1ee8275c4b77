"""The entry point of the parity check. It compares a bundle with its checkpoint, and builds the `ParityGate`."""

import math
from collections.abc import Sequence

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.graph import Runners
from genrec_deploy.core.logging import track_progress
from genrec_deploy.core.parity_plan import ParityCase, ParityPlan
from genrec_deploy.core.schema import Json
from genrec_deploy.runtime.loader import compare_golden_outputs, get_smoke_test_tolerance
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.parity.fp32 import compare_in_fp32
from genrec_deploy.verify.parity.outcome import ParityOutcome
from genrec_deploy.verify.parity.replay import save_failed_case
from genrec_deploy.verify.schema import ParityGate

DATA_BATCH_SIZE = 32
MAX_DATA_BATCHES = 32
MAX_FAILURES_SHOWN = 5
MIN_HISTOGRAM_ERROR = 1.5e-9  # smaller errors, including zero, are counted in the bin of this value


def build_data_cases(requests: Sequence[Json]) -> list[ParityCase]:
    """Return up to `MAX_DATA_BATCHES` batches of consecutive requests, evenly spaced over `requests`."""
    stride = max(DATA_BATCH_SIZE, math.ceil(len(requests) / MAX_DATA_BATCHES))
    return [
        ParityCase("the data", list(requests[start : start + DATA_BATCH_SIZE]), first_row=start + 1)
        for start in range(0, len(requests), stride)
    ]


def check_parity(
    bundle: Bundle, runners: Runners, model: Predictor, eager: Predictor, plan: ParityPlan, data_cases: list[ParityCase]
) -> ParityGate:
    """Check that `bundle` computes the same function as its checkpoint, on the cases of `plan` and on `data_cases`.

    `model` is built on `runners`, and `eager` is the checkpoint in fp32. A failing batch is saved for `--replay`.
    """
    family = get_family(bundle.manifest.family)
    cases = plan.cases + data_cases
    table_failures = family.verification.diff_tables(model, eager)
    if bundle.manifest.precision == "fp32":
        outcome = compare_in_fp32(family, model, eager, cases)
    else:
        outcome = _compare_in_reduced_precision(bundle, runners, eager, cases)
    smoke_test_failures = _run_smoke_test(bundle, model)

    score_comparison = outcome.score_comparison
    return ParityGate(
        failures=table_failures + _truncate_failures(outcome.failures) + smoke_test_failures,
        tolerance=outcome.tolerance,
        generated_requests=sum(len(case.requests) for case in plan.cases),
        real_requests=sum(len(case.requests) for case in data_cases),
        scores=len(score_comparison.errors),
        worst_error=score_comparison.compute_error(),
        p99_error=score_comparison.compute_error(99),
        overlap=score_comparison.overlap if outcome.tolerance.overlap else None,
        mean_shifts=score_comparison.mean_shifts,
        rerouted=score_comparison.rerouted_count,
        kept_batch=str(save_failed_case(outcome.failed_case)) if outcome.failed_case else None,
        errors_by_power=_count_by_power_of_ten([error for _, error in score_comparison.errors]),
        first_parts_at="the tables" if table_failures else outcome.first_failed_stage,
        stages=outcome.stages,
        coverage=plan.coverage,
        probes=outcome.probes,
    )


def _compare_in_reduced_precision(
    bundle: Bundle, runners: Runners, eager: Predictor, cases: list[ParityCase]
) -> ParityOutcome:
    """Check everything outside the compiled graphs in fp32, and then each probe of the graphs."""
    from genrec_deploy.verify.parity.rounding import RoundingCheck  # imports torch

    manifest = bundle.manifest
    family = get_family(manifest.family)
    if not all(signature.probe_names for signature in manifest.graphs.values()):
        failure = (
            f"this {manifest.precision} bundle has no probe outputs, without which a fault cannot be distinguished "
            "from rounding. Export it again with this release"
        )
        return ParityOutcome(family.serving.tolerances["fp32"], [failure])

    # The bundle's tables and request handling, around the export modules in fp32, must match the eager model.
    rounding_check = RoundingCheck(bundle, runners, eager)
    fp32_outcome = compare_in_fp32(family, rounding_check.exact_model, eager, cases)
    if fp32_outcome.failures:
        return fp32_outcome

    for case in track_progress(cases, "rounding"):
        rounding_check.add_case(case)
    return rounding_check.compute_outcome()


def _run_smoke_test(bundle: Bundle, model: Predictor) -> list[str]:
    """Return the first failure, if any, on the bundle's stored requests. `load` would reject the bundle for it."""
    failures = compare_golden_outputs(bundle, model).list_failures(get_smoke_test_tolerance(bundle.manifest))
    return [f"the smoke test on the bundle's stored requests: {failure}" for failure in failures[:1]]


def _truncate_failures(failures: list[str]) -> list[str]:
    if len(failures) <= MAX_FAILURES_SHOWN:
        return failures
    return [*failures[:MAX_FAILURES_SHOWN], f"{len(failures) - MAX_FAILURES_SHOWN} more checks fail"]


def _count_by_power_of_ten(errors: list[float]) -> dict[int, int]:
    """Return the number of finite errors for each value of floor(log10(error))."""
    powers = np.floor(np.log10(np.clip(errors, MIN_HISTOGRAM_ERROR, None)))
    unique_powers, counts = np.unique(powers, return_counts=True)
    return {int(power): int(count) for power, count in zip(unique_powers, counts, strict=True) if np.isfinite(power)}
