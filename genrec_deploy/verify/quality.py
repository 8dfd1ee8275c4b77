"""The quality gate: a bundle's metrics on held-out data, against its checkpoint's and a trivial baseline's.

The family computes the metrics and sets the thresholds.
"""

from dataclasses import dataclass

from genrec_deploy.artifacts.manifest import hash_path
from genrec_deploy.core.errors import UnknownItemsError
from genrec_deploy.core.family import EvalSet, Family, Predictor
from genrec_deploy.core.gates import list_failures
from genrec_deploy.data.source import DataSource
from genrec_deploy.verify.schema import DataFile, QualityGate


@dataclass(frozen=True)
class EvalData:
    """A model's test split, with the arguments that load the same sample for another model."""

    eval_set: EvalSet
    source: DataSource
    max_requests: int
    files: list[DataFile]  # that `eval_set` was read from


def load_eval_data(family: Family, model: Predictor, source: DataSource, max_requests: int) -> EvalData | QualityGate:
    """Load the test split of `source`, or a seeded sample if it has over `max_requests` requests.

    Returns:
        The data, or a failed gate if `model` knows too few of its items to be evaluated on it.
    """
    files = [DataFile(path=str(path), sha256=hash_path(path)) for path in family.evaluation.list_data_files(source)]
    try:
        eval_set = family.evaluation.load_eval_set(source, model, max_requests=max_requests)
    except UnknownItemsError as error:
        return QualityGate(failures=[error.summary], data=files)
    return EvalData(eval_set, source, max_requests, files)


def check_quality(
    family: Family, model: Predictor, eager: Predictor, eval_data: EvalData, exclude_seen: bool
) -> QualityGate:
    """Evaluate the bundle `model` and its fp32 checkpoint `eager` on `eval_data`, and apply the family's gates."""
    metrics, checks = family.evaluation.check_quality(model, eager, eval_data.eval_set, exclude_seen)
    return QualityGate(failures=list_failures(checks), figures=metrics, checks=checks, data=eval_data.files)
