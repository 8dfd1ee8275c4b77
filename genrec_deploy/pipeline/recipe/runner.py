"""Runs a recipe: executes its steps, verifies its bundles, and releases them if every gate passes."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from genrec_deploy.artifacts.atomic import replace_file
from genrec_deploy.artifacts.config_files import list_builtin_files, read_toml, resolve_config_path
from genrec_deploy.artifacts.manifest import open_bundle, read_manifest
from genrec_deploy.core.errors import InputError, MachineError
from genrec_deploy.core.family import CatalogDiff
from genrec_deploy.core.logging import get_process_info
from genrec_deploy.pipeline.recipe.cache import RECORD_FILENAME, StepCache, read_record
from genrec_deploy.pipeline.recipe.plan import RecipePlan
from genrec_deploy.pipeline.recipe.release_quality import resolve_missing_quality
from genrec_deploy.pipeline.recipe.releases import Release, ReleaseStore
from genrec_deploy.pipeline.recipe.result import RecipeResult, ReleaseResult, StepResult
from genrec_deploy.pipeline.recipe.schema import Recipe
from genrec_deploy.pipeline.recipe.steps.base import RunContext, order_steps
from genrec_deploy.runtime.loader import check_machine
from genrec_deploy.verify import reports
from genrec_deploy.verify.options import VerifyOptions
from genrec_deploy.verify.runner import verify_bundles
from genrec_deploy.verify.schema import Report

LOCK_FILENAME = f"{RECORD_FILENAME}.lock"


def run_recipe(name: str, output_directory: Path | None = None, force: bool = False) -> RecipeResult:
    """Run a recipe, and write its reports. A failed gate raises no error: it is listed in the result's `failures`.

    Args:
        name: The name of a built-in recipe, or the path of a TOML file.
        output_directory: Where to write the artifacts and reports. The default is the recipe's directory under runs/.
        force: Whether to run every step, and to allow a release that omits bundles of another recipe's release.

    Raises:
        InputError: The recipe or its data is invalid, or a concurrent run conflicts with this one.
        MachineError: This machine cannot build or run one of the bundles.
    """
    if get_process_info().world_size > 1:
        raise InputError("a recipe runs in one process. Under torchrun, call `train` and `distill`.")
    builtin_recipes = list_builtin_files("pipeline/recipe/builtin")
    recipe_path = resolve_config_path(name, builtin_recipes, "recipe")
    recipe_name = recipe_path.stem
    recipe = read_toml(Recipe, recipe_path)

    # A built-in recipe names the user's files, so its paths are relative to the working directory.
    base_directory = Path() if name in builtin_recipes else recipe_path.parent
    if output_directory is None:
        output_directory = _find_default_output_directory(recipe_path.resolve())
    else:
        _check_output_directory(output_directory, force)
    context = RunContext(recipe, base_directory, output_directory)
    releases = ReleaseStore(context.resolve_optional_path(recipe.release.folder) or output_directory / "releases")

    current = releases.get_current()
    plan = RecipePlan(context)
    cache = StepCache(output_directory, recipe_path.resolve(), force)
    steps = order_steps(plan.steps)
    _check_can_replace_release(plan, recipe_name, current, force)
    cache.check_steps(steps)

    with _lock_output_directory(output_directory):
        cache.sync_records()
        for report_path in reports.list_report_paths(output_directory):
            report_path.unlink(missing_ok=True)  # a previous run's reports must not describe this run's bundles
        step_results = [cache.run_step(step) for step in steps]

        # A catalog update is derived from the release that it read, so that release must still be current when it is
        # published. Any other run is compared with whichever release is current now.
        if not recipe.catalog:
            current = releases.get_current()
        _check_can_replace_release(plan, recipe_name, current, force)
        failures = [message for student in recipe.students for message in cache.get_result(student.name) or []]
        failures += releases.find_rollback_conflicts(plan.bundles)
        report = _verify_groups(plan, releases, current, failures)

        release_result = None
        if plan.bundles and report.passed:
            release = releases.publish(report, recipe_name, current, recipe.release)
            release_result = ReleaseResult(path=str(release.path), new=release != current)
        result = _build_result(plan, cache, step_results, report, release_result)
        _write_reports(result, output_directory)
    return result


def _find_default_output_directory(recipe_path: Path) -> Path:
    """Return the first of runs/NAME, runs/NAME-2, ... that does not exist or that this recipe wrote."""
    directory = Path("runs", recipe_path.stem)
    suffixes = itertools.count(2)
    while directory.exists() and (read_record(directory) or {}).get("recipe") != str(recipe_path):
        directory = Path("runs", f"{recipe_path.stem}-{next(suffixes)}")
    return directory


def _check_output_directory(directory: Path, force: bool) -> None:
    """Raise `InputError` unless `directory` is new, unused, or the output of an earlier run."""
    if not directory.exists():
        return
    if directory.is_dir() and (read_record(directory) or _is_unused(directory)):
        return
    if not (directory / RECORD_FILENAME).exists():
        raise InputError(f"{directory} already exists. It is not an earlier run, so choose another -o.")
    if not force:
        raise InputError(
            f"{directory} has no readable record of its steps. "
            "Pass --force to replace its artifacts, or choose another -o."
        )


def _is_unused(directory: Path) -> bool:
    """Return whether `directory` is empty, apart from the files that a run creates before its first record."""
    return all(path.name in (LOCK_FILENAME, f".{RECORD_FILENAME}.partial") for path in directory.iterdir())


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its run lock. Raise `InputError` without waiting if another run holds it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = FileLock(directory / LOCK_FILENAME).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is using {directory}. Wait for it, or choose another -o.") from None
    with acquired_lock:
        yield


def _check_can_replace_release(plan: RecipePlan, recipe_name: str, current: Release | None, force: bool) -> None:
    """Raise an error if the run would drop another recipe's bundle, or if this machine cannot run a baseline."""
    if not plan.bundles or not current:
        return
    bundle_names = {bundle.name for bundle in plan.bundles}
    dropped_names = current.bundle_hashes.keys() - bundle_names
    if dropped_names and current.recipe_name != recipe_name and not force:
        raise InputError(
            f"{current.path} is from another recipe, and has {min(dropped_names)}, which this recipe does not produce. "
            "Add it, set another folder in [release], or pass --force to release without it."
        )
    if not plan.recipe.verify.baseline:
        return
    for name in current.bundle_hashes.keys() & bundle_names:
        try:
            check_machine(open_bundle(current.path / name))
        except MachineError as error:
            raise MachineError(f"{error} To release with no baseline, set baseline = false in [verify].") from None


def _verify_groups(
    plan: RecipePlan, releases: ReleaseStore, current: Release | None, other_failures: list[str]
) -> Report:
    """Verify each group of bundles, and merge the results into one report."""
    settings = plan.recipe.verify
    options = VerifyOptions(**settings.model_dump(exclude_none=True, exclude={"threads", "baseline"}))
    bundle_results = []
    leaderboards = []
    for group in plan.groups.values():
        if not group.bundles:
            continue
        skip_reasons = {
            bundle: _explain_missing_baseline(bundle, current, settings.baseline) for bundle in group.bundles
        }
        baselines = {
            bundle: current.path / bundle.name for bundle in group.bundles if current and not skip_reasons[bundle]
        }
        report = verify_bundles(group.bundles, options, group.source, threads=settings.threads, baselines=baselines)
        leaderboards += report.rankings
        for bundle, result in zip(group.bundles, report.bundles, strict=True):
            if result.parity.passed and skip_reasons[bundle]:
                result = result.model_copy(update={"not_run": result.not_run | {"baseline": skip_reasons[bundle]}})
            if result.parity.passed and not result.quality:
                result = resolve_missing_quality(
                    result, releases, group.derived_from, plan.recipe.release.waive_quality
                )
            bundle_results.append(result)
    return Report(other_failures=other_failures, bundles=bundle_results, rankings=leaderboards)


def _explain_missing_baseline(bundle: Path, current: Release | None, is_enabled: bool) -> str | None:
    """Return why `bundle` is not compared with the current release, or None if it is."""
    if not is_enabled:
        return "the recipe sets baseline = false"
    if not current or bundle.name not in current.bundle_hashes:
        return "the bundle has not been released before"
    if current.bundle_hashes[bundle.name] == read_manifest(bundle).sha256:
        return "the current release has an identical bundle"
    return None


def _build_result(
    plan: RecipePlan, cache: StepCache, step_results: list[StepResult], report: Report, release: ReleaseResult | None
) -> RecipeResult:
    recipe = plan.recipe
    return RecipeResult(
        passed=report.passed,
        failures=report.failures,
        folder=str(plan.context.output_directory),
        release=release,
        steps=step_results,
        generated_data=recipe.uses_generated_data,
        quality={model_name: cache.get_result(step.name) for model_name, step in plan.evaluation_steps.items()},
        catalog={update.name: CatalogDiff(**cache.get_result(update.name)) for update in recipe.catalog},
        verify=report,
        model_families={model.name: model.family for model in recipe.models},
    )


def _write_reports(result: RecipeResult, output_directory: Path) -> None:
    """Write `result` as report.json, and its verification report in each other format."""
    json_path, *other_paths = reports.list_report_paths(output_directory)
    reports.write_reports(result.verify, other_paths)
    with replace_file(json_path) as file:
        file.write(json.dumps(result.model_dump(), indent=1).encode() + b"\n")
