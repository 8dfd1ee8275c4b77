"""AUC and log loss by label, the item-rate baseline, and the quality gates. It does not import torch."""

import numpy as np

from genrec_deploy.core.family import MetricDelta
from genrec_deploy.core.gates import GateCheck, check_threshold
from genrec_deploy.core.logging import track_progress
from genrec_deploy.core.schema import Json
from genrec_deploy.data.chunks import find_true_indices, map_chunks
from genrec_deploy.data.columns import CategoricalColumn
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.ranking.data.item_rates import compute_item_rates
from genrec_deploy.ranking.data.splits import Samples, get_request_rows, select_split_requests
from genrec_deploy.ranking.inference.predictor import Ranker, compute_probabilities, reject_options

AUC_MARGIN = 0.001  # the maximum difference between a bundle's AUC and its checkpoint's
MEAN_PREDICTION_MARGIN = 0.01  # the maximum relative change of the mean probability; AUC ignores calibration
MIN_ROW_COUNT = 200
MIN_CLASS_ROW_COUNT = 20
MAX_REPORTED_SCENES = 20  # the most frequent scenes are reported
Z_SCORE_95 = 1.96  # for a two-sided 95% confidence interval


def compute_auc(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None) -> float | None:
    """Return the ROC AUC, in which a tie counts as half, or None if there is no pair of a positive and a negative.

    With integer `groups`, return the mean AUC of the groups that have both classes, weighted by their row counts.
    """
    if groups is None:
        groups = np.zeros(len(scores), np.int64)
    order = np.lexsort([scores, groups])
    scores = scores[order]
    labels = labels[order]
    groups = groups[order]

    # Rank the scores from 1 within each group. Tied scores get their mean rank.
    is_tie_start = np.ones(len(scores), bool)
    is_tie_start[1:] = (scores[1:] != scores[:-1]) | (groups[1:] != groups[:-1])
    tie_starts = np.flatnonzero(is_tie_start)
    tie_sizes = np.diff(tie_starts, append=len(scores))
    ranks = (tie_starts + (tie_sizes + 1) / 2).repeat(tie_sizes) - groups.searchsorted(groups)

    # Each group's Mann-Whitney U statistic counts its correctly ordered pairs.
    row_counts = np.bincount(groups)
    positive_counts = np.bincount(groups, labels)
    u_statistics = np.bincount(groups, ranks * labels) - positive_counts * (positive_counts + 1) / 2
    pair_counts = positive_counts * (row_counts - positive_counts)
    has_pairs = pair_counts > 0
    if not has_pairs.any():
        return None
    return float(np.average(u_statistics[has_pairs] / pair_counts[has_pairs], weights=row_counts[has_pairs]))


def compute_logits(model: Ranker, eval_set: Samples) -> np.ndarray:
    """Return the logits (rows, labels), in the order of `eval_set.get_candidate_rows()`."""
    candidate_counts = eval_set.candidate_counts
    starts = candidate_counts.cumsum() - candidate_counts
    logits = np.empty((candidate_counts.sum(), len(model.labels)))
    groups = list(model.group_requests(eval_set.history_lengths.tolist(), candidate_counts.tolist()))
    for group in track_progress(groups, f"{eval_set.split} split"):
        batch = eval_set.build_batch(np.array(group), model.tables)
        output_rows = concat_ranges(starts[group], candidate_counts[group])
        logits[output_rows] = model.compute_logits(batch)[batch.candidate_mask]
    return logits


def evaluate_model(model: Ranker, eval_set: Samples, exclude_seen: bool = False) -> Json:
    """Return AUC, per-user AUC and log loss by label, the item rate's AUC, and AUC on new items and in each scene.

    Raises:
        InputError: `exclude_seen` is set. It applies only to retrievers.
    """
    if exclude_seen:
        reject_options({"exclude_seen": exclude_seen})
    encoded_log = eval_set.encoded_log
    rows = eval_set.get_candidate_rows()
    logits = compute_logits(model, eval_set)
    log_losses = (np.logaddexp(0, logits) - encoded_log.labels[rows] * logits).mean(0)
    is_new_item = encoded_log.tables.item_rows[encoded_log.item_indices[rows], 0] == 0  # it has no embedding
    return {
        "auc": _compute_auc_by_label(eval_set, logits),
        "user_auc": _compute_auc_by_label(eval_set, logits, groups=encoded_log.log.user_indices[rows]),
        "log_loss": dict(zip(model.labels, log_losses.tolist(), strict=True)),
        "item_rate": _compute_item_rate_auc(eval_set),
        "new_items": _evaluate_subset(eval_set, logits, is_new_item),
        "scenes": _evaluate_scenes(eval_set, logits),
        **_describe_eval_set(eval_set),
    }


def evaluate_against_trivial_baseline(model: Ranker, eval_set: Samples) -> tuple[Json, list[GateCheck]]:
    """Return the result of `evaluate_model`, and the gates on beating chance and the item rate.

    Only the first label is gated, because a sample may have too few positives of a rare label.
    """
    result = evaluate_model(model, eval_set)
    label = model.labels[0]
    targets = eval_set.encoded_log.labels[eval_set.get_candidate_rows(), 0]
    if result["auc"][label] is None:
        return result, _check_sample_size(label, targets)
    return result, _check_beats_baselines(label, result["auc"][label], targets, result["item_rate"][label])


def check_quality(model: Ranker, eager: Ranker, eval_set: Samples) -> tuple[Json, list[GateCheck]]:
    """Return the AUC of the bundle `model`, its checkpoint and the item rate, and the quality gates.

    Every label must have enough rows, stay near the checkpoint and beat chance. The first must also beat the item rate.
    """
    bundle_logits = compute_logits(model, eval_set)
    eager_logits = compute_logits(eager, eval_set)
    bundle_auc = _compute_auc_by_label(eval_set, bundle_logits)
    eager_auc = _compute_auc_by_label(eval_set, eager_logits)
    item_rate_auc = _compute_item_rate_auc(eval_set)
    mean_shifts = compute_probabilities(bundle_logits).mean(0) / compute_probabilities(eager_logits).mean(0) - 1

    checks = []
    for index, label in enumerate(model.labels):
        targets = eval_set.encoded_log.labels[eval_set.get_candidate_rows(), index]
        size_checks = _check_sample_size(label, targets)
        checks += size_checks
        if all(check.passed for check in size_checks):
            baseline_auc = item_rate_auc[label] if index == 0 else None
            checks += _check_near_checkpoint(label, bundle_auc[label], eager_auc[label], mean_shifts[index])
            checks += _check_beats_baselines(label, bundle_auc[label], targets, baseline_auc)
    metrics = {"bundle": bundle_auc, "checkpoint": eager_auc, "item_rate": item_rate_auc}
    return metrics | _describe_eval_set(eval_set), checks


def compare_with_baseline(
    model: Ranker, eval_set: Samples, baseline: Ranker, baseline_eval_set: Samples
) -> list[MetricDelta]:
    """Return the AUC difference for each label that both models have and that has both classes.

    `baseline_eval_set` has the requests of `eval_set`, encoded with the baseline's tables. The confidence interval is
    DeLong's, clustered by user.
    """
    model_logits = compute_logits(model, eval_set)
    baseline_logits = compute_logits(baseline, baseline_eval_set)
    rows = eval_set.get_candidate_rows()
    user_indices = eval_set.encoded_log.log.user_indices[rows]
    deltas = []
    for index, label in enumerate(model.labels):
        is_positive = eval_set.encoded_log.labels[rows, index] == 1
        if label not in baseline.labels or not is_positive.any() or is_positive.all():
            continue
        model_auc, model_influences = _compute_auc_influences(model_logits[:, index], is_positive)
        baseline_auc, baseline_influences = _compute_auc_influences(
            baseline_logits[:, baseline.labels.index(label)], is_positive
        )
        influence_by_user = np.bincount(user_indices, model_influences - baseline_influences)
        standard_error = float(np.linalg.norm(influence_by_user))
        delta = MetricDelta(
            measure=f"AUC of {label}",
            bundle=model_auc,
            baseline=baseline_auc,
            loss=baseline_auc - model_auc,
            noise=Z_SCORE_95 * standard_error,
            margin=AUC_MARGIN,
        )
        deltas.append(delta)
    return deltas


def _compute_auc_influences(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AUC, and each row's contribution to its sampling error (DeLong's centered placement values)."""
    placements = np.empty(len(scores))  # the fraction of the other class against which a row is ordered correctly
    for class_mask, sign in ((is_positive, 1), (~is_positive, -1)):
        class_scores = sign * scores[class_mask]
        other_scores = np.sort(sign * scores[~class_mask])
        lower_counts = other_scores.searchsorted(class_scores)
        lower_or_equal_counts = other_scores.searchsorted(class_scores, "right")
        placements[class_mask] = (lower_counts + lower_or_equal_counts) / (2 * len(other_scores))
    auc = float(placements[is_positive].mean())
    class_sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    return auc, (placements - auc) / class_sizes


def _compute_auc_by_label(
    eval_set: Samples, scores: np.ndarray, subset: np.ndarray | slice = slice(None), groups: np.ndarray | None = None
) -> Json:
    """Return each label's AUC of `scores` (rows, labels), on the rows that `subset` selects."""
    encoded_log = eval_set.encoded_log
    targets = encoded_log.labels[eval_set.get_candidate_rows()[subset]]
    return {
        label: compute_auc(scores[subset, index], targets[:, index], groups)
        for index, label in enumerate(encoded_log.tables.schema.labels)
    }


def _compute_item_rate_auc(eval_set: Samples) -> Json:
    """Return each label's AUC when an item's score is its rate in the rows before this split."""
    log = eval_set.encoded_log.log
    if eval_set.split == "test":
        prior_rows = find_true_indices(map_chunks(np.logical_not, log.is_test))
    else:
        prior_rows = get_request_rows(log, select_split_requests(log, "training"))
    rates = compute_item_rates(log, eval_set.encoded_log.labels, prior_rows)
    return _compute_auc_by_label(eval_set, rates[log.item_indices[eval_set.get_candidate_rows()]])


def _evaluate_subset(eval_set: Samples, logits: np.ndarray, row_mask: np.ndarray) -> Json:
    return {"rows": int(row_mask.sum()), "auc": _compute_auc_by_label(eval_set, logits, row_mask)}


def _evaluate_scenes(eval_set: Samples, logits: np.ndarray) -> Json:
    """Return the row count and AUC of the most frequent scenes, if the log has a categorical scene column."""
    log = eval_set.encoded_log.log
    scene_column = log.features.get(log.spec.scene_column or "")
    if not isinstance(scene_column, CategoricalColumn):
        return {}
    scene_codes = scene_column.codes[eval_set.get_candidate_rows()]
    row_counts = np.bincount(scene_codes)
    frequent_codes = np.argsort(-row_counts, kind="stable")[:MAX_REPORTED_SCENES]
    return {
        scene_column.values[code]: _evaluate_subset(eval_set, logits, scene_codes == code)
        for code in frequent_codes
        if row_counts[code]
    }


def _describe_eval_set(eval_set: Samples) -> Json:
    """Return the conditions of a measurement, which accompany its metrics."""
    rows = eval_set.get_candidate_rows()
    unknown_fraction = float((eval_set.encoded_log.item_indices[rows] < 0).mean())
    user_indices = eval_set.get_user_indices()
    return {
        "measure": "auc",
        "split": eval_set.split,
        "requests": len(eval_set),
        "rows": len(rows),
        "users": len(np.unique(user_indices)),
        "empty_histories": len(np.unique(user_indices[eval_set.history_lengths == 0])),  # counts users, not requests
        "unknown_share": unknown_fraction,
    }


def _check_sample_size(label: str, targets: np.ndarray) -> list[GateCheck]:
    positive_count = int(targets.sum())
    negative_count = len(targets) - positive_count
    minority_count = min(positive_count, negative_count)
    failure = (
        f"{label}: {positive_count:,} positive and {negative_count:,} negative rows are too few to measure AUC "
        f"(the minimum is {MIN_CLASS_ROW_COUNT} of each, and {MIN_ROW_COUNT} in total)"
    )
    return [
        check_threshold(f"{label}: rows", len(targets), ">=", MIN_ROW_COUNT, failure),
        check_threshold(f"{label}: rows of the rarer class", minority_count, ">=", MIN_CLASS_ROW_COUNT, failure),
    ]


def _check_near_checkpoint(label: str, bundle_auc: float, eager_auc: float, mean_shift: float) -> list[GateCheck]:
    return [
        check_threshold(
            f"{label}: change of AUC from the checkpoint",
            abs(bundle_auc - eager_auc),
            "<=",
            AUC_MARGIN,
            f"{label}: AUC is {bundle_auc:.4f}, over {AUC_MARGIN} from the checkpoint's {eager_auc:.4f}",
        ),
        check_threshold(
            f"{label}: relative change of the mean prediction",
            abs(mean_shift),
            "<=",
            MEAN_PREDICTION_MARGIN,
            f"{label}: the mean prediction is {mean_shift:+.2%} from the checkpoint's",
        ),
    ]


def _check_beats_baselines(
    label: str, model_auc: float, targets: np.ndarray, item_rate_auc: float | None
) -> list[GateCheck]:
    """Check that `model_auc` is significantly above chance, and above `item_rate_auc` unless that is None."""
    positive_count = int(targets.sum())
    negative_count = len(targets) - positive_count
    # The standard deviation of the AUC of random scores, from the Mann-Whitney statistic.
    chance_std = ((len(targets) + 1) / (12 * positive_count * negative_count)) ** 0.5
    chance_limit = 0.5 + Z_SCORE_95 * chance_std
    failure = f"{label}: AUC is {model_auc:.4f}, not measurably better than chance"
    checks = [check_threshold(f"{label}: AUC significantly above chance", model_auc, ">", chance_limit, failure)]
    if item_rate_auc is not None:
        failure = f"{label}: AUC is {model_auc:.4f}, no better than the item rate's {item_rate_auc:.4f}"
        checks.append(check_threshold(f"{label}: AUC, against the item rate", model_auc, ">", item_rate_auc, failure))
    return checks
