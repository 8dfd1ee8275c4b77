"""Measures a checkpoint's or a bundle's quality on held-out data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genrec_deploy.artifacts.manifest import open_artifact
from genrec_deploy.core.family import MetricSummary, Split
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.runtime.registry import get_family


def evaluate_model(
    path: Path,
    source: DataSource,
    max_requests: int | None,
    split: Split = "test",
    exclude_seen: bool = False,
    boosted_trees: bool = False,
    **load_options: Any,
) -> Json:
    """Return the metrics of the model at `path` and of its family's baselines.

    A split with over `max_requests` requests is sampled with a fixed seed. `load_options` are those of `load`.
    """
    artifact = open_artifact(path)
    evaluation = get_family(artifact.manifest.family).evaluation
    model = open_model(artifact, **load_options)
    eval_set = evaluation.load_eval_set(source, model, split, max_requests)
    tree_metrics = evaluation.evaluate_boosted_trees(eval_set) if boosted_trees else {}
    return evaluation.evaluate_model(model, eval_set, exclude_seen) | tree_metrics


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate`. The keys of `metrics` depend on the family."""

    family: str
    metrics: Json

    @property
    def headline_metrics(self) -> MetricSummary:
        """Recall@10 and NDCG@10, or each label's AUC, of the "model" and of each baseline."""
        return get_family(self.family).evaluation.summarize_metrics(self.metrics)
