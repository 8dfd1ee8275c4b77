"""Tests of the quality gate on a retrieval bundle."""

import json

import pytest

from genrec_deploy.retrieval.evaluation import metrics
from genrec_deploy.retrieval.inference.compiled import CompiledRetriever
from tests.support import run_cli
from tests.verify.support import verify_bundle

pytestmark = pytest.mark.usefixtures("private_temp_directory")


def test_exclude_seen_gives_the_metrics_of_evaluate(bundle, small_log_path):
    data_options = ("--data", small_log_path)

    actual = verify_bundle(bundle, *data_options, "--exclude-seen")["quality"]["figures"]

    expected = run_cli("evaluate", bundle, *data_options, "--exclude-seen", "--json").json()
    assert actual["bundle"]["ndcg@10"] == expected["ndcg@10"]
    assert actual["popularity"] == expected["popularity"]
    assert actual["covisitation"] == expected["covisitation"]
    actual_buckets = [(bucket["cases"], bucket["bundle"]) for bucket in actual["by_history_length"]]
    assert actual_buckets == [(bucket["cases"], bucket["model"]) for bucket in expected["by_history_length"]]
    assert sum(user_count for user_count, _ in actual_buckets) == expected["cases"]
    metrics_with_seen_items = run_cli("evaluate", bundle, *data_options, "--json").json()
    assert expected["ndcg@10"] != metrics_with_seen_items["ndcg@10"]
    assert expected["covisitation"] != metrics_with_seen_items["covisitation"]


@pytest.mark.parametrize(
    ("sequences", "expected_message"),
    [
        ({user: [1, 2, 3] for user in range(20)}, "too few to compare the bundle with its checkpoint"),
        ({user: ["secret", "private", 1] for user in range(300)}, "that the catalog lacks"),
        ({user: [699, 699, user, user, 699] for user in range(300)}, "not measurably better than popularity"),
    ],
    ids=["too few users", "unknown items", "no better than popularity"],
)
def test_inconclusive_data_fails_without_exposing_item_ids(bundle, tmp_path, sequences, expected_message):
    log_path = tmp_path / "log.json"
    log_path.write_text(json.dumps(sequences))

    result = verify_bundle(bundle, "--data", log_path, code=4)

    assert expected_message in " ".join(result["quality"]["failures"])
    assert "secret" not in json.dumps(result)


def test_ndcg_below_the_checkpoint_fails(bundle, small_log_path, monkeypatch):
    compute_ranks = metrics.compute_ranks

    def compute_worse_ranks_for_bundle(model, *arguments):
        ranks = compute_ranks(model, *arguments)
        return ranks + 1 if isinstance(model, CompiledRetriever) else ranks

    monkeypatch.setattr(metrics, "compute_ranks", compute_worse_ranks_for_bundle)

    result = verify_bundle(bundle, "--data", small_log_path, code=4)

    assert "over 1% from the checkpoint's" in result["quality"]["failures"][0]
