"""Measures quality against latency over beam widths and history lengths, on the target that will serve."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import EvalSet, Family, Predictor
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.export import export_bundle, validate_export_options
from genrec_deploy.runtime.loader import load, open_model
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target
from genrec_deploy.verify.timing import sample_batches, time_interleaved

DEFAULT_BEAMS = (10, 20, 50)


@dataclass(frozen=True)
class SweepOptions:
    """The settings to compare, and how to measure each."""

    beams: Sequence[int] = ()  # empty selects DEFAULT_BEAMS, for a model that has a beam
    histories: Sequence[int] = ()  # empty selects a quarter, a half and all of the model's maximum history
    batch: int = 1  # requests per timed call
    sample: int = 5000  # the maximum number of validation requests
    seconds: float = 0.5  # the timing duration for each beam width and history length
    threads: int | None = None


@dataclass(frozen=True)
class TradeoffRow:
    """One beam width and history length. `quality` has the metrics of `evaluate`, and times are per call."""

    beam: int | None
    history: int
    quality: Json
    mean_ms: float
    p99_ms: float


@dataclass(frozen=True)
class TradeoffResult:
    """The result of `tradeoff`. `requests` is the number of validation requests."""

    family: str
    target: str
    precision: Precision
    batch: int
    requests: int
    rows: list[TradeoffRow]


def measure_tradeoff(
    checkpoint_path: Path,
    source: DataSource,
    target: str,
    device: Device | None,
    precision: Precision,
    sweep: SweepOptions,
) -> TradeoffResult:
    """Evaluate and time each combination of beam width and history length.

    It uses the validation split, because the user chooses settings from the result. The beam width is compiled into
    a graph, so each width gets a temporary bundle.
    """
    checkpoint = open_checkpoint(checkpoint_path)
    family = get_family(checkpoint.manifest.family)
    eager = open_model(checkpoint)
    limit_variants = _list_limit_variants(family, sweep.beams)
    get_target(target).check_run(validate_export_options(target, device, precision))
    eval_set = family.evaluation.load_eval_set(source, eager, "validation", sweep.sample)
    eval_sets_by_history = _truncate_eval_set(family, eager, eval_set, sweep.histories)

    untimed_rows = []
    calls: dict[str, Callable[[int], object]] = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        for index, limits in enumerate(limit_variants):
            bundle_path = Path(scratch_directory, str(index))
            export_bundle(checkpoint_path, target, ArtifactWriter(bundle_path), device, precision, **limits)
            model = load(bundle_path, sweep.threads, warm_up_seconds=0)
            for history, truncated_set in eval_sets_by_history.items():
                log_info(f"evaluating with {history} events")
                quality = family.evaluation.evaluate_model(model, truncated_set)
                untimed_rows.append(TradeoffRow(limits.get("beam"), history, quality, math.nan, math.nan))
                batches = sample_batches(truncated_set.requests, sweep.batch)
                calls[f"{index}, {history}"] = _make_batch_caller(family, model, batches)
        log_info("timing the settings side by side")
        rounds_by_call = time_interleaved(calls, range(len(batches)), sweep.seconds)

    rows = []
    for row, rounds in zip(untimed_rows, rounds_by_call.values(), strict=True):
        call_ms = np.concatenate(rounds) * 1e3
        rows.append(replace(row, mean_ms=float(call_ms.mean()), p99_ms=float(np.percentile(call_ms, 99))))
    return TradeoffResult(family.name, target, precision, sweep.batch, len(eval_set.requests), rows)


def _list_limit_variants(family: Family, beams: Sequence[int]) -> list[Json]:
    """Return the serving limits of each bundle to export: one per beam width, or one if the family has no beam."""
    if "beam" in family.serving.resolve_limits({}):
        return [family.serving.resolve_limits({"beam": beam}) for beam in sorted(set(beams or DEFAULT_BEAMS))]
    if beams:
        raise InputError(f"a {family.name} model has no beam. Remove --beam.")
    return [{}]


def _truncate_eval_set(
    family: Family, eager: Predictor, eval_set: EvalSet, histories: Sequence[int]
) -> dict[int, EvalSet]:
    """Return `eval_set` truncated to each history length, by that length. Lengths past the model's limit merge."""
    _, max_history = family.evaluation.truncate_histories(eager, eval_set, None)
    default_histories = [math.ceil(max_history / 4), math.ceil(max_history / 2), max_history]
    eval_sets = {}
    for requested_history in sorted(histories or default_histories):
        truncated_set, history = family.evaluation.truncate_histories(eager, eval_set, requested_history)
        eval_sets[history] = truncated_set
    return eval_sets


def _make_batch_caller(family: Family, model: Predictor, batches: list[list[Json]]) -> Callable[[int], object]:
    """Return a function that predicts the batch with a given index."""
    options = family.serving.get_predict_options(model)
    return lambda index: model.predict(batches[index], **options)
