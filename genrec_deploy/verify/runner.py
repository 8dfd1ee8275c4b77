"""Runs the checks on each bundle, in order: parity, quality, latency, and the comparison with a baseline bundle."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path

from genrec_deploy.artifacts.manifest import Bundle, Checkpoint, open_bundle
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import require_protocol
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.parity_plan import ParityPlan
from genrec_deploy.data.source import DataSource
from genrec_deploy.runtime.loader import build_model, check_machine, load_runners
from genrec_deploy.runtime.reference import open_bundle_reference
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.baseline import check_baseline
from genrec_deploy.verify.latency import build_workload, check_latency
from genrec_deploy.verify.leaderboard import VerifiedBundle, measure_leaderboards
from genrec_deploy.verify.memory import add_peak_memory
from genrec_deploy.verify.options import VerifyOptions
from genrec_deploy.verify.parity.check import build_data_cases, check_parity
from genrec_deploy.verify.parity.replay import read_failed_case
from genrec_deploy.verify.quality import EvalData, check_quality, load_eval_data
from genrec_deploy.verify.schema import BundleResult, Gate, ParityGate, QualityGate, Report

MAX_QUALITY_REQUESTS = 50_000  # requests; a larger test split is replaced by a seeded sample of this size


def verify_bundles(
    paths: Sequence[Path],
    options: VerifyOptions,
    source: DataSource | None = None,
    checkpoint_path: Path | None = None,
    threads: int | None = None,
    replay_directory: Path | None = None,
    baselines: Mapping[Path, Path] | None = None,
) -> Report:
    """Check each bundle in `paths`, and rank the bundles of each family by speed. A failed gate does not raise.

    Args:
        paths: The bundles' directories.
        options: What to measure, and the thresholds.
        source: Data for the quality gate, which also supplies real requests to the other checks.
        checkpoint_path: The reference, or a factory's name. None selects each bundle's source checkpoint.
        threads: The number of intra-op threads. None selects PyTorch's current number.
        replay_directory: A directory that a parity failure saved. Only its batch is run, and only parity is checked.
        baselines: The path of a previous bundle to compare with, by the path of the bundle.

    Raises:
        InputError: The arguments conflict, an artifact is invalid, or a baseline is of another family than its bundle.
        MachineError: This host cannot run a bundle or a baseline.
    """
    if replay_directory and (source or baselines or options != VerifyOptions()):
        raise InputError("--replay checks the parity of one batch alone. Leave out --data and the latency options.")
    bundles = [open_bundle(path) for path in paths]
    baseline_bundles = {path: open_bundle(baseline_path) for path, baseline_path in (baselines or {}).items()}
    for bundle in [*bundles, *baseline_bundles.values()]:
        check_machine(bundle)
        if source:
            require_protocol(get_family(bundle.manifest.family).evaluation)
        baseline = baseline_bundles.get(bundle.path)
        if baseline and baseline.manifest.family != bundle.manifest.family:
            raise InputError(f"{baseline.path} is a {baseline.manifest.family} model, and {bundle.path} is not.")
    checkpoints = [open_bundle_reference(bundle, checkpoint_path) for bundle in bundles]

    import torch

    threads = threads or torch.get_num_threads()
    verified_bundles = []
    for bundle, checkpoint in zip(bundles, checkpoints, strict=True):
        baseline = baseline_bundles.get(bundle.path)
        verified = _run_checks(bundle, checkpoint, baseline, options, source, threads, replay_directory)
        gc.collect()  # frees both models before a subprocess loads them again
        with bundle.snapshot.guard_reads():
            verified_bundles.append(_measure_memory(verified, checkpoint))
    leaderboards = [] if replay_directory else measure_leaderboards(verified_bundles, threads, options.seconds)
    return Report(bundles=[verified.result for verified in verified_bundles], rankings=leaderboards)


def _run_checks(
    bundle: Bundle,
    checkpoint: Checkpoint,
    baseline: Bundle | None,
    options: VerifyOptions,
    source: DataSource | None,
    threads: int,
    replay_directory: Path | None,
) -> VerifiedBundle:
    """Load `bundle` and `checkpoint`, and run every check. The result holds no reference to either model."""
    manifest = bundle.manifest
    family = get_family(manifest.family)
    log_info(f"verifying {bundle.path}")
    runners = load_runners(bundle, threads)
    model = build_model(bundle, runners)
    eager = family.serving.load_eager_model(checkpoint, manifest.limits, manifest.device, "fp32", threads, bundle)

    data_or_failure = load_eval_data(family, model, source, MAX_QUALITY_REQUESTS) if source else None
    eval_data = data_or_failure if isinstance(data_or_failure, EvalData) else None
    quality = data_or_failure if isinstance(data_or_failure, QualityGate) else None
    data_requests = eval_data.eval_set.requests if eval_data else None

    if replay_directory:
        plan = ParityPlan([])
        data_cases = [read_failed_case(replay_directory)]
    else:
        plan = family.verification.plan_parity(model, eager)
        data_cases = plan.data_cases + build_data_cases(data_requests or [])
    parity = check_parity(bundle, runners, model, eager, plan, data_cases)

    workload = None
    latency = None
    baseline_gate = None
    if parity.passed and not replay_directory:  # the quality and the speed of incorrect outputs are irrelevant
        if eval_data:
            quality = check_quality(family, model, eager, eval_data, options.exclude_seen)
        if manifest.precision not in ("fp32", "int8"):  # eager has no int8 mode, so int8 is timed against fp32
            eager = family.serving.load_eager_model(
                checkpoint, manifest.limits, manifest.device, manifest.precision, threads, bundle
            )
        workload = build_workload(bundle, model, eager, data_requests, options)
        latency = check_latency(bundle, model, eager, workload, threads, options)
        if baseline:
            baseline_gate = check_baseline(model, baseline, eval_data, threads, options)

    optional_gates = {"quality": quality, "latency": latency, "baseline": baseline_gate}
    not_run = _explain_skipped_checks(optional_gates, parity.passed, is_replay=replay_directory is not None)
    if not family.evaluation:
        not_run["quality"] = f"the {family.name} family has no quality metrics"
    result = BundleResult(
        bundle=str(bundle.path),
        checkpoint=str(checkpoint.path),
        **manifest.model_dump(include={"sha256", "family", "model", "target", "device", "precision"}),
        notes=_list_notes(bundle, checkpoint, parity),
        parity=parity,
        quality=quality,
        latency=latency,
        baseline=baseline_gate,
        not_run=not_run,
    )
    return VerifiedBundle(bundle, result, workload)


def _measure_memory(verified: VerifiedBundle, checkpoint: Checkpoint) -> VerifiedBundle:
    """Return `verified` with both models' peak memory in its latency gate, if it was timed."""
    if verified.result.latency is None or verified.workload is None:
        return verified
    latency = add_peak_memory(verified.result.latency, verified.bundle, checkpoint, verified.workload)
    return VerifiedBundle(verified.bundle, verified.result.model_copy(update={"latency": latency}), verified.workload)


def _list_notes(bundle: Bundle, checkpoint: Checkpoint, parity: ParityGate) -> list[str]:
    """Return the warnings that the report shows but that do not fail the bundle."""
    manifest = bundle.manifest
    notes = []
    if checkpoint.manifest.sha256 != manifest.checkpoint.sha256:
        notes.append(f"{checkpoint.path} is not the checkpoint that this bundle was exported from.")
    if manifest.catalogue and manifest.catalogue.recoded:
        notes.append("some of this bundle's items have other codes than the model was trained on.")
    for coverage in parity.coverage:
        uncovered_count = coverage.total - coverage.covered
        if uncovered_count > 0:
            notes.append(f"no generated request reaches {uncovered_count:,} of the {coverage.total:,} {coverage.name}.")
    return notes


def _explain_skipped_checks(gates: Mapping[str, Gate | None], parity_passed: bool, is_replay: bool) -> dict[str, str]:
    """Return why each check whose gate is None did not run, by the check's name."""
    skipped_names = [name for name, gate in gates.items() if gate is None]
    if not parity_passed:
        return dict.fromkeys(skipped_names, "parity failed")
    if is_replay:
        return dict.fromkeys(skipped_names, "--replay checks parity alone")
    return {name: "no --data was given" if name == "quality" else "no --baseline was given" for name in skipped_names}
