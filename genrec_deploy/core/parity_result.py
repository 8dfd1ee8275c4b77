"""The differences between a model's responses and eager PyTorch's, and the tolerances that limit them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from genrec_deploy.core.schema import StrictModel


class Tolerance(StrictModel):
    """The limits of a comparison with eager PyTorch. The field names are keys of manifests and reports.

    Attributes:
        worst: The maximum absolute error of any score.
        p99: The maximum 99th percentile of the absolute score errors.
        overlap: For a model that selects its results, the minimum fraction of eager's results that it must return.
        mean: The maximum relative difference between a label's mean prediction and eager's.
        rerouted: The maximum fraction of scores that match only after a near-tied expert selection is flipped.
    """

    worst: float
    p99: float
    overlap: float | None = None
    mean: float | None = None
    rerouted: float | None = None


@dataclass
class ParityResult:
    """The comparison of a batch of responses with eager's. A row is a request's index in the batch, from 0.

    Attributes:
        errors: (row, absolute error) for each score that was compared.
        expected_count: The number of results that eager returned.
        missed_rows: The row of each of those results that the model did not return, except for near-ties.
        faults: (row, message) for each mismatch that fails under any tolerance.
        label_sums: (label, sum of the model's predictions, sum of eager's predictions) for each label of each row.
        rerouted_count: The number of scores that match only after a near-tied expert selection is flipped.
    """

    errors: list[tuple[int, float]] = field(default_factory=list)
    expected_count: int = 0
    missed_rows: list[int] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)
    label_sums: list[tuple[str, float, float]] = field(default_factory=list)
    rerouted_count: int = 0

    @classmethod
    def merge_results(cls, results: Iterable["ParityResult"]) -> "ParityResult":
        """Return the concatenation of `results`. Rows are not renumbered."""
        merged = cls()
        for result in results:
            merged.errors += result.errors
            merged.expected_count += result.expected_count
            merged.missed_rows += result.missed_rows
            merged.faults += result.faults
            merged.label_sums += result.label_sums
            merged.rerouted_count += result.rerouted_count
        return merged

    def compute_error(self, percentile: float = 100) -> float:
        """Return a percentile of the absolute score errors, by default the maximum, or 0 if there are none."""
        if not self.errors:
            return 0.0
        return float(np.percentile([error for _, error in self.errors], percentile))

    @property
    def overlap(self) -> float:
        """The fraction of eager's results that the model returned."""
        return 1 - len(self.missed_rows) / max(self.expected_count, 1)

    @property
    def mean_shifts(self) -> dict[str, float]:
        """The relative difference of each label's mean prediction from eager's, unless eager's is 0."""
        totals: dict[str, np.ndarray] = {}
        for label, actual_sum, expected_sum in self.label_sums:
            totals[label] = totals.get(label, 0) + np.array([actual_sum, expected_sum])
        return {label: float(actual / expected - 1) for label, (actual, expected) in totals.items() if expected}

    def get_row_failures(self, tolerance: Tolerance) -> dict[int, str]:
        """Return a message for each row that fails individually: its first fault, or else its largest error."""
        # Unlike `>`, `not <=` is true for NaN.
        excessive_errors = [(error, row) for row, error in self.errors if not error <= tolerance.worst]
        failures = {}  # the last assignment to a row wins
        for error, row in sorted(excessive_errors):
            failures[row] = f"a score is {error:.2g} from eager's (tolerance {tolerance.worst:g})"
        for row, fault in reversed(self.faults):
            failures[row] = fault
        return failures

    def get_aggregate_failures(self, tolerance: Tolerance) -> list[str]:
        """Return a message for each statistic over all rows that is outside `tolerance`."""
        failures = []
        if not self.errors:
            failures.append("no score could be compared")
        p99_error = self.compute_error(99)
        if not p99_error <= tolerance.p99:
            failures.append(f"the 99th percentile of the score errors is {p99_error:.2g} (limit {tolerance.p99:g})")
        if tolerance.overlap and self.overlap < tolerance.overlap:
            failures.append(
                f"{self.overlap:.2%} of eager's results are returned (at least {tolerance.overlap:.1%} must be)"
            )
        for label, shift in self.mean_shifts.items():
            if tolerance.mean and not abs(shift) <= tolerance.mean:
                failures.append(
                    f"the mean prediction of {label} is {shift:+.3%} from eager's (limit {tolerance.mean:.2%})"
                )
        max_rerouted_fraction = tolerance.rerouted or 0
        if self.rerouted_count > max_rerouted_fraction * len(self.errors):
            rerouted_fraction = self.rerouted_count / len(self.errors)
            failures.append(
                f"{rerouted_fraction:.2%} of the scores match only with a near-tied expert flipped "
                f"(limit {max_rerouted_fraction:.1%})"
            )
        return failures

    def list_failures(self, tolerance: Tolerance) -> list[str]:
        """Return the messages of the row failures, then those of the aggregate failures."""
        return [*self.get_row_failures(tolerance).values(), *self.get_aggregate_failures(tolerance)]


def find_table_differences(
    bundle_tables: Mapping[str, Mapping[Any, Any]], checkpoint_tables: Mapping[str, Mapping[Any, Any]]
) -> list[str]:
    """Return a message for each table that differs. Each argument maps a table's name to its arrays, by key."""
    return [
        f"the bundle's {name} is not the checkpoint's"
        for name, arrays in bundle_tables.items()
        if not _are_tables_equal(arrays, checkpoint_tables[name])
    ]


def _are_tables_equal(actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> bool:
    if actual.keys() != expected.keys():
        return False
    return all(np.array_equal(array, expected[key]) for key, array in actual.items())
