"""Tests of the latency gate, and of the sample size for its 99th percentile."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from genrec_deploy.verify import latency, timing
from tests.support import QUICK_VERIFY_OPTIONS, run_cli
from tests.verify.support import verify_bundle

pytestmark = pytest.mark.usefixtures("private_temp_directory")


def test_unmet_speedup_and_p99_limits_fail(bundle):
    result = verify_bundle(bundle, "--min-speedup", 1e6, "--max-p99-ms", 1e-6, code=4)

    assert result["parity"]["passed"]
    assert result["quality"] is None
    speedup_failure, p99_failure = result["latency"]["failures"]
    assert "times eager's speed, below the minimum of 1e+06" in speedup_failure
    assert "p99" in p99_failure


def test_speedup_below_one_is_labeled_slower(bundle, monkeypatch):
    rounds = {"bundle": [np.full(9, 0.004)] * 5, "eager": [np.full(9, 0.002)] * 5}
    monkeypatch.setattr(latency, "time_interleaved", lambda *_: rounds)

    assert "0.50x (slower)" in run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS).stdout


def test_p99_gate_reports_its_sample_size_and_threshold(bundle):
    gate = verify_bundle(bundle, "--max-p99-ms", 1e6)["latency"]

    assert gate["batches"][0]["bundle"]["calls"] >= 300
    (check,) = gate["checks"]
    assert check["threshold"] == 1e6
    assert check["passed"]


@pytest.mark.parametrize(
    ("slow_call_period", "expected_call_count", "should_pass"),
    [(None, 300, True), (250, 1000, True), (50, 560, False), (1, 21, False)],
)
def test_sample_grows_until_the_p99_is_decided(monkeypatch, slow_call_period, expected_call_count, should_pass):
    clock = SimpleNamespace(seconds=0.0)
    call_numbers = itertools.count(1)

    def simulate_call(_batch):
        is_slow = slow_call_period is not None and next(call_numbers) % slow_call_period == 0
        clock.seconds += 9 if is_slow else 1

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    call_seconds = timing.extend_for_p99(
        simulate_call, range(5), batch_size=2, call_seconds=np.ones(10), limit_seconds=2
    )

    assert len(call_seconds) == expected_call_count
    assert (np.percentile(call_seconds, 99) <= 2) == should_pass
