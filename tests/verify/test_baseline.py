"""Tests of the baseline gate, which compares a bundle's speed and quality with those of a previous bundle."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from genrec_deploy.ranking.evaluation import metrics as ranking_metrics
from genrec_deploy.verify import baseline, timing
from genrec_deploy.verify.options import VerifyOptions
from tests.support import QUICK_VERIFY_OPTIONS, RANKER_LIMITS, patch_baseline_slowdown, run_cli, run_cli_expecting_error
from tests.verify.support import verify_bundle


@pytest.mark.parametrize(("time_ratio", "should_fail"), [(1, False), (1.2, True), (0.5, False)])
def test_timing_noise_does_not_change_the_result(monkeypatch, time_ratio, should_fail):
    """On a simulated clock, each round's speed varies by about 8%, and 2% of the calls take five times as long."""
    generator = np.random.default_rng(0)
    clock = SimpleNamespace(seconds=0.0, round_factor=1.0)

    def start_round(_cooldown_seconds):
        clock.round_factor = generator.lognormal(0, 0.08)

    def simulate_call(seconds):
        stall_factor = 5 if generator.random() < 0.02 else 1
        clock.seconds += seconds * clock.round_factor * stall_factor

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds, sleep=start_round))

    for _ in range(20):
        result = baseline.measure_slowdown(
            bundle_call=lambda _: simulate_call(0.002 * time_ratio),
            baseline_call=lambda _: simulate_call(0.002),
            batches=[[None]] * 8,
            options=VerifyOptions(),
        )
        assert (result.slowdown > 0.1 and result.least > 0) == should_fail
        assert result.least <= result.slowdown <= result.most


def test_slower_bundle_fails_unless_the_margin_allows_it(bundle, small_log_path, monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1.2)

    message = run_cli_expecting_error("verify", bundle, "--baseline", bundle, *QUICK_VERIFY_OPTIONS, code=4)
    assert "failed baseline: batch 2 takes 20.0% longer" in message

    result = verify_bundle(bundle, "--baseline", bundle, "--max-slowdown", 0.25, "--data", small_log_path)
    (delta,) = result["baseline"]["quality"]
    assert (delta["measure"], delta["loss"], delta["noise"]) == ("NDCG@10", 0, 0)


def test_quality_loss_fails_and_quality_gain_passes(bundle, data_directory, small_log_path, tmp_path, monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    codes_by_item = json.loads((data_directory / "catalog.json").read_text())
    wrong_codes_by_item = {str(item): codes_by_item[str(item + 1)] for item in range(0, 698, 6)}
    catalog_path = tmp_path / "catalog.json"
    catalog_path.write_text(json.dumps(codes_by_item | wrong_codes_by_item))
    degraded_bundle = tmp_path / "degraded"
    run_cli("catalog", bundle, "--catalog", catalog_path, "--allow-new-codes", "-o", degraded_bundle)
    options = ("--data", small_log_path, *QUICK_VERIFY_OPTIONS)

    message = run_cli_expecting_error("verify", degraded_bundle, "--baseline", bundle, *options, code=4)
    assert "failed baseline: NDCG@10 is" in message

    run_cli("verify", bundle, "--baseline", degraded_bundle, *options)


def test_ranker_is_compared_by_the_auc_of_each_label(ranker, export_bundle, rewrite_impressions, monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    fp32_bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS)
    int8_bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS, "--precision", "int8")
    impressions = rewrite_impressions(test=lambda rows: rows[: len(rows) // 4])
    options = ("--baseline", fp32_bundle, "--data", impressions, *QUICK_VERIFY_OPTIONS)

    # The exit code also depends on the quality gate, which this test does not cover.
    (result,) = run_cli("verify", int8_bundle, *options, "--json", code=None).json()["bundles"]

    assert result["parity"]["passed"]
    assert result["parity"]["worst_error"] > 1e-4
    assert result["baseline"]["passed"]
    actual = {delta["measure"]: delta["bundle"] for delta in result["baseline"]["quality"]}
    expected = {f"AUC of {label}": auc for label, auc in result["quality"]["figures"]["bundle"].items()}
    assert actual == pytest.approx(expected)


def test_delong_standard_error_matches_the_standard_deviation_over_samples():
    generator = np.random.default_rng(0)
    aucs = []
    standard_errors = []
    for _ in range(2000):
        labels = generator.random(400) < 0.3
        scores = (labels + generator.normal(size=400)).round(1)  # rounding creates ties
        auc, influences = ranking_metrics._compute_auc_influences(scores, labels)
        aucs.append(auc)
        standard_errors.append(np.linalg.norm(influences))

    assert auc == pytest.approx(roc_auc_score(labels, scores))
    assert np.mean(standard_errors) == pytest.approx(np.std(aucs), rel=0.05)


def test_margin_without_a_baseline_is_rejected(bundle):
    assert "Pass --baseline too" in run_cli_expecting_error("verify", bundle, "--max-slowdown", 0.5)
