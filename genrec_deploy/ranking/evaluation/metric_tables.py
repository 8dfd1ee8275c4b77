"""AUC and log loss as text tables, for the command line and the reports."""

from collections.abc import Mapping

from genrec_deploy.core.family import MetricSummary
from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block, TextTable, format_metric

# Row title -> key in the result of `evaluate_model`.
EVALUATION_ROWS = {
    "AUC": "auc",
    "per-user AUC": "user_auc",
    "log loss": "log_loss",
    "AUC of the item rate": "item_rate",
    "AUC of boosted trees": "boosted_trees",
}


def tabulate_evaluation(metrics: Json) -> list[Block]:
    """Return the table and notes for a result of `evaluate_model`, with AUC on new items and in each scene."""
    rows = {title: metrics[key] for title, key in EVALUATION_ROWS.items() if key in metrics}
    subsets = {"on new items": metrics["new_items"]}
    subsets |= {f"in scene {scene!r}": subset for scene, subset in metrics["scenes"].items()}
    for name, subset in subsets.items():
        rows[f"AUC {name} ({subset['rows']:,} rows)"] = subset["auc"]
    return _tabulate_by_label(rows, metrics)


def tabulate_comparison(metrics: Json) -> list[Block]:
    """Return the table and notes for a result that holds one dictionary of AUC by label per model."""
    rows = {f"AUC, {name.replace('_', ' ')}": value for name, value in metrics.items() if isinstance(value, dict)}
    return _tabulate_by_label(rows, metrics)


def summarize_metrics(metrics: Json) -> MetricSummary:
    """Return each label's AUC for each baseline, and for the "bundle" or else the "model" that was measured."""
    measured = {"bundle": metrics["bundle"]} if "bundle" in metrics else {"model": metrics["auc"]}
    baselines = {name.replace("_", " "): metrics[name] for name in ("item_rate", "boosted_trees") if name in metrics}
    return {
        name: {f"AUC {label}": auc for label, auc in auc_by_label.items()}
        for name, auc_by_label in (baselines | measured).items()
    }


def _tabulate_by_label(rows: Mapping[str, Mapping[str, float | None]], conditions: Json) -> list[Block]:
    """Return a table with one column per label, then the conditions of the measurement."""
    cells = [[title, *map(format_metric, values.values())] for title, values in rows.items()]
    blocks: list[Block] = [
        TextTable(["", *conditions["item_rate"]], cells),
        f"{conditions['rows']:,} rows in {conditions['requests']:,} requests, {conditions['split']} split",
    ]
    if "empty_histories" in conditions:  # absent from the metrics in a format 1 or 2 checkpoint
        user_count = conditions["users"]
        blocks.append(f"{conditions['empty_histories']:,} of the {user_count:,} evaluated users have an empty history")
    return blocks
