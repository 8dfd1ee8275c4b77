"""Tests of the vocabularies, item rates and bucket edges that are fitted to an impression log."""

import numpy as np
import pytest

from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.data.feature_fitting import _compute_bucket_edges, fit_tables
from genrec_deploy.ranking.data.item_rates import compute_running_rates, compute_smoothed_rate
from genrec_deploy.ranking.presets import InputConfig


def read_training_log(spec_path):
    return read_impressions(read_impression_spec(DataSource(spec_path)), with_test=False)


def test_vocabularies_are_fitted_on_the_training_split_only(rewrite_impressions):
    # This is the newest row of train.csv, so it belongs to the validation split.
    validation_row = ["u0", "late", str(1_700_000_000 + 8 * 86_400), "tv", "1", "0", ""]
    log = read_training_log(rewrite_impressions(train=lambda rows: [*rows, validation_row]))
    tables, _ = fit_tables(log, InputConfig())
    assert tables.vocabularies.values["scene"] == ["home", "search"]
    embedding_rows = tables.item_rows[tables.ids.find_rows(["late", "0"]), 0]
    assert embedding_rows.tolist() == [0, 1]  # row 0 is for items without an embedding


def test_running_item_rate_counts_only_earlier_events(impressions):
    log = read_training_log(impressions)
    all_rows = np.arange(len(log.item_indices))
    rates = compute_running_rates(log, all_rows)["rate of purchase"]
    is_purchase = log.labels[:, 1] == 1
    for row in range(0, len(rates), 37):
        timestamp = log.timestamps_us[row]
        is_prior_impression = (log.item_indices == log.item_indices[row]) & (log.timestamps_us < timestamp)
        is_prior_purchase = is_prior_impression & is_purchase & (log.label_timestamps_us["purchase"] < timestamp)
        expected = compute_smoothed_rate(is_prior_purchase.sum(), is_prior_impression.sum(), is_purchase.mean())
        assert rates[row] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "expected_edges"),
    [
        pytest.param([0] * 999 + [1], [1], id="skewed"),
        pytest.param([5] * 9, [], id="constant"),
        pytest.param([np.nan], [], id="all_missing"),
        pytest.param([*range(9), np.inf, np.nan], [1, 4, 7], id="non_finite"),
    ],
)
def test_bucket_edges_leave_no_bucket_empty(values, expected_edges):
    assert _compute_bucket_edges(np.array(values, float), 4) == expected_edges
