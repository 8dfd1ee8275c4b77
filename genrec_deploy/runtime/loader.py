"""Loads a checkpoint in eager PyTorch, or a bundle by connecting its family's predictor to its target's runners."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from genrec_deploy.artifacts.manifest import Bundle, BundleManifest, Checkpoint, open_artifact
from genrec_deploy.artifacts.snapshot import ArtifactChangedError
from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import GateError, InputError, MachineError, format_value
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.graph import Runners
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.core.warm_up import LOAD_MEMORY_FRACTION, LOAD_SECONDS, SupportsWarmUp, check_budget
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target
from genrec_deploy.targets.bucketing import BucketedRunner

GOLDEN_OUTPUTS_FILENAME = "answers.json"
MAX_LOAD_ATTEMPTS = 10
PREFIX_CACHE_MEGABYTES = 256


@runtime_checkable
class SupportsPrefixCache(Protocol):
    """A model that can reuse its work on a request's history."""

    def enable_prefix_cache(self, max_bytes: int) -> None:
        """Start caching, within `max_bytes`."""


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    device: Device | None = None,
    *,
    warm_up_seconds: float = LOAD_SECONDS,
    prefix_cache_mb: int | None = None,
    **limits: Any,
) -> Any:
    """Load a bundle or a checkpoint, and return a model with a thread-safe `predict` method.

    Every file is checked against the manifest's hashes. A checkpoint runs in eager PyTorch, in fp32. A bundle runs on
    its target, and must first pass a smoke test: it replays its stored requests. If the
    artifact is replaced while it is loading, the new version is loaded.

    Args:
        path: The directory of a bundle or a checkpoint, or a symbolic link to one.
        threads: The number of CPU threads for one call. None selects the inference library's default.
        device: "cpu" or "cuda". A checkpoint defaults to "cpu". A bundle's device was fixed at export, so any other
            value is an error.
        warm_up_seconds: The time budget for capturing the CUDA graphs of the usual shapes. 0 skips that.
        prefix_cache_mb: The size of a ranker bundle's prefix cache, which 0 disables. The default is 256, or 0 in int8.
        **limits: Serving limits: `beam` and `max_batch` for a retrieval model, `max_batch` and `max_candidates` for a
            ranking model. A bundle's limits were fixed at export, so any other value is an error.

    Returns:
        A model whose `predict(requests)` takes a list of request dictionaries and returns one response dictionary
        for each. A retrieval model's `predict` also takes `k` and `exclude_seen`. A module's requests and
        responses are dictionaries of arrays.

    Raises:
        InputError: If an argument is invalid, or `path` is not an intact checkpoint or built bundle.
        MachineError: If this machine lacks the hardware or a library that the model needs.
        GateError: If a bundle fails its smoke test on this machine.

    Example:
        >>> model = genrec_deploy.load("bundle", threads=2)
        >>> responses = model.predict([{"history": ["17", "4"]}], k=5)
    """
    check_budget("warm_up_seconds", warm_up_seconds)
    if prefix_cache_mb is not None and (type(prefix_cache_mb) is not int or prefix_cache_mb < 0):
        raise InputError(f"prefix_cache_mb is {format_value(prefix_cache_mb)}. Pass an integer of at least 0.")

    def open_and_warm_up() -> Predictor:
        artifact = open_artifact(Path(path))
        model = open_model(artifact, threads, device, **limits)
        if _captures_cuda_graphs(artifact) and isinstance(model, SupportsWarmUp):
            model.warm_up_shapes(max_seconds=warm_up_seconds, max_memory_fraction=LOAD_MEMORY_FRACTION)
        if isinstance(artifact, Bundle) and isinstance(model, SupportsPrefixCache):
            # In int8, the rounding of a hit and of a miss can differ enough to select another expert.
            default_megabytes = 0 if artifact.manifest.precision == "int8" else PREFIX_CACHE_MEGABYTES
            if megabytes := default_megabytes if prefix_cache_mb is None else prefix_cache_mb:
                model.enable_prefix_cache(megabytes * 10**6)
        return model

    for _ in range(MAX_LOAD_ATTEMPTS - 1):
        with suppress(ArtifactChangedError):  # a command with `--force` replaced the artifact, so load the new version
            return open_and_warm_up()
    return open_and_warm_up()


def _captures_cuda_graphs(artifact: Checkpoint | Bundle) -> bool:
    if not isinstance(artifact, Bundle):
        return False
    return artifact.manifest.device == "cuda" and get_target(artifact.manifest.target).captures_cuda_graphs


def open_model(
    artifact: Checkpoint | Bundle, threads: int | None = None, device: Device | None = None, **limits: Any
) -> Predictor:
    """Return the model of an artifact that is already open. The arguments and errors are those of `load`."""
    if threads is not None and (type(threads) is not int or threads < 1):
        raise InputError(
            f"threads is {format_value(threads)}. Pass a positive integer, or None for the library's default."
        )
    if device not in (None, "cpu", "cuda"):
        raise InputError(f'device is {format_value(device)}. Pass "cpu" or "cuda".')

    if isinstance(artifact, Checkpoint):
        serving = get_family(artifact.manifest.family).serving
        return serving.load_eager_model(artifact, serving.resolve_limits(limits), device or "cpu", "fp32", threads)

    _check_exported_settings(artifact, device, limits)
    model = load_bundle_unchecked(artifact, threads)
    run_smoke_test(artifact, model)
    return model


def _check_exported_settings(bundle: Bundle, device: Device | None, limits: Json) -> None:
    """Raise InputError if `device` or any of `limits` differs from the value that `bundle` was exported with."""
    manifest = bundle.manifest
    resolve_limits = get_family(manifest.family).serving.resolve_limits
    requested = resolve_limits(manifest.limits | limits) | {"device": device or manifest.device}
    exported = resolve_limits(manifest.limits) | {"device": manifest.device}
    for name, value in exported.items():
        if requested[name] != value:
            raise InputError(f"{bundle.path} was exported with {name} {value}. For {requested[name]}, export it again.")


def check_machine(bundle: Bundle) -> None:
    """Check that `bundle` can run on this machine, without loading any of its native code.

    Raises:
        MachineError: If this machine does not meet the requirements of the bundle's target.
        InputError: If it does, but the bundle's build was deferred and has not been run.
    """
    manifest = bundle.manifest
    try:
        get_target(manifest.target).check_run(manifest.device, manifest.built_for)
    except MachineError as error:
        build_hint = "" if manifest.built_for else " It needs `genrec-deploy build` there first."
        raise MachineError(f"cannot run {bundle.path} ({manifest.target}): {error}{build_hint}") from None
    bundle.check_built()


def load_bundle_unchecked(bundle: Bundle, threads: int | None) -> Predictor:
    """Return the bundle's model without running the smoke test."""
    return build_model(bundle, load_runners(bundle, threads))


def load_runners(bundle: Bundle, threads: int | None) -> Runners:
    """Load each of the bundle's compiled graphs, and return the runners by graph name."""
    check_machine(bundle)
    manifest = bundle.manifest
    target = get_target(manifest.target)
    with bundle.snapshot.guard_reads():
        return target.load_runners(manifest.graphs, bundle.directory, manifest.device, manifest.precision, threads)


def build_model(bundle: Bundle, runners: Runners) -> Predictor:
    """Return a model that encodes requests with the bundle's tables, and runs `runners` as its graphs."""
    manifest = bundle.manifest
    if manifest.device == "cuda":
        runners = {name: BucketedRunner(manifest.graphs[name], runner) for name, runner in runners.items()}
    with bundle.snapshot.guard_reads():
        return get_family(manifest.family).serving.load_compiled_model(bundle, runners)


def get_smoke_test_tolerance(manifest: BundleManifest) -> Tolerance:
    """Return the manifest's smoke test tolerance if it has one, and otherwise the family's for its precision."""
    return manifest.smoke_test_tolerance or get_family(manifest.family).serving.tolerances[manifest.precision]


def read_golden_outputs(bundle: Bundle) -> Json:
    """Return the "requests" that `bundle` stores for its smoke test, with eager PyTorch's "responses"."""
    with bundle.snapshot.guard_reads():
        return json.loads((bundle.directory / GOLDEN_OUTPUTS_FILENAME).read_bytes())


def compare_golden_outputs(bundle: Bundle, model: Predictor) -> ParityResult:
    """Run the bundle's stored requests on `model`, and compare its responses with the stored ones."""
    golden_outputs = read_golden_outputs(bundle)
    serving = get_family(bundle.manifest.family).serving
    return serving.check_golden_outputs(model, golden_outputs, get_smoke_test_tolerance(bundle.manifest))


def run_smoke_test(bundle: Bundle, model: Predictor) -> None:
    """Raise GateError unless `model` reproduces the bundle's stored responses within the smoke test tolerance.

    This also warms up the model before callers use it from several threads.
    """
    manifest = bundle.manifest
    failures = compare_golden_outputs(bundle, model).list_failures(get_smoke_test_tolerance(manifest))
    if failures:
        hint = "Try another --target" if manifest.precision == "fp32" else "Try --precision fp32"
        raise GateError(
            f"the {manifest.target} bundle's outputs do not match eager PyTorch on this machine: {failures[0]}. {hint}."
        )
