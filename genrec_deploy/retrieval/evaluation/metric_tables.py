"""Recall and NDCG as text tables, for the command line and the reports."""

from collections.abc import Mapping

from genrec_deploy.core.family import MetricSummary
from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block, TextTable, format_metric

HEADLINE_METRICS = {"Recall@10": "recall@10", "NDCG@10": "ndcg@10"}  # column title -> key
BASELINE_TITLES = {"popularity": "popularity", "covisitation": "co-visitation"}  # key -> row title


def tabulate_evaluation(metrics: Json) -> list[Block]:
    """Return the tables and notes for a result of `evaluate_model`."""
    return _tabulate_models({"model": metrics} | _select_models(metrics), metrics)


def tabulate_comparison(metrics: Json) -> list[Block]:
    """Return the tables and notes for a result that holds one dictionary of metrics per model."""
    return _tabulate_models(_select_models(metrics), metrics)


def summarize_metrics(metrics: Json) -> MetricSummary:
    """Return Recall@10 and NDCG@10 of each baseline, and of the "bundle" or else the "model" that was measured."""
    measured = {"bundle": metrics["bundle"]} if "bundle" in metrics else {"model": metrics}
    baselines = {title: metrics[key] for key, title in BASELINE_TITLES.items() if key in metrics}
    return {
        name: {title: values[key] for title, key in HEADLINE_METRICS.items()}
        for name, values in (baselines | measured).items()
    }


def _select_models(metrics: Json) -> dict[str, Json]:
    """Return the entries of `metrics` that hold a model's or a baseline's metrics, by title."""
    return {BASELINE_TITLES.get(key, key): value for key, value in metrics.items() if isinstance(value, dict)}


def _tabulate_models(metrics_by_model: Mapping[str, Json], conditions: Json) -> list[Block]:
    """Return one table row per model, the conditions of the measurement, and any results by history length."""
    metric_names = list(conditions["popularity"])
    rows = [[model, *(f"{values[name]:.5f}" for name in metric_names)] for model, values in metrics_by_model.items()]
    split = f"{conditions['split']} split"
    if conditions["split_at"]:
        split += f" of the first events after {conditions['split_at']}"
    seen_items = "excluded" if conditions["exclude_seen"] else "included"
    user_count = conditions["cases"]
    blocks: list[Block] = [
        TextTable(["", *metric_names], rows),
        f"{user_count:,} users, {split}, beam {conditions['beam']}, seen items {seen_items}",
    ]
    if "empty_histories" in conditions:  # absent from the metrics in a format 1 or 2 checkpoint
        blocks.append(f"{conditions['empty_histories']:,} of the {user_count:,} evaluated users have an empty history")
    if "by_history_length" in conditions:
        blocks.append(_tabulate_history_buckets(conditions["by_history_length"]))
    return blocks


def _tabulate_history_buckets(buckets: list[Json]) -> TextTable:
    """Return one row per bucket of history lengths, and one column per model with its `HEADLINE_METRICS`."""
    rows = []
    for bucket in buckets:
        cells = [
            " / ".join(format_metric(values[key]) for key in HEADLINE_METRICS.values())
            for values in _select_models(bucket).values()
        ]
        rows.append([_format_length_range(bucket["min_length"], bucket["max_length"]), f"{bucket['cases']:,}", *cells])
    return TextTable([" / ".join(HEADLINE_METRICS), "users", *_select_models(buckets[0])], rows)


def _format_length_range(min_length: int, max_length: int | None) -> str:
    if max_length == 0:
        return "empty history"
    if max_length is None:
        return f"history of {min_length} or more"
    return f"history of {min_length} to {max_length}"
