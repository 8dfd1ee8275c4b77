"""Tests of a whole `verify` run: every check on valid bundles, and the selection of the reference checkpoint."""

import pytest

from genrec_deploy.verify import memory
from genrec_deploy.verify.memory import PROCESS_STATUS_PATH  # imported before any fixture patches it
from tests.support import copy_and_modify_artifact, make_weight_scaler, run_cli, run_cli_expecting_error


def test_valid_bundles_pass_every_check(student, export_bundle, log_path, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS_STATUS_PATH", PROCESS_STATUS_PATH)  # enables the memory measurement
    bundles = [export_bundle(student, target) for target in ("onnx", "aoti")]
    timing_options = ("--batch", 1, "--batch", 20, "--concurrency", 3, "--seconds", 0.05)
    gate_options = ("--min-speedup", 1e-6, "--max-p99-ms", 1e9)

    report = run_cli("verify", *bundles, "--data", log_path, *timing_options, *gate_options, "--json").json()

    assert report["passed"]
    assert [result["target"] for result in report["bundles"]] == ["onnx", "aoti"]

    (leaderboard,) = report["rankings"]
    fastest, slowest = leaderboard["places"]
    assert leaderboard["fastest"] == fastest["bundle"]
    assert fastest["time"] == 1 < slowest["time"]

    for result in report["bundles"]:
        assert 0 < result["parity"]["worst_error"] < 1e-4
        assert result["parity"]["real_requests"] > 1000

        metrics = result["quality"]["figures"]
        assert metrics["bundle"] == pytest.approx(metrics["checkpoint"], abs=1e-3)
        assert metrics["cases"] == 1200

        (throughput,) = result["latency"]["concurrency"]
        assert throughput["callers"] == 3
        assert min(throughput["bundle"], throughput["eager"]) > 0

        comparisons = result["latency"]["batches"]
        assert [comparison["batch"] for comparison in comparisons] == [1, 20]
        for comparison in comparisons:
            for statistics in (comparison["bundle"], comparison["eager"]):
                assert 0 < statistics["p50_ms"] <= statistics["p95_ms"] <= statistics["p99_ms"]
                assert statistics["calls"] >= 10
                assert statistics["peak_memory_mb"] > 20


def test_source_checkpoint_that_changed_after_export_is_rejected(student, bundle, tmp_path):
    def link_modified_checkpoint(_directory, manifest):
        link = manifest.checkpoint.model_copy(update={"path": "../student"})
        return manifest.model_copy(update={"checkpoint": link})

    copy_and_modify_artifact(student, tmp_path / "student", make_weight_scaler("read_out.up.weight", 2))
    relinked_bundle = copy_and_modify_artifact(bundle, tmp_path / "bundle", link_modified_checkpoint)

    assert "has changed since" in run_cli_expecting_error("verify", relinked_bundle)
