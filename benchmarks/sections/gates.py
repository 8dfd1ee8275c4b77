"""The false positive and false negative rates of the baseline gate's latency check."""

import time
from collections.abc import Iterator
from typing import Any

from benchmarks.common import Row
from benchmarks.sections import models
from benchmarks.workspace import Workspace
from genrec_deploy.artifacts.manifest import open_bundle
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.logging import suppress_logging
from genrec_deploy.core.schema import Json
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.verify.baseline import check_baseline
from genrec_deploy.verify.options import VerifyOptions

TRIAL_COUNT = 20
BATCH_SIZE = 8
INJECTED_SLOWDOWNS = {"itself": 0.0, "itself, with a 20% slowdown injected": 0.2}


def _inject_slowdown(model: Predictor, slowdown: float) -> None:
    """Make each `predict` call of `model` busy-wait for the fraction `slowdown` of its duration."""
    original_predict = model.predict

    def predict(*arguments: Any, **options: Any) -> list[Json]:
        start = time.perf_counter()
        responses = original_predict(*arguments, **options)
        deadline = start + (time.perf_counter() - start) * (1 + slowdown)
        while time.perf_counter() < deadline:
            pass
        return responses

    model.predict = predict  # type: ignore[method-assign]


def count_baseline_failures(workspace: Workspace) -> Iterator[Row]:
    """Yield how often a bundle fails the gate against itself, with and without an injected slowdown.

    Each trial loads both models again.
    """
    bundle = open_bundle(workspace.export_bundle(models.init_random_student(workspace)))
    options = VerifyOptions(batches=(BATCH_SIZE,))
    for label, injected_slowdown in INJECTED_SLOWDOWNS.items():
        gates = []
        with suppress_logging():
            for _ in range(TRIAL_COUNT):
                model = open_model(bundle, workspace.threads)
                _inject_slowdown(model, injected_slowdown)
                gates.append(check_baseline(model, bundle, None, workspace.threads, options))
        failure_count = sum(not gate.passed for gate in gates)
        slowdowns = [comparison.slowdown for gate in gates for comparison in gate.speed]
        yield {
            "Student bundle compared with": label,
            "Failures": f"{failure_count} of {TRIAL_COUNT}",
            "Measured slowdown": f"{min(slowdowns):.0%} to {max(slowdowns):.0%}",
        }
