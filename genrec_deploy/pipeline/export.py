"""Exports a checkpoint as a bundle, and builds the engines of a deferred bundle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from genrec_deploy.artifacts.manifest import (
    Bundle,
    BundleManifest,
    Checkpoint,
    CheckpointLink,
    copy_files,
    open_bundle,
    write_manifest,
)
from genrec_deploy.artifacts.snapshot import Snapshot
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import Error, InputError, MachineError, get_first_line, get_root_cause
from genrec_deploy.core.family import Family, Predictor
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import encode_json
from genrec_deploy.runtime.loader import GOLDEN_OUTPUTS_FILENAME, check_machine, load_bundle_unchecked, run_smoke_test
from genrec_deploy.runtime.reference import open_reference
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target


def validate_export_options(
    name: str, device: Device | None, precision: Precision, defer_build: bool = False, no_plugins: bool = False
) -> Device:
    """Return `device`, or else the default of the target `name`, if this machine can export with these options.

    Raises:
        InputError: The target does not support one of the options.
        MachineError: This machine lacks the target's library, compiler or GPU.
    """
    target = get_target(name)
    device = device or next(iter(target.precisions))
    if precision not in target.precisions.get(device, ()):
        supported = "; ".join(f"{', '.join(precisions)} on {key}" for key, precisions in target.precisions.items())
        raise InputError(f"{name} does not support {precision} on {device}. It supports {supported}.")
    if no_plugins and not target.has_plugins:
        raise InputError(f"{name} uses no plugins. Remove --no-plugins.")
    if defer_build:
        if not target.supports_deferred_build:
            raise InputError(f"{name} has no separate build to defer. Remove --defer-build.")
        return device
    try:
        target.check_build(device)
    except MachineError as error:
        message = f"cannot export to {name}: {error}"
        if target.supports_deferred_build:
            message += " Or pass --defer-build, and run `genrec-deploy build` on the GPU host."
        raise MachineError(message) from None
    return device


def export_bundle(
    checkpoint_path: Path,
    target_name: str,
    output: ArtifactWriter,
    device: Device | None = None,
    precision: Precision = "fp32",
    defer_build: bool = False,
    no_plugins: bool = False,
    **limit_overrides: Any,
) -> None:
    """Compile a checkpoint for one target, run the smoke test if this machine can, and write the bundle.

    `checkpoint_path` may be the name of a factory. `limit_overrides` are the family's serving limits, such as
    `max_batch`.
    """
    output.check_destination("bundle", checkpoint_path)
    checkpoint = open_reference(checkpoint_path)
    family = get_family(checkpoint.manifest.family)
    target = get_target(target_name)
    limits = family.serving.resolve_limits(limit_overrides)
    device = validate_export_options(target_name, device, precision, defer_build, no_plugins)
    eager = family.serving.load_eager_model(checkpoint, limits, "cpu", "fp32", None)

    with output.stage_directory("bundle") as bundle_directory:
        write_tables(family, eager, bundle_directory)
        family.export.save_embeddings(eager, bundle_directory)
        graphs = family.export.build_graphs(eager, precision, target.supports_data_dependent_shapes(device))
        for name, graph in graphs.items():
            log_info(f"exporting the {name} graph to {target.name} ({precision}, {device})")
            with _convert_compiler_errors(family, target.name):
                target.write_graph(graph, bundle_directory / name, device, target.has_plugins and not no_plugins)
        signatures = {name: graph.signature for name, graph in graphs.items()}
        if len(signatures) > 1:
            target.share_weights(signatures, bundle_directory, device)
        manifest = BundleManifest(
            **checkpoint.manifest.model_dump(include={"family", "model", "config"}),
            target=target.name,
            device=device,
            precision=precision,
            limits=limits,
            graphs=signatures,
            checkpoint=build_checkpoint_link(checkpoint, output),
        )
        del graph, graphs  # frees their weights before the smoke test's reference model allocates its copy
        manifest = add_smoke_test_tolerance(bundle_directory, manifest, eager)
        if not defer_build:
            with _convert_compiler_errors(family, target.name):
                manifest = _build_and_smoke_test(bundle_directory, manifest)
        write_manifest(bundle_directory, manifest)


@contextmanager
def _convert_compiler_errors(family: Family, target_name: str) -> Iterator[None]:
    """Convert a compiler's exception into InputError if the model is the user's code, and otherwise let it pass."""
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:
        if not family.factory:
            raise
        raise InputError(
            f"{target_name} cannot compile the module: {get_first_line(get_root_cause(error)).rstrip('.')}. "
            "Replace the unsupported operator, or try another --target."
        ) from error


def build_engines(bundle_path: Path) -> None:
    """Build a TensorRT bundle's engines for this machine, in a copy that then replaces the bundle."""
    bundle = open_bundle(bundle_path)
    target = get_target(bundle.manifest.target)
    if not target.supports_deferred_build:
        raise InputError(
            f"{bundle_path} is a finished {target.name} bundle. Only TensorRT bundles have a separate build."
        )
    try:
        target.check_build(bundle.manifest.device)
    except MachineError as error:
        raise MachineError(f"cannot build {bundle_path} ({target.name}): {error}") from None
    with ArtifactWriter(bundle_path, force=True).stage_directory("bundle") as bundle_directory:
        copy_files(bundle, bundle_directory)
        write_manifest(bundle_directory, _build_and_smoke_test(bundle_directory, bundle.manifest))


def write_tables(family: Family, eager: Predictor, bundle_directory: Path) -> None:
    """Write the files of a bundle that depend on its catalog: the tables and the golden outputs."""
    family.export.save_tables(eager, bundle_directory)
    (bundle_directory / GOLDEN_OUTPUTS_FILENAME).write_text(encode_json(family.export.build_golden_outputs(eager)))


def add_smoke_test_tolerance(bundle_directory: Path, manifest: BundleManifest, eager: Predictor) -> BundleManifest:
    """Return `manifest` with the tolerance for the golden outputs that `write_tables` stored in `bundle_directory`.

    In reduced precision, this builds the export modules and runs the stored requests, to measure the rounding error.
    """
    from genrec_deploy.verify.parity.rounding import measure_smoke_test_tolerance  # imports torch

    bundle = Bundle(bundle_directory, manifest, Snapshot.from_path(bundle_directory))
    return manifest.model_copy(update={"smoke_test_tolerance": measure_smoke_test_tolerance(bundle, eager)})


def build_checkpoint_link(checkpoint: Checkpoint, output: ArtifactWriter) -> CheckpointLink:
    """Return the checkpoint's hash, and its path relative to the bundle that `output` writes.

    For a factory, the path is its name without directories, which only messages use.
    """
    if get_family(checkpoint.manifest.family).factory:
        return CheckpointLink(sha256=checkpoint.manifest.sha256, path=checkpoint.path.name)
    relative_path = Path(os.path.relpath(checkpoint.directory, output.path.resolve())).as_posix()
    return CheckpointLink(sha256=checkpoint.manifest.sha256, path=relative_path)


def run_build_smoke_test(bundle_directory: Path, manifest: BundleManifest) -> BundleManifest:
    """Run a new bundle's smoke test if this machine can load it, and return `manifest` with `replayed` set to that.

    Raises:
        GateError: The bundle's responses differ from its golden outputs.
    """
    bundle = Bundle(bundle_directory, manifest, Snapshot.from_path(bundle_directory))
    try:
        check_machine(bundle)
    except Error:
        return manifest.model_copy(update={"replayed": False})
    run_smoke_test(bundle, load_bundle_unchecked(bundle, None))
    return manifest.model_copy(update={"replayed": True})


def _build_and_smoke_test(bundle_directory: Path, manifest: BundleManifest) -> BundleManifest:
    """Run the target's build step for each graph, and return `manifest` with the platform and smoke test status."""
    target = get_target(manifest.target)
    for name, signature in manifest.graphs.items():
        target.build_engine(signature, bundle_directory / name, manifest.precision)
    manifest = manifest.model_copy(update={"built_for": target.get_platform(manifest.device)})
    return run_build_smoke_test(bundle_directory, manifest)
