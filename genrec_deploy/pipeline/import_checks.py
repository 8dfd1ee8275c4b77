"""Checks an imported model before its checkpoint is committed: against expected responses, and on held-out data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.core.arguments import omit_unset
from genrec_deploy.core.errors import GateError, InputError, RequestError
from genrec_deploy.core.family import Family, Predictor
from genrec_deploy.core.gates import list_failures
from genrec_deploy.core.logging import track_progress
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.core.schema import Json
from genrec_deploy.data.io.documents import read_text
from genrec_deploy.data.requests.parsing import parse_request
from genrec_deploy.data.source import DataSource
from genrec_deploy.runtime.describe import ArtifactSummary
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.runtime.registry import get_family

MIN_OVERLAP = 0.8  # of the expected items; a different search or beam width finds a few other items
RESPONSE_WARNING_KEYS = ("unknown", "unknown_values", "defaulted")  # ignored, so that `predict` output is valid input


@dataclass(frozen=True)
class ExpectedComparison:
    """How an imported model's responses compare with those in `--expected`."""

    requests: int  # the number of requests
    worst_error: float | None  # None if the file has no scores
    overlap: float | None  # the fraction of the expected items that were returned; None for a ranker


@dataclass(frozen=True)
class ImportResult:
    """The result of `import`. A check that was not requested is None."""

    artifact: ArtifactSummary
    expected: ExpectedComparison | None
    quality: Json | None  # the metrics of `evaluate`

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        expected = asdict(self.expected) if self.expected else None
        return self.artifact.to_json() | omit_unset(expected=expected, quality=self.quality)


@dataclass
class ImportChecks:
    """The `validate` callback of an import's ArtifactWriter. It raises GateError, or records its measurements."""

    expected: Path | None = None  # JSON Lines of requests, each with its expected "items" and "scores"
    tolerance: float = 1e-3  # of an expected score
    source: DataSource | None = None  # data on which the model must beat the trivial baseline
    sample: int = 2000  # the maximum number of requests from `source`
    encoding: str | None = None  # of `expected`
    comparison: ExpectedComparison | None = field(default=None, init=False)
    metrics: Json | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        """Raise OSError if a file is missing, so that it fails before the slow import."""
        if self.expected:
            self.expected.stat()
        if self.source:
            self.source.path.stat()

    def __call__(self, checkpoint_directory: Path) -> None:
        if not (self.expected or self.source):
            return
        checkpoint = open_checkpoint(checkpoint_directory)
        family = get_family(checkpoint.manifest.family)
        model = open_model(checkpoint)
        if self.expected:
            results_by_line = _compare_lines(family, model, self.expected, self.encoding)
            self.comparison = _validate_responses(results_by_line, self.expected, self.tolerance)
        if self.source:
            self.metrics = _validate_quality(family, model, self.source, self.sample)


def _validate_quality(family: Family, model: Predictor, source: DataSource, max_requests: int) -> Json:
    """Return the model's metrics on `source`, or raise GateError if it does not beat the trivial baseline."""
    eval_set = family.evaluation.load_eval_set(source, model, max_requests=max_requests)
    metrics, checks = family.evaluation.evaluate_against_trivial_baseline(model, eval_set)
    if failures := list_failures(checks):
        raise GateError(
            f"on {source.path}, {failures[0]}. Check the layout or prompt, the catalog or features, and the item "
            "IDs, or raise --sample. Nothing was written; to import the model anyway, remove --data."
        )
    return metrics


def _compare_lines(family: Family, model: Predictor, path: Path, encoding: str | None) -> dict[int, ParityResult]:
    """Run each request in `path`, and return its comparison with the expected response, by line number."""
    contents = read_text(path, encoding).encode()
    numbered_lines = [(number, line) for number, line in enumerate(contents.splitlines(), 1) if line.strip()]
    if not numbered_lines:
        raise InputError(f"{path} is empty. Write one request per line, with its expected items and scores.")
    results = {}
    for line_number, line in track_progress(numbered_lines, "expected responses"):
        try:
            request = parse_request(line)
            if not isinstance(request, dict):
                raise InputError("the line is not a JSON object.")
            items = request.pop("items", None)
            scores = request.pop("scores", None)
            for key in RESPONSE_WARNING_KEYS:
                request.pop(key, None)
            results[line_number] = family.importing.compare_with_expected(model, request, items, scores)
        except InputError as error:
            reason = error.reason if isinstance(error, RequestError) else error
            raise InputError(f"{path}, line {line_number}: {reason}") from None
    return results


def _validate_responses(results_by_line: dict[int, ParityResult], path: Path, tolerance: float) -> ExpectedComparison:
    """Summarize the comparisons, or raise GateError for a fault, a score past `tolerance`, or a low overlap."""
    total = ParityResult.merge_results(results_by_line.values())
    worst_error = total.compute_error()
    faults = [f"on line {number}, {fault}" for number, result in results_by_line.items() for _, fault in result.faults]
    failures = faults[:1]
    if not worst_error <= tolerance:  # also true for NaN
        worst_line = max(results_by_line, key=lambda number: results_by_line[number].compute_error())
        failures.append(f"on line {worst_line}, a score differs by {worst_error:.2g} (--tolerance {tolerance:g})")
    if total.overlap < MIN_OVERLAP:
        failures.append(f"it returns {total.overlap:.0%} of the expected items (minimum: {MIN_OVERLAP:.0%})")
    if failures:
        if total.expected_count and total.overlap >= MIN_OVERLAP and not faults:
            hint = "The items agree. A score must be the sum of its codes' log-probabilities, not divided by a length."
        else:
            hint = "Check the model's layout or prompt, its catalog, and --max-history."
        raise GateError(
            f"the model does not reproduce the responses in {path}: {'; '.join(failures)}. {hint} Nothing was written."
        )
    return ExpectedComparison(
        requests=len(results_by_line),
        worst_error=worst_error if total.errors else None,
        overlap=total.overlap if total.expected_count else None,
    )
