"""Publishing, rolling back and pruning releases, also after a crash, a full disk or a concurrent run."""

import errno
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from genrec_deploy.artifacts.manifest import open_bundle, open_source_checkpoint
from genrec_deploy.core.errors import InputError
from genrec_deploy.pipeline.recipe.releases import ReleaseStore
from genrec_deploy.pipeline.recipe.runner import LOCK_FILENAME
from genrec_deploy.pipeline.recipe.schema import ReleaseTable
from genrec_deploy.verify import reports
from genrec_deploy.verify.options import VerifyOptions
from genrec_deploy.verify.runner import verify_bundles
from tests.support import patch_baseline_slowdown, run_cli, run_cli_expecting_error

RECIPE_TEMPLATE = """
data = {{ log = "log.csv" }}
catalog = {{ bundle = "{bundle}", name = "served", file = "items.json" }}
verify = {{ batches = [2], seconds = 0.01 }}
release = {{ folder = "releases", keep = 2 }}
"""
FILE_SYSTEM_AUDIT_EVENTS = ("os.mkdir", "os.rename", "os.symlink", "os.remove", "shutil.copyfile")
CRASH_EXIT_CODE = 9


@pytest.fixture
def run_nightly_update(bundle, data_directory, log_path, tmp_path, monkeypatch):
    """Return a function that runs a catalog update without the first `withdrawn_count` items.

    The first run updates `bundle`, and later runs update the current release.
    """
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reports, "REPORT_SUFFIXES", (".json", ".md"))  # the HTML report's plots take a second
    shutil.copy(log_path, "log.csv")

    def run_update(withdrawn_count, *options, code=0):
        catalog = json.loads((data_directory / "catalog.json").read_text())
        Path("items.json").write_text(json.dumps(dict(list(catalog.items())[withdrawn_count:])))
        input_bundle = "releases/current/served" if Path("releases/current").exists() else bundle
        Path("nightly.toml").write_text(RECIPE_TEMPLATE.format(bundle=input_bundle))
        return run_cli("run", "nightly.toml", "--json", *options, code=code)

    return run_update


def get_verified_current_name():
    """Return the current release's name, after asserting that every release is complete and no stray file exists."""
    store = ReleaseStore(Path("releases"))
    for release in store.list_releases():
        release.check_integrity()
        assert json.loads((release.path / "report.json").read_text())["passed"]
        for bundle_name in release.bundle_hashes:
            checkpoint = open_source_checkpoint(open_bundle(release.path / bundle_name))
            assert checkpoint.path.parent == release.path.resolve()
    for path in store.directory.iterdir():
        assert path.name.isdecimal() or path.is_symlink() or path.name == ".lock"
    return store.get_current().path.name


def publish_in_child_process(report, crash_index):
    """Publish `report` in a fork that exits just before file system operation `crash_index`. Return the exit code."""
    child_pid = os.fork()
    if child_pid:
        _, wait_status = os.waitpid(child_pid, 0)
        return os.waitstatus_to_exitcode(wait_status)

    operation_indices = itertools.count()

    def crash_at_operation(event, _arguments):
        if event in FILE_SYSTEM_AUDIT_EVENTS and next(operation_indices) == crash_index:
            os._exit(CRASH_EXIT_CODE)

    try:
        sys.addaudithook(crash_at_operation)
        store = ReleaseStore(Path("releases"))
        store.publish(report, "nightly", store.get_current(), ReleaseTable(keep=2))
        os._exit(0)
    finally:
        os._exit(1)


def test_current_release_follows_gates_rollbacks_and_pruning(run_nightly_update, monkeypatch):
    assert run_nightly_update(1).json()["release"] == {"path": "releases/0001", "new": True}
    repeated = run_nightly_update(1).json()
    assert not repeated["release"]["new"]
    assert all(step["skipped"] for step in repeated["steps"])
    second = run_nightly_update(3).json()
    assert second["catalog"]["served"]["withdrawn"] == 2
    assert second["verify"]["bundles"][0]["baseline"]["passed"]

    # A failed gate releases nothing.
    with monkeypatch.context() as patch:
        patch_baseline_slowdown(patch, 1.2)
        assert run_nightly_update(4, code=4).json()["release"] is None
        assert get_verified_current_name() == "0002"
    assert "FAIL" in Path("runs/nightly/report.md").read_text()

    # A later run does not restore the bundles of a rolled-back release.
    entries = run_cli("release", "releases", "--back", "--json").json()["releases"]
    assert [(entry["current"], entry["rolled_back"]) for entry in entries] == [(True, False), (False, True)]
    assert "no earlier release" in run_cli_expecting_error("release", "releases", "--back")
    assert "which was rolled back" in run_nightly_update(3, code=4).stderr
    assert get_verified_current_name() == "0001"

    # Neither a rolled-back release nor one that was never current counts toward `keep`.
    assert run_nightly_update(5).json()["release"]["path"] == "releases/0003"
    assert Path("releases/0001").exists()
    shutil.copytree("releases/0003", "releases/0004")  # as left by a run that is killed before it moves `current`
    run_nightly_update(6)
    release_names = [release.path.name for release in ReleaseStore(Path("releases")).list_releases()]
    assert release_names == ["0003", "0004", "0005"]
    run_cli("release", "releases", "--back")
    assert get_verified_current_name() == "0003"
    run_cli("release", "releases", "--to", 5)

    # A release whose bundle was replaced cannot become current.
    shutil.rmtree("releases/0003/served")
    shutil.copytree("releases/0005/served", "releases/0003/served")
    message = run_cli_expecting_error("release", "releases", "--to", 3, code=4)
    assert "does not match the SHA-256 in its release's report" in message


def test_crash_at_any_file_system_operation_leaves_complete_releases(run_nightly_update):
    run_nightly_update(1)
    run_nightly_update(2)
    run_cli("catalog", "runs/nightly/served", "--catalog", "items.json", "-o", "runs/nightly/other")
    report = verify_bundles([Path("runs/nightly/other")], VerifyOptions(batches=(1,), seconds=0.01))
    shutil.copytree("releases", "snapshot", symlinks=True)

    observed_states = set()  # the current release's name, and the names of all releases
    for crash_index in itertools.count():
        shutil.rmtree("releases")
        shutil.copytree("snapshot", "releases", symlinks=True)
        for staging_directory in Path().glob(".releases.*"):
            shutil.rmtree(staging_directory)
        exit_code = publish_in_child_process(report, crash_index)
        release_names = tuple(sorted(path.name for path in Path("releases").glob("0*")))
        observed_states.add((get_verified_current_name(), release_names))
        assert exit_code in (0, CRASH_EXIT_CODE)
        if exit_code == 0:
            break

    assert observed_states == {
        ("0002", ("0001", "0002")),  # staging
        ("0002", ("0001", "0002", "0003")),  # committed
        ("0003", ("0001", "0002", "0003")),  # linked
        ("0003", ("0002", "0003")),  # pruned
    }


def test_full_disk_and_concurrent_runs_release_nothing_and_keep_cached_steps(run_nightly_update, monkeypatch):
    original_copyfile = shutil.copyfile

    def copy_with_full_staging_disk(source, destination):
        if ".releases." in str(destination):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_copyfile(source, destination)

    run_nightly_update(1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_with_full_staging_disk)
        assert "No space left" in run_nightly_update(2, code=2).stderr
        assert get_verified_current_name() == "0001"
    assert not list(Path().glob(".releases.*"))
    assert not list(Path("runs/nightly").glob("report.*"))

    with FileLock(Path("runs/nightly", LOCK_FILENAME)):
        assert "another run is using" in run_nightly_update(2, code=2).stderr

    def publish_after_concurrent_run(*arguments):
        patch.undo()
        run_nightly_update(3, "-o", "concurrent-run")
        return ReleaseStore.publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ReleaseStore, "publish", publish_after_concurrent_run)
        stderr = run_nightly_update(2, code=2).stderr
    assert "served: unchanged" in stderr
    assert "changed during this run" in stderr
    assert get_verified_current_name() == "0002"


def test_other_recipe_cannot_drop_released_bundle(run_nightly_update, bundle):
    run_nightly_update(1)
    Path("other.toml").write_text(RECIPE_TEMPLATE.format(bundle=bundle).replace("served", "other"))
    assert "has served, which this recipe does not produce" in run_cli_expecting_error("run", "other.toml")


def test_verify_refuses_to_overwrite_release_report(run_nightly_update, bundle):
    run_nightly_update(0)
    for report_path in ("releases/current", "releases/current/report.json"):
        assert "is in a release" in run_cli_expecting_error("verify", bundle, "--report", report_path)
    assert get_verified_current_name() == "0001"


def test_directory_without_releases_is_rejected_and_not_created(tmp_path):
    store = ReleaseStore(tmp_path / "releases")
    with pytest.raises(InputError, match="has no release"):
        store.list_entries()
    with pytest.raises(InputError, match="has no release"):
        store.switch_current(None)
    assert not store.directory.exists()
