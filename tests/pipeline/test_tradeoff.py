"""The `tradeoff` command, which measures quality and latency for each beam width and history length."""

import shutil

import pytest

from genrec_deploy.pipeline import tradeoff
from tests.support import RANKER_LIMITS, run_cli, run_cli_expecting_error


def test_full_history_row_matches_evaluate_at_the_same_beam_width(student, log_path):
    options = ("--data", log_path, "--beam", 3, "--json")
    rows = run_cli("tradeoff", student, *options, "--seconds", 0.01).json()["rows"]
    assert [(row["beam"], row["history"]) for row in rows] == [(3, 2), (3, 3), (3, 6)]

    short_history_ndcg = rows[0]["quality"]["ndcg@10"]
    full_history_ndcg = rows[2]["quality"]["ndcg@10"]
    expected_ndcg = run_cli("evaluate", student, *options, "--split", "validation").json()["ndcg@10"]
    assert full_history_ndcg == pytest.approx(expected_ndcg, abs=1e-3)
    assert short_history_ndcg != full_history_ndcg


def test_ranking_sweep_has_history_lengths_and_no_beam(ranker, export_bundle, impressions, monkeypatch):
    bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS)

    def copy_cached_bundle(_checkpoint, _target, output, *_options):
        shutil.copytree(bundle, output.path)

    monkeypatch.setattr(tradeoff, "export_bundle", copy_cached_bundle)
    command = ("tradeoff", ranker, "--data", impressions, "--seconds", 0.01)
    stdout = run_cli(*command, "--history", 1, "--history", 999).stdout
    header, short_history_row, full_history_row, *_ = map(str.split, stdout.splitlines())
    assert header[:3] == ["history", "AUC", "click"]
    assert short_history_row[0] == "1"
    assert full_history_row[0] == "40"  # the model's maximum
    assert short_history_row[1] != full_history_row[1]
    assert "has no beam" in run_cli_expecting_error(*command, "--beam", 5)
