"""`load` reads a single version of an artifact, even if a link to it is switched or it is replaced meanwhile."""

import hashlib
import json
import os
import shutil

import pytest

import genrec_deploy
from genrec_deploy.artifacts import manifest
from genrec_deploy.artifacts.atomic import commit_directory, replace_symlink
from genrec_deploy.retrieval.catalog.trie import Trie
from genrec_deploy.runtime import loader
from genrec_deploy.verify import runner as verify_runner
from tests.support import QUICK_VERIFY_OPTIONS, run_cli, run_cli_expecting_error

REQUESTS = [{"history": [str(item)]} for item in range(0, 700, 50)]
# A function that each stage of `load` calls, in order, as the object that has it and the attribute's name.
LOAD_STAGES = [
    pytest.param(manifest, "hash_file", id="hashing"),
    pytest.param(loader, "check_machine", id="before_graph"),
    pytest.param(Trie, "load", id="between_tables"),
    pytest.param(loader, "run_smoke_test", id="smoke_test"),
]


@pytest.fixture(scope="module")
def updated_bundle(bundle, data_directory, tmp_path_factory):
    """A copy of `bundle` in which the first 99 items have new IDs, so that its responses differ."""
    directory = tmp_path_factory.mktemp("updated")
    catalog_entries = list(json.loads((data_directory / "catalog.json").read_text()).items())
    renamed_items = {f"new{item}": codes for item, codes in catalog_entries[:99]}
    (directory / "items.json").write_text(json.dumps(renamed_items | dict(catalog_entries[99:])))
    run_cli("catalog", bundle, "--catalog", directory / "items.json", "-o", directory / "bundle")
    return directory / "bundle"


def run_before_first_call(monkeypatch, owner, name, action):
    """Patch the function `name` of `owner`, so that its first call runs `action` first."""
    original = getattr(owner, name)

    def intercept_call(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, intercept_call)


@pytest.mark.parametrize(("owner", "name"), LOAD_STAGES)
def test_link_switched_during_load_gives_the_old_bundle(bundle, updated_bundle, tmp_path, monkeypatch, owner, name):
    old_responses = genrec_deploy.load(bundle).predict(REQUESTS)
    link = tmp_path / "current"
    replace_symlink(link, str(bundle))
    run_before_first_call(monkeypatch, owner, name, lambda: replace_symlink(link, str(updated_bundle)))
    assert genrec_deploy.load(link).predict(REQUESTS) == old_responses
    assert genrec_deploy.load(link).predict(REQUESTS) != old_responses


@pytest.mark.parametrize(("owner", "name"), LOAD_STAGES)
def test_replacement_during_load_gives_the_new_bundle(bundle, updated_bundle, tmp_path, monkeypatch, owner, name):
    new_responses = genrec_deploy.load(updated_bundle).predict(REQUESTS)
    served_directory = shutil.copytree(bundle, tmp_path / "served")
    staged_directory = shutil.copytree(updated_bundle, tmp_path / "staged")
    run_before_first_call(monkeypatch, owner, name, lambda: commit_directory(staged_directory, served_directory))
    assert genrec_deploy.load(served_directory).predict(REQUESTS) == new_responses


def test_replacement_during_verify_is_an_error(student, bundle, updated_bundle, tmp_path, monkeypatch):
    served_directory = shutil.copytree(bundle, tmp_path / "served")
    staged_directory = shutil.copytree(updated_bundle, tmp_path / "staged")
    run_before_first_call(
        monkeypatch, verify_runner, "build_model", lambda: commit_directory(staged_directory, served_directory)
    )
    message = run_cli_expecting_error("verify", served_directory, "--checkpoint", student, *QUICK_VERIFY_OPTIONS)
    assert "was replaced while it was being read" in message


@pytest.mark.parametrize("kind", ["checkpoint", "onnx", "aoti"])
def test_artifact_whose_files_are_symbolic_links_loads(student, export_bundle, tmp_path, kind):
    """The Hugging Face cache has this layout: each file is a relative link to a blob that is named by its hash."""
    artifact = student if kind == "checkpoint" else export_bundle(student, kind)
    blob_directory = tmp_path / "blobs"
    blob_directory.mkdir()
    linked_artifact = tmp_path / "snapshots/main"
    for path in filter(os.path.isfile, artifact.rglob("*")):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = shutil.copyfile(path, blob_directory / digest)
        link = linked_artifact / path.relative_to(artifact)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    expected = genrec_deploy.load(artifact).predict(REQUESTS)
    assert genrec_deploy.load(linked_artifact).predict(REQUESTS) == expected
