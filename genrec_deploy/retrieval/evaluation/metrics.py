"""Recall and NDCG of each user's held-out item, and the quality gates on them.

Ranks count items, not semantic IDs. An array of ranks has one entry per user: 1 for the best, or infinity for a miss.
"""

from itertools import islice, pairwise

import numpy as np

from genrec_deploy.core.family import MetricDelta
from genrec_deploy.core.gates import GateCheck, check_threshold
from genrec_deploy.core.logging import track_progress
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.config import DEFAULT_K
from genrec_deploy.retrieval.data.splits import HeldOutSet
from genrec_deploy.retrieval.inference.predictor import Retriever

REQUEST_CHUNK_SIZE = 2048
METRIC_CUTOFFS = (5, DEFAULT_K)
NDCG_MARGIN = 0.01  # the maximum relative difference between a bundle's NDCG@10 and its checkpoint's
MIN_USER_COUNT = 200  # to compare a bundle with its checkpoint
MIN_HIT_COUNT = 20  # of the checkpoint, for the same comparison
Z_SCORE_95 = 1.96
HISTORY_BUCKET_STARTS = (0, 1, 3, 6, 11, 21)  # the minimum history length of each bucket


def compute_ranks(model: Retriever, eval_set: HeldOutSet, exclude_seen: bool = False) -> np.ndarray:
    """Run the model, and return the rank of each user's held-out item among its top `default_k` items."""
    recommendations = []
    for start in track_progress(range(0, len(eval_set.targets), REQUEST_CHUNK_SIZE), f"{eval_set.split} split"):
        requests = eval_set.requests[start : start + REQUEST_CHUNK_SIZE]
        responses = model.predict(requests, model.limits.default_k, exclude_seen)
        recommendations += [response["items"] for response in responses]
    return _find_target_ranks(recommendations, eval_set.targets)


def compute_popularity_ranks(eval_set: HeldOutSet, exclude_seen: bool = False) -> np.ndarray:
    """Return the ranks for the baseline that recommends the `DEFAULT_K` most popular items to every user."""
    recommendations = []
    for request in eval_set.requests:
        excluded_items = set(request["history"]) if exclude_seen else set()
        eligible_items = (item for item in eval_set.popular_items if item not in excluded_items)
        recommendations.append(list(islice(eligible_items, DEFAULT_K)))
    return _find_target_ranks(recommendations, eval_set.targets)


def _find_target_ranks(recommendations: list[list[str]], targets: list[str]) -> np.ndarray:
    pairs = zip(recommendations, targets, strict=True)
    return np.array([items.index(target) + 1 if target in items else np.inf for items, target in pairs])


def compute_dcg(ranks: np.ndarray, k: int = DEFAULT_K) -> np.ndarray:
    """Return each user's DCG@k. With one relevant item per user, this equals NDCG@k."""
    return (ranks <= k) / np.log2(ranks + 1)


def compute_ndcg(ranks: np.ndarray, k: int = DEFAULT_K) -> float:
    """Return the mean NDCG@k over the users."""
    return float(compute_dcg(ranks, k).mean())


def compute_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Return "recall@k" and "ndcg@k" for each k in `METRIC_CUTOFFS`."""
    recall = {f"recall@{k}": float((ranks <= k).mean()) for k in METRIC_CUTOFFS}
    ndcg = {f"ndcg@{k}": compute_ndcg(ranks, k) for k in METRIC_CUTOFFS}
    return recall | ndcg


def compute_ci_half_width(ranks: np.ndarray, reference_ranks: np.ndarray) -> float:
    """Return the half-width of the 95% confidence interval of the difference in NDCG@10, paired by user."""
    differences = compute_dcg(ranks) - compute_dcg(reference_ranks)
    return float(Z_SCORE_95 * differences.std() / np.sqrt(len(ranks)))


def evaluate_model(model: Retriever, eval_set: HeldOutSet, exclude_seen: bool = False) -> Json:
    """Return the model's metrics, the baseline's under "popularity", and the conditions of the measurement.

    If `eval_set.encoded` is set, the result also has "covisitation" and "by_history_length".
    """
    model_ranks = compute_ranks(model, eval_set, exclude_seen)
    popularity_ranks = compute_popularity_ranks(eval_set, exclude_seen)
    return {
        **compute_metrics(model_ranks),
        "popularity": compute_metrics(popularity_ranks),
        **_compute_details({"model": model_ranks, "popularity": popularity_ranks}, eval_set, exclude_seen),
        **_describe_conditions(model, eval_set, exclude_seen),
    }


def _compute_details(ranks_by_model: dict[str, np.ndarray], eval_set: HeldOutSet, exclude_seen: bool) -> Json:
    """Return "covisitation" and "by_history_length", which no gate reads, or nothing if `eval_set.encoded` is None."""
    if eval_set.encoded is None:
        return {}
    from genrec_deploy.retrieval.evaluation.covisitation import compute_covisitation_ranks  # imports SciPy

    covisitation_ranks = compute_covisitation_ranks(eval_set.encoded, exclude_seen)
    return {
        "covisitation": compute_metrics(covisitation_ranks),
        "by_history_length": compute_metrics_by_history_length(
            ranks_by_model | {"covisitation": covisitation_ranks}, eval_set.encoded.histories.lengths
        ),
    }


def compute_metrics_by_history_length(ranks_by_model: dict[str, np.ndarray], history_lengths: np.ndarray) -> list[Json]:
    """Return the inclusive length range, the user count and each model's metrics, for each bucket that has a user."""
    buckets = []
    for start, stop in pairwise([*HISTORY_BUCKET_STARTS, np.inf]):
        user_mask = (history_lengths >= start) & (history_lengths < stop)
        if user_mask.any():
            max_length = None if stop == np.inf else stop - 1
            bucket = {"min_length": start, "max_length": max_length, "cases": int(user_mask.sum())}
            buckets.append(bucket | {name: compute_metrics(ranks[user_mask]) for name, ranks in ranks_by_model.items()})
    return buckets


def evaluate_against_trivial_baseline(
    model: Retriever, eval_set: HeldOutSet, exclude_seen: bool = False
) -> tuple[Json, list[GateCheck]]:
    """Return the metrics of the model and of the popularity baseline, and the gate on beating that baseline."""
    model_ranks = compute_ranks(model, eval_set, exclude_seen)
    popularity_ranks = compute_popularity_ranks(eval_set, exclude_seen)
    metrics = {
        **compute_metrics(model_ranks),
        "popularity": compute_metrics(popularity_ranks),
        **_describe_conditions(model, eval_set, exclude_seen),
    }
    return metrics, [_check_beats_popularity(model_ranks, popularity_ranks)]


def _check_beats_popularity(model_ranks: np.ndarray, popularity_ranks: np.ndarray, hint: str = "") -> GateCheck:
    """Check that NDCG@10 exceeds popularity's by more than the confidence interval. `hint` ends the message."""
    ndcg = compute_ndcg(model_ranks)
    popularity_ndcg = compute_ndcg(popularity_ranks)
    half_width = compute_ci_half_width(model_ranks, popularity_ranks)
    failure = (
        f"NDCG@10 is {ndcg:.5f}, not measurably better than popularity's {popularity_ndcg:.5f} "
        f"(95% confidence interval of the difference: +/-{half_width:.5f}, {len(model_ranks):,} users){hint}"
    )
    name = "NDCG@10 significantly above popularity"
    return check_threshold(name, ndcg, ">", popularity_ndcg + half_width, failure)


def _describe_conditions(model: Retriever, eval_set: HeldOutSet, exclude_seen: bool) -> Json:
    return {
        "split": eval_set.split,
        "split_at": eval_set.split_at,
        "cases": len(eval_set.targets),
        "empty_histories": eval_set.empty_history_count,
        "beam": model.limits.beam,
        "exclude_seen": exclude_seen,
        "unknown_share": eval_set.unknown_fraction,
    }


def check_quality(
    model: Retriever, eager: Retriever, eval_set: HeldOutSet, exclude_seen: bool = False
) -> tuple[Json, list[GateCheck]]:
    """Return the metrics of a bundle, its checkpoint and the baselines, and the quality gates.

    The gates require a large enough sample, an NDCG@10 within `NDCG_MARGIN` of the checkpoint's, and an NDCG@10 above
    popularity's.
    """
    bundle_ranks = compute_ranks(model, eval_set, exclude_seen)
    eager_ranks = compute_ranks(eager, eval_set, exclude_seen)
    popularity_ranks = compute_popularity_ranks(eval_set, exclude_seen)

    checks = _check_sample_size(eager_ranks)
    if all(check.passed for check in checks):
        checks.append(_check_near_checkpoint(bundle_ranks, eager_ranks))
    hint = ". Train longer, or evaluate on more users"
    if not exclude_seen:
        hint += ", or pass --exclude-seen if you exclude seen items in serving"
    checks.append(_check_beats_popularity(bundle_ranks, popularity_ranks, hint))

    ranks_by_model = {"bundle": bundle_ranks, "checkpoint": eager_ranks, "popularity": popularity_ranks}
    metrics = {
        "measure": "ndcg@10",
        **{name: compute_metrics(ranks) for name, ranks in ranks_by_model.items()},
        **_compute_details(ranks_by_model, eval_set, exclude_seen),
        **_describe_conditions(model, eval_set, exclude_seen),
    }
    return metrics, checks


def _check_sample_size(eager_ranks: np.ndarray) -> list[GateCheck]:
    user_count = len(eager_ranks)
    hit_count = int((eager_ranks <= DEFAULT_K).sum())
    failure = (
        f"{user_count:,} users with {hit_count:,} hits are too few to compare the bundle with its checkpoint "
        f"(the minimum is {MIN_USER_COUNT} users and {MIN_HIT_COUNT} hits)"
    )
    return [
        check_threshold("sample size: users", user_count, ">=", MIN_USER_COUNT, failure),
        check_threshold("sample size: top-10 hits of the checkpoint", hit_count, ">=", MIN_HIT_COUNT, failure),
    ]


def _check_near_checkpoint(bundle_ranks: np.ndarray, eager_ranks: np.ndarray) -> GateCheck:
    """Check that the entire confidence interval of the relative change in NDCG@10 is within `NDCG_MARGIN`."""
    ndcg = compute_ndcg(bundle_ranks)
    eager_ndcg = compute_ndcg(eager_ranks)
    change = ndcg / eager_ndcg - 1
    half_width = compute_ci_half_width(bundle_ranks, eager_ranks) / eager_ndcg
    if abs(change) > NDCG_MARGIN:
        failure = f"NDCG@10 is {ndcg:.5f}, over {NDCG_MARGIN:.0%} from the checkpoint's {eager_ndcg:.5f}"
    else:
        failure = (
            f"{len(bundle_ranks):,} users are too few to show that NDCG@10 is within {NDCG_MARGIN:.0%} of the "
            f"checkpoint's: the difference is {change:+.2%} (95% confidence interval: +/-{half_width:.2%})"
        )
    name = "relative NDCG@10 change from the checkpoint, 95% upper bound"
    return check_threshold(name, abs(change) + half_width, "<=", NDCG_MARGIN, failure)


def compare_with_baseline(
    model: Retriever, baseline: Retriever, eval_set: HeldOutSet, exclude_seen: bool = False
) -> MetricDelta:
    """Return both bundles' NDCG@10, with the loss and the noise as fractions of the baseline's."""
    model_ranks = compute_ranks(model, eval_set, exclude_seen)
    baseline_ranks = compute_ranks(baseline, eval_set, exclude_seen)
    ndcg = compute_ndcg(model_ranks)
    baseline_ndcg = compute_ndcg(baseline_ranks)
    denominator = baseline_ndcg or ndcg or 1
    return MetricDelta(
        measure="NDCG@10",
        bundle=ndcg,
        baseline=baseline_ndcg,
        loss=(baseline_ndcg - ndcg) / denominator,
        noise=compute_ci_half_width(model_ranks, baseline_ranks) / denominator,
        margin=NDCG_MARGIN,
    )


def compute_ndcg_retention(student: Retriever, teacher: Retriever, eval_set: HeldOutSet, floor: float) -> Json:
    """Measure the fraction of the teacher's NDCG@10 that the student retains.

    Args:
        floor: The minimum retention. 0 disables this gate, and the gate on the teacher beating popularity.

    Returns:
        Entries for the manifest's `origin`. "kept" is the retention, and "kept_give_or_take" is the half-width of its
        95% confidence interval; both are None if the teacher's NDCG@10 is 0. "failures" lists the failed gates.
    """
    student_ranks = compute_ranks(student, eval_set)
    teacher_ranks = compute_ranks(teacher, eval_set)
    popularity_ranks = compute_popularity_ranks(eval_set)
    teacher_ndcg = compute_ndcg(teacher_ranks)
    popularity_ndcg = compute_ndcg(popularity_ranks)
    retention = None
    half_width = None
    if teacher_ndcg:
        retention = compute_ndcg(student_ranks) / teacher_ndcg
        half_width = compute_ci_half_width(student_ranks, teacher_ranks) / teacher_ndcg

    failures = []
    if floor and teacher_ndcg <= popularity_ndcg:
        failures.append(
            f"the teacher's validation NDCG@10 of {teacher_ndcg:.5f} is no better than popularity's "
            f"{popularity_ndcg:.5f}. Check the teacher's layout, its catalog and the log's item IDs, "
            "or train the teacher longer"
        )
    elif retention is not None and retention < floor:
        failures.append(
            f"the student retains {retention:.1%} of its teacher's validation NDCG@10, but the floor is {floor:.1%}. "
            "Train longer, or export the teacher"
        )
    return {
        "validation": {
            "student": compute_metrics(student_ranks),
            "teacher": compute_metrics(teacher_ranks),
            "popularity": compute_metrics(popularity_ranks),
            **_describe_conditions(student, eval_set, exclude_seen=False),
        },
        "kept": retention,
        "kept_give_or_take": half_width,
        "floor": floor,
        "failures": failures,
    }
