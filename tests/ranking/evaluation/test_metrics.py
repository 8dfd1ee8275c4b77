"""Tests of the ranking metrics, and of the logits from which they are computed."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genrec_deploy
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.evaluation.metrics import compute_auc, compute_logits
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.ranking.inference.predictor import compute_probabilities
from tests.support import get_score_matrix

USER_COUNT = 4
CUTOFF_TIME = 1_700_000_000 + 9 * 86_400  # the middle of the test split of `impressions`


class ScoredRow(NamedTuple):
    score: int
    label: int
    user: int


def compute_pairwise_auc(rows):
    """Return the fraction of (positive, negative) pairs in the correct order, or None if there is no pair."""
    positive_scores = [row.score for row in rows if row.label == 1]
    negative_scores = [row.score for row in rows if row.label == 0]
    outcomes = [
        0.5 if positive == negative else float(positive > negative)
        for positive, negative in itertools.product(positive_scores, negative_scores)
    ]
    return np.mean(outcomes) if outcomes else None


def compute_pairwise_user_auc(rows):
    """Return the mean AUC of the users that have one, weighted by row count, or None if there is no such user."""
    aucs = []
    row_counts = []
    for user in range(USER_COUNT):
        user_rows = [row for row in rows if row.user == user]
        auc = compute_pairwise_auc(user_rows)
        if auc is not None:
            aucs.append(auc)
            row_counts.append(len(user_rows))
    return np.average(aucs, weights=row_counts) if aucs else None


@given(
    st.lists(st.builds(ScoredRow, st.integers(0, 4), st.integers(0, 1), st.integers(0, USER_COUNT - 1)), max_size=30)
)
def test_auc_matches_the_pairwise_definition(rows):
    scores, labels, users = np.array(rows, int).reshape(-1, 3).T
    # `approx(None)` equals only None.
    assert compute_auc(scores, labels) == pytest.approx(compute_pairwise_auc(rows))
    assert compute_auc(scores, labels, users) == pytest.approx(compute_pairwise_user_auc(rows))


def test_evaluation_logits_match_predict(ranker, impressions):
    model = genrec_deploy.load(ranker)
    eval_set = RANKING.evaluation.load_eval_set(DataSource(impressions), model, max_requests=200)
    responses = model.predict(list(eval_set.requests))
    assert all(response.keys() == {"items", "scores", "unknown"} for response in responses)

    predicted_scores = np.hstack([get_score_matrix(response) for response in responses]).T
    evaluated_scores = compute_probabilities(compute_logits(model, eval_set))
    np.testing.assert_allclose(predicted_scores, evaluated_scores, atol=1e-5)


def modify_labels_after_cutoff(rows):
    """Invert each click from `CUTOFF_TIME` on, and add a purchase at that time to every row that has none."""
    modified_rows = []
    for user, item, time, scene, click, purchase, purchase_time in rows:
        new_click = str(1 - int(click)) if int(time) >= CUTOFF_TIME else click
        new_purchase_time = str(CUTOFF_TIME) if purchase == "0" else purchase_time
        modified_rows.append([user, item, time, scene, new_click, "1", new_purchase_time])
    return modified_rows


def test_later_labels_do_not_leak_into_earlier_scores(ranker, impressions, rewrite_impressions):
    model = genrec_deploy.load(ranker)
    modified_impressions = rewrite_impressions(train=modify_labels_after_cutoff, test=modify_labels_after_cutoff)
    original_set = RANKING.evaluation.load_eval_set(DataSource(impressions), model)
    modified_set = RANKING.evaluation.load_eval_set(DataSource(modified_impressions), model)
    original_logits = compute_logits(model, original_set)
    modified_logits = compute_logits(model, modified_set)

    times = original_set.encoded_log.log.timestamps_us[original_set.get_candidate_rows()] / 1e6
    is_earlier = times <= CUTOFF_TIME
    is_changed = (original_logits != modified_logits).any(1)
    assert is_earlier.sum() > 500
    assert is_changed[~is_earlier].mean() > 0.9
    # The routing of other requests changes the shapes of the experts' matmuls, and therefore their rounding.
    np.testing.assert_allclose(original_logits[is_earlier], modified_logits[is_earlier], atol=1e-5)
