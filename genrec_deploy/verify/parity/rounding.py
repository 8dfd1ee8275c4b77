"""Checks that a reduced-precision bundle differs from its checkpoint by rounding alone.

Two references follow the bundle's probe outputs: an exact one in fp32, and one that rounds as the bundle does. The
distance between them is the rounding error of that sublayer on that input. Every limit is a multiple of it.
docs/verify.md describes the method.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import GateError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.graph import Runners
from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.runtime.loader import build_model, compare_golden_outputs
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target
from genrec_deploy.verify.parity.outcome import ParityOutcome
from genrec_deploy.verify.parity.reference import (
    ForcingSession,
    ProbeRecord,
    ProbeRecorder,
    ProbeValues,
    ReferenceRunner,
    SelectionRecord,
    StateRecord,
)
from genrec_deploy.verify.schema import ProbeCheck


@dataclass(frozen=True)
class ErrorFactors:
    """The limits, as multiples of the reference's rounding error."""

    rms: float  # of a sublayer's tokens, or of one expert's
    token: float  # of one token, against the reference's worst token
    output: float  # of a score or a selection, against the reference's worst


ERROR_FACTORS: dict[Precision, ErrorFactors] = {
    # A bundle that is as accurate as the reference is within twice its error of it, by the triangle inequality.
    # A maximum varies more between two runs than an RMS does, so its factor is doubled.
    "bf16": ErrorFactors(rms=2, token=4, output=4),
    # A GPU may also accumulate in fp16. These formats have three more bits than bf16, so four times its factors is
    # still the tighter limit.
    "fp16": ErrorFactors(rms=8, token=16, output=16),
    "tf32": ErrorFactors(rms=8, token=16, output=16),
    # Integer sums are exact in any order. Only an activation on a rounding boundary can differ from the reference's.
    "int8": ErrorFactors(rms=0.25, token=1, output=4),
}
SMOKE_TEST_FACTOR = 4  # the smoke test allows this multiple of the rounded reference's error
FP32_RELATIVE_ERROR = 1e-5  # allowed at any state probe, for the order of fp32 sums
SMALL_SAMPLE_MARGIN = 3  # the limit on the RMS of n tokens grows by this over sqrt(n)
MIN_STATE_NORM = 1e-20  # avoids a division by zero in a relative error


@dataclass(frozen=True)
class _ErrorSample:
    """One call's errors at one probe: the bundle's, and the rounded reference's against fp32."""

    case: ParityCase
    errors: np.ndarray  # one for each token, selection row or score
    rounding_errors: np.ndarray
    experts: np.ndarray | None = None  # (tokens, k), if a router ran in this sublayer


@dataclass(frozen=True)
class _Statistic:
    """One statistic of a probe's errors over all calls, with its limit."""

    name: str
    error: float
    limit: float
    case: ParityCase  # with the largest error


def build_reference_model(
    bundle: Bundle, eager: Predictor, device: Device, precision: Precision, session: ForcingSession
) -> Predictor:
    """Return a predictor with the tables and request handling of `bundle`, and the export modules of `eager`."""
    manifest = bundle.manifest
    data_dependent = get_target(manifest.target).supports_data_dependent_shapes(manifest.device)
    graphs = get_family(manifest.family).export.build_graphs(eager, precision, data_dependent)
    runners = {
        name: ReferenceRunner(graph.module, graph.signature, device, precision, session)
        for name, graph in graphs.items()
    }
    return build_model(bundle, runners)


def measure_smoke_test_tolerance(bundle: Bundle, eager: Predictor) -> Tolerance | None:
    """Return the smoke test's limits for a reduced-precision bundle, or None for an fp32 bundle.

    Each is the family's limit, or `SMOKE_TEST_FACTOR` times the rounding error on the stored requests if that is more.
    """
    precision = bundle.manifest.precision
    if precision == "fp32":
        return None
    rounded_model = build_reference_model(bundle, eager, "cpu", precision, ForcingSession())
    rounding_comparison = compare_golden_outputs(bundle, rounded_model)
    tolerance = get_family(bundle.manifest.family).serving.tolerances[precision]
    worst = max(tolerance.worst, SMOKE_TEST_FACTOR * rounding_comparison.compute_error())
    p99 = max(tolerance.p99, SMOKE_TEST_FACTOR * rounding_comparison.compute_error(99))
    return tolerance.model_copy(update={"worst": worst, "p99": p99})


class RoundingCheck:
    """Collects the errors of each case with `add_case`, and compares them with their limits in `compute_outcome`.

    Attributes:
        recorded_model: The bundle, which appends its probe outputs to `recorded_calls`.
        exact_model: The reference in fp32.
        rounded_model: The reference that rounds as the bundle does.
    """

    def __init__(self, bundle: Bundle, runners: Runners, eager: Predictor) -> None:
        """Build the three models. Each loads the bundle's tables, and each reference builds its export modules."""
        manifest = bundle.manifest
        self.family = get_family(manifest.family)
        self.factors = ERROR_FACTORS[manifest.precision]
        self.score_tolerance = self.family.serving.tolerances["fp32"].worst
        self.session = ForcingSession()
        self.recorded_calls: list[ProbeValues] = []
        recorders = {
            name: ProbeRecorder(manifest.graphs[name], runner, self.recorded_calls) for name, runner in runners.items()
        }
        self.recorded_model = build_model(bundle, recorders)
        self.exact_model = build_reference_model(bundle, eager, manifest.device, "fp32", self.session)
        self.rounded_model = build_reference_model(bundle, eager, manifest.device, manifest.precision, self.session)
        self.state_samples: dict[str, list[_ErrorSample]] = defaultdict(list)
        self.selection_samples: dict[str, list[_ErrorSample]] = defaultdict(list)
        self.score_samples: list[_ErrorSample] = []
        self.probe_names: dict[str, None] = {}  # an ordered set, in the order of the model's sublayers
        self.failures: list[tuple[ParityCase, str]] = []
        self.score_comparison = ParityResult()  # of the bundle with the exact reference

    def add_case(self, case: ParityCase) -> None:
        """Run `case` on the bundle and on both references, and record the errors. An invalid probe is a failure."""
        for subcase in _split_case(case):
            try:
                self._measure_errors(subcase)
            except GateError as error:
                self.failures.append((subcase, str(error).rstrip(".")))
            finally:
                self.recorded_calls.clear()
                self.session.pending_calls.clear()

    def _run_reference(self, model: Predictor, case: ParityCase) -> tuple[list[Json], list[ProbeRecord]]:
        """Run `case` on a reference that follows `recorded_calls`. Return its responses and its probe records."""
        self.session.pending_calls.extend(self.recorded_calls)
        self.session.records = []
        responses = self.family.verification.predict_case(model, case)
        return responses, self.session.records

    def _measure_errors(self, case: ParityCase) -> None:
        responses = self.family.verification.predict_case(self.recorded_model, case)
        exact_responses, exact_records = self._run_reference(self.exact_model, case)
        rounded_responses, rounded_records = self._run_reference(self.rounded_model, case)
        for exact, rounded in zip(exact_records, rounded_records, strict=True):
            self.probe_names[exact.name] = None
            if isinstance(exact, StateRecord) and isinstance(rounded, StateRecord):
                self.state_samples[exact.name].append(_compare_states(case, exact, rounded))
            elif isinstance(exact, SelectionRecord) and isinstance(rounded, SelectionRecord):
                self.selection_samples[exact.name].append(_compare_selections(case, exact, rounded))

        comparison = self.family.verification.compare_responses(responses, exact_responses)
        rounding_comparison = self.family.verification.compare_responses(rounded_responses, exact_responses)
        sample = _ErrorSample(case, _list_score_errors(comparison), _list_score_errors(rounding_comparison))
        self.score_samples.append(sample)
        if comparison.faults:
            _, first_fault = comparison.faults[0]
            self.failures.append((case, first_fault))
        self.score_comparison.errors += comparison.errors
        self.score_comparison.label_sums += comparison.label_sums

    def compute_outcome(self) -> ParityOutcome:
        """Compare the errors of all added cases with their limits, probe by probe and then for the final scores."""
        probe_checks = []
        failures = list(self.failures)
        for probe_name, statistics in self._compute_statistics().items():
            if not statistics:
                continue
            # A probe is reported by the statistic that is nearest to its limit, or furthest above it.
            worst = max(statistics, key=lambda statistic: statistic.error / statistic.limit)
            name = probe_name.replace("_", " ")
            probe_check = ProbeCheck(name=name, statistic=worst.name, error=worst.error, limit=worst.limit)
            probe_checks.append(probe_check)
            if not probe_check.passed:
                message = f"{name}: the {worst.name} is {worst.error:.2g}, and rounding explains {worst.limit:.2g}"
                failures.append((worst.case, message))

        # This is the limit on a score's error in a batch, where only the selections are forced.
        score_limit = self._compute_output_limit(self.score_samples)
        return ParityOutcome(
            tolerance=Tolerance(worst=score_limit, p99=score_limit),
            failures=[f"{case.name}, from row {case.first_row}: {message}" for case, message in failures],
            score_comparison=self.score_comparison,
            failed_case=failures[0][0] if failures else None,
            first_failed_stage=next((check.name for check in probe_checks if not check.passed), None),
            probes=probe_checks,
        )

    def _compute_statistics(self) -> dict[str, list[_Statistic]]:
        """Return the statistics of each probe by name, followed by those of the final "scores"."""
        statistics = {}
        for name in self.probe_names:
            if name in self.state_samples:
                statistics[name] = self._compute_state_statistics(self.state_samples[name])
            else:
                statistics[name] = self._compute_output_statistics(self.selection_samples[name], "selection error")
        statistics["scores"] = self._compute_output_statistics(self.score_samples, "error")
        return statistics

    def _compute_state_statistics(self, samples: list[_ErrorSample]) -> list[_Statistic]:
        """Return a state probe's worst token error, and its RMS error over all tokens and over each expert's."""
        errors = np.concatenate([sample.errors for sample in samples])
        rounding_errors = np.concatenate([sample.rounding_errors for sample in samples])
        if not errors.size:
            return []
        case = _find_worst_case(samples)
        token_limit = FP32_RELATIVE_ERROR + self.factors.token * rounding_errors.max()
        statistics = [_Statistic("worst token error", errors.max(), token_limit, case)]

        token_masks = {"RMS error": np.ones(len(errors), bool)}
        if samples[0].experts is not None:
            experts = np.concatenate([sample.experts for sample in samples])
            token_masks |= {f"RMS error of expert {index}": (experts == index).any(1) for index in np.unique(experts)}
        for name, mask in token_masks.items():
            factor = self.factors.rms * (1 + SMALL_SAMPLE_MARGIN / np.sqrt(mask.sum()))
            limit = FP32_RELATIVE_ERROR + factor * _compute_rms(rounding_errors[mask])
            statistics.append(_Statistic(name, _compute_rms(errors[mask]), limit, case))
        return statistics

    def _compute_output_statistics(self, samples: list[_ErrorSample], error_name: str) -> list[_Statistic]:
        """Return the worst error of a selection or a score, separately for single requests and for batches.

        A single request is forced at every probe, so its limit is far tighter than that of a batch's other rows.
        """
        statistics = []
        for title, is_batch in (("a single request", False), ("a batch", True)):
            group = [sample for sample in samples if sample.errors.size and (len(sample.case.requests) > 1) == is_batch]
            if group:
                error = max(sample.errors.max() for sample in group)
                limit = self._compute_output_limit(group)
                statistics.append(_Statistic(f"worst {error_name} in {title}", error, limit, _find_worst_case(group)))
        return statistics

    def _compute_output_limit(self, samples: list[_ErrorSample]) -> float:
        max_rounding_error = max((sample.rounding_errors.max(initial=0) for sample in samples), default=0)
        return self.score_tolerance + self.factors.output * float(max_rounding_error)


def _split_case(case: ParityCase) -> list[ParityCase]:
    """Return one case per request if each request must be probed, because probes see only a batch's first."""
    if not case.probe_each_request:
        return [case]
    return [
        replace(case, requests=[request], first_row=row) for row, request in enumerate(case.requests, case.first_row)
    ]


def _compare_states(case: ParityCase, exact: StateRecord, rounded: StateRecord) -> _ErrorSample:
    """Return each token's errors, relative to the norm of its state."""
    norms = exact.reference.norm(dim=1).clamp(min=MIN_STATE_NORM)
    errors = (rounded.bundle - rounded.reference).norm(dim=1) / norms
    rounding_errors = (rounded.reference - exact.reference).norm(dim=1) / norms
    experts = None if exact.experts is None else exact.experts.cpu().numpy()
    return _ErrorSample(case, *_convert_errors(exact.name, errors, rounding_errors), experts)


def _compare_selections(case: ParityCase, exact: SelectionRecord, rounded: SelectionRecord) -> _ErrorSample:
    """Return how far each row's best rejected option outscores its worst selected one.

    Errors are relative where a score's magnitude exceeds 1.
    """
    worst_selected = exact.scores.gather(1, exact.indices).amin(1)
    best_rejected = exact.scores.scatter(1, exact.indices, -torch.inf).amax(1)
    errors = (best_rejected - worst_selected).clamp(min=0) / best_rejected.abs().clamp(min=1)
    rounding_errors = ((rounded.scores - exact.scores).abs() / exact.scores.abs().clamp(min=1)).amax(1)
    return _ErrorSample(case, *_convert_errors(exact.name, errors, rounding_errors))


def _convert_errors(name: str, errors: Tensor, rounding_errors: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return both tensors as float64 arrays. Raise `GateError` if a value of the probe `name` is not finite."""
    if not (errors.isfinite().all() and rounding_errors.isfinite().all()):
        raise GateError(f"{name.replace('_', ' ')} has a value that is NaN or infinite")
    return errors.double().cpu().numpy(), rounding_errors.double().cpu().numpy()


def _list_score_errors(comparison: ParityResult) -> np.ndarray:
    return np.array([error for _, error in comparison.errors])


def _find_worst_case(samples: list[_ErrorSample]) -> ParityCase:
    return max(samples, key=lambda sample: sample.errors.max(initial=0)).case


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
